# Three nodes of 8 x 80 GB. Two run the learner, and one runs the sampler. The recipes assume this.
cluster: {learner_nodes: 2, learner_gpus: 8, sampler_nodes: 1, sampler_gpus: 8, tensor_parallel: 2}
