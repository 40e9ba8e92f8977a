#!/usr/bin/env -S autocompact run
# Runs the cold start: SFT on the judge's corrected episodes, which teaches the model to compact.
# "published" marks a value from AutoCompact (arXiv 2610.02163); the rest are ours.
job: sft
runtime: ray
out: /mnt/shared/autocompact/sft_cold_start  # All nodes must see this path.
policy:
  model: Qwen/Qwen3-Coder-30B-A3B-Instruct  # published
sft:
  data: ???  # Give a collection's run folder, or a JSONL or Parquet file.
  epochs: 2  # published
  batch_size: 8  # published
  learning_rate: 5.0e-7  # published
  loss: trajectory  # published: the whole corrected trajectory is trained on
  max_tokens: 70000  # This is the annotation's window, plus room for one correction.
  validation: 0.05
  check_tasks: 100  # The published model compacts in 44.3% of tasks.
learner: {checkpoint_every: 50}
cluster: {learner_nodes: 2, learner_gpus: 8, tensor_parallel: 2}
