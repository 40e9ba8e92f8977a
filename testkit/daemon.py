"""A private Docker daemon, and the small image of the calc task that is built in it."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker

from testkit import ROOT, needs, system_only

PARTS = ROOT / ".venv/images"  # launch/setup-tests.sh makes them.
CALC_IMAGE = "team/calc:latest"
GIT = "git -c user.name=a -c user.email=a@localhost"
# As in some official images, git can reach the fix, and the set-up has changed the tree.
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
CALC_ROW: dict[str, Any] = {
    "instance_id": "calc",
    "problem_statement": "add() subtracts.",
    "image": CALC_IMAGE,
    "patch": CALC_FIX,
    "test_patch": CALC_TESTS,
    "test_cmd": "python -m pytest -rA tests/test_calc.py",
    "FAIL_TO_PASS": ["tests/test_calc.py::test_add"],
    "PASS_TO_PASS": ["tests/test_calc.py::test_exists"],
}


def eval_script(command: str, before: str = "") -> dict[str, str]:
    """Return the columns that make the calc task a row of Verified's schema."""
    tests = f"git checkout HEAD tests\ngit apply <<'END'\n{CALC_TESTS}END"
    run = f": '>>>>> Start Test Output'\n{command}\n: '>>>>> End Test Output'"
    script = f"#!/bin/bash\nset -uxo pipefail\n{before}\n{tests}\n{run}\n"
    return {"eval_script": script, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}


@dataclass
class Daemon:
    """A running Docker daemon, and the folder that holds its socket and its state."""

    folder: Path
    api: docker.APIClient
    pid: int

    @property
    def inside(self) -> list[str]:
        """The prefix that runs a command in the daemon's network, which has loopback only."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def containers(self) -> Any:
        return self.api.containers(all=True)

    def build(self, name: str, steps: list[str], context: Path | None = None) -> None:
        with tempfile.TemporaryDirectory() as empty:
            folder = context or Path(empty)
            (folder / "Dockerfile").write_text("\n".join(steps))
            events = list(self.api.build(str(folder), tag=name, rm=True, decode=True))
        assert not any("error" in event for event in events), events[-30:]

    def save(self, name: str, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.api.get_image(name))


def run_step(script: str) -> str:
    return f"RUN {json.dumps(['bash', '-ec', script])}"


def _certificates(folder: Path) -> list[str]:
    """Make one certificate for authority, server and client, and return dockerd's options."""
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
def own_daemon() -> Iterator[Daemon]:
    """Start a Docker daemon in namespaces of its own, with a Debian image in it."""
    system_only("Docker")
    ready = os.geteuid() == 0 and shutil.which("dockerd") and (PARTS / "debian.tar").exists()
    needs(ready, "a Docker daemon of the tests' own needs root and launch/setup-tests.sh")
    with tempfile.TemporaryDirectory(prefix="docker") as name:
        folder = Path(name)
        command = [ROOT / "tests/isolated.sh", ROOT / "testkit/dockerd.sh", folder]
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


def build_calc(daemon: Daemon) -> None:
    """Build the image of the calc task."""
    steps = [
        "FROM team/debian",
        "ENV FROM_IMAGE=yes",
        "WORKDIR /testbed",
        run_step(CALC_REPOSITORY),
    ]
    daemon.build(CALC_IMAGE, [*steps, run_step("echo 'export ACTIVATED=yes' > ~/.bashrc")])
