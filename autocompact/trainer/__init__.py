"""Training: the SFT and GRPO loops, the update step, and checkpoints.

To follow one step, read these in order:

1. `grpo` and `sft`: the two loops. `sft_data` loads SFT's examples.
2. `runtime`: the sampler, the learner and the rollouts, as the GRPO loop sees them.
3. `learner`: takes one optimizer step on a batch.
4. `update`: that step's forward and backward passes, which call the loss in `rl/loss.py`.

`checkpoints`, `shards` and `discards` keep a run's state on disk, and `lora` adds adapters. The
rest make the update faster and leave its gradient as it is: `route` chooses the fast paths,
`packing` shares prefixes, `attention` and `kernels` attend over them, and `head` scores tokens.
"""

# The share of a device's memory that holds attention outputs, to avoid recomputing them.
# It is defined here so that `cluster/sizing.py` can read it without importing torch.
KEPT_SHARE = 0.15
