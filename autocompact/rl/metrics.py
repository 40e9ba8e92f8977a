"""What a GRPO batch says about the policy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from autocompact.episode import Compaction, Episode, kind_of

type Metrics = dict[str, Any]  # One line of metrics.jsonl.
_KINDS = {None: "code", "trigger": "call", "summary": "summary", "continuation": "continuation"}


def versions(episode: Episode) -> set[int]:
    return {version for e in episode.exchanges for version in e.reply.versions or ()}


def describe(groups: Sequence[Sequence[Episode]], version: int, continuation_turns: int) -> Metrics:
    graded = [episode for group in groups for episode in group if episode.reward is not None]
    tokens, surprise = Counter(dict.fromkeys(_KINDS.values(), 0)), 0.0
    firings: list[tuple[int, float]] = []
    for episode in graded:
        since = continuation_turns
        for turn, exchange in enumerate(episode.exchanges, 1):
            kind = kind_of(exchange) or ("continuation" if since < continuation_turns else None)
            tokens[_KINDS[kind]] += len(exchange.reply.ids or ())
            surprise -= sum(exchange.reply.logprobs or ())
            since += 1
            if isinstance(done := exchange.result, Compaction) and done.accepted:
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
