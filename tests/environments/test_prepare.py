"""`autocompact prepare`, against a real registry and daemon in a network of their own."""

import base64
import json
import os
import signal
import subprocess
import sys
from compression import zstd

import pytest
from images import CALC_IMAGE, CALC_ROW, run_step
from support import AUTOCOMPACT, PRACTICE, ROOT, lines_of, overrides, wait_until, write_rows

from autocompact.cli import main
from autocompact.environments.registry import full_name

PASSWORD = "hunter2"
BCRYPT = "$2b$04$Q0X9QBG9zQnYWgCisNDc4OFrvcIbsS5U9mMxRtjYntLy4wDvSHm2a"


@pytest.fixture(scope="module")
def registry(daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    (folder / "passwords").write_text(f"me:{BCRYPT}\n")
    (folder / "refusals").write_text("0")
    command = [*daemon.inside, sys.executable, ROOT / "tests/limited_registry.py", folder]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_until(lambda: "listening on" in (folder / "log").read_text())
        login = {"username": "me", "password": PASSWORD}
        daemon.api.tag(CALC_IMAGE, name := "127.0.0.1:5001/hub/team/pulled")
        assert "errorDetail" not in daemon.api.push(name, "latest", auth_config=login)
        daemon.api.remove_image(name)
        yield folder
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def inside(daemon, *words, **variables):
    command = [*daemon.inside, AUTOCOMPACT, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert PASSWORD not in done.stdout + done.stderr
    return done, {line["instance_id"]: line for line in map(json.loads, done.stdout.splitlines())}


def test_a_mirror_with_a_password_and_a_pull_limit(backend, daemon, registry, tmp_path):
    rows = [CALC_ROW | {"instance_id": name, "image": f"team/{name}"} for name in ("pulled", "no")]
    tasks = write_rows(tmp_path / "tasks.jsonl", *rows)
    words = ["prepare", tasks, *overrides(backend), "images.mirror=127.0.0.1:5000/hub"]
    done, lines = inside(daemon, *words)
    assert done.returncode == 2 and "docker login" in lines["pulled"]["error"]

    login = {"auth": base64.b64encode(f"me:{PASSWORD}".encode()).decode()}
    (tmp_path / "config.json").write_text(json.dumps({"auths": {"127.0.0.1:5000": login}}))
    (registry / "refusals").write_text("2")
    done, lines = inside(daemon, *words, "tasks.limit=1", DOCKER_CONFIG=str(tmp_path))
    assert (done.returncode, (registry / "refusals").read_text()) == (0, "0"), done.stderr
    assert lines["pulled"]["digest"].startswith("sha256:")

    done, lines = inside(daemon, *words, DOCKER_CONFIG=str(tmp_path))
    assert "error" not in lines["pulled"] and "is absent" in lines["no"]["error"]


def test_a_pull_limit_is_waited_out_only_so_long(daemon, registry, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", CALC_ROW | {"image": "127.0.0.1:5000/limited"})
    login = {"auth": base64.b64encode(f"me:{PASSWORD}".encode()).decode()}
    (tmp_path / "config.json").write_text(json.dumps({"auths": {"127.0.0.1:5000": login}}))
    (registry / "refusals").write_text("1000")
    done, _ = inside(daemon, "prepare", tasks, "images.patience=1", DOCKER_CONFIG=str(tmp_path))
    (registry / "refusals").write_text("0")
    assert "trying again" in done.stderr and "limit has not lifted" in done.stderr


def test_a_remote_daemon_over_tls(daemon, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", CALC_ROW)
    remote = {"DOCKER_HOST": "tcp://127.0.0.1:2376", "DOCKER_TLS_VERIFY": "1"}
    remote |= {
        "DOCKER_CERT_PATH": str(daemon.folder),
        "REQUESTS_CA_BUNDLE": "",
        "CURL_CA_BUNDLE": "",
    }
    done, lines = inside(daemon, "grade", tasks, "gold", **remote)
    assert lines.get("calc", {}).get("outcome") == "resolved", done.stderr


@pytest.mark.parametrize("compressed", [False, True])
def test_an_archive_is_imported(daemon, tmp_path, capsys, compressed):
    daemon.api.tag(CALC_IMAGE, "team/saved")
    daemon.save("team/saved:latest", tmp_path / "saved.tar")
    if compressed:
        (tmp_path / "saved.tar.zst").write_bytes(
            zstd.compress((tmp_path / "saved.tar").read_bytes())
        )
        (tmp_path / "saved.tar").unlink()
    daemon.api.remove_image("team/saved")
    tasks = write_rows(tmp_path / "tasks.jsonl", CALC_ROW | {"image": "team/saved"})
    lines = lines_of(capsys, "prepare", tasks, f"images={{archives: {tmp_path}, reserve_gb: 0}}")
    assert lines["calc"]["digest"] == daemon.api.inspect_image(CALC_IMAGE)["Id"]


def test_a_zstd_archive_is_unpacked_without_docker(daemon, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    saved = (daemon.folder / "archives/calc.tar").read_bytes()
    (tmp_path / "calc.tar.zst").write_bytes(zstd.compress(saved))
    tasks = write_rows(tmp_path / "tasks.jsonl", CALC_ROW)
    words = f"images={{archives: {tmp_path}, reserve_gb: 0}}", "sandbox.backend=bubblewrap"
    assert lines_of(capsys, "prepare", tasks, *words)["calc"]["digest"]


def test_the_disk_is_checked_before_any_pull(backend, tmp_path, capsys):
    rows = [CALC_ROW | {"instance_id": f"t{n}", "image": f"127.0.0.1:9/t{n}"} for n in range(3)]
    tasks = write_rows(tmp_path / "tasks.jsonl", *rows)
    assert main(["prepare", str(tasks), *overrides(backend), "images.size_gb=1e6"]) == 2
    assert "3 images need about 3000000" in capsys.readouterr().err


def test_a_run_whose_image_has_changed_is_not_resumed(daemon, tmp_path, capsys):
    tasks = write_rows(tmp_path / "tasks.jsonl", CALC_ROW | {"image": "team/moving"})
    words = ["run", "evaluate", *PRACTICE, f"tasks.source={tasks}", f"out={tmp_path}/run"]
    for version, status in (("1", 0), ("2", 2)):
        daemon.build("team/moving", [f"FROM {CALC_IMAGE}", run_step(f"touch /{version}")])
        assert main(words) == status
    assert "the environment of calc has changed" in capsys.readouterr().err


def test_without_a_daemon_the_error_says_what_to_do(tmp_path):
    command = [AUTOCOMPACT, "prepare", write_rows(tmp_path / "tasks.jsonl", CALC_ROW)]
    variables = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/absent"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "sandbox.backend=bubblewrap" in done.stderr


def test_a_mirror_stands_in_for_docker_hub_alone():
    assert full_name("python:3.11", "https://m.example/") == "m.example/library/python:3.11"
    assert full_name("a/b:1", "m.example:5000/hub") == "m.example:5000/hub/a/b:1"
    assert full_name("own.example/a/b:1", "m.example") == "own.example/a/b:1"
