# Generated tasks with one right moment to compact, or none, for training.
practice: train
kind: timing
size: 2000
