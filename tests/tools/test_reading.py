"""The work tree is not looked at after a command that only reads. No change may be lost by it."""

import random

import pytest
from hypothesis import given, settings, strategies as st
from support import SUBMIT, TASK, bash, play, sandboxes

from autocompact.environments.workspace import Workspace
from autocompact.tools.reading import only_reads

READS = [
    "cat calc.py",
    "cd /testbed && grep -rn 'a > b' *.py 2>/dev/null | head -n 20",
    "sed -n '1,2p;/def/,+3p' calc.py; ls -la\nwc -l calc.py 2>&1",
    'find . -type f -name "*.py" -not -path "./build/*"',
    "git log --oneline -3 || true",
]
WRITES = [
    "cat calc.py > x",
    "cat calc.py 2>x",
    "ls 2>/dev/nullx",
    "ls 2>&1x",
    "ls & touch x",
    "echo $(touch x)",
    'echo "$(touch x)"',
    'echo "`touch x`"',
    'echo "\\\\"; touch x; echo "\\\\"',
    "cat <(touch x)",
    "ls # '\ntouch x\n# '",
    "PATH=. cat calc.py",
    "sed -n 1p -i calc.py",
    "sed -n '1w x' calc.py",
    "sed -n '/[/]p;/w x/p' calc.py",
    "sed -n 1p *",
    "find . -delete",
    "find . -name x -exec rm {} +",
    "find . -fprint x",
    "git diff --output=x",
    "git grep -nOtouch add",
    "git checkout .",
    "cat calc.py | tee x",
    "cat calc.py | python",
]


@pytest.mark.parametrize("command", READS + WRITES)
def test_only_plain_reads_are_recognized(command):
    assert only_reads(command) == (command in READS)


@settings(max_examples=5)
@given(st.integers().map(random.Random))
async def test_what_is_recognized_changes_nothing_in_a_real_shell(draw):
    words = [word for command in READS + WRITES for word in command.split(" ")]
    commands = []
    while len(commands) < 60:
        parts = draw.choice(READS + WRITES).split(" ")
        parts[draw.randrange(len(parts))] += draw.choice(["", " "]) + draw.choice(words)
        commands += [" ".join(parts)] if only_reads(" ".join(parts)) else []
    async with sandboxes().open(TASK) as workspace:
        for command in commands:
            await workspace.sandbox.run(command, 5, 1000)
        assert await workspace.patch() == b"", commands


async def test_reads_skip_the_look_unless_a_background_job_may_write(tmp_path, qwen, monkeypatch):
    looks, patch = [], Workspace.patch
    monkeypatch.setattr(Workspace, "patch", lambda self: looks.append(1) or patch(self))
    await play(tmp_path / "a", qwen, [bash("touch a"), *[bash("cat calc.py")] * 9, SUBMIT])
    assert len(looks) < 6  # The first and the last, unless an ending process was still seen.
    job = bash("mkfifo /tmp/go; (exec 3>/tmp/go; echo late > late.py) &")
    replies = [job, bash("ls"), bash("cat /tmp/go")]
    episode, _ = await play(tmp_path / "b", qwen, replies, limits={"steps": 3})
    assert episode.reason == "step_limit" and b"+late" in episode.patch
