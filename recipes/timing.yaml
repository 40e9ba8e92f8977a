#!/usr/bin/env -S autocompact run
# What compacting is worth at each moment, and how much of that each strategy wins. Give
# policy.model. Each task takes up to 1 + 5 x 2 x 8 episodes beside the arms' own.
job: evaluate
tasks: {source: swe_bench_verified, sample: 100}
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: "???"
  model_card: true  # ours: Qwen3-Coder, and what is trained from it, samples as its card says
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
