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
  api_key_env: POLICY_API_KEY  # So that the judge's key never goes to the policy's server.
context: {strategy: learned, window: 65536}
limits: {steps: 100}
judge:
  model: gpt-5.5-codex  # published, as GPT-5.5-Codex; check the id with your provider
  api: responses
  # Set your judge's own. These are GPT-5.5's, in USD per million tokens, from LiteLLM 1.113.5.
  prices: {input: 5, cached: 0.5, output: 30}
  max_usd: 1000
cluster: {tensor_parallel: 2}
