"""Whole runs that test_ray.py starts on two Ray nodes, in a PID namespace of their own."""

import asyncio
import json
import random
import re
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from itertools import cycle
from pathlib import Path
from statistics import fmean

import httpx2
import psutil
import pytest
import torch
from images import CALC_IMAGE, CALC_ROW, build_calc, own_daemon
from releases import RELEASES, resume_grpo, unpack
from safetensors.torch import load_file
from support import (
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    bash,
    chat_response,
    logprobs_of,
    read_json,
    read_lines,
    running,
    tiny_model,
    titled,
    wait_until,
    write_rows,
)
from transformers import AutoModelForCausalLM

from autocompact.cli import main
from autocompact.cluster.connection import join_cluster
from autocompact.cluster.nodes import live_nodes
from autocompact.config import ClusterConfig
from autocompact.errors import Interrupted
from autocompact.jobs.grpo import start_runtime
from autocompact.jobs.recipe import load_recipe
from autocompact.models.tokens import Request
from autocompact.records.folder import read_episodes
from autocompact.sandbox.shell import START
from autocompact.tasks.load import load_tasks
from autocompact.trainer.checkpoints import saved_checkpoints
from autocompact.utils import files

SMALL = ["cluster={device: cpu, learner_nodes: 2, learner_gpus: 1, sampler_gpus: 1}"]
SMALL += ["cluster={tensor_parallel: 1, episode_workers: 2}"]
# The titles of the processes of each kind.
SERVER, ENGINE = "ray::VllmServer", "VLLM::EngineCore"
KINDS = {
    "worker": ["ray::EpisodeWorker"],
    "replica": [SERVER, ENGINE, "VLLM::Worker", "ray::CheckpointEngineWorker"],
    "learner": ["ray::LearnerWorker"],
}


def drivers():
    listed = psutil.process_iter(["cmdline"])
    commands = ((process, process.info["cmdline"] or []) for process in listed)
    return [p for p, words in commands if words[2:3] == ["run"] and "autocompact" in words[1]]


class Run:
    def __init__(self, out):
        self.out, self.job, self.log = out, None, out.with_suffix(".log")
        self.words = [*PRACTICE, *SMALL, f"out={out}", "learner.checkpoint_every=2"]
        self.words += ["grpo={batch_size: 2, group_size: 4, learning_rate: 1e-4, eval_share: 0}"]

    def submit(self, *more):
        command = ["ray", "job", "submit", "recipes/grpo_swegym.yaml", *self.words, *more]
        with self.log.open("a") as log:
            self.job = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    @property
    def updates(self):
        return list(map(json.loads, files.whole_lines(self.out / "metrics.jsonl")))

    def advances(self, count=1):
        """Waits until the job has made so many new updates, or has ended."""
        seen = {update["seconds"] for update in self.updates}

        def is_done():
            new = {update["seconds"] for update in self.updates} - seen
            return len(new) >= count or self.job.poll() is not None

        wait_until(is_done, 900)
        return self.job.poll() is None

    def finishes(self):
        assert self.job.wait(900) == 0, self.log.read_text()[-6000:]
        assert_nothing_is_left()


def assert_nothing_is_left():
    titles = [title for kind in KINDS.values() for title in kind]
    wait_until(lambda: not running(*START) and not any(map(titled, titles)), 60)


