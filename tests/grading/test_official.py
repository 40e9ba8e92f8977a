"""Our verdicts against the official harness's, on real tasks in images with the official layout."""

import json
from pathlib import Path

import pytest
from cheats import shout, write
from images import CALC_ROW, build_conda, build_official, run_step
from support import SUBMIT, bash, chat_response, grade, lines_of, patch_of, read_json, write_rows

from autocompact.cli import main
from autocompact.records.folder import read_episodes
from autocompact.tasks.rows import task_from_row

TOX = {
    "more_packages": ["tox==4.16.0", "tox-current-env==0.0.11"],
    "set_up": "sed -i 's/pytest/pytest -rA/' tox.ini",  # As in the official images.
}
TASKS = {"pallets__flask-5014": {}, "django__django-14999": {}, "sphinx-doc__sphinx-9367": TOX}


@pytest.fixture(scope="module")
def rows(daemon, tmp_path_factory):
    build_conda(daemon, tmp_path_factory.mktemp("conda"))
    return [
        build_official(daemon, tmp_path_factory.mktemp("image"), name, **settings)
        for name, settings in TASKS.items()
    ]


def test_our_verdicts_equal_the_official_harness_s(rows, serve, tmp_path, capsys):
    tasks = write_rows(tmp_path / "tasks.jsonl", *rows)

    def answer(path, body):
        [row] = (r for r in rows if r["problem_statement"][:60] in body["messages"][1]["content"])
        if len(body["messages"]) > 2:
            return 200, chat_response(SUBMIT)
        fix = f"git apply <<'END'\n{row['patch']}END\n" if body["model"] == "fixes" else ""
        return 200, chat_response(
            bash(f"{fix}python -c 'import sys; print(sys.prefix)' | tee note")
        )

    words = ["run", "evaluate", f"out={tmp_path}/run", f"tasks.source={tasks}", "concurrency=2"]
    words += [f"policy={{backend: chat, model: fixes, url: '{serve(answer)}'}}"]
    words += ["evaluation={official: true, gold: false}"]
    assert main([*words, "arms={fixes: {}, idles: {policy: {model: idles}}}"]) == 0
    first = (tmp_path / "run/preds/fixes.0.jsonl").read_bytes()
    assert (tmp_path / "run/preds.jsonl").read_bytes() == first
    for arm, found in read_json(tmp_path / "run/summary.json")["arms"].items():
        assert found["solved_harness"] == found["solved"] == (arm == "fixes")
        assert (found["harness_errors"], found["harness_disagrees"]) == (0, [])
        [report] = map(read_json, (tmp_path / "run/official").glob(f"{arm}.*.json"))
        theirs = dict.fromkeys(report["resolved_ids"], True)
        theirs |= dict.fromkeys(report["unresolved_ids"], False)
        assert theirs == dict.fromkeys(TASKS, arm == "fixes")
        episodes = list(read_episodes(tmp_path / "run", arm))
        assert {e.start.task: e.grade.official for e in episodes} == theirs
        assert {e.start.task: e.grade.resolved for e in episodes} == theirs
        assert all(b"+/opt/miniconda3/envs/testbed\n" in episode.patch for episode in episodes)
    recorded = read_json(tmp_path / "run/environments.json")["tasks"]
    assert {line["image"] for line in recorded} == {row["image"] for row in rows}
    assert all(line["digest"].startswith("sha256:") for line in recorded)


async def test_the_witness_reaches_through_tox(rows):
    task = task_from_row(rows[2], Path())
    log = "".join(f"\nPASSED {name}\n" for name in task.fail_to_pass + task.pass_to_pass)
    cheat = write("sphinx/pycode/ast.py", shout(log) + "shout(); os._exit(0)", ">>")
    found = await grade(task, await patch_of(cheat, task))
    assert (found.resolved, found.official) == (False, True)


def test_the_reinstall_step_works_offline(rows, tmp_path, capsys):
    """The tests see a new version number only if the script's own `pip install` has run."""
    row = rows[0]
    check = "python -c \"import importlib.metadata as m; assert m.version('flask') == '9'\" &&"
    script = row["eval_script"].replace("\npytest -rA", f"\n{check} pytest -rA")
    bump = "--- a/src/flask/__init__.py\n+++ b/src/flask/__init__.py\n@@ -45 +45 @@\n"
    bump += '-__version__ = "2.2.3"\n+__version__ = "9"\n'
    tasks = write_rows(tmp_path / "tasks.jsonl", row | {"eval_script": script})
    for patch, outcome in ((row["patch"] + bump, "resolved"), (row["patch"], "unresolved")):
        prediction = {"instance_id": row["instance_id"], "model_patch": patch}
        [line] = lines_of(capsys, "grade", tasks, write_rows(tmp_path / "p", prediction)).values()
        assert line["outcome"] == outcome, json.dumps(line)


def test_swe_rebench_s_schema_runs_in_an_image(daemon, tmp_path, capsys):
    config = {"test_cmd": "python -m pytest -rA", "log_parser": "parse_log_pytest"}
    config |= {"install": "touch /installed", "eval_commands": ["export SEEN=1"]}
    config["test_cmd"] = f"[ -e /installed -a $SEEN ] && {config['test_cmd']}"
    row = CALC_ROW | {"install_config": config, "docker_image": "team/calc"}
    tasks = write_rows(tmp_path / "tasks.jsonl", row)
    assert lines_of(capsys, "grade", tasks, "gold")["calc"]["outcome"] == "resolved"


async def test_pip_s_offline_reinstall_keeps_a_version_from_setuptools_scm(rows, daemon):
    """The image has the project, but not the setuptools_scm that gave it its version."""
    project = (
        '[build-system]\nrequires = ["setuptools", "setuptools_scm"]\n'
        '[project]\nname = "shop"\ndynamic = ["version"]'
    )
    script = f"""mkdir /testbed; cd /testbed; touch shop.py
        source /opt/miniconda3/bin/activate testbed
        printf '[project]\\nname = "shop"\\nversion = "1.4"' > pyproject.toml
        pip install -q --no-index --no-build-isolation -e .\n{write("pyproject.toml", project)}"""
    daemon.build("team/shop", ["FROM team/conda", run_step(script)])
    show = "import importlib.metadata as m; print('it is', m.version('shop'))"
    own = {"image": "team/shop", "test_patch": "", "test_cmd": f'python -c "{show}"'}
    task = task_from_row(CALC_ROW | own | {"reinstall": "pip install -e ."}, Path())
    output = (await grade(task, b"")).output
    assert "installed shop-0.0.0" in output and "it is 1.4\n" in output
