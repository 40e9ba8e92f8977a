# Generated tasks for evaluation, which no stage trains on. Each has one right moment to compact,
# or none.
practice: test
kind: timing
size: 200
