"""Whole annotation jobs: on real tasks, with a server of their own, and under kills."""

import json
import random
import secrets
import subprocess
import time
from collections import Counter
from itertools import pairwise

import pytest
from judge_server import REASON, JudgeServer, corrected, entries_of, messages_of, revised, ruling
from kills import whole_lines
from real_tasks import recorded_runs, replies
from support import (
    AUTOCOMPACT,
    Script,
    bash,
    chat_response,
    read_json,
    read_lines,
    shared,
    task_row,
    wait_until,
    write_rows,
)

from autocompact.cli import main
from autocompact.records.examples import read_examples
from autocompact.records.folder import read_episodes
from autocompact.trainer.sft_data import encode
from autocompact.utils import files
from testkit.tasks import local_task

pytestmark = pytest.mark.system

REAL = ["pallets__flask-5014", "sympy__sympy-21847", "sympy__sympy-23413"]
REAL += ["sphinx-doc__sphinx-8621", "django__django-14999"]
EARLY = "said only before the compaction"


def recorded_policy(name):
    """A recorded run, with two commands for the judge to reject, and a look for their traces."""
    recorded = list(replies(recorded_runs()[name]))
    trap, look = bash("touch rejected /tmp/rejected"), bash("ls -d rejected /tmp/rejected")
    return [
        bash(f"echo {EARLY}"),
        *recorded[:6],
        trap,
        "A vague summary.",
        trap,
        look,
        *recorded[6:],
    ]


def reject_traps(entries):
    proposal = entries[-1]
    if proposal["point"] == "summary":
        return revised(findings="The fault is located.", next_action="Look at the tree.")
    if "touch rejected" not in json.dumps(proposal):
        return ruling()
    return ruling("compact") if proposal["point"] == "trigger" else corrected(bash("git status -s"))


@pytest.mark.parametrize(
    ("api", "backend"),
    [("responses", "vllm"), pytest.param("chat", "chat", marks=pytest.mark.slow)],
)
def test_real_tasks_yield_every_kind_and_no_rejected_command_runs(
    tmp_path, serve, qwen, api, backend
):
    statements = {name: local_task(name).statement.strip()[:25] for name in REAL}
    queues, sent = {name: recorded_policy(name) for name in REAL}, []

    def propose(path, body):
        text = body["messages"][1]["content"] if backend == "chat" else qwen.decode(body["prompt"])
        [name] = [name for name in REAL if f"<issue>\n{statements[name]}" in text]
        sent.append(body)
        reply = queues[name].pop(0)
        if backend == "chat":
            return 200, chat_response(content=reply) if isinstance(reply, str) else chat_response(
                reply
            )
        ids = Script(qwen, []).ids(reply)
        return 200, {
            "choices": [{"token_ids": ids, "logprobs": {"token_logprobs": [-1] * len(ids)}}]
        }

    qwen.tokenizer.save_pretrained(tmp_path / "qwen")
    judge, run = JudgeServer(serve, reject_traps), tmp_path / "run"
    words = [f"out={run}", f"tasks={{source: {shared('tasks/local.jsonl')}, ids: {REAL}}}"]
    words += [f"policy={{backend: {backend}, url: '{serve(propose)}', tokenizer: {tmp_path}/qwen}}"]
    assert main(["run", "annotate_swerebench", *words, *judge.settings(api), "concurrency=3"]) == 0

    episodes, seen = list(read_episodes(run)), Counter()
    for episode in episodes:
        assert episode.grade.resolved == recorded_runs()[episode.start.task]["resolved"]
        assert b"rejected" not in episode.patch
        assert (
            sum(
                m.content.count("No such file") == 2 and "rejected" in m.content
                for m in episode.messages
            )
            == 1
        )
        for exchange in episode.exchanges:
            shown = [*episode.resolve(exchange.call.context), episode.messages[exchange.call.reply]]
            seen[tuple(message.content for message in shown)] += 1
    requests = [entries_of(body) for body in judge.requests]
    assert Counter(tuple(entry.get("text", "") for entry in each) for each in requests) == seen
    for name in REAL:
        own = [
            messages_of(b) for b in judge.requests if statements[name] in entries_of(b)[1]["text"]
        ]
        grew = [new[: len(old)] == old for old, new in pairwise(own)]
        # After a correction only the rejected proposal is gone, and a compaction starts anew.
        assert [turn for turn, whole in enumerate(grew) if not whole] == [7, 8, 9]
        assert own[8][: len(own[7]) - 1] == own[7][:-1]
        assert EARLY in str(own[8]) and EARLY not in str(own[9:])

    card, text = read_json(run / "data/card.json"), (run / "data/train.jsonl").read_text()
    assert card["kinds"] == card["corrections"] == {"trigger": 5, "summary": 5, "continuation": 5}
    assert (card["examples"], card["intervention_rate"]) == (10, 15 / len(requests))
    assert not any(words in text for words in (REASON, "touch rejected", "A vague summary"))
    if backend == "vllm":
        prompts = {tuple(body["prompt"]) for body in sent}
        for example in read_examples(run / "data/train.parquet"):
            ours = encode(example, qwen)
            starts = [i for i in range(1, len(ours.ids)) if ours.mask[i] > ours.mask[i - 1]]
            assert ours.recorded and all(tuple(ours.ids[:start]) in prompts for start in starts)


