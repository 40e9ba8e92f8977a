"""Versioned defaults: prompts, protocol, sampling and split. And what a model was trained on."""

import json
import shutil
from typing import get_args

import pytest
from judge_server import JudgeServer, entries_of, ruling
from openai.types import ChatModel
from releases import unpack
from support import (
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    SUMMARY,
    bash,
    chat_response,
    read_json,
    read_lines,
    shared,
    the_episode,
    write_rows,
)

from autocompact.annotation.verdict_form import read_verdict
from autocompact.cli import main
from autocompact.config import Config, TasksConfig
from autocompact.config.prompts import load_prompts, load_protocol
from autocompact.errors import UserError
from autocompact.grading.base import VERSION
from autocompact.jobs import overlap
from autocompact.jobs.recipe import load_recipe
from autocompact.tasks.load import load_tasks, split_for_grpo
from autocompact.utils.hashing import digest

CODER = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
CARD = 0.7, 0.8, {"top_k": 20, "repetition_penalty": 1.05}


def as_released(run):
    """Leaves in a manifest only what release 0.1 wrote."""
    manifest = read_json(run / "manifest.json")
    for settings in (manifest["config"], *manifest["arms"].values()):
        del settings["edition"], settings["tasks"]["split_by"]
    for identity in manifest["identity"].values():
        for key in [key for key in identity if key.endswith(("edition", ".api", ".request"))]:
            del identity[key]
    del manifest["prompts"], manifest["protocol"]
    (run / "manifest.json").write_text(json.dumps(manifest))


def test_the_first_edition_is_what_1ffe4d4_shipped():
    first = Config(edition=1)
    assert digest(load_prompts(first)) == "f7f5de1b4bd62ae40d0ba29110edf1be"
    assert digest(load_protocol(first).text) == "b0f7497a8c66ecb8bfbcfb1dd14111a5"
    assert load_protocol(Config()).version == "2"


def test_a_released_run_keeps_its_prompts_and_sampling(evaluate, tmp_path, capsys):
    words = f"policy.model={CODER}", "repeats=2", "concurrency=1"
    _, [first, _] = evaluate([chat_response(SUBMIT), (401, {})], *words, "edition=1")
    as_released(tmp_path / "run")
    for change in ("policy.request={top_k: 3}", "prompts=practice", "edition=2"):
        assert evaluate([{}], *words, change) == (2, [])
        assert f"{change.partition('=')[0]} was" in capsys.readouterr().err
    code, [second] = evaluate([chat_response(SUBMIT)], *words)
    assert (code, second["messages"]) == (0, first["messages"])
    assert "seed" in second and not {"temperature", "top_k"} & second.keys()
    _, [new, _] = evaluate([chat_response(SUBMIT)], *words, f"out={tmp_path}/new")
    assert "Reproduce" in new["messages"][0]["content"] and "seed" not in new
    assert (new["temperature"], new["top_k"]) == (0.7, 20)


@pytest.mark.parametrize("edition", [1, 2])
def test_the_judge_gets_sizes_and_reasoning_and_speaks_before_it_compacts(
    evaluate, serve, tmp_path, edition
):
    thought = "The fault is in add, so I can drop the listing."
    judge = JudgeServer(serve, [ruling(), ruling("compact", thought=thought), ruling(), ruling()])
    answers = [
        chat_response(bash("ls"), prompt_tokens=700),
        chat_response(bash("ls"), prompt_tokens=800),
    ]
    answers[0]["choices"][0]["message"]["reasoning_content"] = "Look first."
    answers += [chat_response(content=SUMMARY), chat_response(FIX, SUBMIT)]
    words = "job=collect", "tasks.validate=false", f"edition={edition}", *judge.settings()
    assert evaluate(answers, *words, "judge.request={service_tier: flex}")[0] == 0
    entries, is_new = entries_of(judge.requests[1]), edition == 2
    assert [e["context_tokens"] for e in entries if "context_tokens" in e] == [700, 800] * is_new
    assert (entries[2]["reasoning"], judge.requests[1]["service_tier"]) == ("Look first.", "flex")
    taught = read_lines(tmp_path / "run/data/train.jsonl")[0]["messages"]
    assert (taught[2]["reasoning_content"], taught[4]["content"]) == (
        "Look first.",
        thought * is_new,
    )
    stored = read_json(tmp_path / "run/manifest.json")
    assert judge.requests[0]["input"][0]["content"].startswith(stored["protocol"])
    assert stored["prompts"]["collect"]["task"] == "<issue>\n{statement}\n</issue>"
    assert the_episode(tmp_path).grade.grader == VERSION


def test_the_protocol_s_examples_are_valid_verdicts():
    blocks = load_protocol(Config()).text.split("\n\n")
    examples = [block for block in blocks if block.startswith('{"reason"')]
    for text in examples:
        read_verdict(text, "summary" if "revise_summary" in text else "continuation")
    assert len({json.loads(text)["decision"] for text in examples}) == 5


