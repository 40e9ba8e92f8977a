"""From groups of graded episodes to the samples of a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from autocompact.config import GrpoConfig
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.records.segments import segments
from autocompact.rl.batch import Batch, Sample
from autocompact.rl.loss import LOSSES, Loss
from autocompact.rl.rewards import advantages, is_masked
from autocompact.utils import plugins


@dataclass(frozen=True)
class Scored:
    """An episode that is trained on, with its reward and its advantage."""

    episode: Episode
    reward: float
    advantage: float

    @property
    def tokens(self) -> int:
        """The number of tokens that the model wrote in the episode."""
        return sum(len(exchange.reply.ids or ()) for exchange in self.episode.exchanges)

    def samples(self, weight: float = 1.0, version: int | None = None) -> Iterator[Sample]:
        """Yield a sample for each segment. `version` is that of the weights being updated."""
        episode, name = self.episode, self.episode.start.id
        if any(e.reply.logprobs is None for e in episode.exchanges):
            raise UserError(
                f"{name} has a reply with no log-probabilities: samples need every reply to be "
                "the policy's own, from policy.backend=local or vllm"
            )
        # A fork begins with its parent's replies, which are not trained on again.
        parent_calls = episode.fork.calls if episode.fork else 0
        inherited = {exchange.reply for exchange in episode.exchanges[:parent_calls]}
        for segment in segments(episode):
            length = len(segment.ids)
            mask, logprobs, on_policy = [0] * length, [0.0] * length, [False] * length
            for exchange, span in segment.replies:
                if (reply := exchange.reply) not in inherited:
                    mask[span] = [1] * (span.stop - span.start)
                    logprobs[span] = reply.logprobs or ()
                    on_policy[span] = [each == version for each in reply.versions or ()]
            flags = None if version is None else on_policy
            if any(mask):
                yield Sample(
                    segment.ids, mask, logprobs, self.advantage, weight, flags, name, self.reward
                )


def score(
    group: Sequence[Episode], rewards: Sequence[float | None], settings: GrpoConfig
) -> Iterator[Scored]:
    """Yield the group's episodes that are trained on. Errors and masked episodes are left out."""
    for episode, reward, advantage in zip(
        group, rewards, advantages(rewards, settings), strict=True
    ):
        if reward is not None and advantage is not None and not is_masked(episode.reason, settings):
            yield Scored(episode, reward, advantage)


def load_loss(settings: GrpoConfig) -> Loss:
    """Return the loss that `grpo.loss` names."""
    return LOSSES.get(settings.loss) or plugins.function(settings.loss, "grpo.loss", "tokens")


def make_batch(
    scored: Sequence[Scored], version: int, settings: GrpoConfig, loss: Loss, temperature: float
) -> Batch:
    """Return the batch of one update. `version` is that of the learner's present weights."""
    scored = [each for each in scored if each.tokens]
    tokens, samples = sum(each.tokens for each in scored), list[Sample]()
    per_episode = getattr(loss, "per_episode", False)
    for each in scored:
        weight = tokens / (len(scored) * each.tokens) if per_episode else 1.0
        if each.advantage or settings.kl or not getattr(loss, "needs_advantage", False):
            samples += each.samples(weight, version)
    # The gap between sampler and learner is measured on on-policy tokens, so include some.
    if not any(map(is_on_policy, samples)):
        unweighted = (sample for each in scored for sample in each.samples(0.0, version))
        samples += islice(filter(is_on_policy, unweighted), 1)
    return Batch(samples, max(1, tokens), settings.learning_rate, temperature, settings.kl, loss)


def is_on_policy(sample: Sample) -> bool:
    """Return whether the weights that are being updated sampled any of its tokens."""
    return any(sample.on_policy or ())
