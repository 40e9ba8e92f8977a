# All four stages for a hub model on a real task. test_smollm.py gives the tasks and the judge.
job: evaluate
repeats: 4
tasks: {source: "???", ids: [pallets__flask-5014, tobymao__sqlglot-3425], allow_overlap: true}
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct, template: hermes}
context: {window: 1000, keep_turns: 0, reply_tokens: 80, summary_tokens: 32}
limits: {steps: 2}
learner: {gradient_checkpointing: false, micro_batch_tokens: 1000, checkpoint_every: 100}
stages:
  collect:
    job: collect
    repeats: 2
    tasks: {ids: [pallets__flask-5014]}
    judge: {rules: "???"}
  sft:
    job: sft
    sft: {data: "${out}/collect", epochs: 4, batch_size: 2, learning_rate: 1.0e-4}
  grpo:
    job: grpo
    tasks: {ids: [pallets__flask-5014]}
    policy: {model: "${out}/sft/model", temperature: 1.2}  # So that some attempts slip.
    grpo: {steps: 2, batch_size: 1, group_size: 8, learning_rate: 2.0e-6}
arms:
  base: {}
  grpo:
    policy: {model: "${out}/grpo/model"}
