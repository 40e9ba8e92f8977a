# Three nodes of 8 x 80 GB: two learn, and one samples. The published recipes assume this.
cluster: {learner_nodes: 2, learner_gpus: 8, sampler_nodes: 1, sampler_gpus: 8, tensor_parallel: 2}
