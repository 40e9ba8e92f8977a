#!/usr/bin/env -S autocompact run
# Compares the strategies, with one policy on the same tasks and seeds. Give policy.model. It needs
# the `retrieval` and `llmlingua` extras. Without compressor.model, the policy does the compressing.
job: evaluate
repeats: 3
tasks: {source: swe_bench_verified}
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: "???"
  model_card: true  # ours: Qwen3-Coder and its fine-tunes sample as its model card recommends
context: {window: 131072}
limits: {steps: 250}
prices: {preset: qwen3-coder-30b-a3b}
cluster: {tensor_parallel: 2}
arms:
  none: {context: {strategy: none}}
  threshold: {context: {strategy: threshold, force_at: 16384}}
  interval: {context: {strategy: interval}}
  keep_last: {context: {strategy: keep_last, keep_turns: 5}}
  mask_observations: {context: {strategy: mask_observations, keep_turns: 5}}
  retrieval: {context: {strategy: retrieval}}
  llmlingua: {context: {strategy: llmlingua}}
  rubric: {context: {strategy: rubric}}
  guideline: {context: {strategy: guideline}}
  guideline_observation: {context: {strategy: guideline, compress: observation}}
  learned: {context: {strategy: learned}}
  summary_ignored: {context: {strategy: summary_ignored}}
