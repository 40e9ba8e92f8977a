"""A vLLM server that the job starts for itself, on loopback, and that ends with it."""

import json
import logging
import os
import secrets
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2
from msgspec.structs import replace

from autocompact.config import RolloutConfig, rehearsal
from autocompact.errors import UserError
from autocompact.models.endpoint import OPENAI_KEY
from autocompact.models.tokens import Generation, Request
from autocompact.models.vllm import VllmSampler
from autocompact.utils.files import find_model

log = logging.getLogger(__name__)

_START_SECONDS = 7200  # The server may have to download the weights first.
_ENDING_SECONDS = 60
_MIDDLEWARE = Path(__file__).with_name("vllm_middleware")


def server_command(config: RolloutConfig, port: int) -> list[str]:
    """Return the `vllm serve` command that serves the policy on this loopback port."""
    policy = config.policy
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": port,
        "middleware": "autocompact_key.RequireKey",
        "served_model_name": policy.model,
        "tokenizer": find_model(policy.tokenizer or policy.model),
        "max_model_len": config.context.window,
        "tensor_parallel_size": config.cluster.tensor_parallel,
        "logprobs_mode": "processed_logprobs",
        "enable_prefix_caching": True,
        "enable_prompt_tokens_details": True,
    }
    if config.cluster.device == "cpu":
        options |= rehearsal.ENGINE_OPTIONS
    flags = [_flag(name, value) for name, value in options.items()]
    return ["vllm", "serve", find_model(policy.model), *flags, *policy.server_args]


def _flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    return f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _variables(config: RolloutConfig, key: str) -> dict[str, str]:
    """Return the server's environment, which has its own key and not the judge's."""
    others = {OPENAI_KEY, config.judge.api_key_env, config.compressor.api_key_env}
    variables = {name: value for name, value in os.environ.items() if name not in others}
    imports = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(_MIDDLEWARE)]))
    variables |= {"VLLM_API_KEY": key, "VLLM_NO_USAGE_STATS": "1", "PYTHONPATH": imports}
    return variables | (rehearsal.VARIABLES if config.cluster.device == "cpu" else {})


class ServedSampler(VllmSampler):
    """A sampler that starts its own vLLM server, and waits until the server is ready."""

    def __init__(self, config: RolloutConfig) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        key = secrets.token_hex()  # Other users of the machine can reach loopback too.
        super().__init__(replace(config.policy, url=f"http://127.0.0.1:{port}/v1"), key=key)
        self._log = Path(config.out, "logs", f"vllm.{socket.gethostname()}.{port}.log")
        self._log.parent.mkdir(exist_ok=True)
        log.info("starting vLLM; its log is %s", self._log)
        with self._log.open("ab") as output:
            self._server = subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM", *server_command(config, port)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_variables(config, key),
            )
        try:
            self._wait_until_healthy(port, key)
        except BaseException:
            self._stop()
            raise

    async def sample(self, request: Request) -> Generation:
        """Sample from the server, or raise `UserError` if its process has ended."""
        self._check_alive()
        return await super().sample(request)

    async def close(self) -> None:
        """Close the connection, and stop the server."""
        await super().close()
        self._stop()

    def _wait_until_healthy(self, port: int, key: str) -> None:
        url, headers = f"http://127.0.0.1:{port}/health", {"Authorization": f"Bearer {key}"}
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            self._check_alive()
            with suppress(httpx2.TransportError):
                if httpx2.get(url, headers=headers, trust_env=False).is_success:
                    return
            time.sleep(0.2)
        raise UserError(f"vLLM did not start in {_START_SECONDS} s: see {self._log}")

    def _check_alive(self) -> None:
        if (code := self._server.poll()) is not None:
            last = self._log.read_text(errors="replace").strip()[-300:]
            raise UserError(f"vLLM ended with code {code} (see {self._log}): {last}")

    def _stop(self) -> None:
        self._server.terminate()
        try:
            self._server.wait(_ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()
