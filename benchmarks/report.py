"""A report over 3,000 synthetic episodes: its time, its memory, and how soon the page opens.

There is no peer, so `peer` is the limit that we set ourselves. Lengths follow recorded runs of
SWE-bench agents (20 to 110 turns, 15k to 85k tokens), and text is the standard library's source.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autocompact.config import Config, PricesConfig
from autocompact.episode import (
    FORMAT_VERSION,
    Call,
    Compaction,
    Grade,
    Message,
    Purpose,
    Start,
    Step,
    Stop,
    ToolCall,
    Trigger,
    Usage,
    View,
)
from autocompact.records.folder import episode_id, journal_path, record_manifest
from autocompact.records.journal import Journal
from benchmarks import Line, line
from testkit.browser import chromium, open_page

TASKS, REPEATS, ARMS = 500, 3, {"full_history": None, "threshold": 16384}
LIMITS = {"build_seconds": 60, "build_megabytes": 2000, "open_seconds": 2, "episode_seconds": 2}
CASES = [*LIMITS]
_CHARACTERS_PER_TOKEN = 4


def measure(cases: Sequence[str]) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        tokens = make_run(run := Path(folder))
        size = sum(path.stat().st_size for path in run.rglob("*.jsonl"))
        print(f"{tokens:,.0f} tokens an episode, {size >> 20} MiB of journals", file=sys.stderr)
        found = _build(run) | _open(run / "report.html")
        yield from (line(case, found[case], LIMITS[case]) for case in cases)


def _build(run: Path) -> dict[str, float]:
    return dict(zip(("build_seconds", "build_megabytes"), command("report", run), strict=True))


def command(*words: object) -> tuple[float, float]:
    """Its seconds, and its peak memory in MiB."""
    began, whole = time.monotonic(), [sys.executable, "-m", "autocompact", *map(str, words)]
    _, status, usage = os.wait4(subprocess.Popen(whole, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.monotonic() - began, usage.ru_maxrss / 1024


def _open(path: Path) -> dict[str, float]:
    """Until all plots are drawn and the list is filled; then until an episode is shown."""
    with chromium() as browser:
        began = time.monotonic()
        page = open_page(browser, path)
        page.wait_for_selector("#list a")
        opened = time.monotonic()
        page.locator("#list a").first.click()
        page.wait_for_selector("article svg")
        assert page.faults == []
        return {"open_seconds": opened - began, "episode_seconds": time.monotonic() - opened}


def make_run(run: Path, tasks: int = TASKS) -> float:
    """Gives the mean number of tokens in an episode."""
    config = Config(out=str(run), repeats=REPEATS, prices=PricesConfig(input=1, output=5))
    record_manifest(run, config, {arm: {"job": "evaluate"} for arm in ARMS})
    names = [
        (arm, f"task-{n}", repeat)
        for arm in ARMS
        for n in range(tasks)
        for repeat in range(REPEATS)
    ]
    writer = Writer()
    for arm, task, repeat in names:
        start = Start(FORMAT_VERSION, episode_id(arm, task, repeat), task, arm, repeat, 0, [])
        writer.write(Journal(journal_path(run, start.id), start), ARMS[arm])
    return writer.tokens / len(names)


class Writer:
    def __init__(self, turns: tuple[int, int, int] = (20, 110, 25)) -> None:
        self._turns = turns  # The fewest, the most and the commonest.
        sources = sorted(Path(os.__file__).parent.glob("*.py"))
        self._text = "".join(path.read_text(errors="replace") for path in sources)
        self._draw, self.tokens = random.Random(0), 0
        self._ids = [self._draw.randrange(150_000) for _ in range(100_000)]
        self._logprobs = [-self._draw.expovariate(4) for _ in range(4096)]

    def write(self, journal: Journal, threshold: int | None) -> None:
        draw, opening = self._draw, [self._say("system", 600), self._say("user", 900)]
        context, size, patch = opening, 1500, b"diff --git a/x.py b/x.py\n--- a/x.py\n+++ b/x.py\n"
        added = size
        for turn in range(turns := round(draw.triangular(*self._turns))):
            if threshold and size > threshold:
                summary = self._call(journal, context, "summary", size, added, 500)
                context = [*opening, *context[-4:], Message("user", "compressor", summary.content)]
                after = sum(len(message.content) for message in context) // _CHARACTERS_PER_TOKEN
                journal.commit(
                    View(journal.refer(context)), Compaction("forced", True, size, after)
                )
                size = added = after
            written, read = draw.randint(50, 450), min(4096, round(draw.expovariate(1 / 700)))
            reply = self._call(journal, context, "action", size, added, written)
            context, size, added = (
                [*context, reply, self._say("tool", read)],
                size + written + read,
                read,
            )
            edits = turn > turns / 2 and draw.random() < 0.2
            patch += b"@@ -1 +1 @@\n+" + self._words(60).encode() + b"\n" if edits else b""
            journal.commit(View(journal.refer(context)), Step(1, patch=patch if edits else None))
        solved = draw.random() < 0.4
        journal.commit(Stop("submitted"), Grade(solved, self._words(2000), solved))

    def _call(
        self,
        journal: Journal,
        context: list[Message],
        purpose: Purpose,
        size: int,
        added: int,
        n: int,
    ) -> Message:
        calls = (ToolCall("bash", {"command": self._words(40)}),) if purpose == "action" else ()
        sampled = self._ids[:n], self._logprobs[:n], [0] * n
        reply = Message("assistant", "policy", self._words(n - 40), calls, None, None, *sampled)
        places = journal.refer(context), journal.store(reply)
        trigger: Trigger | None = "forced" if purpose == "summary" else None
        prompt = added < size, self._ids[:added]
        journal.commit(Call(purpose, *places, "stop", Usage(size, n), 5, trigger, *prompt))
        return reply

    def _say(self, role: Any, tokens: int) -> Message:
        return Message(role, "tool" if role == "tool" else "harness", self._words(tokens))

    def _words(self, tokens: int) -> str:
        self.tokens += tokens
        start = self._draw.randrange(len(self._text) - 20_000)
        return self._text[start : start + tokens * _CHARACTERS_PER_TOKEN]
