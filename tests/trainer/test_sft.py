"""The exported data, people's own data, and the SFT job."""

import json
import shutil
import subprocess

import datasets
import pytest
import torch
from kills import kill_when
from safetensors.torch import load_file
from support import (
    AUTOCOMPACT,
    ROOT,
    read_json,
    read_lines,
    write_rows,
)
from transformers import AutoModelForCausalLM
from wandb_files import wandb_history

from autocompact.agent.scaffold import tool_schemas
from autocompact.cli import main
from autocompact.errors import UserError
from autocompact.jobs.recipe import load_recipe
from autocompact.records.examples import read_examples
from autocompact.records.folder import read_episodes
from autocompact.trainer.sft_data import encode, load_sft_data

BASE = ROOT / "configs/models/practice_base"
ASK = {"role": "user", "content": "Fix it."}


def sft(data, out, *overrides):
    words = ["run", "sft_cold_start", "runtime=local", "policy.model=practice_base", "threads=1"]
    words += [f"sft={{data: {data}, learning_rate: 1e-3, check_tasks: 0}}", f"out={out}"]
    return [*words, *overrides]


def content(path, chat):
    return [encode(example, chat) for example in read_examples(path)]


def calling(arguments, **more):
    call = {"type": "function", "function": {"name": "bash", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **more}


def test_datasets_loads_both_files_and_any_template_takes_their_rows(
    collection, tmp_path, practice, qwen
):
    data, cache = collection / "data", str(tmp_path / "cache")
    rows = read_lines(data / "train.jsonl")
    from_parquet = datasets.load_dataset(str(data), cache_dir=cache)["train"]
    from_jsonl = datasets.load_dataset("json", data_files=f"{data}/train.jsonl", cache_dir=cache)
    assert list(from_jsonl["train"]) == rows
    for row in rows:  # Parquet has a null where a message has no reasoning.
        row["messages"] = [{"reasoning_content": None} | message for message in row["messages"]]
    assert list(from_parquet) == rows
    for row, ours in zip(from_parquet, content(data / "train.parquet", qwen), strict=True):
        theirs = qwen.tokenizer.apply_chat_template(
            row["messages"], row["tools"], return_dict=False
        )
        assert theirs[: len(ours.ids)] == list(ours.ids)
    from_parquet.to_json(tmp_path / "again.jsonl")
    from_jsonl["train"].to_parquet(tmp_path / "again.parquet")
    expected = content(data / "train.jsonl", practice)
    assert all(example.recorded for example in expected)
    for path in (data / "train.parquet", tmp_path / "again.jsonl", tmp_path / "again.parquet"):
        assert content(path, practice) == expected


def test_an_edited_example_is_trained_as_it_now_reads(collection, tmp_path, practice):
    row = read_lines(collection / "data/train.jsonl")[0]
    for message in row["messages"]:
        message["loss"] = False
    row["messages"][2] |= {"content": "Edited.", "tool_calls": None, "loss": True}
    [edited] = content(write_rows(tmp_path / "mine.jsonl", row), practice)
    assert practice.decode(edited.ids[-sum(edited.mask) :]) == "Edited.<|im_end|>"


def test_other_tools_spellings_give_the_same_ids(tmp_path, qwen):
    result, tools = {"role": "tool", "content": "a.py"}, tool_schemas(True)
    plain = [
        ASK,
        calling({"command": "ls"}, loss=False),
        result,
        {"role": "assistant", "content": "Done."},
    ]
    other = [
        {"Role": "User", "content": [{"type": "text", "text": "Fix it."}], "name": "me"},
        calling('{"command": "ls", "path": null}', weight=0),
        result | {"tool_calls": None},
        plain[-1] | {"weight": 1},
    ]
    padded = json.loads(json.dumps(tools))
    padded[0]["function"]["parameters"]["properties"]["path"] = None
    rows = {"messages": plain, "tools": tools}, {"messages": other, "tools": json.dumps(padded)}
    path = write_rows(tmp_path / "mine.jsonl", rows[0], rows[1] | {"input_ids": [1], "format": "x"})
    path.write_bytes(b"\xef\xbb\xbf\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    first, second = content(path, qwen)
    assert (first.ids, first.mask) == (second.ids, second.mask)
    assert qwen.decode(first.ids[-sum(first.mask) :]) == "Done.<|im_end|>"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([], "object"),
        ({"conversations": []}, "`messages`"),
        ({"messages": [ASK]}, "an assistant's reply"),
        ({"messages": [ASK | {"loss": True}, calling({})]}, "only an assistant's"),
        ({"messages": [ASK | {"role": "human"}, calling({})]}, "human"),
        ({"messages": [ASK, calling({}, train=False)]}, "`train`"),
        ({"messages": [ASK, calling("{")]}, "JSON object"),
        ({"messages": [ASK, calling({})], "format": 2}, "upgrade"),
        ({"messages": [ASK, calling({})], "id": "first"}, "twice"),
        ({"messages": [ASK, calling({})], "format": 1, "input_ids": [1]}, "differ in length"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    good = {"id": "first", "messages": [ASK, calling({})]}
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        list(read_examples(write_rows(tmp_path / "mine.jsonl", good, row)))


def test_an_example_that_is_too_long_is_named_and_never_cut(tmp_path, capsys):
    short, long = ({"messages": [ASK, calling({"command": "x" * n})]} for n in (1, 3000))
    data = write_rows(tmp_path / "mine.jsonl", short, long | {"id": "lengthy"})
    assert main(sft(data, tmp_path / "run")) == 2
    assert "than 2048 tokens, the longest being lengthy (30" in capsys.readouterr().err
    assert main(sft(data, tmp_path / "run", "sft.too_long=skip")) == 0
    examples = read_json(tmp_path / "run/summary.json")["examples"]
    assert (examples["training"], [*examples["too_long"]]) == (1, ["lengthy"])


def mean_loss(folder, examples):
    model, total = AutoModelForCausalLM.from_pretrained(folder), 0
    for example in examples:
        ids = torch.tensor([example.ids])
        labels = ids.masked_fill(torch.tensor([list(example.mask)]) == 0, -100)
        total += model(ids, labels=labels).loss.item() * sum(example.mask)
    return total / sum(sum(example.mask) for example in examples)


@pytest.mark.parametrize("lora", ["null", "4"])
def test_the_saved_model_has_the_validation_loss_that_was_logged(
    collection, tmp_path, practice, lora
):
    words = sft(collection, tmp_path, f"learner.lora_rank={lora}", "sft.validation=0.2")
    assert main([*words, "sft.validate_every=3"]) == 0
    [job] = load_recipe(ROOT / "recipes/sft_cold_start.yaml", [*words[2:]])
    data, updates = (
        load_sft_data(job.config.sft, job.config.policy.model, practice),
        read_lines(tmp_path / "metrics.jsonl"),
    )
    assert not {e.task for e in data.training} & {e.task for e in data.validation}
    assert sum(update["examples"] for update in updates) == 2 * len(data.training)
    assert sum(update["tokens"] for update in updates) == 2 * sum(
        sum(e.mask) for e in data.training
    )
    assert {u["step"] for u in updates if "validation_loss" in u} == {
        *range(3, len(updates), 3),
        len(updates),
    }
    logged = updates[-1]["validation_loss"]
    assert mean_loss(tmp_path / "model", data.validation) == pytest.approx(logged, rel=1e-4)
    assert logged < mean_loss(BASE, data.validation)
    before, after = (load_file(f / "model.safetensors") for f in (BASE, tmp_path / "model"))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if lora == "null" or "proj" in name}


def test_packing_changes_nothing(collection, tmp_path):
    for tokens in (1, 9999):
        words = [f"learner.micro_batch_tokens={tokens}", "sft={loss: corrections, epochs: 1}"]
        assert main(sft(collection, tmp_path / str(tokens), *words)) == 0
    alone, packed = (read_lines(tmp_path / f"{tokens}/metrics.jsonl") for tokens in (1, 9999))
    assert alone == [pytest.approx(update, rel=1e-2) for update in packed]
    assert read_json(tmp_path / "1/summary.json")["examples"]["without_loss"] > 0


@pytest.mark.parametrize("lora", ["null", "4"])
@pytest.mark.system
def test_a_killed_job_ends_with_the_very_same_weights(collection, tmp_path, lora):
    more = f"learner={{checkpoint_every: 4, lora_rank: {lora}}}", "sft.batch_size=4"
    metrics = tmp_path / "killed/metrics.jsonl"
    command = [AUTOCOMPACT, *sft(collection, metrics.parent, *more)]
    kill_when(command, lambda: metrics.exists() and metrics.read_text().count("\n") >= 6)
    for name in ("killed", "unbroken"):
        assert main(sft(collection, tmp_path / name, *more)) == 0
    for file in ("metrics.jsonl", "model/model.safetensors"):
        assert (tmp_path / "killed" / file).read_bytes() == (
            tmp_path / "unbroken" / file
        ).read_bytes()


def test_changed_data_is_refused_and_moved_data_is_not(collection, tmp_path, capsys):
    rows = read_lines(collection / "data/train.jsonl")
    assert main(sft(collection, tmp_path / "run", "sft.epochs=1")) == 0
    shutil.copy(collection / "data/train.parquet", tmp_path)
    assert main(sft(tmp_path / "train.parquet", tmp_path / "run", "sft.epochs=1")) == 0
    fewer = write_rows(tmp_path / "fewer.jsonl", *rows[1:])
    assert main(sft(fewer, tmp_path / "run", "sft.epochs=1")) == 2
    assert "(sft.data was" in capsys.readouterr().err


@pytest.mark.system
def test_the_closing_check_runs_on_unseen_tasks_and_wandb_gets_it_all(collection, tmp_path):
    words = sft(collection, tmp_path, "sft={check_tasks: 20, epochs: 8}", "wandb.project=test")
    command = [ROOT / "tests/isolated.sh", "env", f"WANDB_API_KEY={'5ec2' * 10}", AUTOCOMPACT]
    done = subprocess.run([*command, *words], check=True, capture_output=True, text=True)
    check = read_json(tmp_path / "summary.json")["check"]
    assert f"{check['compacted']:.1%} of 20 held-out episodes (published: 44.3%)" in done.stdout
    seen, unseen = ([*read_episodes(run)] for run in (collection, tmp_path / "check"))
    assert 0 < check["compacted"] == sum(episode.compacted for episode in unseen) / 20
    assert not {e.start.task for e in seen} & {e.start.task for e in unseen}
    logged = wandb_history(*tmp_path.glob("wandb/offline-run-*/*.wandb"))
    updates = read_lines(tmp_path / "metrics.jsonl")
    assert [
        {key: row[key] for key in u} for row, u in zip(logged, updates, strict=False)
    ] == updates
    assert logged[-1]["check/compacted"] == check["compacted"]
    assert not any(b"5ec2" * 9 in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
