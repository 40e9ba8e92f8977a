"""Installed outside the checkout, as users install it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import FIX, ROOT, SUBMIT, chat_response, read_json, task_row, write_rows

pytestmark = pytest.mark.system

UV = ROOT / "launch/uv.sh"
SHORT_QUICKSTART = [
    "tasks.limit=4",
    "stages.collect.tasks.limit=8",
    "stages.grpo.grpo={steps: 2, batch_size: 2, group_size: 2}",
]


def run(*command, cwd):
    unwanted = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"
    variables = {key: value for key, value in os.environ.items() if key not in unwanted}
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


def address_of(clone, source):
    if source == "git":
        return f"git+file://{clone}"
    succeed(UV, "build", "--python", sys.executable, "--out-dir", "dist", cwd=clone)
    return next((clone / "dist").glob("*.whl")).as_uri()


@pytest.fixture
def home(tmp_path):
    """A folder outside any checkout. Its environments take gigabytes, so they do not stay."""
    (folder := tmp_path / "elsewhere").mkdir()
    yield folder
    shutil.rmtree(folder)


def install(requirement, python, home):
    succeed(UV, "venv", "--python", python, "venv", cwd=home)
    succeed(UV, "pip", "install", "--python", "venv/bin/python", requirement, cwd=home)
    assert succeed("venv/bin/python", "-V", cwd=home).startswith(f"Python {python}.")
    return home / "venv/bin/autocompact"


def test_the_base_install_works_on_the_newest_python(clone, home, serve):
    autocompact = install(f"autocompact @ {address_of(clone, 'wheel')}", "3.15", home)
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


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.14", "3.15"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_from_an_installed_copy(clone, home, source, python):
    autocompact = install(f"autocompact[train] @ {address_of(clone, source)}", python, home)
    shutil.rmtree(clone)
    succeed(autocompact, "run", "quickstart", *SHORT_QUICKSTART, cwd=home)
    arms = read_json(home / "runs/quickstart/summary.json")["arms"]
    assert [(arm["episodes"], arm["errors"]) for arm in arms.values()] == [(4, 0)] * 4


def readme_install(extra, address, home, *options):
    """Runs the README's command for a cluster's install, and gives what it printed."""
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [command] = [block for block in blocks if "--overrides" in block]
    command = command.strip().replace("[gpu]", f"[{extra}]")
    succeed(UV, "venv", "--python", sys.executable, cwd=home)
    script = f'uv() {{ {UV} "$@" {" ".join(options)} 2>&1; }}; SOURCE={address}\n{command}'
    return succeed("bash", "-c", script, cwd=home)


def test_the_readme_s_cluster_install_resolves_outside_the_checkout(clone, home):
    planned = readme_install("gpu", address_of(clone, "wheel"), home, "--dry-run")
    assert all(f" + {name}==" in planned for name in ("vllm", "verl", "ray", "cupy-cuda13x"))


@pytest.mark.slow
@pytest.mark.parametrize(("extra", "source"), [("ray", "git"), ("gpu", "wheel")])
def test_the_readme_s_cluster_install_works_outside_the_checkout(clone, home, extra, source):
    readme_install(extra, address_of(clone, source), home)
    code = "import autocompact.cluster.runtime; from vllm.platforms import current_platform"
    command = "env", "AUTOCOMPACT_REHEARSAL=1", ".venv/bin/python", "-c"
    printed = succeed(
        ROOT / "tests/isolated.sh", *command, f"{code} as p; print(type(p))", cwd=home
    )
    assert "TorchPlatform" in printed
