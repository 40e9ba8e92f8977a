#!/usr/bin/env -S autocompact run
# Evaluates on SWE-bench Verified, with compaction forced in every arm. Give policy.model.
# "published" marks a value from AutoCompact (arXiv 2610.02163); the rest are ours.
job: evaluate
repeats: 3  # published
tasks: {source: swe_bench_verified}  # published
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: "???"
  model_card: true  # ours: Qwen3-Coder and its fine-tunes sample as its model card recommends
context:
  strategy: learned
  force_at: 16384  # published; ours: it bounds every prompt, even the request for a summary
  window: 32768  # This leaves room for a reply after a prompt of that length.
limits: {steps: 250}
prices: {preset: qwen3-coder-30b-a3b}  # ours; published: cached input costs a fifth as much
cluster: {tensor_parallel: 2}
