# Collects SFT data under any judge: give judge.model, judge.rules or judge.api=terminal.
job: collect
policy: {backend: local, model: "???", api_key_env: POLICY_API_KEY}
tasks: {source: "???", validate: true}
context: {strategy: learned, window: 32768}
