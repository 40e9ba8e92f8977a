"""What a user types or saves means what they meant, or is refused by name."""

import json

import pytest
import yaml
from hypothesis import given, strategies as st
from images import CALC_FIX
from support import PRACTICE, ROOT, lines_of, task_row, write_rows

from autocompact.cli import main
from autocompact.config import TasksConfig
from autocompact.config.overrides import read_override
from autocompact.errors import UserError
from autocompact.jobs.recipe import load_recipe
from autocompact.tasks.load import load_tasks
from autocompact.utils.typed_yaml import parse

TASK = """\
  - instance_id: 007
    problem_statement: no
    image: a
    test_cmd: true
    FAIL_TO_PASS: [1.10, on, 12:30]
"""


def settings(*words):
    return load_recipe(ROOT / "recipes/evaluate.yaml", [*PRACTICE, *words])[0].config


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("policy.model=007", "007"),
        ("policy.model=12:30", "12:30"),
        ("policy.model=1.10", "1.10"),
        ("policy.model=no", "no"),
        ("policy.model=a: b #c", "a: b #c"),
        ("policy.model='null'", "null"),
        ("policy.url=null", None),
        ("limits.steps=010", 10),
        ("limits.tokens=1e5", 100_000),
        ("limits.tokens=100_000", 100_000),
        ("limits.seconds=.5", 0.5),
        ("tasks.shuffle=Yes", True),
        ("tasks.ids=t0", ["t0"]),
        ("tasks.ids=[007, 1e3]", ["007", "1e3"]),
        ("policy.server_args=[--max-model-len,4096]", ["--max-model-len", "4096"]),
        (
            "policy.request={a: 1, b: 007, c: '2', d: false}",
            {"a": 1, "b": "007", "c": "2", "d": False},
        ),
    ],
)
def test_a_value_is_read_by_its_key_s_type(word, value):
    section, key = word.partition("=")[0].split(".")
    assert getattr(getattr(settings(word), section), key) == value


@pytest.mark.parametrize("name", ["007", "12:30", "1e3", "no"])
def test_so_is_one_in_a_file_an_arm_or_a_stage(tmp_path, name):
    assert settings(f"out={name}").out.endswith(f"/{name}")
    own = f"{{policy: {{model: {name}}}, limits: {{steps: 010}}}}"
    (tmp_path / "r.yaml").write_text(f"arms: {{{name[0]}: {own}}}\nstages: {{s: {own}}}")
    stage, job = load_recipe(tmp_path / "r.yaml")
    for config in (stage.config, job.arms[name[0]]):
        assert (config.policy.model, config.limits.steps) == (name, 10)


@given(st.text(st.characters(codec="utf-8")).filter(str.strip))
def test_any_text_is_a_name_as_it_stands(text):
    if text[0] not in "'\"":
        assert read_override(f"policy.model={text}") == {"policy": {"model": text}}


@given(
    st.recursive(
        st.text(st.characters(codec="utf-8", categories=["L", "N", "P", "Zs"]), min_size=1),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab01", min_size=1), inner),
    )
)
def test_whatever_pyyaml_writes_is_read_back(value):
    assert parse(yaml.safe_dump(value)) == value


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("limits.usd=", "`limits.usd` has no value"),
        ("limits={usd: }", "`limits.usd` has no value"),
        ("limits.steps=12:30", "limits.steps"),
        ("limits.steps=2.5", "limits.steps"),
        ("tasks.ids=[]", "tasks.ids is empty"),
        ("tasks.exclude=[typo]", "tasks.exclude: there is no task typo"),
        ("judge.max_usd=5", "judge.max_usd would be ignored"),
        ("grpo.steps=5", "grpo.steps would be ignored"),
        ("limits={steps: 1, steps: 2}", "`steps` occurs twice"),
        pytest.param(f"context.options={'[' * 3000}{']' * 3000}", "nest", id="deep value"),
        pytest.param(f"context.options{'.a' * 3000}=1", "nested more", id="deep key"),
    ],
)
def test_a_slip_is_refused_by_name(tmp_path, capsys, word, cause):
    assert main(["run", "evaluate", *PRACTICE, f"out={tmp_path}/run", word]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_value_that_a_stage_overrides_is_refused():
    with pytest.raises(UserError, match=r"as stages\.grpo\.grpo\.steps is set"):
        load_recipe(ROOT / "recipes/quickstart.yaml", ["grpo.steps=20"])


@pytest.mark.parametrize("form", ["&a{0} [{1}]", "[{2}]", "'{3}'"])
def test_a_recipe_that_multiplies_is_refused(tmp_path, form):
    lines = ["context:", "  options:", "    a0: &a0 x"]
    for level in range(1, 12):
        alias, reference = f"*a{level - 1}, ", f"${{context.options.a{level - 1}}}"
        value = form.format(level, alias * 9, f"'{reference}', " * 9, reference * 9)
        lines.append(f"    a{level}: {value}")
    (tmp_path / "r.yaml").write_text("\n".join(lines))
    with pytest.raises(UserError, match="repeat too much"):
        load_recipe(tmp_path / "r.yaml")


def test_what_a_dry_run_prints_is_a_recipe(tmp_path, capsys):
    assert main(["run", "evaluate", *PRACTICE, "--dry-run"]) == 0
    (tmp_path / "r.yaml").write_text(capsys.readouterr().out)
    assert load_recipe(tmp_path / "r.yaml")[0].config == settings()


def test_a_task_file_s_values_are_text(tmp_path):
    (tmp_path / "t.yaml").write_text(f"tasks:\n{TASK}")
    [task] = load_tasks(TasksConfig(f"{tmp_path}/t.yaml"))
    assert (task.id, task.statement, task.test_command) == ("007", "no", "true")
    assert task.fail_to_pass == ["1.10", "on", "12:30"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.yaml", f"tasks:\n{TASK}tasks:\n{TASK}", "line 7: the key `tasks` occurs twice"),
        ("t.yaml", f"tasks:\n{TASK}{TASK.replace('-', ' ')}", "line 7: the key `instance_id`"),
        ("t.yaml", f"tasks:\n{TASK}---\ntasks:\n{TASK}", "several documents"),
        (
            "t.yaml",
            f"tasks:\n{TASK.replace('no', 'Café, see #12')}",
            "line 3: `#` begins a comment",
        ),
        ("t.jsonl", json.dumps(task_row())[:-1] + ', "instance_id": "b"}', "`instance_id` occurs"),
    ],
)
def test_a_task_is_never_dropped_silently(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        load_tasks(TasksConfig(str(tmp_path / name)))


def test_predictions_as_people_save_them(tmp_path, capsys):
    tasks = write_rows(tmp_path / "tasks.jsonl", task_row(), task_row(instance_id="b"))
    patches = {"calc": CALC_FIX.rstrip("\n"), "b": CALC_FIX.replace("\n", "\r\n")}
    lines = [
        json.dumps({"Instance_ID": name, "model_patch": text}) for name, text in patches.items()
    ]
    (tmp_path / "p.jsonl").write_text("".join(f"\ufeff{line}\r\n\r\n" for line in lines))
    found = lines_of(capsys, "grade", tasks, tmp_path / "p.jsonl")
    assert [line["outcome"] for line in found.values()] == ["resolved"] * 2
