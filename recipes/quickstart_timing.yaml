# Measures when to compact, for a tiny model on generated tasks whose right moment is known. It
# trains with and without compact(), on the same number of sampled tokens. Then it measures what
# the best timing would gain, and how much of that each model gains. See docs/timing.md.
job: evaluate
seed: 0
concurrency: 64
threads: 1  # The other core runs the sandboxes.
prompts: practice
tasks: {source: timing, limit: 100}
policy: {backend: local, model: timing_base}  # This model also runs the timing measurement.
context:
  strategy: learned
  window: 176
  keep_turns: 0
  reply_tokens: 16
  summary_tokens: 12
  observation_tokens: 56
limits: {steps: 10, command_seconds: 10, test_seconds: 10}
prices: {input: 1, cached: 0.2, output: 5}  # These are made up, to compare the arms' costs.
evaluation: {budgets: []}
timing: {after_steps: [1, 2, 3, 4], continuations: 4}
learner: {gradient_checkpointing: false, micro_batch_tokens: 2048, checkpoint_every: 50}
grpo:
  steps: 1000  # This is never reached, because max_tokens ends the training first.
  max_tokens: 10000
  batch_size: 2
  group_size: 4
  learning_rate: 1.5e-4
  max_staleness: 0

stages:
  grpo:
    job: grpo
    tasks: {source: timing_train, limit: 2000}
  grpo_no_tool:
    job: grpo
    tasks: {source: timing_train, limit: 2000}
    context: {strategy: none}

arms:
  start: {}
  grpo:
    policy: {model: "${out}/grpo/model"}
  grpo_no_tool:
    policy: {model: "${out}/grpo_no_tool/model"}
    context: {strategy: none}
