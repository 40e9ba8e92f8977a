# Collects SFT data under any judge: give judge.model, judge.rules or judge.api=terminal.
job: collect
# Its own variable, so that the judge's key never goes to the policy's server.
policy: {backend: local, model: "???", api_key_env: POLICY_API_KEY}
tasks: {source: "???", validate: true}
context: {strategy: learned, window: 32768}