@pytest.mark.timeout(1800)
def test_a_mixture_of_experts_trains_on_vllm(tmp_path, practice):
    # As in Qwen's models, the output layer has more rows than the tokenizer has ids.
    start = tiny_model(moe=True, vocabulary=len(practice.tokenizer) + 20, head_size=32)
    start.save_pretrained(tmp_path / "moe")
    practice.tokenizer.save_pretrained(tmp_path / "moe")
    run, steps = Run(tmp_path / "run"), 5
    run.submit(
        f"policy={{model: {tmp_path}/moe, temperature: 0.7}}",
        "context={window: 1024, reply_tokens: 200}",
        "limits.steps=2",
        # A random model solves nothing, so the cost of its replies gives the advantages.
        f"grpo={{steps: {steps}, batch_size: 1, learning_rate: 1e-2, cost_weight: 1}}",
        "prices={input: 100, output: 1000}",
        # A quick update could publish its weights before any reply has begun, and interrupt none.
        "grpo.loss=tests/own_parts.py:unhurried",
        "agent.tools=[tests/own_parts.py:Stamp]",
        f"learner={{checkpoint_every: 1, keep_checkpoints: {steps}}}",
    )
    assert run.advances(3), run.log.read_text()[-6000:]
    [driver] = drivers()
    driver.suspend()  # So that the job cannot end before these checks do.
    assert_the_server_is_closed()
    threads = Path(f"/proc/{driver.pid}/task").glob("*/comm")
    assert sum(map(is_a_checkpoint_manager, threads)) <= 1
    titled(*KINDS["worker"])[0].kill()
    driver.resume()
    run.finishes()

    assert read_json(run.out / "manifest.json")["versions"]["vllm"] == version("vllm")
    assert [(u["errors"], u["gap"] < 1e-4) for u in run.updates] == [(0, True)] * steps
    models = [start.eval()]
    for checkpoint in saved_checkpoints(run.out):
        assert main(["export", str(checkpoint), str(tmp_path / checkpoint.name)]) == 0
        models.append(AutoModelForCausalLM.from_pretrained(tmp_path / checkpoint.name))
    errors, drifts, interrupted, cached = [], [], 0, 0
    for episode in read_episodes(run.out):
        ids = []
        for exchange in episode.exchanges:
            call, reply = exchange.call, exchange.reply
            prompt = [*(ids if call.extends else ()), *call.prompt_ids]
            ids, versions = prompt + reply.ids, torch.tensor(reply.versions)
            exact = torch.stack([logprobs_of(model, prompt, reply.ids, 0.7) for model in models])
            differences = (exact - torch.tensor(reply.logprobs)).abs()
            errors.append(differences.gather(0, versions[None]).max().item())
            cached += call.usage.cached or 0
            if versions[0] != versions[-1]:
                interrupted += 1
                drifts.append(differences[versions[0], versions != versions[0]].max().item())
    # Each token is exact under its own version alone. A reply that a sync interrupted reads its
    # whole context again, so one stale block in the prefix cache would break this.
    print(f"{interrupted} replies interrupted; error {max(errors):.1e}, drift {drifts}")
    assert max(errors) < 1e-4 and cached > 0
    assert interrupted and max(drifts) > 0.1


def is_a_checkpoint_manager(thread):
    with suppress(OSError):
        return thread.read_text().startswith("checkpoint-engi")
    return False


def assert_the_server_is_closed():
    [server] = titled(SERVER)
    [address] = [c.laddr for c in server.net_connections() if is_http(c)]
    assert address.ip == "127.0.0.1"
    for route in ("v1/completions", "invocations", "tokenize"):
        answer = httpx2.post(f"http://127.0.0.1:{address.port}/{route}", json={"prompt": [1]})
        assert answer.status_code == 401


def is_http(connection):
    """The actor's other listening port is Ray's own, which speaks gRPC."""
    if connection.status == psutil.CONN_LISTEN and connection.laddr.ip.startswith("127."):
        with suppress(httpx2.TransportError):
            return bool(httpx2.get("http://{}:{}/health".format(*connection.laddr), timeout=60))
    return False


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_dead_engine_is_replaced_and_the_run_finishes(tmp_path):
    (run := Run(tmp_path / "run")).submit("grpo.steps=8")
    assert run.advances(2), run.log.read_text()[-6000:]
    titled(ENGINE)[0].kill()
    run.finishes()
    assert "replica 0 is lost" in run.log.read_text()
    assert [(update["errors"], update["gap"] < 1e-4) for update in run.updates] == [(0, True)] * 8


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_sigterm_saves_on_ray(tmp_path):
    (run := Run(tmp_path / "run")).submit("grpo.steps=999", "learner.checkpoint_every=999")
    assert run.advances(2), run.log.read_text()[-6000:]
    drivers()[0].terminate()
    assert run.job.wait(300) and "exit code 143" in run.log.read_text()
    [saved] = saved_checkpoints(run.out)
    assert read_json(saved / "progress.json")["metrics"] == run.updates
    assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_run_resumes_on_ray(tmp_path, release):
    resume_grpo(unpack(release, tmp_path), "grpo_ray_killed")


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_a_run_outlives_24_kills(tmp_path):
    run, rng = Run(tmp_path / "run"), random.Random(6)
    victims = ["worker", "replica", "learner", "driver"] * 6
    rng.shuffle(victims)
    titles = {kind: cycle(each) for kind, each in KINDS.items()}
    for victim in victims:
        if not run.job or run.job.poll() is not None:
            assert_nothing_is_left()
            # A resumed run may also have another number of GPUs.
            run.submit("grpo.steps=100000", f"cluster.learner_nodes={rng.choice([1, 2])}")
            assert run.advances(3), run.log.read_text()[-6000:]
        time.sleep(rng.random() * 2)
        rng.choice(drivers() if victim == "driver" else titled(next(titles[victim]))).kill()
        if victim in ("worker", "replica"):
            assert run.advances(4), f"a dead {victim} ended the run: {run.log.read_text()[-6000:]}"
        else:
            assert run.job.wait(300)
            code = re.findall(r"failed with exit code (-?\d+)", run.log.read_text())[-1]
            assert victim == "driver" or code == "75", run.log.read_text()[-6000:]
    if run.job.poll() is None:
        drivers()[0].kill()
        run.job.wait()
    finish_and_check(run)


