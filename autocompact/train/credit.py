"""Fork credit: a choice to go on is judged against a branch that compacts in its place."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from autocompact.agent.window import calls_compact
from autocompact.episode import Episode, Message
from autocompact.forks import choices
from autocompact.hashing import derive_seed, digest
from autocompact.runner.folder import journal_path
from autocompact.runner.runner import Attempt, Origin

ARM = "forks"
_SPREAD = 0.5  # Of an evenly mixed group's rewards, so that credit is on the advantages' scale.


def drawn(episode: Episode, rate: float) -> Iterator[int]:
    """The calls that get fork credit. The draw must not depend on what the agent went on to do."""
    for calls, _ in choices(episode):
        if random.Random(derive_seed(episode.start.seed, "fork", calls)).random() < rate:
            yield calls


def branches(run: Path, attempt: Attempt, episode: Episode, rate: float) -> Iterator[Attempt]:
    for calls in drawn(episode, rate) if episode.grade else ():
        if not calls_compact(episode.exchanges[calls].reply):
            # A kill may have the episode sampled anew, and its old branches must not pass for new.
            past = digest([exchange.reply.ids for exchange in episode.exchanges[:calls]])[:8]
            origin = Origin(journal_path(run, attempt.id), calls, compact=True)
            seed = derive_seed(attempt.seed, "branch", calls)
            name = f"{attempt.name}.{calls}-{past}"
            yield Attempt(ARM, name, attempt.task, attempt.member, seed, origin)


def credits(
    episode: Episode,
    forks: Sequence[Episode],
    rate: float,
    reward: Callable[[Episode], float | None],
) -> dict[Message, float]:
    """What takes the place of the episode's advantage, for some of its replies."""
    others = {
        f.fork.calls: reward(f) for f in forks if f.fork and f.fork.parent == episode.start.id
    }
    own, found = reward(episode), {}
    for calls in drawn(episode, rate):
        reply, other = episode.exchanges[calls].reply, others.get(calls)
        if calls_compact(reply):  # The choice's whole gradient comes from those that went on.
            found[reply] = 0.0
        elif own is not None and other is not None:
            found[reply] = (own - other) / _SPREAD
    return found
