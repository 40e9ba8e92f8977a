# Runs collection, SFT, GRPO and evaluation for a tiny model on generated repositories. This
# demonstrates the machinery, and is not a benchmark. The top-level keys belong to the evaluation,
# and every stage inherits them.
job: evaluate
seed: 0
concurrency: 64
threads: 1  # The other core runs the sandboxes.
prompts: practice
tasks: {source: practice, limit: 200}
policy: {backend: local, model: practice_base}
context:
  strategy: learned
  window: 176
  keep_turns: 0
  reply_tokens: 16
  summary_tokens: 12
  observation_tokens: 40
limits: {steps: 10, command_seconds: 10, test_seconds: 10}
prices: {input: 1, cached: 0.2, output: 5}  # These are made up, to compare the arms' costs.
evaluation: {budgets: [0.0002, 0.0003, 0.0004, 0.0005, 0.0007, 0.001]}
learner: {gradient_checkpointing: false, micro_batch_tokens: 2048, checkpoint_every: 10}

stages:
  collect:
    job: collect
    repeats: 1
    tasks: {source: practice_train, limit: 750}
    judge: {rules: "autocompact.practice.judge:RuleJudge", continuation_turns: 1}
  sft:
    job: sft
    sft: {data: "${out}/collect", epochs: 6, batch_size: 8, learning_rate: 5.0e-4}
  grpo:
    job: grpo
    tasks: {source: practice_train, limit: 1000}
    policy: {model: "${out}/sft/model"}
    grpo:
      steps: 45
      batch_size: 8
      group_size: 8
      learning_rate: 1.5e-4
      max_staleness: 1
      unsubmitted_reward: 0  # Otherwise the model can unlearn submit(). See docs/training.md.

arms:
  base: {}
  sft:
    policy: {model: "${out}/sft/model"}
  grpo:
    policy: {model: "${out}/grpo/model"}
  grpo_summary_ignored:
    policy: {model: "${out}/grpo/model"}
    context: {strategy: summary_ignored}
