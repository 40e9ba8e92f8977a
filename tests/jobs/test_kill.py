"""Real jobs, killed with SIGKILL and run again."""

import subprocess

import pytest
from kills import kill_when, whole_lines
from support import AUTOCOMPACT, PRACTICE, RULE_JUDGE, read_json, read_lines

from autocompact.records.folder import journal_paths, read_episodes


@pytest.mark.slow
def test_a_killed_collection_loses_nothing_and_ends_as_an_unbroken_one(tmp_path):
    command = [AUTOCOMPACT, "run", "collect", *PRACTICE, "tasks.limit=40", "concurrency=8"]
    command += RULE_JUDGE
    killed, unbroken, snapshots = tmp_path / "killed", tmp_path / "unbroken", []
    for begun in (5, 15, 28):
        kill_when([*command, f"out={killed}"], lambda n=begun: len(journal_paths(killed)) >= n)
        snapshots.append(whole_lines(killed))
    for run in (killed, unbroken):
        subprocess.run([*command, f"out={run}"], check=True)
    for snapshot in snapshots:
        assert all(path.read_bytes().startswith(lines) for path, lines in snapshot.items())
    ours, expected = (
        [([m.content for m in e.messages], e.patch, e.outcome) for e in read_episodes(run)]
        for run in (killed, unbroken)
    )
    assert (len(ours), ours) == (40, expected)


@pytest.mark.system
def test_a_killed_grpo_run_trains_every_group_once(tmp_path):
    command = [AUTOCOMPACT, "run", "grpo_swegym", *PRACTICE, f"out={tmp_path}", "runtime=local"]
    command += ["policy.backend=local", "policy.temperature=0.8", "learner.checkpoint_every=2"]
    command += ["grpo={steps: 8, batch_size: 2, group_size: 4, learning_rate: 1e-4}"]
    metrics = tmp_path / "metrics.jsonl"
    for step in (3, 5):
        kill_when(command, lambda n=step: metrics.exists() and metrics.read_text().count("\n") > n)
    subprocess.run(command, check=True)
    start, *updates = read_lines(metrics)
    assert start["step"] == 0 and "eval_solved" in start
    assert sorted(group for update in updates for group in update["groups"]) == [*range(16)]
    assert all(update["staleness"] <= 1 and update["gap"] < 1e-4 for update in updates)
    assert read_json(tmp_path / "summary.json")["arms"]["train"]["episodes"] == 64