def test_a_job_killed_at_20_moments_repeats_only_what_was_in_flight(tmp_path, serve):
    run, rng, proposed, judged = tmp_path / "run", random.Random(0), [], []

    def propose(path, body):
        """It ignores the seed, so a proposal that was lost would come back as another."""
        proposed.append(mark := secrets.token_hex(8))
        time.sleep(rng.random() / 20)
        if body["tool_choice"] == "none":
            return 200, chat_response(content=mark)
        return 200, chat_response(bash(f"echo {mark} >>steps"), content=mark)

    def decide(entries):
        judged.append(mark := entries[-1]["text"])
        time.sleep(rng.random() / 10)
        if entries[-1]["point"] == "summary":
            return revised(findings=mark)
        return ruling("compact" if entries[-1]["point"] == "trigger" and mark < "3" else "keep")

    tasks = write_rows(tmp_path / "tasks.jsonl", task_row())
    command = [AUTOCOMPACT, "run", "annotate_swerebench", f"out={run}", f"tasks.source={tasks}"]
    command += [f"policy={{backend: chat, model: m, url: '{serve(propose)}'}}"]
    command += [*JudgeServer(serve, decide).settings(), "repeats=24", "concurrency=4"]
    command += ["limits.steps=10"]
    snapshots, interrupted = [], set()
    for _ in range(20):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            asked = len(proposed + judged)
            wait_until(lambda asked=asked: len(proposed + judged) > asked, 120)
            time.sleep(rng.random() * 0.4)
            assert job.poll() is None
            job.kill()
        time.sleep(0.15)
        snapshots.append(whole_lines(run))
        ledger = [json.loads(line) for line in files.whole_lines(run / "judge.jsonl")]
        answered = {line["number"] for line in ledger if line["entry"] == "answered"}
        in_flight = {line["number"] for line in ledger} - answered - interrupted
        assert len(in_flight) <= 4
        interrupted |= in_flight
    subprocess.run(command, check=True)

    for snapshot in snapshots:
        assert all(path.read_bytes().startswith(lines) for path, lines in snapshot.items())
    stored = []
    for episode in read_episodes(run):
        assert (episode.steps, episode.outcome) == (10, "unresolved")
        stored += [episode.messages[exchange.call.reply].content for exchange in episode.exchanges]
        kept = [e.reply.content for e in episode.exchanges if e.reply.author == "policy"]
        assert [line[1:] for line in episode.patch.decode().splitlines()[6:]] == kept
    assert set(judged) == set(stored) and len(list(read_episodes(run))) == 24
    assert 0 < len(judged) - len(stored) <= len(interrupted)
    assert len(proposed) - len(stored) + len(interrupted) <= 20 * 4
    paid = Counter(line["entry"] for line in read_lines(run / "judge.jsonl"))
    assert paid["answered"] == len(stored)
    print(f"{len(stored)} verdicts, {len(judged) - len(stored)} repeated")
