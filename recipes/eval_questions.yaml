# Compares SelfCompact with the full history, on questions. Give policy.model, and policy.url if a
# server runs it. For mathematics, set tasks.source=maths_questions context.rubric=maths.
job: evaluate
repeats: 3
prompts: questions
tasks: {source: search_questions}
policy: {backend: vllm, model: "???"}
context: {rubric: search, every: 4}
limits: {steps: 50}
arms:
  none: {context: {strategy: none}}
  rubric: {context: {strategy: rubric}}
