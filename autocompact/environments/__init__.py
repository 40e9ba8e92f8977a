"""Everything between a task and its sandbox: images, local environments and the agent's patch."""
