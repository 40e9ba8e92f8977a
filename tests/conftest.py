import json
import os
import shutil
from contextlib import ExitStack
from importlib.metadata import distribution

import pytest
from hypothesis import HealthCheck, settings
from images import CALC_IMAGE, build_calc, own_daemon
from support import PRACTICE, RULE_JUDGE, SMOLLM, needs, read_json, serving, shared

from autocompact.cli import main
from autocompact.config import PolicyConfig
from autocompact.formats.chat import ChatFormat
from autocompact.formats.load import load_format

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="session")
def qwen_backend():
    """Qwen's real vocabulary, with Qwen3-Coder's control tokens at their real ids."""
    from tokenizers import AddedToken, normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    added = json.loads(shared("qwen3-coder/tokenizer_config.json").read_text())
    ranks = distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    backend = TikTokenConverter(str(ranks), QWEN_SPLIT, extra_special_tokens=[]).converted()
    backend.normalizer = normalizers.NFC()
    for number, token in added["added_tokens_decoder"].items():
        backend.add_tokens(
            [AddedToken(token["content"], special=token["special"], normalized=False)]
        )
        assert backend.token_to_id(token["content"]) == int(number)
    return backend


def qwen_format(backend, folder):
    from transformers import PreTrainedTokenizerFast

    template = json.loads(shared(f"{folder}/tokenizer_config.json").read_text())["chat_template"]
    return ChatFormat(
        PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
        )
    )


@pytest.fixture(scope="session")
def qwen(qwen_backend):
    return qwen_format(qwen_backend, "qwen3-coder")


@pytest.fixture(scope="session")
def qwen_thinking(qwen_backend):
    return qwen_format(qwen_backend, "qwen3-thinking")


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
def backend(request, daemon, monkeypatch):
    """Settings under which each back end finds the image of the calc task."""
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
