# Generated tasks for training. Each has one right moment to compact, or none.
practice: train
kind: timing
size: 2000
