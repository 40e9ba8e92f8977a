#!/usr/bin/env -S autocompact run
# SWE-bench Verified with forced compaction, for every arm. Give policy.model.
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
  force_at: 16384  # published; ours: no prompt is longer, not even that for the summary
  window: 32768  # Leaves room for a reply after such a prompt.
limits: {steps: 250}
prices: {preset: qwen3-coder-30b-a3b}  # published: cached input at a fifth of the price
cluster: {tensor_parallel: 2}
