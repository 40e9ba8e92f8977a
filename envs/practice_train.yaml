# Generated practice tasks for training.
practice: train
size: 1000
