"""Task sets: their schemas, files, filters and faults."""

import json
import shlex
import shutil

import pytest
from images import CALC_FIX
from support import TASK, grade, lines_of, read_lines, shared, task_row, write_rows

from autocompact.cli import main
from autocompact.config import TasksConfig
from autocompact.errors import UserError
from autocompact.tasks.load import load_tasks
from autocompact.utils.files import read_rows

VERIFIED = "rows/swe_bench_verified_new_schema.parquet"


def load(name, **filters):
    return load_tasks(TasksConfig(str(shared(name)), **filters))


def ids(tasks):
    return [task.id for task in tasks]


@pytest.mark.system
def test_every_verified_row_has_its_own_image_and_script():
    rows, tasks = [row for _, row in read_rows(shared(VERIFIED))], load(VERIFIED)
    assert len({task.repository.name for task in tasks}) == len(rows) == 500
    for row, task in zip(rows, tasks, strict=True):
        name = task.id.lower().replace("__", "_1776_")
        assert task.repository.name == f"swebench/sweb.eval.x86_64.{name}:latest" == row["image"]
        assert task.eval_script == row["eval_script"]
        assert f"Output'\n{task.test_command}\n: '>>>>> End" in task.eval_script
        assert task.fail_to_pass == json.loads(row["FAIL_TO_PASS"])


# As the harnesses SWE-Gym/SWE-Bench-Fork (242429c) and SWE-rebench/SWE-bench-fork (39316f7) give.
GYM_COMMANDS = {
    "getmoto": "pytest -n0 -rA",
    "facebookresearch": "pytest -rA --tb=long",
    "dask": "pytest -n0 -rA --color=no",
    "conan-io": "pytest -n0 -rA",
    "iterative": "pytest -rA",
}


def files_of(patch):
    return [line.split(" b/")[1] for line in patch.splitlines() if line.startswith("diff --git")]


@pytest.mark.system
def test_swe_gym_rows_get_the_images_and_commands_of_their_harness():
    tasks = {task.id: task for task in load("rows/swe_gym.jsonl")}
    image = tasks["conan-io__conan-10960"].repository
    assert image.name == "xingyaoww/sweb.eval.x86_64.conan-io_s_conan-10960:latest"
    assert image.exports == ["export PYTHONPATH=${PYTHONPATH:-}:/testbed"]
    *start, cases = shlex.split(tasks.pop("python__mypy-17071").test_command)
    assert start == ["pytest", "-rA", "-k"]
    assert cases.startswith("testTypeGuardTypeVarReturn or ")
    assert len(tasks) == 9
    for name, task in tasks.items():
        start = GYM_COMMANDS[name.split("__")[0]]
        assert task.test_command == " ".join([start, *files_of(task.test_patch)])


@pytest.mark.system
def test_swe_rebench_rows_get_the_images_and_commands_of_their_harness():
    rows = read_lines(shared("rows/swe_rebench.jsonl"))
    for row, task in zip(rows, load("rows/swe_rebench.jsonl"), strict=True):
        config = row["install_config"]
        assert task.repository.name == f"{row['docker_image']}:latest"
        assert task.test_command == " ".join([config["test_cmd"], *files_of(task.test_patch)])
        assert (task.reinstall, task.log_parser) == (config["install"], config["log_parser"])


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("swe_bench_verified.parquet", "row 1: .*use the data set SWE-bench/SWE-bench_Verified"),
        ("swe_polybench.jsonl", "line 1: .*SWE-PolyBench"),
    ],
)
@pytest.mark.system
def test_rows_that_cannot_run_say_what_to_use(name, fault):
    with pytest.raises(UserError, match=fault):
        load(f"rows/{name}")


