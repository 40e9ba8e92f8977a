"""Fixtures for the tests in every folder. tiers.py puts each test in its tier."""

import os
import shutil
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from support import (
    PRACTICE,
    RULE_JUDGE,
    SMOLLM,
    needs,
    read_json,
    serving,
    shared,
    task_row,
    write_rows,
)

from autocompact.cli import main
from autocompact.config import PolicyConfig
from autocompact.models.formats.load import load_format
from testkit.daemon import CALC_IMAGE, build_calc, own_daemon
from testkit.vocabulary import qwen_format

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["tiers"]


@pytest.fixture(scope="session")
def qwen():
    return qwen_format("qwen3-coder")


@pytest.fixture(scope="session")
def qwen_thinking():
    return qwen_format("qwen3-thinking")


@pytest.fixture(scope="session")
def practice():
    return load_format(PolicyConfig(model="practice_base"))


@pytest.fixture(scope="session")
def collection(tmp_path_factory):
    run = tmp_path_factory.mktemp("collection")
    assert main(["run", "collect", *PRACTICE, *RULE_JUDGE, "tasks.limit=30", f"out={run}"]) == 0
    return run


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="session")
def daemon():
    with own_daemon() as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{started.folder}/socket")
        patch.setenv("DOCKER_CONFIG", str(started.folder))
        build_calc(started)
        (started.folder / "archives").mkdir()
        started.save(CALC_IMAGE, started.folder / "archives/calc.tar")
        yield started
        assert started.containers() == []


@pytest.fixture(params=["docker", "bubblewrap", "apptainer"])
def backend(request, monkeypatch):
    """Settings under which each back end finds the image of the calc task."""
    if request.param == "bubblewrap" and request.node.get_closest_marker("no_image"):
        return {"sandbox": {"backend": "bubblewrap"}}
    daemon = request.getfixturevalue("daemon")
    needs(shutil.which("apptainer") or request.param != "apptainer", "apptainer is not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(daemon.folder / request.param))
    images = {"archives": str(daemon.folder / "archives"), "reserve_gb": 0, "size_gb": 0.2}
    return {"sandbox": {"backend": request.param}, "images": images}


@pytest.fixture
def serve():
    """Starts servers as `serving` does, and keeps each request's path and key in `serve.keys`."""
    with ExitStack() as servers:

        def start(answer):
            return servers.enter_context(serving(answer, start.keys))

        start.keys = []
        yield start


@pytest.fixture
def evaluate(tmp_path, serve):
    """Runs an evaluation against a chat API, and gives the exit code and the requests.

    Its answers are a function, as for `serve`, or a list whose last one repeats.
    """
    tasks, requests, answers = write_rows(tmp_path / "tasks.jsonl", task_row()), [], []

    def answer(path, body):
        requests.append({"path": path, **body})
        response = answers.pop(0) if len(answers) > 1 else answers[0]
        response = response(path, body) if callable(response) else response
        return response if isinstance(response, tuple) else (200, response)

    settings = [f"out={tmp_path}/run", f"tasks.source={tasks}", f"policy.url={serve(answer)}"]

    def run(responses, *overrides):
        answers[:], requests[:] = [responses] if callable(responses) else responses, []
        words = ["run", "evaluate", *settings, "policy.backend=chat", "policy.model=m", *overrides]
        return main(words), requests

    return run


@pytest.fixture
def replayed(serve, qwen, tmp_path):
    """Runs a bundled recipe on real tasks. It gives the summary, and each request's size."""
    from replay_server import Replay

    qwen.tokenizer.save_pretrained(tmp_path / "qwen")

    def run(recipe, names, backend, *overrides, out="run", compact_every=50):
        server = Replay(qwen, names, compact_every)
        words = ["run", recipe, f"out={tmp_path / out}", "repeats=1", "concurrency=2"]
        words += [f"tasks={{source: {shared('tasks/local.jsonl')}, ids: {names}}}"]
        words += [f"policy={{backend: {backend}, model: m, url: '{serve(server)}'}}"]
        assert main([*words, f"policy.tokenizer={tmp_path}/qwen", *overrides]) == 0
        return read_json(tmp_path / out / "summary.json"), server.sizes

    return run
