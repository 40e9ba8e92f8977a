"""The images that tests build in their Docker daemon, with the daemon's own names."""

import json
import shutil
import subprocess
from pathlib import Path

from autocompact.config import TasksConfig
from autocompact.environments.host import host_parts
from autocompact.tasks.load import load_tasks
from autocompact.tasks.rows import task_from_row
from autocompact.utils.files import read_rows
from testkit import needs, shared
from testkit.daemon import (
    CALC_FIX as CALC_FIX,
    CALC_IMAGE as CALC_IMAGE,
    CALC_ROW,
    GIT,
    PARTS,
    build_calc as build_calc,
    eval_script as eval_script,
    own_daemon as own_daemon,
    run_step,
)

IMAGE_TASK = task_from_row(CALC_ROW, Path())


def build_conda(daemon, folder):
    needs((PARTS / "testbed.done").exists(), "the conda image needs micromamba")
    for name in ("conda", "testbed"):
        subprocess.run(["cp", "-a", PARTS / name, folder], check=True)
    steps = ["COPY conda /opt/miniconda3", "COPY testbed /opt/miniconda3/envs/testbed"]
    steps += ["STOPSIGNAL SIGKILL"]  # Or the official harness waits 15 seconds for each container.
    daemon.build("team/conda", ["FROM team/debian", *steps], folder)


def build_official(daemon, folder, instance_id, more_packages=(), set_up=""):
    """An image with the official layout, and Verified's own row, pointed at that image."""
    [task] = load_tasks(TasksConfig(str(shared("tasks/local.jsonl")), ids=[instance_id]))
    parts = host_parts(task.repository)
    shutil.copytree(parts.tree, folder / "tree", symlinks=True)
    wheel = [parts.venv / "bin/python", "-m", "pip", "wheel", "-q", "-w", folder / "wheels"]
    subprocess.run(
        [*wheel, "--no-deps", "setuptools<70", *task.repository.pip_packages], check=True
    )
    if more_packages:
        subprocess.run([*wheel, *more_packages], check=True)
    script = f"""
    git init -q; git add -Af; GIT_AUTHOR_DATE='@0 +0000' {GIT} commit -qm base; git tag base
    source /opt/miniconda3/bin/activate; conda activate testbed
    export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
    pip install -q --no-deps 'setuptools<70' {" ".join(map(repr, task.repository.pip_packages))}
    pip install -q pip {" ".join(map(repr, more_packages))}
    pip install -q --no-deps --no-build-isolation -e .
    printf '[global]\\nno-index = true\\n' > /etc/pip.conf
    {set_up}
    """
    [row] = (
        row
        for _, row in read_rows(shared("rows/swe_bench_verified_new_schema.parquet"))
        if row["instance_id"] == instance_id
    )
    steps = ["FROM team/conda", "COPY tree /testbed", "COPY wheels /wheels", "WORKDIR /testbed"]
    daemon.build(row["image"], [*steps, run_step(script)], folder)
    # The tree is a release near the row's commit, and lacks a few of its tests.
    script = row["eval_script"].replace(row["base_commit"], "base")
    return row | {"eval_script": script, "PASS_TO_PASS": json.dumps(task.pass_to_pass)}
