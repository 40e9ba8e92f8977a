import subprocess

import pytest
from support import AUTOCOMPACT, read_json, read_lines

from autocompact.records.folder import read_episodes


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_grpo_learns_to_compact_and_beats_every_other_arm(tmp_path, seed):
    command = [AUTOCOMPACT, "run", "quickstart", f"seed={seed}", f"out={tmp_path}"]
    subprocess.run(command, check=True)
    arms = read_json(tmp_path / "summary.json")["arms"]
    assert [*arms] == ["base", "sft", "grpo", "grpo_summary_ignored"]
    assert all((arm["episodes"], arm["errors"]) == (200, 0) for arm in arms.values())
    grpo = arms.pop("grpo")
    assert all(grpo["solved"] - arm["solved"] >= 0.3 for arm in arms.values())
    assert grpo["compacted"] > 0.5
    assert grpo["endings"]["submitted"] >= 140 and grpo["malformed"] < 0.1
    assert max(update["gap"] for update in read_lines(tmp_path / "grpo/metrics.jsonl")) < 1e-3

    def tasks(run):
        return {episode.start.task for episode in read_episodes(run)}

    assert not tasks(tmp_path) & (tasks(tmp_path / "collect") | tasks(tmp_path / "grpo"))

    def written():
        return {p: p.stat().st_mtime_ns for p in tmp_path.glob("**/episodes/*/*")}

    before = written()
    subprocess.run(command, check=True)
    assert written() == before
