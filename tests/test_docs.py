"""The docs' code runs, their links lead somewhere, and the reference is current."""

import os
import re
import runpy
import subprocess
import sys

import pytest
from support import ROOT, read_lines

import autocompact
from autocompact.config import Config

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell(script, folder):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    run = ["bash", "-ec", script]
    return subprocess.check_output(run, cwd=folder, env=os.environ | {"PATH": path}, text=True)


def test_the_reference_is_current_and_describes_every_key():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["PAGES"]
    for name, page in pages.items():
        stored = (ROOT / "docs/reference" / name).read_text()
        assert stored == page(), "run `python docs/generate_reference.py`"
        assert not re.search(r"\|  \|$", stored, re.MULTILINE), "a key or field has no comment"
    keys = pages["keys.md"]()
    assert all(f"`{name}` |" in keys or f"## {name}\n" in keys for name in Config.__struct_fields__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_s_ten_lines_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    [code] = blocks("README.md", "python")
    exec(code, names := {})
    run = names["run"]
    assert len(code.splitlines()) <= 10 and len(run.metrics) == 2
    assert all(
        update["grad_norm"] > 0 and update["shaped_reward"] < update["reward"]
        for update in run.metrics
    )
    assert '"recall"' in (run.path / "episodes/train/0000000.0.jsonl").read_text()


def test_the_library_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/library.md", "python")), names := {})
    assert len([*names["run"].episodes()]) == 16 and len(names["group"]) == 8


@pytest.mark.system
def test_the_tutorial_trains_with_its_tool_and_its_reward(tmp_path):
    (tmp_path / "mine.py").write_text(*blocks("docs/tutorial.md", "python"))
    [command] = [block for block in blocks("docs/tutorial.md", "bash") if "mine.py" in block]
    shell(f"{command.strip()} grpo.steps=1", tmp_path)
    [update] = read_lines(tmp_path / "runs/mine/metrics.jsonl")
    assert update["shaped_reward"] < update["reward"] and update["grad_norm"] > 0


@pytest.mark.system
def test_the_parts_on_the_extending_page_run(tmp_path):
    (mine := tmp_path / "mine.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    [trial] = [block for block in blocks("docs/extending.md", "bash") if "roll_out" in block]
    assert shell(trial, tmp_path) == "3\n\n"
    parts = {"grpo.reward": "frugal", "grpo.loss": "clipped", "context.strategy": "Forgetting"}
    parts |= {"agent.loop": "UntilItTalks", "tasks.source": "greetings", "grader": "GreetingGrader"}
    words = [f"{key}={mine}:{name}" for key, name in parts.items()]
    words += [
        "tasks.validate=false",
        "grpo={steps: 1, batch_size: 2, group_size: 2}",
        "limits.steps=2",
    ]
    run = autocompact.run("practice_grpo", *words, {"out": tmp_path / "run"})
    assert [episode.reward for episode in run.episodes()] == [0] * 4
    assert run.metrics[0]["shaped_reward"] < 0
