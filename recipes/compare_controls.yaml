#!/usr/bin/env -S autocompact run
# Compares a model's own compaction with four controls, on SWE-bench Verified. Give policy.model.
job: evaluate
repeats: 3
tasks: {source: swe_bench_verified}
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: "???"
  model_card: true  # ours: Qwen3-Coder and its fine-tunes sample as its model card recommends
context: {window: 262144}
limits: {steps: 250}
prices: {preset: qwen3-coder-30b-a3b}
cluster: {tensor_parallel: 2}
arms:
  learned:
    context: {strategy: learned}
  full_history:
    context: {strategy: none}
  threshold:
    context: {strategy: threshold, force_at: 16384}
  keep_last_3:
    context: {strategy: keep_last, keep_turns: 3}
  summary_ignored:
    context: {strategy: summary_ignored}
