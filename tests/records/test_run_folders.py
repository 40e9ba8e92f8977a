"""No command loses what a user wrote or a job made, and damage is noticed."""

import os
import shutil
import signal
import subprocess
import threading

import pytest
from safetensors import SafetensorError
from support import (
    AUTOCOMPACT,
    FIX,
    PRACTICE,
    RULE_JUDGE,
    SUBMIT,
    chat_response,
    read_json,
    read_lines,
    the_arm,
    wait_until,
)

from autocompact.cli import main
from autocompact.rl.metrics import alarms
from autocompact.trainer.checkpoints import saved_checkpoints
from autocompact.utils.files import whole_lines

GRPO = ["run", "grpo_swegym", *PRACTICE, "runtime=local", "policy.backend=local", "tasks.limit=40"]
GRPO += ["grpo={batch_size: 1, group_size: 2, eval_share: 0}", "learner.checkpoint_every=2"]


def grpo(run, steps, *more):
    return main([*GRPO, f"out={run}", f"grpo.steps={steps}", *more])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def spoil(path):
    """Leave the file its size, as a power cut may."""
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert grpo(folder, 5) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_a_rerun_keeps_what_the_user_did_to_the_data(tmp_path):
    words = ["run", "collect", *PRACTICE, *RULE_JUDGE, "tasks.limit=3", f"out={tmp_path}"]
    assert main(words) == 0
    for name in ("train.jsonl", "cleaned.jsonl"):
        (tmp_path / "data" / name).write_text("mine")
    before = contents(tmp_path / "data")
    assert main(words) == 0 and contents(tmp_path / "data") == before
    assert main([*words, "repeats=2"]) == 0
    after = contents(tmp_path / "data")
    assert after["cleaned.jsonl"] == after["train.jsonl.earlier"] == b"mine"
    assert read_json(tmp_path / "data/card.json")["episodes"] == 6


def test_a_trained_model_is_never_replaced(run, capsys):
    model, metrics = contents(run / "model"), (run / "metrics.jsonl").read_bytes()
    for words in [(2,), (5, "grpo.max_tokens=1")]:
        assert grpo(run, *words) == 2 and "is at step 5" in capsys.readouterr().err
    (run / "checkpoints").rename(run / "elsewhere")
    assert grpo(run, 6) == 2 and "no checkpoint to go on from" in capsys.readouterr().err
    assert (contents(run / "model"), (run / "metrics.jsonl").read_bytes()) == (model, metrics)
    (run / "elsewhere").rename(run / "checkpoints")
    (run / "checkpoints/000004/notes.txt").write_text("mine")
    assert grpo(run, 6) == 0 and contents(run / "model.step-5") == model
    assert (run / "checkpoints/000004.kept/notes.txt").exists()


def test_a_damaged_checkpoint_is_passed_over(run, capsys):
    spoil(run / "checkpoints/000005/weights.0000.safetensors")
    assert main(["export", str(run), f"{run}/exported"]) == 2
    assert grpo(run, 6) == 0
    assert "weights.0000.safetensors is damaged, so the job goes on" in capsys.readouterr().err
    assert len(read_lines(run / "metrics.jsonl.step-5")) == 5
    for folder in saved_checkpoints(run):
        spoil(folder / "exp_avg.0000.safetensors")
    assert grpo(run, 7) == 2 and "every checkpoint is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_refused_and_made_again(run, capsys, name):
    before = contents(run / "model")
    os.truncate(run / "model" / name, 1000)
    words = ["run", "evaluate", *PRACTICE, f"policy.model={run}/model", "tasks.source=practice"]
    assert main([*words, f"out={run}-eval"]) == 2 and f"{run}/model" in capsys.readouterr().err
    assert grpo(run, 5) == 0 and f"{name} is damaged" in capsys.readouterr().err
    assert contents(run / "model")[name] == before[name]


def test_an_edited_setting_of_a_model_stays(run):
    (run / "model/generation_config.json").write_text("{}")
    assert grpo(run, 5) == 0 and (run / "model/generation_config.json").read_text() == "{}"


def test_a_run_or_a_checkpoint_can_be_moved(run, tmp_path):
    later = tmp_path / "later"
    assert grpo(later, 1, f"policy.model={run}/model") == 0
    alone = shutil.copytree(later / "checkpoints/000001", tmp_path / "best")
    assert main(["export", str(alone), f"{tmp_path}/a"]) == 0
    (moved := tmp_path / "moved").mkdir()
    for folder in (run, later):
        folder.rename(moved / folder.name)
    assert main(["export", f"{moved}/later", f"{tmp_path}/b"]) == 0
    assert main(["export", str(alone), f"{tmp_path}/c", f"--model={moved}/run/model"]) == 0
    folders = [moved / "later/model", *(tmp_path / name for name in "abc")]
    assert len({contents(folder)["model.safetensors"] for folder in folders}) == 1


