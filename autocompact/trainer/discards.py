"""The log of episodes that GRPO does not train on, in which a bias against long ones would show."""

import re
from collections.abc import Collection
from pathlib import Path

from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.records.folder import (
    HELD_OUT,
    TRAINING,
    discarded_path,
    journal_path,
    journal_paths,
)
from autocompact.records.journal import read_episode
from autocompact.rl.metrics import versions
from autocompact.utils.files import append_line, drop_cut_line


class Discards:
    """Writes `discards.jsonl`, and counts the discarded episodes for a step's metrics."""

    def __init__(self, run: Path) -> None:
        self._run, self._path = run, run / "discards.jsonl"
        self.count = 0
        drop_cut_line(self._path)

    def log(self, episode: Episode, reason: str, step: int) -> None:
        """Record that an episode is not trained on, with the reason and the episode's length."""
        self.count += 1
        line = {"format": FORMAT_VERSION, "episode": episode.start.id, "reason": reason}
        line |= {"step": step, "steps": episode.steps, "tokens": episode.output_tokens}
        append_line(self._path, line | {"compactions": len(episode.compactions)})

    def set_aside_lost_work(self, step: int, first_new: int, pending: Collection[int]) -> None:
        """Move away the episodes whose weights were lost in a kill, so that they are sampled again.

        The run resumes from `step`. Groups below `first_new` that are not pending are done with.
        """
        for path in journal_paths(self._run):
            arm = path.parent.name
            if not re.fullmatch(rf"{TRAINING}/\d+\.\d+|{HELD_OUT}\d+/.*", f"{arm}/{path.stem}"):
                continue  # It is a copy that the user made.
            if arm == TRAINING:
                number = int(path.name.partition(".")[0])
                if not (is_wanted := number in pending) and number < first_new:
                    continue
            elif is_wanted := int(arm.removeprefix(HELD_OUT)) <= step:
                continue
            episode = read_episode(path)
            if episode and not (is_wanted and max(versions(episode), default=0) <= step):
                self.log(episode, "lost_weights", step)
                (aside := discarded_path(self._run, episode.start.id)).parent.mkdir(exist_ok=True)
                journal_path(self._run, episode.start.id).rename(aside)
