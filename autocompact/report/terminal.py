"""Formats a run or an episode as text for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from autocompact.episode import Compaction, Episode, Message, spelled
from autocompact.report.findings import findings, headlines, named
from autocompact.report.html import Report
from autocompact.report.results import Results
from autocompact.report.tables import Summary, arms_table
from autocompact.utils.files import harmless


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows)


def arms_summary(arms: Mapping[str, Summary]) -> str:
    """Return the table of arms, and under it the tasks and episodes that need a look."""
    lists = (f"{heading}: {', '.join(names)}" for heading, names in named(arms).items())
    return "\n".join([table(arms_table(arms)), *lists])


def episode_list(results: Results) -> str:
    """Return a table with one row for each episode of a run."""
    episodes = (episode for arm in results.measured.values() for episode in arm.episodes)
    rows = [
        [
            e.id,
            results.state(e),
            e.reason.replace("unfinished", "-"),
            str(e.steps),
            str(len(e.firings)),
        ]
        for e in episodes
    ]
    return table([["episode", "outcome", "ended by", "steps", "compactions"], *rows])


def transcript(episode: Episode, first_turn: int = 1) -> str:
    """Return an episode's messages from `first_turn` on, with its patch and its grade."""
    return harmless("\n\n".join(_parts(episode, first_turn)))


def _parts(episode: Episode, first_turn: int) -> Iterator[str]:
    notes: dict[Message, list[str]] = {}
    for exchange in episode.exchanges:
        if exchange.review and exchange.review.correction is not None:
            note = f"[discarded by the judge: {exchange.review.reason}]"
            notes[episode.messages[exchange.call.reply]] = [note]
        if exchange.review and exchange.review.off_track:
            notes[exchange.reply] = [f"[off track: {exchange.review.reason}]"]
        if isinstance(done := exchange.result, Compaction):
            change = f"{done.tokens_before} to {done.tokens_after} tokens"
            notes[exchange.reply] = [
                f"[{done.trigger} compaction: {change if done.accepted else 'rejected'}]"
            ]
    for rewrite in episode.rewrites:
        if not rewrite.summary:
            done = rewrite.compaction
            note = f"[history rewritten: {done.tokens_before} to {done.tokens_after} tokens]"
            notes.setdefault(rewrite.before[-1], []).append(note)
    turns = {e.reply: f", turn {number}" for number, e in enumerate(episode.exchanges, 1)}
    skipped = episode.exchanges[: first_turn - 1]
    for message in episode.messages[skipped[-1].call.reply + 1 if skipped else 0 :]:
        lines = [f"== {message.role} ({message.author}){turns.get(message, '')}", spelled(message)]
        yield "\n".join(filter(None, lines + notes.get(message, [])))
    yield f"== patch\n{episode.patch.decode(errors='replace')}"
    if episode.left_out and not episode.is_unreadable:
        yield "\n".join(["== bulky files that the patch leaves out", *episode.left_out])
    if episode.grade:
        yield f"== tests\n{episode.grade.output}"
        if episode.grade.ignored:
            yield "\n".join(["== changes that the reward leaves out", *episode.grade.ignored])
        if episode.grade.reason:
            yield f"== why the reward is 0\n{episode.grade.reason}"
        yield f"== official verdict: {'resolved' if episode.grade.official else 'unresolved'}"
    yield from (f"== infrastructure error\n{cause}" for cause in episode.failures)
    outcome = episode.outcome if episode.grade or episode.failure else "no grade yet"
    yield f"== {outcome} ({episode.reason or 'unfinished'})"


def conclusion(report: Report) -> str:
    """Return the table of the report's first run, and what the report finds."""
    results = report.runs[0]
    lines = [arms_summary(results.arms)] if results.arms else []
    return "\n".join([*lines, *findings(report.comparison), *headlines(results)])
