# Runs two GRPO updates of the tiny practice model, in under a minute on a CPU. Use it to try a
# tool, a reward or a loss of your own before you spend GPU time.
job: grpo
prompts: practice
threads: 1
concurrency: 32
tasks: {source: practice_train}
policy: {model: practice_base}
context:
  window: 256  # The quickstart has 176. This model spells out a new list of tools byte by byte.
  keep_turns: 0
  reply_tokens: 16
  summary_tokens: 12
limits: {steps: 10}
grpo: {steps: 2, batch_size: 4, learning_rate: 1.5e-4}
