# Generated tasks with one right moment to compact, or none, for evaluation. No stage trains on them.
practice: test
kind: timing
size: 200
