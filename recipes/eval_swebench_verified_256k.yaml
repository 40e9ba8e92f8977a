#!/usr/bin/env -S autocompact run
# SWE-bench Verified with a long window, where nothing forces a compaction. Give policy.model.
# "published" marks a value from AutoCompact (arXiv 2610.02163); the rest are ours.
job: evaluate
repeats: 3  # published
tasks: {source: swe_bench_verified}  # published
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: "???"
  model_card: true  # ours: Qwen3-Coder, and what is trained from it, samples as its card says
context:
  strategy: learned
  window: 262144  # published
limits: {steps: 250}
prices: {preset: qwen3-coder-30b-a3b}  # published: cached input at a fifth of the price
cluster: {tensor_parallel: 2}  # One 80 GB GPU cannot hold the 30B weights and a full window.
