# Generated practice tasks for evaluation. No stage trains on this split.
practice: test
size: 200
