"""Stores the episodes for the page's episode browser."""

import base64
import gzip
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from autocompact.analysis.figures import Figures
from autocompact.config import ConversationConfig
from autocompact.episode import Episode
from autocompact.records.folder import TRAINING, journal_paths
from autocompact.report.episode_view import episode_view
from autocompact.report.results import Results
from autocompact.rl.metrics import trained_groups
from autocompact.rl.rewards import advantages, is_masked
from autocompact.utils.files import write_atomically

INLINE_BYTES = 24 << 20  # The most compressed episode data that goes into the page itself.
MOST_IN_AN_ARM = 10_000  # The last episodes by name are shown. In training they are the newest.
_KEY_DIGITS = 20


class EpisodeStore:
    """Keeps compressed episodes inside the page, or in files beside it once they are too large.

    A file is named by a hash of its content, so that an older page never shows the wrong episode.
    """

    def __init__(self, page: Path) -> None:
        self.folder = page.with_suffix(".episodes")
        self.inline: dict[str, str] = {}
        self._size = 0
        self._keys: dict[tuple[Path, str], str] = {}
        self._shown: dict[tuple[Path, str], set[str]] = {}

    @property
    def is_beside(self) -> bool:
        """Whether the episodes are too large for the page, and go into files beside it."""
        return self._size > INLINE_BYTES

    def add(self, run: Path, episode: Episode, config: ConversationConfig) -> None:
        """Compress and store an episode, unless its arm has too many later ones."""
        arm, name = episode.start.id.split("/")
        if (run, arm) not in self._shown:
            self._shown[run, arm] = {p.stem for p in journal_paths(run, arm)[-MOST_IN_AN_ARM:]}
        if name not in self._shown[run, arm]:
            return
        packed = gzip.compress(msgspec.json.encode(episode_view(episode, config)), 1, mtime=0)
        key = self._keys[run, episode.start.id] = hashlib.sha256(packed).hexdigest()[:_KEY_DIGITS]
        self.inline[key] = base64.b64encode(packed).decode()
        self._size += len(self.inline[key])
        while self.is_beside and self.inline:
            key, text = self.inline.popitem()
            self.folder.mkdir(exist_ok=True)
            if not (path := self.folder / f"{key}.js").exists():
                write_atomically(path, f'receiveEpisode("{key}","{text}")'.encode(), sync=False)

    def remove_unused(self) -> None:
        """Delete the episode files that an earlier report wrote and this one does not use."""
        used = set(self._keys.values()) if self.is_beside else set()
        for path in self.folder.glob("[0-9a-f]" * _KEY_DIGITS + ".js"):
            if path.stem not in used:
                path.unlink()

    def index(self, results: Results, labels: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        """Yield the browser's table row for each stored episode. `labels` names the arms."""
        trained = _trained(results)
        for name, arm in results.measured.items():
            for episode in arm.episodes:
                if key := self._keys.get((results.folder, episode.id)):
                    place = f"{labels[name]}/{episode.id.partition('/')[2]}"
                    yield {
                        "id": place,
                        "key": key,
                        "arm": labels[name],
                        **_row(episode, results.state(episode)),
                    } | (trained.get(episode.id, {}))


def _row(episode: Figures, state: str) -> dict[str, Any]:
    verdict = "solved" if episode.official else "unsolved"
    return {
        "task": episode.task,
        "member": episode.member,
        "verdict": state if episode.outcome == "error" else verdict,
        "reward": state,
        "reason": episode.reason,
        "steps": episode.steps,
        "compactions": len(episode.firings),
        "triggers": sorted({firing.trigger for firing in episode.firings}),
        "peak": episode.peak_tokens,
        "usd": episode.cost_usd,
    }


def _trained(results: Results) -> dict[str, dict[str, float]]:
    """Return the update and the advantage of each episode that GRPO has trained on."""
    updates, settings, found = trained_groups(results.metrics), results.config.grpo, {}
    groups = defaultdict(list)
    for episode in results.measured[TRAINING].episodes if updates else ():
        groups[int(episode.id.partition("/")[2].partition(".")[0])].append(episode)
    for number in groups.keys() & updates.keys():
        group, (step, stored) = groups[number], updates[number]
        # Release 0.1 stored no rewards. It had only the outcome and the cost.
        rewards = stored or [
            None
            if e.outcome == "error"
            else (e.outcome == "resolved") - settings.cost_weight * e.cost_usd
            for e in sorted(group, key=lambda e: e.member)
        ]
        given = advantages(rewards, settings)
        for episode in group:
            advantage = given[episode.member] if episode.member < len(given) else None
            if advantage is not None and not is_masked(episode.reason, settings):
                found[episode.id] = {"update": step, "advantage": advantage}
    return found