def test_the_default_judge_is_a_model_that_openai_lists():
    [job] = load_recipe(ROOT / "recipes/annotate_swerebench.yaml")
    assert job.config.judge.model in get_args(ChatModel)


def test_a_prompts_file_needs_only_the_keys_that_it_changes(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfsystem: Be brief.\r\n")
    mine, default = load_prompts(Config(prompts=str(path))), load_prompts(Config())
    assert (mine.system, mine.summary_request) == ("Be brief.", default.summary_request)
    path.write_text("sytsem: Be brief.")
    with pytest.raises(UserError, match="sytsem"):
        load_prompts(Config(prompts=str(path)))


def sampling(*overrides):
    policy = load_recipe(ROOT / "recipes/eval_swebench_verified_16k.yaml", overrides)[
        -1
    ].config.policy
    return policy.temperature, policy.top_p, policy.request


def test_the_model_card_is_for_that_model_and_those_trained_from_it(tmp_path):
    (tmp_path / "lineage.json").write_text(json.dumps({"models": ["Qwen3-Coder-30B-A3B-Instruct"]}))
    assert sampling(f"policy.model={CODER}") == sampling(f"policy.model={tmp_path}") == CARD
    stage = f"stages.sft={{job: sft, policy: {{model: {CODER}}}}}"
    assert sampling(stage, "policy.model=${out}/sft/model") == CARD
    for other in ("Qwen/Qwen3-Coder-Next", "zai-org/GLM-5"):
        assert sampling(f"policy.model={other}") == (None, None, {})
    mine = sampling(f"policy={{model: {CODER}, temperature: 0, request: {{top_k: 5}}}}")
    assert mine == (0, 0.8, {"top_k": 5, "repetition_penalty": 1.05})


def test_a_task_s_side_depends_on_its_id_alone():
    def ids(**settings):
        return {task.id for task in load_tasks(TasksConfig(source="practice", **settings))}

    for limit in (7, 20, 51):
        assert ids(part="train", limit=limit) == ids(part="train") & ids(limit=limit)
    assert 80 < len(ids(part="test")) < 120
    config = Config(tasks=TasksConfig(source="practice", part="train"))
    config.grpo.eval_share = 0.2
    assert (
        10
        < len(split_for_grpo(load_tasks(config.tasks), config.tasks, config.grpo.eval_share)[1])
        < 30
    )


def test_a_released_run_keeps_its_split():
    tasks = Config(edition=1, tasks=TasksConfig(source="practice", part="test", limit=10)).tasks
    every = [task.id for task in load_tasks(TasksConfig(source="practice", limit=10))]
    assert {task.id for task in load_tasks(tasks)} == set(sorted(every, key=digest)[:5])


def test_a_later_job_is_not_evaluated_on_what_the_model_was_trained_on(
    tmp_path, collection, capsys
):
    def evaluate(model, *more):
        words = "evaluate", *PRACTICE, "tasks.limit=2", f"out={tmp_path}/later", "limits.steps=1"
        return main(["run", *words, f"policy.model={model}", *more])

    stored = unpack("1ffe4d4", tmp_path / "stored")
    words = ["sft_cold_start", *PRACTICE, "runtime=local", f"out={tmp_path}/sft"]
    assert main(["run", *words, f"sft={{data: {collection}, epochs: 1, check_tasks: 0}}"]) == 0
    assert main(["export", str(stored / "grpo_killed"), str(tmp_path / "exported")]) == 0
    shutil.copytree(tmp_path / "sft/model", tmp_path / "copy")
    for model in (tmp_path / "copy", stored / "grpo/model", tmp_path / "exported"):
        assert evaluate(model, "tasks.limit=8") == 2
        assert "was trained on" in capsys.readouterr().err
    assert evaluate(tmp_path / "copy", "tasks.source=practice") == 0


@pytest.mark.parametrize("key", ["task", "instance_id", "id"])
@pytest.mark.system
def test_sft_rows_that_name_verified_tasks_are_refused(tmp_path, monkeypatch, capsys, key):
    verified = load_tasks(
        TasksConfig(source=str(shared("rows/swe_bench_verified_new_schema.parquet")))
    )
    monkeypatch.setattr(overlap, "load_tasks", lambda config: verified)  # In place of the hub.
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = write_rows(tmp_path / "rows.jsonl", {key: verified[0].id, "messages": messages})
    words = [
        "sft_cold_start",
        *PRACTICE,
        "runtime=local",
        f"out={tmp_path}/sft",
        f"sft.data={rows}",
    ]
    assert main(["run", *words]) == 2
    assert f"evaluation set swe_bench_verified: {verified[0].id}" in capsys.readouterr().err
    assert all(overlap._VERIFIED.fullmatch(task.id) for task in verified)
