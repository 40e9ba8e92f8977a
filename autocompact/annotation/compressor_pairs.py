"""What a compressor read and wrote, as SFT examples for a smaller one."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from autocompact.episode import Episode
from autocompact.records.examples import IN_RUN, Example, Turn
from autocompact.utils.results import results_folder


def write_pairs(run: Path, episodes: Iterable[Episode]) -> int:
    """Write an example for each compression in a solved episode, and return their number.

    Only a solved episode shows that its compressions kept enough.
    """
    count, path = 0, run / IN_RUN
    with results_folder(path.parent) as folder, (folder / path.name).open("wb") as file:
        for pair in (pair for e in episodes if e.outcome == "resolved" for pair in _pairs(e)):
            file.write(msgspec.json.encode(pair) + b"\n")
            count += 1
    return count


def _pairs(episode: Episode) -> Iterator[Example]:
    """Yield an example for each compressor reply that is whole, and that the agent was shown."""
    contexts = (rewrite.after for rewrite in episode.rewrites)
    shown = {m.content for context in contexts for m in context if m.author == "compressor"}
    for number, exchange in enumerate(episode.exchanges, 1):
        call, reply = exchange.call, exchange.reply
        text = reply.content.strip()
        is_whole = call.purpose == "compress" and text and not reply.problem
        if is_whole and any(text in content for content in shown):
            asked = [Turn(m.role, m.content) for m in episode.resolve(call.context)]
            messages = [*asked, Turn("assistant", text, loss=True)]
            name, task = f"{episode.start.id}#{number}", episode.start.task
            yield Example(id=name, task=task, outcome="resolved", messages=messages)
