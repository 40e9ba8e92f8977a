"""The package is as docs/architecture.md draws it."""

import ast
import re

from support import ROOT

from autocompact.config import Config
from autocompact.jobs.recipe import load_recipe

PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = ROOT / "autocompact"
FILES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imports(tree):
    """Each imported name in full, also those that a function imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_table():
    table = PAGE.partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    order = [name for cell in cells for name in re.findall(r"`(\w+)", cell)]
    assert sorted(order) == sorted({part_of(path) for path in FILES} - {"__init__", "__main__"})
    order = ["__main__", *order[: order.index("api")], "__init__", *order[order.index("api") :]]
    for path, tree in FILES.items():
        for name in imports(tree):
            package, _, rest = name.partition(".")
            assert package not in ("tests", "benchmarks", "autocompact_rehearsal"), path
            if package == "autocompact":
                part = rest.partition(".")[0]
                target = part if part in order else "__init__"
                assert order.index(target) >= order.index(part_of(path)), f"{path} imports {name}"


def test_below_the_jobs_nothing_sees_the_whole_recipe_or_asks_which_job_runs():
    above = ("practice", "testing", "cli", "api", "jobs", "config")
    stored = ("report/results.py", "report/html.py", "records/folder.py")  # They read a stored run.
    for path, tree in FILES.items():
        if part_of(path) not in above and str(path) not in stored:
            assert "autocompact.config.Config" not in imports(tree), path
            assert "job" not in [n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute)], (
                path
            )


def test_a_stage_gets_only_its_own_sections():
    words = ["grpo.kl=0.5", "evaluation.network=true", "sft.validation=0.5"]
    jobs = load_recipe(ROOT / "recipes/quickstart.yaml", words)
    changed = [
        [
            name
            for name in ("sft", "grpo", "evaluation", "learner")
            if getattr(job.config, name) != getattr(Config(), name)
        ]
        for job in jobs
    ]
    assert changed == [[], ["sft", "learner"], ["grpo", "learner"], ["evaluation"]]


def test_the_page_fits_two_screens():
    assert len(PAGE.splitlines()) <= 100
