"""Signs that a GRPO run is broken, or is losing what it was meant to learn."""

from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean

from autocompact.config import GrpoConfig
from autocompact.errors import Stopped
from autocompact.rl.metrics import Metrics

_STEPS = 5  # Over which the compaction rate is smoothed.
_DRIFT_STEPS = 2  # A drift can take only a few updates, so less is smoothed.
# For each metric: the rise over its lowest that is an alarm, the level that is one, and the words.
_DRIFTS = {
    "unfinished": (0.25, 0.9, "THE POLICY DOES NOT SUBMIT: {now:.0%} of episodes end at a limit"),
    "malformed": (0.1, 0.25, "THE POLICY'S CALLS ARE MALFORMED at {now:.0%} of its steps"),
}
_FEWEST_EPISODES = 32  # Below so many, an error rate says little.


def check_gap(gap: float | None, config: GrpoConfig) -> None:
    if gap is not None and not gap <= config.max_gap:
        raise Stopped(
            f"the sampler's and the learner's log-probabilities differ by {gap:.3g}, above "
            f"grpo.max_gap={config.max_gap:g}, so they do not run one model. This update is not "
            "kept; `autocompact doctor` repeats the comparison"
        )


class ErrorRate:
    """Over the latest batch's worth of episodes, since errors rarely strike at random."""

    def __init__(self, config: GrpoConfig) -> None:
        self._most = config.max_error_rate
        self._size = max(_FEWEST_EPISODES, config.batch_size * config.group_size)
        self._failed: deque[bool] = deque(maxlen=self._size)

    def add(self, failed: bool) -> None:
        self._failed.append(failed)

    @property
    def is_too_high(self) -> bool:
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
    """Forced compactions do not count: the policy cannot unlearn them."""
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