@pytest.mark.system
def test_a_swe_rebench_row_without_an_image_names_the_split(tmp_path):
    row = read_lines(shared("rows/swe_rebench.jsonl"))[0] | {"docker_image": None}
    with pytest.raises(UserError, match="`filtered` split"):
        load_tasks(TasksConfig(str(write_rows(tmp_path / "rows.jsonl", row))))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`datasets` takes a folder that is laid out as a repository on the hub for that repository."""
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    gym = [r for r in read_lines(shared("rows/swe_gym.jsonl")) if r["repo"] == "getmoto/moto"]
    for name, split, rows in [
        ("SWE-bench/SWE-bench_Verified", "test", None),
        ("SWE-Gym/SWE-Gym", "train", gym),
        ("nebius/SWE-rebench", "filtered", read_lines(shared("rows/swe_rebench.jsonl"))),
    ]:
        (folder := tmp_path / name / "data").mkdir(parents=True)
        path = folder / f"{split}-00000-of-00001.parquet"
        datasets.Dataset.from_list(rows).to_parquet(path) if rows else shutil.copy(
            shared(VERIFIED), path
        )


def test_each_set_loads_by_its_name_or_its_hub_id(hub):
    for name, hub_id, expected in [
        ("swe_bench_verified", "SWE-bench/SWE-bench_Verified", load(VERIFIED)),
        ("swe_gym", "SWE-Gym/SWE-Gym", load("rows/swe_gym.jsonl")[:5]),
        ("swe_rebench", "nebius/SWE-rebench", load("rows/swe_rebench.jsonl")),
    ]:
        assert load_tasks(TasksConfig(name)) == load_tasks(TasksConfig(hub_id)) == expected
    with pytest.raises(UserError, match="nobody/nothing cannot be loaded"):
        load_tasks(TasksConfig("nobody/nothing"))


@pytest.mark.parametrize("source", ["swe_bench_verified", "SWE-bench/SWE-bench_Verified"])
def test_training_on_verified_is_refused(hub, tmp_path, capsys, source):
    words = [
        "run",
        "grpo_swegym",
        "cluster.device=cpu",
        "policy.model=practice_base",
        f"out={tmp_path}/run",
    ]
    assert main([*words, f"tasks={{source: {source}, limit: 1}}"]) == 2
    assert "swe_bench_verified: astropy__astropy-12907." in capsys.readouterr().err


@pytest.mark.system
def test_training_on_evaluation_tasks_is_refused_by_name(tmp_path, capsys):
    words = ["run", "collect", "policy.model=practice_base", "judge.rules=a:B", f"out={tmp_path}/r"]
    words += [f"tasks.source={shared('tasks/local.jsonl')}", f"tasks.held_out=[{shared(VERIFIED)}]"]
    assert main(words) == 2
    said = capsys.readouterr().err
    assert "shares 32 tasks" in said and "pallets__flask-5014" in said and "moto" not in said


@pytest.mark.system
def test_a_dry_run_lists_images_and_commands(capsys):
    name = "django__django-11490"
    lines = lines_of(capsys, "prepare", shared(VERIFIED), "--dry-run", f"tasks.ids=[{name}]")
    assert lines[name]["image"] == "swebench/sweb.eval.x86_64.django_1776_django-11490:latest"
    assert lines[name]["test_command"].endswith("--parallel 1 queries.test_qs_combinators")
    assert "export LC_ALL=en_US.UTF-8" in load(VERIFIED, ids=[name])[0].repository.exports


def test_predictions_may_be_one_object_by_id(tmp_path, capsys):
    tasks = write_rows(tmp_path / "tasks.jsonl", task_row())
    by_id = {"calc": {"instance_id": "calc", "model_patch": CALC_FIX}}
    for indent in (None, 2):
        (tmp_path / "preds.json").write_text(json.dumps(by_id, indent=indent))
        lines = lines_of(capsys, "grade", tasks, tmp_path / "preds.json")
        assert lines["calc"]["outcome"] == "resolved"


@pytest.mark.system
def test_filters():
    everything = ids(load(VERIFIED))
    assert ids(load(VERIFIED, start=10, stop=13)) == everything[10:13]
    assert ids(load(VERIFIED, exclude=everything[:2], limit=1)) == [everything[2]]
    assert len(load(VERIFIED, repos=["PSF/requests", "pallets/flask"])) == 9
    draws = [ids(load(VERIFIED, sample=20, sample_seed=seed)) for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2] and len(set(draws[0])) == 20
    for filters in ({"repos": ["no/body"]}, {"ids": ["nobody"]}, {"sample": 501}, {"start": 500}):
        with pytest.raises(UserError, match=r"no/?body|only 500|none that the filters leave"):
            load(VERIFIED, **filters)


async def test_practice_tasks_are_solvable_and_evaluation_s_are_unseen():
    test, train = (load_tasks(TasksConfig(name)) for name in ("practice", "practice_train"))
    assert not {task.gold_patch for task in test} & {task.gold_patch for task in train}
    for task in test[:10]:
        grades = [await grade(task, patch) for patch in (task.gold_patch.encode(), b"")]
        assert [found.resolved for found in grades] == [True, False]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks.jsonl", json.dumps(task_row())),
        ("tasks.jsonl", json.dumps(task_row()).replace("test_patch", "Test_Patch")),
        ("TASKS.JSON", json.dumps([task_row()], indent=1)),
        ("tasks.json", json.dumps(task_row(), indent=1)),
        ("tasks.YML", f"tasks:\n- {json.dumps(task_row())}"),
    ],
)
def test_a_file_as_windows_saves_it_gives_the_same_tasks(tmp_path, name, text):
    (tmp_path / name).write_bytes(f"\ufeff\n{text}\n\n".replace("\n", "\r\n").encode())
    assert load_tasks(TasksConfig(str(tmp_path / name))) == [TASK]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, "calc occurs twice"),
        ({"instance_id": "../x"}, "instance_id"),
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS"),
        ({"PASS_TO_PASS": "['a']"}, "PASS_TO_PASS"),
        ({"problem_statement": None}, "problem_statement"),
        ({"local_env": None}, "local_env"),
        ({"local_env": {"test_cmd": "true"}}, "local_env.*log_parser"),
        ({"local_env": None, "test_cmd": "true", "image": "a b"}, "image"),
        ({"local_env": None, "test_cmd": "true", "source": "absent"}, "source"),
        ({"local_env": None, "test_cmd": "true", "source": "https://a:b@host/c"}, "password"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, changes, fault):
    path = write_rows(tmp_path / "tasks.jsonl", task_row(), task_row(**changes))
    with pytest.raises(UserError, match=rf"tasks\.jsonl, line 2: .*{fault}"):
        load_tasks(TasksConfig(str(path)))


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.yaml", "\ntasks:\n- {instance_id: a, set_up: b}", "line 3: .*did you mean `setup`"),
        ("a.yaml", "source: a.yaml", "goes round"),
        ("a.yaml", "ids: [a]", "exactly one of"),
        ("a.yaml", "tasks: [", "a.yaml"),
        ("a.parquet", "text", "not a readable Parquet"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, fault):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=fault):
        load_tasks(TasksConfig(str(tmp_path / name)))
