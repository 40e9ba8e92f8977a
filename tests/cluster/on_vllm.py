"""The real `vllm serve`, as a job starts it. test_ray.py runs these in a network namespace."""

import asyncio
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx2
import psutil
import pytest
import torch
from kills import whole_lines
from support import (
    AUTOCOMPACT,
    PRACTICE,
    ROOT,
    RULE_JUDGE,
    logprobs_of,
    make_config,
    read_json,
    titled,
    wait_until,
)
from transformers import AutoModelForCausalLM

from autocompact.cli import main
from autocompact.config import PolicyConfig
from autocompact.errors import UserError
from autocompact.models.served import ServedSampler
from autocompact.models.tokens import Request
from autocompact.models.vllm import VllmSampler
from autocompact.records.folder import read_episodes

WINDOW = 400
ON_CPU = [*PRACTICE, "policy.backend=vllm", "cluster={device: cpu, tensor_parallel: 1}"]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(ROOT / "configs/models/practice_base")


def servers():
    return [p for p in psutil.process_iter(["cmdline"]) if "serve" in (p.info["cmdline"] or ())]


def assert_exact(model, prompt, ids, logprobs, temperature=1.0):
    expected = logprobs_of(model, prompt, ids, temperature)
    torch.testing.assert_close(torch.tensor(logprobs), expected, rtol=0, atol=1e-4)


def request(first_id, **changes):
    """A prompt of 100 tokens, which shares no prefix with that of another `first_id`."""
    return replace(Request("", [*range(first_id, first_id + 100)], 12, 0, [], 1.0, 1.0), **changes)


def compressing(tmp_path):
    (tmp_path / "short.yaml").write_text("{version: 1, history: a, observation: a}")
    context = f"strategy: guideline, guideline: {tmp_path}/short.yaml, history_tokens: 60"
    return ["tasks.limit=4", f"context={{window: {WINDOW}, {context}}}", f"out={tmp_path}/run"]


def assert_compressed(run, model):
    episodes = list(read_episodes(run))
    assert len(episodes) == 4 and all(episode.grade for episode in episodes)
    assert any(e.call.purpose == "compress" for episode in episodes for e in episode.exchanges)
    for first in (episode.exchanges[0] for episode in episodes):
        assert_exact(model, first.call.prompt_ids, first.reply.ids, first.reply.logprobs)


