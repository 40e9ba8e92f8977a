# Evaluates one policy. Give policy.model and tasks.source, and policy.url for a server.
job: evaluate
policy: {backend: local, model: "???", model_card: true}
tasks: {source: "???"}
context: {strategy: learned, window: 32768}
