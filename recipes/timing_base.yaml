# Trains quickstart_timing's starting model into `out`/model. It produced
# configs/models/timing_base.
job: pretrain
seed: 0
threads: 1
prompts: practice
policy: {model: practice_base}
context: {window: 176}
pretrain: {kind: timing, steps: 500, batch_size: 32, learning_rate: 7.0e-4}
learner: {gradient_checkpointing: false, micro_batch_tokens: 2048}
