#!/usr/bin/env -S autocompact run
# The cold start. "published" marks a value from AutoCompact (arXiv 2610.02163); the rest are ours.
job: sft
runtime: ray
out: /mnt/shared/autocompact/sft_cold_start  # All nodes must see this path.
policy:
  model: Qwen/Qwen3-Coder-30B-A3B-Instruct  # published
sft:
  data: ???  # The run folder of a collection.
  epochs: 2  # published
  batch_size: 8  # published
  learning_rate: 5.0e-7  # published
learner: {checkpoint_every: 50}
cluster: {learner_nodes: 2, learner_gpus: 8}
