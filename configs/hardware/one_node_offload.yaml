# One node of 8 x 80 GB. All weights are trained, with the optimizer in host memory.
learner: {offload_optimizer: true}
cluster: {learner_nodes: 1, learner_gpus: 4, sampler_nodes: 1, sampler_gpus: 4, tensor_parallel: 2}
