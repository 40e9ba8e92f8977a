# USD per million tokens.
input: 0.1
cached: 0.01
output: 0.3
source: OpenRouter, as listed by SelfCompact (arXiv 2606.23525, table 8)
date: "2026-06"
