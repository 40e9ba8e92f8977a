r"""A reward: a solved episode earns less, the more tokens the model wrote in it.

    autocompact run grpo_swegym grpo.reward=examples/length_penalty.py:LengthPenalty \
        grpo.min_std=0.35

Set `grpo.min_std` with any such reward. GRPO divides by the standard deviation of a group's
rewards, so in a group that is all solved, a few tokens would count as much as a success does
elsewhere. 1 / sqrt(group_size), or 0.35 for 8, is the least that mixed 0/1 outcomes give.

For other values, pass an object: `autocompact.run(recipe, {"grpo.reward": LengthPenalty(0.5)})`.
"""

from dataclasses import dataclass

from autocompact import Episode


@dataclass(frozen=True)
class LengthPenalty:
    """Takes a share off the reward, in proportion to the tokens that the model wrote."""

    weight: float = 0.2  # The largest share. Keep it below 1, so that a success beats a failure.
    tokens: int = 32768  # An episode that wrote so many, with its summaries, loses all that share.

    def __call__(self, episode: Episode, reward: float) -> float:
        # Scale the reward rather than subtract from it, so that giving up early earns nothing.
        return reward * (1 - self.weight * min(1, episode.output_tokens / self.tokens))
