#!/usr/bin/env -S autocompact run
# Collects SFT data in which a judge corrects the policy. Run it with --dry-run first, to see an
# estimate of the cost.
# "published" marks a value from AutoCompact (arXiv 2610.02163); the rest are ours.
job: collect
concurrency: 32
tasks:
  source: swe_rebench  # published
  limit: 379  # published; the choice of tasks is ours, because the paper does not list them
  shuffle: true
  validate: false  # SFT does not use the reward, so tasks with unsound rewards are fine.
policy:
  backend: vllm  # With no policy.url, the job serves the model.
  model: Qwen/Qwen3-Coder-30B-A3B-Instruct  # published
  api_key_env: POLICY_API_KEY
context: {strategy: learned, window: 65536}
limits: {steps: 100}
judge:
  model: gpt-5.5  # ours: the published judge is GPT-5.5-Codex, which OpenAI's API does not list
  api: responses
  prices: {preset: gpt-5.5}  # If you change the judge, change its prices too.
  max_usd: 1000
cluster: {tensor_parallel: 2}
