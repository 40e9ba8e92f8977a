"""Installed outside the checkout, as users install it."""

import os
import shutil
import subprocess
import sys

import pytest
from support import FIX, ROOT, SUBMIT, chat_response, read_json, task_row, write_rows

SHORT_QUICKSTART = [
    "tasks.limit=4",
    "stages.collect.tasks.limit=8",
    "stages.grpo.grpo={steps: 2, batch_size: 2, group_size: 2}",
]


def run(*command, cwd):
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    variables["UV_NATIVE_TLS"] = "1"
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)


def succeed(*command, cwd):
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A git repository of the work tree as it is now, committed or not."""
    for name in succeed("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "clone" / name)
    commit = "git -c user.name=test -c user.email=test@localhost commit -qm snapshot"
    succeed("sh", "-c", f"git init -q && git add -A && {commit}", cwd=tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_works_without_and_with_the_train_extra(clone, tmp_path, serve, source):
    uv, home = (sys.executable, "-m", "uv"), tmp_path / "elsewhere"
    home.mkdir()
    address = f"git+file://{clone}"
    if source == "wheel":
        succeed(*uv, "build", "--out-dir", tmp_path / "dist", cwd=clone)
        address = next((tmp_path / "dist").glob("*.whl")).as_uri()
    succeed(sys.executable, "-m", "venv", "venv", cwd=home)
    install = (*uv, "pip", "install", "--python", "venv/bin/python")
    succeed(*install, f"autocompact @ {address}", cwd=home)
    autocompact = home / "venv/bin/autocompact"

    assert run("venv/bin/python", "-c", "import torch", cwd=home).returncode
    assert "grade" in succeed(autocompact, "--help", cwd=home)
    write_rows(home / "tasks.jsonl", task_row())
    url = serve(lambda path, body: (200, chat_response(FIX, SUBMIT)))
    policy = f"policy={{backend: chat, model: m, url: '{url}'}}"
    succeed(autocompact, "run", "evaluate", "tasks.source=tasks.jsonl", policy, cwd=home)
    assert read_json(home / "runs/evaluate/summary.json")["arms"]["default"]["solved"] == 1
    for recipe, extra in (("quickstart", "train"), ("grpo_swegym", "gpu")):
        refused = run(autocompact, "run", recipe, "policy.model=practice_base", cwd=home)
        [line] = refused.stderr.splitlines()
        assert f'pip install ".[{extra}]"' in line

    succeed("venv/bin/pip", "install", "--no-compile", "torch==2.13.0", cwd=home)
    succeed(*install, f"autocompact[train] @ {address}", cwd=home)
    shutil.rmtree(clone)
    succeed(autocompact, "run", "quickstart", *SHORT_QUICKSTART, cwd=home)
    arms = read_json(home / "runs/quickstart/summary.json")["arms"]
    assert [(arm["episodes"], arm["errors"]) for arm in arms.values()] == [(4, 0)] * 4
    shutil.rmtree(home / "venv")
