"""Guideline optimization and distillation, with scripted large models behind a real server."""

import pytest
import yaml
from acon_models import PROPOSALS, Models, code_task
from support import SUBMIT, read_json, read_lines, write_rows

from autocompact.cli import main


@pytest.fixture
def acon(serve, tmp_path):
    def run(recipe, *overrides):
        words = ["run", recipe, f"out={tmp_path}/run", f"tasks.source={tasks}"]
        for role, model in (("policy", "agent"), ("compressor",) * 2, ("optimizer",) * 2):
            words += [f"{role}={{model: {model}, url: '{url}'}}"]
        return main([*words, "context.history_tokens=400", "tasks.split_by=rank", *overrides])

    tasks = write_rows(tmp_path / "tasks.jsonl", *map(code_task, range(101, 109)))
    run.models = Models()
    url = serve(run.models)
    return run


@pytest.mark.system
def test_optimization_picks_the_guideline_that_keeps_the_fact(acon, tmp_path, capsys):
    acon.models.quota = 6  # It stops among the first candidates.
    assert acon("optimize_guideline", "concurrency=1") == 2
    acon.models.quota = 10**9
    assert acon("optimize_guideline") == 0
    assert acon.models.count("optimizer") == 2 * (4 + 5)  # None was paid for twice.
    ut, utco = (
        yaml.safe_load((tmp_path / f"run/optimize/{n}.yaml").read_text()) for n in PROPOSALS
    )
    assert (ut["history"], utco["history"]) == ("Keep every code, and the log.", "Keep every code.")
    assert utco["models"] == {
        "policy": "agent",
        "compressor": "compressor",
        "optimizer": "optimizer",
    }
    assert utco["version"].startswith(f"{ut['version']}+utco.")
    arms = read_json(tmp_path / "run/summary.json")["arms"]
    assert {n: arm["solved"] for n, arm in arms.items()} == {
        "none": 1,
        "initial": 0,
        "ut": 1,
        "utco": 1,
    }
    assert arms["utco"]["dependency"] < arms["ut"]["dependency"] < arms["none"]["dependency"]

    studied = [b["messages"][1]["content"] for b in acon.models.asked if b["model"] == "optimizer"]
    assert all(
        tag in studied[0] for tag in ("<solved_without_compression>", "<failed>", "saw only")
    )
    unseen = [line["instance_id"][1:] for line in read_json(tmp_path / "run/tasks.json")["tasks"]]
    assert len(unseen) == 4 and not any(f"code {code}" in " ".join(studied) for code in unseen)
    assert acon("optimize_guideline", "optimizer.temperature=0.5") == 2
    assert "optimizer.temperature was" in capsys.readouterr().err


@pytest.mark.system
def test_with_no_broken_task_all_failures_are_studied(acon, tmp_path):
    acon.models.agent = lambda messages, agent=acon.models.agent: (
        [SUBMIT] if len(messages) > 6 else agent(messages)  # Full history confuses it.
    )
    assert acon("optimize_guideline", "tasks.limit=2") == 0
    record = read_json(tmp_path / "run/optimize/summary.json")["optimization"]
    assert (record["broken_by_compression"], record["ut"]["chosen"]) == (0, "candidate_3")


def test_a_student_learns_from_solved_episodes_and_takes_the_teacher_s_place(
    acon, tmp_path, smollm
):
    import torch
    from peft import PeftModel
    from support import tiny_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    tiny_model(vocabulary=len(tokenizer)).save_pretrained(tmp_path / "small")
    tokenizer.save_pretrained(tmp_path / "small")
    (tmp_path / "tuned.yaml").write_text("{version: 2, history: Keep every code., observation: ''}")
    solve = acon.models.agent
    acon.models.agent = lambda m: (
        [SUBMIT] if "code 103" in str(m) and "log 2" in str(m[-1]) else solve(m)
    )
    words = [f"stages.student.policy={{model: {tmp_path}/small, template: hermes}}"]
    words += [f"context.guideline={tmp_path}/tuned.yaml", "tasks.test_share=0.25"]
    assert acon("distill_compressor", *words, "arms.student.compressor.reply_tokens=20") == 0

    pairs = read_lines(tmp_path / "run/teacher/data/train.jsonl")
    taught = {
        line["instance_id"] for line in read_json(tmp_path / "run/teacher/tasks.json")["tasks"]
    }
    assert "t103" in taught and {pair["task"] for pair in pairs} == taught - {"t103"}
    assert all(pair["messages"][0]["content"] == "Keep every code." for pair in pairs)
    first, *_, last = read_lines(tmp_path / "run/student/metrics.jsonl")
    assert last["validation_loss"] < first["validation_loss_before"]

    base, merged = map(
        AutoModelForCausalLM.from_pretrained, (tmp_path / "small", tmp_path / "run/student/model")
    )
    ids = torch.arange(20)[None]
    before = base(ids).logits
    adapted = PeftModel.from_pretrained(base, tmp_path / "run/student/adapter")
    assert (adapted.peft_config["default"].r, adapted.peft_config["default"].lora_alpha) == (16, 32)
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert (merged(ids).logits - before).abs().max() > 1e-2
    student = read_json(tmp_path / "run/summary.json")["arms"]["student"]
    assert (student["compacted"], student["share_of_reference"]) == (1, 0)  # It is tiny.


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smollm_as_the_student(acon, tmp_path, smollm):
    (tmp_path / "tuned.yaml").write_text("{version: 2, history: Keep every code., observation: ''}")
    words = [f"stages.student.policy={{model: {smollm}, template: hermes}}"]
    words += [f"context.guideline={tmp_path}/tuned.yaml", "stages.student.sft.epochs=8"]
    assert acon("distill_compressor", *words, "arms.student.compressor.reply_tokens=30") == 0
    first, *_, last = read_lines(tmp_path / "run/student/metrics.jsonl")
    share = read_json(tmp_path / "run/summary.json")["arms"]["student"]["share_of_reference"]
    print(first["validation_loss_before"], last["validation_loss"], share)
    assert last["validation_loss"] < first["validation_loss_before"] / 2
