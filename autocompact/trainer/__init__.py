"""Training: the SFT and GRPO loops, the update step, and checkpoints."""

KEPT_SHARE = 0.15  # Of a device's memory, for attention outputs that are not recomputed.