def finish_and_check(run):
    steps = len(run.updates) + 2
    assert main(["submit", "grpo_swegym", *run.words, f"grpo.steps={steps}"]) == 0
    wait_until(drivers, 120)
    wait_until(lambda: not drivers(), 900)
    assert (run.out / "report.html").exists()

    updates = run.updates
    ledger = read_json(saved_checkpoints(run.out)[-1] / "progress.json")["ledger"]
    trained = [group for update in updates for group in update["groups"]]
    assert [update["step"] for update in updates] == [*range(1, steps + 1)]
    assert sorted([*trained, *map(int, ledger["pending"])]) == [*range(ledger["next_group"])]
    assert len(ledger["pending"]) <= 2 and ledger["dropped"] == 0
    assert all(update["staleness"] <= 1 and update["errors"] == 0 for update in updates)
    # A replica starts with random weights, so agreement shows that every sync arrived.
    assert all(update["gap"] < 1e-4 for update in updates)
    assert any(update["mixed_groups"] and update["grad_norm"] > 0 for update in updates)
    before = load_file(ROOT / "configs/models/practice_base/model.safetensors")
    after = load_file(run.out / "model/model.safetensors")
    assert all(0 < torch.dist(before[name], after[name], torch.inf) < 0.1 for name in before)
    assert_nothing_is_left()
    discards = (
        read_lines(run.out / "discards.jsonl") if (run.out / "discards.jsonl").exists() else []
    )
    print(f"{len(trained)} groups trained, {len(discards)} episodes redone")


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_replicas_keep_their_episodes_drop_their_caches_and_are_replaced(tmp_path):
    words = [*PRACTICE, *SMALL, "cluster={learner_nodes: 1, sampler_gpus: 2}", f"out={tmp_path}"]
    config = load_recipe(ROOT / "recipes/grpo_swegym.yaml", words)[0].config
    join_cluster(config.cluster)
    runtime = await asyncio.to_thread(start_runtime, config, load_tasks(config.tasks))

    async def sample_all():
        requests = [Request(f"episode {n}", [n] * 100, 4, n, [], 1.0, 1.0) for n in range(8)]
        pieces = await asyncio.gather(*map(runtime.sample, requests))
        return {(piece.version, piece.cached) for piece in pieces}, [p.logprobs for p in pieces]

    def on_server(place, change):
        return runtime.pool.replicas[place].server_handle.__ray_call__.remote(change)

    def kill_engine(server):
        for child in psutil.Process().children():
            if child.name().startswith("VLLM::"):
                child.kill()

    def die_at_the_next_weights(server):
        call = server.engine.collective_rpc
        server.engine.collective_rpc = lambda **given: kill_engine(server) or call(**given)

    try:
        await runtime.publish(3)
        states, expected = await sample_all()
        assert (states, (await sample_all())[0]) == ({(3, 0)}, {(3, 96)})
        await runtime.publish(4)
        assert (await sample_all())[0] == {(4, 0)}

        # vLLM's engine dies behind a live actor. Then another dies as the weights arrive.
        await on_server(0, kill_engine)
        while await runtime.pool.replicas[0].server_handle.kv_tokens.remote():
            await asyncio.sleep(0.1)  # Or the death would count as one within the next sync.
        await runtime.publish(5)
        assert (len(runtime.pool.replicas), (await sample_all())[0]) == (1, {(5, 0)})
        await on_server(0, die_at_the_next_weights)
        await runtime.publish(6)
        states, found = await sample_all()
        assert states == {(6, 0)}
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

        await on_server(0, lambda s: setattr(s.engine, "reset_prefix_cache", lambda **_: 1 / 0))
        with pytest.raises(Interrupted, match="the weight sync failed"):
            await runtime.publish(7)
    finally:
        await runtime.close()
    assert "checkpoint-engine-manager" not in [thread.name for thread in threading.enumerate()]
    assert_nothing_is_left()


