# USD per million tokens.
input: 2
cached: 0.5
output: 8
source: OpenAI, as listed by LiteLLM 1.116.0
date: "2027-01-04"
