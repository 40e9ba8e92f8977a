"""One episode: the conversation with the model, and the agent that runs its tools.

Read `agent` first, and then `conversation`, which it calls. `scaffold` builds both from a recipe.
The other files are the conversation's parts.
"""
