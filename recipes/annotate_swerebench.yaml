#!/usr/bin/env -S autocompact run
# Judge-guided collection for the cold start. Try it with --dry-run first, for a cost estimate.
# "published" marks a value from AutoCompact (arXiv 2610.02163); the rest are ours.
job: collect
concurrency: 32
tasks:
  source: swe_rebench  # published
  limit: 379  # published; ours: which ones, as the paper does not list them
  shuffle: true
  validate: false  # No reward is trained on, so a task with an unsound one serves as well.
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: Qwen/Qwen3-Coder-30B-A3B-Instruct  # published
  api_key_env: POLICY_API_KEY
context: {strategy: learned, window: 65536}
limits: {steps: 100}
judge:
  model: gpt-5.5  # ours: the published judge is GPT-5.5-Codex, which OpenAI's API does not list
  api: responses
  prices: {preset: gpt-5.5}  # With another judge, set its own.
  max_usd: 1000
cluster: {tensor_parallel: 2}
