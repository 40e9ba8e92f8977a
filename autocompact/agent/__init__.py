"""One episode: the conversation with the model, and the agent that runs its tools."""
