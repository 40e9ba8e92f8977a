# USD per million tokens.
input: 0.3
cached: 0.03
output: 1.2
source: OpenRouter, as listed by SelfCompact (arXiv 2606.23525, table 8)
date: "2026-06"
