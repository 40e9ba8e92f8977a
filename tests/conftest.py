import json
import os
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution

import pytest
from hypothesis import HealthCheck, settings
from images import CALC_IMAGE, build_calc, own_daemon
from support import PRACTICE, RULE_JUDGE, SMOLLM, needs, shared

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
    """Starts a loopback server from `answer(path, body) -> (status, body[, headers])`.

    It gives the URL, and keeps each request's path and key in `serve.keys`.
    """
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                start.keys.append((self.path, self.headers["Authorization"]))
                status, response, *headers = answer(self.path, request)
                content = json.dumps(response).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                for name, value in (headers[0] if headers else {"Retry-After-Ms": "1"}).items():
                    self.send_header(name, value)
                with suppress(ConnectionError):
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *arguments):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/v1"

    start.keys = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
