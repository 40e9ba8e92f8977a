# A hub model's cold start on one real task. test_smollm.py gives the task and the judge.
job: sft
edition: 1  # Its prompt is short, which spares this CPU a third of the tokens.
tasks: {source: "???", allow_overlap: true}
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct, template: hermes}
context: {window: 1600, keep_turns: 0, reply_tokens: 80, summary_tokens: 32}
limits: {steps: 2}
sft: {data: "${out}/collect", epochs: 4, batch_size: 2, learning_rate: 1.0e-4}
learner: {gradient_checkpointing: false, micro_batch_tokens: 1600, checkpoint_every: 100}
stages:
  collect:
    job: collect
    repeats: 2
    judge: {rules: "???"}
