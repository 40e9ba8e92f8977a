"""Plumbing that knows nothing of agents: files, hashes, signals and plug-in loading."""
