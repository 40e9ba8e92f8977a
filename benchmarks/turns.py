"""The harness's time for one turn, against rendering and tokenizing the whole chat.

Ours is the whole loop with its journal on disk. The sampler and the sandbox answer at once, with
the standard library's source in the lengths of the recorded turns.
"""

import asyncio
import os
import random
import tempfile
import time
from itertools import cycle, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from autocompact.agent.scaffold import Scaffold, tool_schemas
from autocompact.config import Config, ContextConfig, HelperConfig, LimitsConfig
from autocompact.environments.workspace import Workspace
from autocompact.episode import FORMAT_VERSION, Message, Start, ToolCall
from autocompact.models.helper import Helper
from autocompact.models.tokens import Generation, Request, TokenPolicy
from autocompact.records.journal import Journal
from autocompact.sandbox.base import Result
from autocompact.tasks.task import InlineFiles, Task
from benchmarks import Line, line
from benchmarks.recorded import recorded
from testkit.vocabulary import qwen_format

LENGTHS = {"turn_16k": 16_000, "turn_200k": 200_000}
_TIMED_TURNS, _ROUNDS, _CHARACTERS_PER_TOKEN = 8, 10, 4


class _World:
    """The sampler and the sandbox. The same turns are timed, whatever comes before them."""

    def __init__(self, chat: Any, length: int, seed: int) -> None:
        sources = sorted(Path(os.__file__).parent.glob("*.py"))[:40]
        text, draw = "".join(path.read_text() for path in sources), random.Random(seed)

        def words(tokens: int) -> str:
            start = draw.randrange(len(text) - 20_000)
            return text[start : start + min(tokens, 3000) * _CHARACTERS_PER_TOKEN]

        def turn(written: int, read: int) -> tuple[list[int], Result]:
            call = ToolCall("bash", {"command": "python check.py"})
            reply = Message("assistant", "policy", words(written), (call,))
            return chat.reply(reply), Result(words(read).encode(), 0)

        sizes = [pair for run in recorded() for pair in zip(run.written, run.read, strict=True)]
        self._turns = cycle([turn(*pair) for pair in draw.sample(sizes, 200)])
        self._timed = [turn(*pair) for pair in draw.sample(sizes, _TIMED_TURNS)]
        self._submit = chat.reply(Message("assistant", "policy", "", (ToolCall("submit"),)))
        self._start = length - sum(map(sum, sizes)) * _TIMED_TURNS // len(sizes) // 2
        self.times: list[float] = []

    async def sample(self, request: Request) -> Generation:
        if len(request.prompt) < self._start:
            ids, self._result = next(self._turns)
        else:
            self.times.append(time.perf_counter())
            ids, self._result = self._timed.pop() if self._timed else (self._submit, Result(b"", 0))
        return Generation(ids, [-0.5] * len(ids))

    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
        return self._result if command == "python check.py" else Result(b"", 0)

    async def close(self) -> None:
        pass


def measure(case: str) -> Line:
    chat, ours, theirs = qwen_format(), [], []
    context = ContextConfig(window=262_144, reply_tokens=16_384)
    config = Config(context=context, limits=LimitsConfig(steps=10_000))
    for seed in range(_ROUNDS):
        world, tools = _World(chat, LENGTHS[case], seed), tool_schemas(compact=True)
        policy = TokenPolicy(chat, world, config.policy)
        with tempfile.TemporaryDirectory() as folder:
            start = Start(FORMAT_VERSION, "arm/task.0", "task", "arm", 0, 0, tools)
            journal, helper = Journal(Path(folder, "j"), start), Helper(policy, HelperConfig(), "")
            task = Task("task", "Fix it.", InlineFiles({}))
            asyncio.run(Scaffold(config).play(journal, task, Workspace(world), policy, helper))
        ours += [later - earlier for earlier, later in pairwise(world.times)]
        for exchange in journal.episode.exchanges[-_TIMED_TURNS::4]:
            messages = [m.as_chat() for m in journal.episode.resolve(exchange.call.context)]
            began = time.perf_counter()
            whole = chat.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
            theirs.append(time.perf_counter() - began)
            if len(whole["input_ids"]) != exchange.call.usage.input:
                raise RuntimeError(f"the two sides of `{case}` disagree")
    return line(case, fmean(ours), fmean(theirs))
