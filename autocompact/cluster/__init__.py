"""Running on a Ray cluster. Read it in this order:

1. `connection` and `nodes`: joining Ray, and finding the nodes that can run sandboxes.
2. `workers`: the actors that run episodes on those nodes.
3. `fixed_replicas`: copies of a model whose weights do not change, without verl.
4. `runtime`: GRPO on Ray, which joins the workers to the learner and the replicas below.
5. `learner` and `learner_worker`: the learner, under DeepSpeed ZeRO-3.
6. `replicas` and `sampler`: the vLLM replicas that get GRPO's changing weights, under verl.
   `vllm_server` and `vllm_worker` adapt verl's classes for them.

The driver is the process that runs the job. `sizing` estimates memory, and imports neither Ray nor
torch, so that a recipe can be planned without them.
"""
