"""Episodes that GRPO does not train on. A bias against long ones would show here."""

from pathlib import Path

from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.files import append_line, drop_cut_line
from autocompact.runner.folder import discarded_path, journal_path


class Discards:
    def __init__(self, run: Path) -> None:
        self._run, self._path = run, run / "discards.jsonl"
        self.count = 0
        drop_cut_line(self._path)

    def log(self, episode: Episode, reason: str, step: int) -> None:
        self.count += 1
        line = {"format": FORMAT_VERSION, "episode": episode.start.id, "reason": reason}
        line |= {"step": step, "steps": episode.steps, "tokens": episode.output_tokens}
        append_line(self._path, line | {"compactions": len(episode.compactions)})

    def set_aside(self, episode: Episode, step: int) -> None:
        """Its weights were lost, so it is sampled again."""
        self.log(episode, "lost_weights", step)
        (aside := discarded_path(self._run, episode.start.id)).parent.mkdir(exist_ok=True)
        journal_path(self._run, episode.start.id).rename(aside)
