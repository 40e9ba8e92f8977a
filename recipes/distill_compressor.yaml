# Distils a compressor. A small student learns from the teacher on half of the tasks, and takes its
# place on the other half. Give policy.model, policy.url and tasks.source. The teacher is set under
# `compressor`, and the student is stages.student.policy.model. To use a tuned guideline, set
# context.guideline. "published" marks a value from ACON (arXiv 2510.00615); the rest are ours.
job: evaluate
tasks: {source: "???", part: test}
policy: {backend: chat, model: "???"}
compressor: {backend: chat}
context: {strategy: guideline, window: 131072}
evaluation: {reference: teacher}

stages:
  teacher:
    job: evaluate
    tasks: {part: train}
    evaluation: {pairs: true, reference: null, budgets: [], gold: false}
  student:
    job: sft
    policy: {backend: local, model: Qwen/Qwen3-8B, url: null, tokenizer: null, template: null}
    sft:
      data: "${out}/teacher"
      learning_rate: 1.0e-4  # published
      epochs: 3  # published
      batch_size: 4  # published
      max_tokens: 10000  # published
      too_long: skip
      validation: 0.1
    learner: {lora_rank: 16, lora_alpha: 32}  # published

arms:
  teacher: {}
  student:
    compressor:
      backend: local
      model: "${out}/student/model"
      url: null
      tokenizer: null
      template: null
      temperature: 0  # published
