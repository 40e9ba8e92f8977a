"""A team's own repository as a task, written as docs/tasks.md shows it."""

import asyncio
import json
import re
import shutil
import socket
import subprocess

import pytest
import yaml
from images import GIT
from support import ROOT, lines_of, needs, sandboxes, write_rows

from autocompact.config import TasksConfig
from autocompact.errors import UserError
from autocompact.sandbox.base import shell
from autocompact.tasks.load import load_tasks
from autocompact.tasks.patches import paths_of
from autocompact.tasks.rows import task_from_row
from autocompact.tools.built_in import bash

HISTORY = rf"""
git init -q -b main shop; cd shop; mkdir -p src/shop tests
printf '[project]\nname = "shop"\nversion = "1"\n' > pyproject.toml
echo 'def price(x): return int(x)' > src/shop/__init__.py
git add -A; {GIT} commit -qm base; git tag v1.4
sed -i s/int/round/ src/shop/__init__.py
printf 'import shop\ndef test_rounds(): assert shop.price(1.9) == 2\n' > tests/test_price.py
git add -A; {GIT} commit -qm 'fix the price'; git tag v1.4.1
"""


@pytest.fixture
def example(tmp_path):
    subprocess.run(["bash", "-ec", HISTORY], cwd=tmp_path, check=True)
    text = re.search(r"```yaml\n(tasks:.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)[1]
    (tmp_path / "shop.yaml").write_text(text)
    return tmp_path / "shop.yaml"


@pytest.mark.parametrize("source", ["shop", "file://{}/shop"])
@pytest.mark.system
async def test_it_is_set_up_without_its_later_history(example, monkeypatch, source):
    monkeypatch.setenv("XDG_CACHE_HOME", str(example.parent / "cache"))
    text = example.read_text().replace("./shop", source.format(example.parent))
    example.write_text(text.replace("pip install -e . pytest", "echo made > by_set_up"))
    [task] = load_tasks(TasksConfig(str(example)))
    async with sandboxes().open(task) as workspace:
        said = await bash(
            workspace.sandbox, 10, "git log --all --format=%s; git tag; cat by_set_up"
        )
        assert (said, await workspace.patch()) == ("base\nv1.4\nmade\n", b"")


@pytest.mark.system
def test_the_example_is_a_valid_task(example, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(example.parent / "cache"))
    lines = lines_of(capsys, "validate", example, "tasks.validation_repeats=1")
    assert lines == {"shop-rounding": {"kept": True, "reason": None}}


def test_with_a_base_image_it_is_built_in_docker(example, daemon, capsys):
    text = example.read_text() + "    image: team/debian\n"
    install = "echo /testbed/src > /usr/lib/python3/dist-packages/shop.pth"
    example.write_text(text.replace("pip install -e . pytest", install))
    assert lines_of(capsys, "grade", example, "gold")["shop-rounding"]["outcome"] == "resolved"
    example.write_text(text.replace("pip install -e . pytest", "echo no compiler; exit 1"))
    assert "no compiler" in lines_of(capsys, "prepare", example, status=2)["shop-rounding"]["error"]


def in_sandbox(path, command):
    [task] = load_tasks(TasksConfig(str(path)))

    async def run():
        async with sandboxes().open(task) as workspace:
            return await bash(workspace.sandbox, 30, command)

    return asyncio.run(run())


def with_setup(example, setup, **changes):
    row = yaml.safe_load(example.read_text())["tasks"][0] | {"setup": setup} | changes
    row = {key: value for key, value in row.items() if value is not None}
    return write_rows(example.with_suffix(".jsonl"), row)


@pytest.mark.system
def test_set_up_has_a_network_and_nothing_else_of_the_host(example, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-secret")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://me:sk-test-secret@packages.invalid/simple")
    (tmp_path / "private").write_text("sk-test-secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        # slirp4netns would pass the second address on to the host's loopback.
        reach = [f"/dev/tcp/{host}/{server.getsockname()[1]}" for host in ("127.0.0.1", "10.0.2.2")]
        setup = f"""exec > seen 2>&1; set +e; env; cat /proc/net/route {tmp_path}/private
            touch {tmp_path}/made; for place in {" ".join(reach)}; do
            timeout 2 bash -c "echo > $place && echo reached"; done; true"""
        seen = in_sandbox(with_setup(example, setup), "cat seen")
    assert "tap0" in seen and "PIP_EXTRA_INDEX_URL=https://packages.invalid/simple" in seen
    assert "sk-test-secret" not in seen and "reached" not in seen
    assert not (tmp_path / "made").exists()


def test_a_row_from_the_hub_cannot_name_a_folder_or_a_program_of_the_host(example):
    row = json.loads(with_setup(example, "").read_text())
    for source in (f"{example.parent}/shop", f"file://{example.parent}/shop"):
        with pytest.raises(ValueError, match="must be a web address"):
            task_from_row(row | {"source": source}, None)
    with pytest.raises(ValueError, match="python"):
        task_from_row(row | {"python": "/../sh"}, example.parent)


@pytest.mark.system
def test_a_submodule_is_there_and_its_later_history_is_not(example, tmp_path):
    history = f"""git init -q vendor; cd vendor; echo old > a; git add a; {GIT} commit -qm old
        cd ../shop; git -c protocol.file.allow=always submodule -q add ../vendor
        {GIT} commit -qm vendored; cd ../vendor; echo mended > a; {GIT} commit -qam mended
        cd ../shop/vendor; git fetch -q"""
    subprocess.run(["bash", "-ec", history], cwd=tmp_path, check=True)
    setup = f"""git submodule update --init; git init -q clone; cd clone
        for word in one mended; do {GIT} commit -q --allow-empty -m $word; done
        git checkout -q @~"""
    look = "cat vendor/a; printf -- '--git-dir=%s\\n' */.git | xargs -I@ git @ cat-file "
    look += "--batch-all-objects --batch"
    for source in ("./shop", f"file://{tmp_path}/shop"):
        rows = with_setup(example, setup, source=source, base_commit="HEAD", fix_commit=None)
        said = in_sandbox(rows, look)
        assert said.startswith("old\n") and "one" in said and "mended" not in said


@pytest.mark.system
def test_the_base_is_the_fix_s_parent_and_files_need_not_be_utf_8(example, tmp_path):
    history = rf"""cd shop; printf 'caf\351\n' > menu; git add -A; {GIT} commit -qm menu; git tag v2
        echo later > more; git add -A; {GIT} commit -qm later"""
    subprocess.run(["bash", "-ec", history], cwd=tmp_path, check=True)
    rows = with_setup(example, "", base_commit=None, fix_commit="v2")
    [task] = load_tasks(TasksConfig(str(rows)))
    assert paths_of(task.gold_patch) == {"menu"}
    assert (
        in_sandbox(rows, shell(t"git apply <<<{task.gold_patch}; od -An -c menu")).split()[3]
        == "351"
    )
    with pytest.raises(UserError, match="must be an ancestor"):
        load_tasks(TasksConfig(str(with_setup(example, "", base_commit="HEAD", fix_commit="v2"))))


@pytest.mark.system
def test_python_3_15_starts_without_a_word(example):
    needs(shutil.which("python3.15"), "Python 3.15 is not on PATH")
    assert in_sandbox(with_setup(example, "", python="3.15"), "python -c 'print(1)'") == "1\n"