class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        parser = ["--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder"]
        policy = {"backend": "vllm", "model": "practice_base", "server_args": parser}
        settings = {"policy": policy, "context": {"window": WINDOW}, "cluster": {"device": "cpu"}}
        out = tmp_path_factory.mktemp("server")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPENAI_API_KEY", "sk-test-secret")
            sampler = ServedSampler(make_config(out, **settings))
        [process] = servers()
        [address] = [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        # vLLM's engine overwrites its own environment with its title, and the server does not.
        variables = process.environ()
        yield SimpleNamespace(
            address=address, url=f"http://127.0.0.1:{address.port}", variables=variables, out=out
        )
        asyncio.run(sampler.close())
        wait_until(lambda: not servers() and not titled("VLLM::"))

    @pytest.fixture
    async def sample(self, server):
        policy = PolicyConfig("vllm", "practice_base", f"{server.url}/v1")
        sampler = VllmSampler(policy, key=server.variables["VLLM_API_KEY"])
        yield sampler.sample
        await sampler.close()

    @pytest.mark.parametrize("temperature", [0.7, 1.0, 1.6])
    async def test_log_probabilities_are_those_after_temperature(self, sample, model, temperature):
        asked = [request(n, temperature=temperature, seed=n) for n in range(6)]
        for each, piece in zip(asked, await asyncio.gather(*map(sample, asked)), strict=True):
            assert_exact(model, each.prompt, piece.ids, piece.logprobs, temperature)

    async def test_request_reaches_the_engine(self, server):
        policy = PolicyConfig("vllm", "practice_base", f"{server.url}/v1", request={"top_k": 1})
        sampler = VllmSampler(policy, key=server.variables["VLLM_API_KEY"])
        assert set((await sampler.sample(request(7, temperature=2))).logprobs) == {0}
        await sampler.close()

    def test_its_chat_api_takes_an_episode_with_two_compactions(
        self, server, tmp_path, monkeypatch
    ):
        monkeypatch.setenv("ITS_KEY", server.variables["VLLM_API_KEY"])
        words = [f"policy={{backend: chat, url: '{server.url}/v1', api_key_env: ITS_KEY}}"]
        words += ["context={strategy: interval, every: 1, window: 2000}", "tasks.limit=4"]
        words += ["policy.request={top_k: 1, seed: $seed}", f"out={tmp_path}"]
        assert main(["run", "evaluate", *PRACTICE, *words]) == 0
        episodes = list(read_episodes(tmp_path))
        assert all(episode.grade and episode.exchanges[0].reply.calls for episode in episodes)
        assert max(len(episode.compactions) for episode in episodes) >= 2

    async def test_a_seed_repeats_its_reply_and_a_prefix_is_cached(self, sample):
        seeds = 1, 1, 2**60
        first, again, other = [await sample(request(50, temperature=2, seed=n)) for n in seeds]
        assert first.ids == again.ids != other.ids
        assert (first.cached or 0, again.cached) == (0, 96)  # Blocks hold 32 tokens.

    async def test_temperature_zero_and_a_small_top_p_take_the_likeliest_token(self, sample, model):
        likeliest = model(torch.tensor([request(60).prompt])).logits[0, -1].argmax().item()
        for changes in ({"temperature": 0}, {"temperature": 2, "top_p": 1e-3}):
            assert (await sample(request(60, **changes))).ids[0] == likeliest

    async def test_a_reply_ends_at_its_length_or_with_its_stop_token(self, sample):
        asked = request(70, temperature=2, max_tokens=3)
        whole = await sample(asked)
        assert len(whole.ids) == len(whole.logprobs) == 3
        stopped = await sample(replace(asked, stop_ids=[whole.ids[1]]))
        assert stopped.ids == whole.ids[: whole.ids.index(whole.ids[1]) + 1]
        assert stopped.logprobs == pytest.approx(whole.logprobs[: len(stopped.ids)], abs=1e-4)

    async def test_the_window_can_be_filled_and_an_overflow_is_named(self, sample):
        # vLLM cuts a reply short at its window. The request for the rest then overflows.
        assert len((await sample(request(0, prompt=[5] * (WINDOW - 1)))).ids) == 1
        for length in (WINDOW, WINDOW + 50):
            with pytest.raises(UserError, match=r"context\.window is larger than the server's"):
                await sample(request(0, prompt=[5] * length))

    def test_it_listens_on_loopback_and_every_route_needs_its_key(self, server):
        key = server.variables["VLLM_API_KEY"]
        assert server.address.ip == "127.0.0.1" and "OPENAI_API_KEY" not in server.variables
        right = {"Authorization": f"Bearer {key}"}
        schema = httpx2.get(f"{server.url}/openapi.json", headers=right)
        routes = [(m, path) for path, methods in schema.json()["paths"].items() for m in methods]
        assert ("post", "/invocations") in routes
        for method, path in routes:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert httpx2.request(method, server.url + path, headers=headers).status_code == 401
        assert key not in next(Path(server.out, "logs").iterdir()).read_text()

    def test_it_serves_an_evaluation_and_its_compressor(self, server, model, tmp_path, monkeypatch):
        words = ["run", "evaluate", *ON_CPU, *compressing(tmp_path), f"policy.url={server.url}/v1"]
        words += [f"compressor={{backend: vllm, model: practice_base, url: '{server.url}/v1'}}"]
        words += [f"compressor={{window: {WINDOW}, reply_tokens: 12}}"]
        words += ["policy.api_key_env=ITS_KEY", "compressor.api_key_env=ITS_KEY"]
        monkeypatch.setenv("ITS_KEY", "wrong")
        assert main(words) == 2
        monkeypatch.setenv("ITS_KEY", server.variables["VLLM_API_KEY"])
        assert main(words) == 0
        assert_compressed(tmp_path / "run", model)


def annotation(tmp_path):
    words = ["run", "annotate_swerebench", *ON_CPU, *RULE_JUDGE, f"out={tmp_path}/run"]
    return [*words, "tasks.limit=12", "concurrency=2"]


def test_an_annotation_serves_its_model_and_the_server_ends_with_it(tmp_path):
    assert main(annotation(tmp_path)) == main(annotation(tmp_path)) == 0
    assert len(list((tmp_path / "run/logs").iterdir())) == 1  # A finished run starts none.
    assert read_json(tmp_path / "run/data/card.json")["kinds"]["summary"] > 0
    wait_until(lambda: not servers() and not titled("VLLM::"))


def test_a_server_that_cannot_start_is_quoted(tmp_path, capsys):
    assert main([*annotation(tmp_path), "policy.server_args=[--nonsense]"]) == 2
    assert "unrecognized arguments: --nonsense" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_an_evaluation_s_own_server_also_compresses(tmp_path, model):
    assert main(["run", "evaluate", *ON_CPU, *compressing(tmp_path)]) == 0
    assert_compressed(tmp_path / "run", model)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["job", "engine"])
def test_a_kill_leaves_no_server(tmp_path, victim):
    words = [AUTOCOMPACT, *annotation(tmp_path), "tasks.limit=500"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
        wait_until(lambda: whole_lines(tmp_path / "run"), 600)
        (job if victim == "job" else titled("VLLM::EngineCore")[0]).kill()
        said = job.communicate()[1]
    assert victim == "job" or (job.returncode == 2 and "vLLM ended" in said.splitlines()[-1]), said
    wait_until(lambda: not servers() and not titled("VLLM::"), 120)
