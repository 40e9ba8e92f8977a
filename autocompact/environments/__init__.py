"""From a task to a sandbox: images, local environments, and the agent's patch."""
