# USD per million tokens. Neither lists a cached price, so it is a fifth of the input price,
# as in AutoCompact (arXiv 2610.02163).
input: 0.15
output: 0.6
source: Amazon Bedrock (us-east-1) and Fireworks, as listed by LiteLLM 1.116.0
date: "2027-01-04"
