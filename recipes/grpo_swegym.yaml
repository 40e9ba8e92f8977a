#!/usr/bin/env -S autocompact run
# Runs asynchronous GRPO on Ray: `ray job submit recipes/grpo_swegym.yaml [key=value ...]`.
# "published" marks a value from AutoCompact (arXiv 2610.02163). The loss is the published one
# too: a mean over tokens, with no KL or entropy term.
job: grpo
runtime: ray
out: /mnt/shared/autocompact/grpo_swegym  # All nodes must see this path.
concurrency: 64  # ours
tasks:
  source: swe_gym  # published
  validate: true  # ours: tasks whose reward cannot be trusted here are dropped first
policy:
  backend: vllm
  model: /mnt/shared/autocompact/sft_cold_start/model  # published: RL starts from the cold start
  base: Qwen/Qwen3-Coder-30B-A3B-Instruct  # published
  temperature: 1.0  # ours
context:
  strategy: learned
  window: 32768  # published; ours: it bounds each segment, and an episode that overflows it ends
  keep_turns: 2  # ours
  show_usage: false  # ours
limits:
  steps: 50  # published; ours: compact() costs no step
grpo:
  group_size: 8  # published
  batch_size: 64  # published; ours: it counts groups, not episodes
  learning_rate: 1.0e-6  # published
  loss: token_mean  # published
  kl: 0  # published
  mask_unfinished: false  # ours
  max_staleness: 1  # ours
  eval_share: 0.04  # ours: about 100 of SWE-Gym's tasks are evaluated and never trained on
  eval_every: 10  # ours
learner:
  checkpoint_every: 2  # ours
cluster:  # ours
  learner_nodes: 2
  learner_gpus: 8
  sampler_nodes: 1
  sampler_gpus: 8
  tensor_parallel: 2
  episode_workers: 8
