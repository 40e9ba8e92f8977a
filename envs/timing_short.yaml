# Generated tasks that fit the window, so that no compaction can help.
practice: test
kind: short
size: 200