@pytest.mark.slow
def test_images_are_spread_and_a_dead_daemon_node_or_silent_worker_costs_no_episode(
    tmp_path, serve
):
    faults = []

    def propose(path, body):
        if faults and len(body["messages"]) > 2:
            faults.pop()()
        return 200, chat_response(*[bash("true")] if len(body["messages"]) == 2 else [FIX, SUBMIT])

    def evaluate(name):
        assert main([*words, f"out={tmp_path / name}"]) == 0
        assert [episode.outcome for episode in read_episodes(tmp_path / name)] == ["resolved"] * 8

    join_cluster(ClusterConfig(device="cpu"))
    with ExitStack() as stack:
        daemons = [stack.enter_context(own_daemon()) for _ in range(3)]
        build_calc(maker := daemons.pop())
        (archives := tmp_path / "archives").mkdir()
        for n in range(8):
            maker.api.tag(CALC_IMAGE, f"team/calc{n}")
            maker.save(f"team/calc{n}:latest", archives / f"{n}.tar")
        rows = [CALC_ROW | {"instance_id": f"t{n}", "image": f"team/calc{n}"} for n in range(8)]
        nodes = [stack.enter_context(docker_node(n, daemon)) for n, daemon in enumerate(daemons)]
        words = ["run", "evaluate", "runtime=ray", *SMALL, "cluster.heartbeat=20", "concurrency=2"]
        words += [f"tasks.source={write_rows(tmp_path / 'tasks.jsonl', *rows)}"]
        words += [f"policy={{backend: chat, model: m, url: '{serve(propose)}'}}"]
        words += [f"images={{archives: {archives}, reserve_gb: 0, size_gb: 0.01}}"]

        evaluate("spread")
        held = [{tag for i in d.api.images("team/calc*") for tag in i["RepoTags"]} for d in daemons]
        assert all(held) and not held[0] & held[1] and len(held[0] | held[1]) == 8
        faults.append(lambda: titled("ray::EpisodeWorker")[0].suspend())
        evaluate("silent worker")
        faults.append(lambda: kill_tree(nodes[0]))
        evaluate("dead node")
        wait_until(lambda: not any(daemon.containers() for daemon in daemons))

        stack.enter_context(docker_node(2, daemons[0]))
        faults.append(lambda: kill_tree(daemons[1].pid))
        evaluate("dead daemon")
        assert any(episode.failures for episode in read_episodes(tmp_path / "dead daemon"))


@contextmanager
def further_node(number, *wrapper):
    command = f"ray start --block --address 127.0.0.2:6379 --node-name extra{number} "
    command += f"--node-ip-address 127.0.0.{4 + number} "
    command += f"--min-worker-port 2{5 + number}000 --max-worker-port 2{5 + number}999 "
    command += f"--object-store-memory 100000000 --dashboard-agent-listen-port 5237{number}"
    with subprocess.Popen([*wrapper, *command.split()], stdout=subprocess.DEVNULL) as node:
        try:
            wait_until(lambda: f"extra{number}" in [each.name for each in live_nodes()], 120)
            yield node.pid
        finally:
            kill_tree(node.pid)


def docker_node(number, daemon):
    return further_node(number, "env", f"DOCKER_HOST=unix://{daemon.folder}/socket")


def kill_tree(pid):
    with suppress(psutil.Error):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            with suppress(psutil.Error):
                process.kill()


@pytest.mark.slow
def test_the_doctor_visits_every_node(tmp_path, capsys):
    assert main(["doctor", "grpo_swegym", *PRACTICE, *SMALL, f"out={tmp_path}"]) == 0
    lines = capsys.readouterr().out.splitlines()
    passed = {tuple(line[5:].split(": ")[:2]) for line in lines if line.startswith("ok ")}
    checks = "versions", "storage", "sandbox", "gold patch"
    assert passed == {("all", "rollout"), *((n, c) for n in ("first", "second") for c in checks)}
    assert not list(tmp_path.iterdir())
    own_folder = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs own {tmp_path} && exec "$@"',
        "sh",
    )
    with further_node(0, *own_folder):
        for command, cause in (("doctor", "storage on extra0"), ("run", "is not by extra0")):
            assert main([command, "grpo_swegym", *PRACTICE, *SMALL, f"out={tmp_path}"]) == 2
            assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_the_quickstart_learns_as_much_on_ray(tmp_path):
    """Both runs start from one cold start, and are scored on the same 200 unseen tasks."""
    assert main(["run", "quickstart", f"out={tmp_path}/local"]) == 0
    for name in ("collect", "sft"):
        shutil.copytree(tmp_path / "local" / name, tmp_path / "ray" / name)
    on_ray = [f"stages.grpo.{word}" for word in ("runtime=ray", *SMALL)]
    assert main(["run", "quickstart", f"out={tmp_path}/ray", *on_ray]) == 0
    solved, rewards = {}, {}
    for runtime in ("local", "ray"):
        solved[runtime] = read_json(tmp_path / runtime / "summary.json")["arms"]["grpo"]["solved"]
        updates = read_lines(tmp_path / runtime / "grpo/metrics.jsonl")
        rewards[runtime] = fmean(update["reward"] for update in updates[-10:])
        assert all(update["gap"] < 1e-3 for update in updates)
    print(f"solved {solved}, reward of the last 10 updates {rewards}")
    # About two standard errors of the difference.
    assert abs(solved["ray"] - solved["local"]) <= 0.08 and solved["ray"] >= 0.7
    assert abs(rewards["ray"] - rewards["local"]) <= 0.08
