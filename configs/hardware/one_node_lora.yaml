# One node of 8 x 80 GB, with LoRA. This is not the published method, and we have not tried these
# learning rates.
learner: {lora_rank: 32}
sft: {learning_rate: 5.0e-6}
grpo: {learning_rate: 1.0e-5}
cluster: {learner_nodes: 1, learner_gpus: 4, sampler_nodes: 1, sampler_gpus: 4, tensor_parallel: 2}
