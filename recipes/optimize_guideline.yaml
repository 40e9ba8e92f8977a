# Tunes the compressor's guideline on half of the tasks, and evaluates it on the other half. Give
# policy.model, policy.url and tasks.source. `compressor` and `optimizer` take the same keys as
# `policy`. If one of them has no model, the policy does its work.
# "published" marks a value from ACON (arXiv 2510.00615); the rest are ours.
job: evaluate
tasks: {source: "???", part: test}
policy: {backend: chat, model: "???"}
compressor: {backend: chat}
optimizer: {backend: chat, window: 131072, reply_tokens: 16384}
context:
  strategy: guideline
  window: 131072
  history_tokens: 4096  # published
  observation_threshold: 1024  # published
optimize: {candidates: 5}  # published
evaluation: {reference: none}

stages:
  optimize:
    job: optimize
    tasks: {part: train}

arms:
  none: {context: {strategy: none, force_at: null}}
  initial: {}
  ut: {context: {guideline: "${out}/optimize/ut.yaml"}}
  utco: {context: {guideline: "${out}/optimize/utco.yaml"}}
