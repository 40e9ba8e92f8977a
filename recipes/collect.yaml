# Collects SFT data under a judge of your own: see judge/protocol.md.
job: collect
policy: {backend: local, model: "???"}
tasks: {source: "???", validate: true}
judge: {rules: "???"}
context: {strategy: learned, window: 32768}
