# Eight nodes of 8 x 80 GB. Four run the learner, and four run the sampler.
cluster:
  learner_nodes: 4
  learner_gpus: 8
  sampler_nodes: 4
  sampler_gpus: 8
  tensor_parallel: 2
  episode_workers: 16
