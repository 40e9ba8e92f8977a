"""Our speed against our peers', measured side by side."""