def test_a_full_disk_at_a_checkpoint_is_one_line(run, capsys, monkeypatch):
    def full(*_):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("autocompact.trainer.shards.save_file", full)
    assert grpo(run, 6) == 2
    assert f"{run}/checkpoints/" in capsys.readouterr().err.splitlines()[-1]
    assert sorted(os.listdir(run / "checkpoints")) == ["000004", "000005"]


def test_stray_and_damaged_files_beside_the_journals(evaluate, tmp_path, capsys):
    solves = [chat_response(FIX, SUBMIT)]
    assert evaluate(solves)[0] == 0
    folder = tmp_path / "run/episodes/default"
    (folder / "._calc.0.jsonl").write_bytes(b"\0\5\26\7\n")
    for name in ("calc.0 (copy).jsonl", "copy_of_calc.0.jsonl"):
        shutil.copy(folder / "calc.0.jsonl", folder / name)
    shutil.copytree(folder, folder.with_name("default copy"))
    for path in (tmp_path / "run/grades").glob("*/*"):
        os.truncate(path, 9)
    assert evaluate(solves, "repeats=2")[0] == 0 and "is damaged" in capsys.readouterr().err
    assert [*read_json(tmp_path / "run/summary.json")["arms"]] == ["default"]
    assert (the_arm(tmp_path)["episodes"], the_arm(tmp_path)["solved"]) == (2, 1)
    assert evaluate(solves, "repeats=1")[0] == 2


def test_report_overwrites_no_other_page(run):
    (run / "mine.html").write_text("mine")
    assert main(["report", str(run), f"--output={run}/mine.html"]) == 2
    assert (run / "mine.html").read_text() == "mine"


@pytest.mark.parametrize(("job", "stop"), [("grpo", signal.SIGTERM), ("sft", signal.SIGINT)])
@pytest.mark.system
def test_a_stop_saves_first(tmp_path, collection, job, stop):
    words = [*GRPO, "grpo.steps=999"]
    if job == "sft":
        words = ["run", "sft_cold_start", *PRACTICE[:2], "runtime=local", "policy.backend=local"]
        words += [f"sft={{data: {collection}, epochs: 999, check_tasks: 0}}"]
    command = [AUTOCOMPACT, *words, f"out={tmp_path}", "learner.checkpoint_every=999"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: len(whole_lines(tmp_path / "metrics.jsonl")) >= 3, 300)
        process.send_signal(stop)
    assert process.returncode == 128 + stop
    [saved] = saved_checkpoints(tmp_path)
    updates = read_lines(tmp_path / "metrics.jsonl")
    assert read_json(saved / "progress.json")["metrics"] == updates
    if job == "grpo":
        assert grpo(tmp_path, len(updates) + 2) == 0
        groups = [
            group for line in read_lines(tmp_path / "metrics.jsonl") for group in line["groups"]
        ]
        assert len(groups) == len(set(groups)) == len(updates) + 2


@pytest.mark.system
def test_sigterm_in_annotation_waits_for_a_paid_verdict(tmp_path, serve):
    asked, stopped = threading.Event(), threading.Event()

    def judge(path, body):
        asked.set()
        stopped.wait(60)
        return 200, chat_response(content="no verdict")

    words = ["run", "collect", *PRACTICE, "tasks.limit=1", f"out={tmp_path}"]
    words += [f"judge={{model: m, api: chat, url: '{serve(judge)}'}}"]
    with subprocess.Popen([AUTOCOMPACT, *words], stderr=subprocess.PIPE, text=True) as process:
        assert asked.wait(300)
        process.terminate()
        assert any("being paid for" in line for line in process.stderr)
        process.terminate()  # Schedulers repeat it.
        stopped.set()
        process.communicate()
    assert [line["entry"] for line in read_lines(tmp_path / "judge.jsonl")] == ["sent", "answered"]


@pytest.mark.parametrize(
    ("key", "values", "words"),
    [
        ("unfinished", [0.4, 0.1, 0.1, 0.3, 0.7], "DOES NOT SUBMIT"),
        ("unfinished", [0.6, 0.5, 0.6, 0.7, 0.6], None),
        ("malformed", [0.01, 0.02, 0.1, 0.2], "MALFORMED"),
        ("malformed", [0.05, 0.1, 0.02, 0.08], None),
        ("forgeries", [0, 0, 2], "FORGES"),
        ("forgeries", [0, 1, 0], None),
    ],
)
def test_a_drift_raises_an_alarm(key, values, words):
    found = [*alarms([{key: value} for value in values], offers_compact=False)]
    assert [words in alarm for alarm in found] == [True] * bool(words)
