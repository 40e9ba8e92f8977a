# Trains the quickstart's base model into `out`/model. It produced configs/models/practice_base.
job: pretrain
seed: 0
threads: 1
prompts: practice
context: {window: 176}
pretrain: {steps: 2000, batch_size: 32, learning_rate: 1.0e-3}
learner: {gradient_checkpointing: false, micro_batch_tokens: 2048}
