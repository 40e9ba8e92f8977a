"""A team's own repository as a task, written as docs/tasks.md shows it."""

import re
import subprocess

import pytest
from images import GIT
from support import ROOT, lines_of, sandboxes

from autocompact.agent.tools import bash
from autocompact.config import TasksConfig
from autocompact.tasks.load import load_tasks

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
