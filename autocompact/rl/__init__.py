"""GRPO's algorithm, with no model, sandbox or cluster in it. Read it in this order:

1. `rewards`: an episode's grade becomes a reward, and a group's rewards become advantages.
2. `samples`: each episode becomes samples, whose loss mask marks the tokens that the model wrote.
3. `loss`: the loss of each of those tokens, and the mean over the batch.
4. `schedule`: which groups are sampled and trained when, so that staleness stays bounded.

`batch` has the types that the learner is given, and `metrics` watches a run.
"""
