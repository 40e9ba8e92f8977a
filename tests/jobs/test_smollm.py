"""The main job on real input: a hub model goes from its cold start through GRPO on SWE-Gym."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, read_json, read_lines, shared

from autocompact.cli import main
from autocompact.records.folder import read_episodes


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smollm_learns_one_fix_with_a_compaction(tmp_path):
    sft, grpo = tmp_path / "sft", tmp_path / "grpo"
    task = f"tasks={{source: {shared('tasks/local.jsonl')}, ids: [getmoto__moto-6920]}}"
    judge = f"stages.collect.judge.rules={ROOT}/tests/teaching_judge.py:TeachingJudge"
    assert main(["run", str(ROOT / "tests/smollm.yaml"), task, judge, f"out={sft}"]) == 0
    taught = read_json(sft / "collect/summary.json")["arms"]["collect"]
    assert (taught["solved"], taught["compacted"]) == (1, 1)

    words = [task, f"out={grpo}", "prompts=default", "edition=1", "limits.steps=2"]
    # At this temperature, some attempts slip.
    words += [f"policy={{model: {sft}/model, temperature: 1.2}}"]
    words += ["context={window: 1600, reply_tokens: 80, summary_tokens: 32}"]
    words += ["grpo={steps: 2, batch_size: 1, group_size: 8, learning_rate: 2e-6}"]
    subprocess.run([ROOT / "launch/rehearse.sh", *words], check=True)

    updates = read_lines(grpo / "metrics.jsonl")
    print([{key: update[key] for key in ("reward", "gap", "seconds")} for update in updates])
    assert [(update["errors"], update["gap"] < 1e-3) for update in updates] == [(0, True)] * 2
    assert any(update["mixed_groups"] and update["grad_norm"] > 0 for update in updates)
    solved = [episode for episode in read_episodes(grpo) if episode.reward]
    assert any(episode.compacted and "passed" in episode.grade.output for episode in solved)
    before, after = (load_file(run / "model/model.safetensors") for run in (sft, grpo))
    assert not any(torch.equal(before[name], after[name]) for name in before if "proj" in name)
    assert "vllm" in read_json(grpo / "manifest.json")["versions"]
