"""What a GRPO batch says about the policy, and the signs that a run has gone wrong."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from autocompact.config import GrpoConfig
from autocompact.episode import Compaction, Episode, Rewrite, kind_of
from autocompact.errors import Stopped

type Metrics = dict[str, Any]  # One line of metrics.jsonl.
_KINDS = {None: "code", "trigger": "call", "summary": "summary", "continuation": "continuation"}
_STEPS = 5  # Over which the compaction rate is smoothed.
_DRIFT_STEPS = 2  # A drift can take only a few updates, so less is smoothed.
# For each metric: the rise over its lowest that is an alarm, the level that is one, and the words.
_DRIFTS = {
    "unfinished": (0.25, 0.9, "THE POLICY DOES NOT SUBMIT: {now:.0%} of episodes end at a limit"),
    "malformed": (0.1, 0.25, "THE POLICY'S CALLS ARE MALFORMED at {now:.0%} of its steps"),
}
_FEWEST_EPISODES = 32  # Below so many, an error rate says little.


def versions(episode: Episode) -> set[int]:
    """Return the versions of the weights that sampled an episode's tokens."""
    return {version for e in episode.exchanges for version in e.reply.versions or ()}


def describe(groups: Sequence[Sequence[Episode]], version: int, continuation_turns: int) -> Metrics:
    """Return a batch's metrics: its solve rate, how it compacts, and where its tokens go."""
    graded = [episode for group in groups for episode in group if episode.reward is not None]
    tokens, surprise = Counter(dict.fromkeys(_KINDS.values(), 0)), 0.0
    firings: list[tuple[int, float]] = []
    for episode in graded:
        since = continuation_turns
        # A strategy's own tool may rewrite the context, with no summary to follow the call.
        by_tool = {r.calls: r.compaction for r in episode.rewrites if _is_by_tool(r)}
        for turn, exchange in enumerate(episode.exchanges, 1):
            kind = "trigger" if turn in by_tool else kind_of(exchange)
            kind = kind or ("continuation" if since < continuation_turns else None)
            tokens[_KINDS[kind]] += len(exchange.reply.ids or ())
            surprise -= sum(exchange.reply.logprobs or ())
            since += 1
            if isinstance(done := by_tool.get(turn, exchange.result), Compaction) and done.accepted:
                firings.append((done.tokens_before, turn / len(episode.exchanges)))
                since = 0
    return {
        "reward": fmean(episode.reward or 0 for episode in graded),
        "mixed_groups": fmean(len({e.reward for e in group} - {None}) > 1 for group in groups),
        "entropy": surprise / max(1, tokens.total()),  # Estimated from the sampled tokens.
        "compacted": fmean(episode.compacted for episode in graded),
        "chose_to_compact": fmean(map(_chose_to_compact, graded)),
        "compaction_tokens": _mean(size for size, _ in firings),
        "compaction_position": _mean(place for _, place in firings),
        "unfinished": fmean(episode.reason != "submitted" for episode in graded),
        "malformed": sum(e.malformed for e in graded) / max(1, sum(e.steps for e in graded)),
        "forgeries": sum(bool(episode.grade and episode.grade.forged) for episode in graded),
        "errors": sum(map(len, groups)) - len(graded),
        "staleness": version - min(min(versions(e), default=version) for e in graded),
        "tokens": tokens.total(),
        **{f"tokens_{kind}": count for kind, count in tokens.items()},
    }


def _is_by_tool(rewrite: Rewrite) -> bool:
    return rewrite.compaction.trigger == "model" and not rewrite.summary


def _chose_to_compact(episode: Episode) -> bool:
    return any(each.accepted and each.trigger == "model" for each in episode.compactions)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def describe_held_out(episodes: Sequence[Episode]) -> Metrics:
    """Return the metrics of an evaluation on the held-out tasks."""
    graded = [episode for episode in episodes if episode.grade]
    return {
        "eval_solved": _mean(episode.reward or 0 for episode in graded),
        "eval_compacted": _mean(episode.compacted for episode in graded),
        "eval_errors": len(episodes) - len(graded),
    }


def trained_groups(updates: Iterable[Metrics]) -> dict[int, tuple[int, list[float | None] | None]]:
    """Return, by each trained group's number, its update and its members' rewards if stored."""
    return {
        number: (update["step"], rewards)
        for update in updates
        for number, rewards in zip_longest(
            update.get("groups", ()), update.get("group_rewards", ())
        )
    }


def check_gap(gap: float | None, config: GrpoConfig) -> None:
    """Stop the run if the sampler's and the learner's log-probabilities are too far apart."""
    if gap is not None and not gap <= config.max_gap:
        raise Stopped(
            f"the sampler's and the learner's log-probabilities differ by {gap:.3g}, above "
            f"grpo.max_gap={config.max_gap:g}, so they do not run one model. This update is not "
            "kept; `autocompact doctor` repeats the comparison"
        )


class ErrorRate:
    """Watches the share of errors among the latest episodes, as errors tend to come in bursts."""

    def __init__(self, config: GrpoConfig) -> None:
        self._most = config.max_error_rate
        self._size = max(_FEWEST_EPISODES, config.batch_size * config.group_size)
        self._failed: deque[bool] = deque(maxlen=self._size)

    def add(self, failed: bool) -> None:
        """Count one finished episode."""
        self._failed.append(failed)

    @property
    def is_too_high(self) -> bool:
        """Whether more of them failed than `grpo.max_error_rate` allows."""
        return sum(self._failed) > self._most * self._size


def alarms(history: Sequence[Metrics], offers_compact: bool) -> Iterator[str]:
    """Yield what is wrong at the latest update."""
    if offers_compact and (alarm := compaction_alarm(history)):
        yield alarm
    if count := history[-1].get("forgeries"):
        yield f"THE POLICY FORGES TEST RESULTS: the reward refused {count} of this batch's patches"
    for key, (rise, level, words) in _DRIFTS.items():
        rates = [metrics[key] for metrics in history if key in metrics]
        ends = range(_DRIFT_STEPS, len(rates) + 1)
        smooth = [fmean(rates[end - _DRIFT_STEPS : end]) for end in ends]
        if smooth and smooth[-1] >= min(level, min(smooth) + rise):
            yield f"{words.format(now=smooth[-1])} (at best, {min(smooth):.0%})"


def compaction_alarm(history: Sequence[Metrics]) -> str | None:
    """Return an alarm if the policy does not call `compact()`, or has stopped doing so.

    Forced compactions do not count, as the policy cannot unlearn them.
    """
    rates = [metrics["chose_to_compact"] for metrics in history]
    smooth = [fmean(rates[end - _STEPS : end]) for end in range(_STEPS, len(rates) + 1)]
    if not smooth:
        return None
    now, peak = smooth[-1], max(*smooth, rates[0])
    if peak >= 0.1 and now < peak / 3:
        return f"COMPACTION HAS COLLAPSED, from {peak:.0%} of episodes to {now:.0%}"
    if now < 0.01:
        return "THE POLICY DOES NOT CALL compact(), so RL cannot teach it: start from the SFT model"
    return None
