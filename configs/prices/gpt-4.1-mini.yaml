# USD per million tokens.
input: 0.4
cached: 0.1
output: 1.6
source: OpenAI, as listed by LiteLLM 1.116.0
date: "2027-01-04"
