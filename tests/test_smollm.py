"""The plumbing check: a hub model goes through all four stages on real tasks."""

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, read_json, read_lines, shared

from autocompact.cli import main
from autocompact.runner.folder import read_episodes


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smollm_learns_one_fix_with_a_compaction(tmp_path):
    words = [f"out={tmp_path}", f"tasks.source={shared('tasks/local.jsonl')}"]
    words += [f"stages.collect.judge.rules={ROOT}/tests/teaching_judge.py:TeachingJudge"]
    assert main(["run", str(ROOT / "tests/smollm.yaml"), *words]) == 0
    taught = read_json(tmp_path / "collect/summary.json")["arms"]["collect"]
    assert (taught["solved"], taught["compacted"]) == (1, 1)
    updates = read_lines(tmp_path / "grpo/metrics.jsonl")
    assert any(update["mixed_groups"] and update["grad_norm"] > 0 for update in updates)
    assert updates[0]["gap"] < 1e-3
    solved = [episode for episode in read_episodes(tmp_path / "grpo") if episode.reward]
    assert any(episode.compacted and "passed" in episode.grade.output for episode in solved)
    before, after = (load_file(tmp_path / f"{s}/model/model.safetensors") for s in ("sft", "grpo"))
    assert not any(torch.equal(before[name], after[name]) for name in before if "proj" in name)
    arms = read_json(tmp_path / "summary.json")["arms"]
    assert [(arm["episodes"], arm["errors"]) for arm in arms.values()] == [(8, 0)] * 2
    assert arms["base"]["solved"] == 0
