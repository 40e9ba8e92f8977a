#!/usr/bin/env -S autocompact run
# Measures what compacting is worth at each moment, and how much of that each strategy gains. Give
# policy.model. Besides the arms' episodes, each task takes one episode that is forked, and up to
# 5 x 2 x 8 forks. See docs/timing.md.
job: evaluate
tasks: {source: swe_bench_verified, sample: 100}
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: "???"
  model_card: true  # ours: Qwen3-Coder and its fine-tunes sample as its model card recommends
context: {window: 32768, force_at: 28672}
limits: {steps: 100}
prices: {preset: qwen3-coder-30b-a3b}
cluster: {tensor_parallel: 2}
timing:
  after_steps: [5, 10, 20, 30, 45]
  continuations: 8
  fixed: interval
arms:
  interval:
    context: {strategy: interval, every: 20}
  threshold:
    context: {strategy: threshold}
  rubric:
    context: {strategy: rubric, backstop: 1}
  learned:
    context: {strategy: learned}
