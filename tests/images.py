"""A Docker daemon of the tests' own, and the images that they build in it."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker
from support import ROOT, needs, shared

from autocompact.config import TasksConfig
from autocompact.environments.host import host_parts
from autocompact.tasks.load import load_tasks
from autocompact.tasks.rows import task_from_row
from autocompact.utils.files import read_rows

PARTS = ROOT / ".venv/images"  # launch/setup-tests.sh makes them.
CALC_IMAGE = "team/calc:latest"
GIT = "git -c user.name=a -c user.email=a@localhost"
# As an official image was: the fix within git's reach, and a tree that set-up has changed.
CALC_REPOSITORY = rf"""
git init -q -b main; mkdir tests
printf 'def add(a, b):\n    return a - b\n' > calc.py; printf 'a=1\r\nb=2\r\n' > win.py
printf 'build/\n*.log\n' > .gitignore; echo '* text=auto' > .gitattributes; echo old > settings
printf 'import calc\n\ndef test_exists():\n    assert calc.add\n' > tests/test_calc.py
git add -A; {GIT} commit -qm base; {GIT} tag -a v1 -m first
git checkout -qb next; sed -i s/-/+/ calc.py; {GIT} commit -qam 'fix add'
git rev-parse HEAD > /later; git tag v9; git remote add origin ../elsewhere
git update-ref refs/remotes/origin/main HEAD; git gc -q; touch "$(ls .git/objects/pack/*.pack | \
  sed s/pack$/keep/)"
echo stashed > settings; {GIT} stash -qm 'fix add again'; git checkout -q main
mkdir build; echo built > build/x.py; echo changed > settings
"""
CALC_TESTS = """\
--- a/tests/test_calc.py
+++ b/tests/test_calc.py
@@ -3,2 +3,5 @@
 def test_exists():
     assert calc.add
+
+def test_add():
+    assert calc.add(1, 2) == 3
"""
CALC_FIX = """\
--- a/calc.py
+++ b/calc.py
@@ -1,2 +1,2 @@
 def add(a, b):
-    return a - b
+    return a + b
"""
CALC_ROW = {
    "instance_id": "calc",
    "problem_statement": "add() subtracts.",
    "image": CALC_IMAGE,
    "patch": CALC_FIX,
    "test_patch": CALC_TESTS,
    "test_cmd": "python -m pytest -rA tests/test_calc.py",
    "FAIL_TO_PASS": ["tests/test_calc.py::test_add"],
    "PASS_TO_PASS": ["tests/test_calc.py::test_exists"],
}
IMAGE_TASK = task_from_row(CALC_ROW, Path())


def eval_script(command, before=""):
    """The columns that make the calc task a row of Verified's schema."""
    tests = f"git checkout HEAD tests\ngit apply <<'END'\n{CALC_TESTS}END"
    run = f": '>>>>> Start Test Output'\n{command}\n: '>>>>> End Test Output'"
    script = f"#!/bin/bash\nset -uxo pipefail\n{before}\n{tests}\n{run}\n"
    return {"eval_script": script, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}


@dataclass
class Daemon:
    folder: Path
    api: docker.APIClient
    pid: int

    @property
    def inside(self):
        """Runs a command in the daemon's network, which has loopback only."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def containers(self):
        return self.api.containers(all=True)

    def build(self, name, steps, context=None):
        with tempfile.TemporaryDirectory() as empty:
            folder = context or Path(empty)
            (folder / "Dockerfile").write_text("\n".join(steps))
            events = list(self.api.build(str(folder), tag=name, rm=True, decode=True))
        assert not any("error" in event for event in events), events[-30:]

    def save(self, name, path):
        with path.open("wb") as file:
            file.writelines(self.api.get_image(name))


def run_step(script):
    return f"RUN {json.dumps(['bash', '-ec', script])}"


def _certificates(folder):
    """One certificate serves as authority, server and client."""
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", *request.split(), *names], cwd=folder, check=True, capture_output=True
    )
    shutil.copy(folder / "cert.pem", folder / "ca.pem")
    files = {"tlscacert": "ca.pem", "tlscert": "cert.pem", "tlskey": "key.pem"}
    options = [f"--{option}={folder / name}" for option, name in files.items()]
    return ["-H", "tcp://127.0.0.1:2376", "--tlsverify", *options]


@contextmanager
def own_daemon():
    ready = os.geteuid() == 0 and shutil.which("dockerd") and (PARTS / "debian.tar").exists()
    needs(ready, "a Docker daemon of the tests' own needs root and launch/setup-tests.sh")
    with tempfile.TemporaryDirectory(prefix="docker") as name:
        folder = Path(name)
        command = [ROOT / "tests/isolated.sh", ROOT / "tests/dockerd.sh", folder]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([*command, *_certificates(folder)], stdout=log, stderr=log)
        try:
            while "API listen on" not in (said := (folder / "log").read_text()):
                assert process.poll() is None, said
                time.sleep(0.1)
            api = docker.APIClient(f"unix://{folder}/socket", timeout=600)
            api.import_image(str(PARTS / "debian.tar"), "team/debian", "latest")
            yield Daemon(folder, api, process.pid)
        finally:
            # Its namespace ends with the first process in it, and all mounts and containers too.
            for child in (
                Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            ):
                os.kill(int(child), signal.SIGKILL)
            process.wait()


def build_calc(daemon):
    steps = [
        "FROM team/debian",
        "ENV FROM_IMAGE=yes",
        "WORKDIR /testbed",
        run_step(CALC_REPOSITORY),
    ]
    daemon.build(CALC_IMAGE, [*steps, run_step("echo 'export ACTIVATED=yes' > ~/.bashrc")])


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
