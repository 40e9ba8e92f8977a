"""Whole runs that test_ray.py starts on two Ray nodes, in a PID namespace of their own."""

import asyncio
import json
import os
import random
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from statistics import fmean

import psutil
import pytest
import torch
from images import CALC_IMAGE, CALC_ROW, build_calc, own_daemon
from safetensors.torch import load_file
from support import (
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    actors,
    bash,
    chat_response,
    make_config,
    read_json,
    read_lines,
    running,
    wait_until,
    write_rows,
)

from autocompact import files
from autocompact.cli import main
from autocompact.errors import Interrupted
from autocompact.policies.tokens import Request
from autocompact.recipe import load_recipe
from autocompact.runner.cluster import join_cluster
from autocompact.runner.folder import read_episodes
from autocompact.runner.nodes import live_nodes
from autocompact.sandbox.shell import START
from autocompact.tasks.load import load_tasks
from autocompact.train.checkpoints import saved_checkpoints

SMALL = ["cluster={device: cpu, learner_nodes: 2, learner_gpus: 1, sampler_gpus: 1}"]
SMALL += ["cluster={tensor_parallel: 1, episode_workers: 2}"]
KINDS = {"worker": "EpisodeWorker", "replica": "CpuServer", "learner": "LearnerWorker"}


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

        wait_until(is_done, 400)
        return self.job.poll() is None


@pytest.mark.timeout(5400)
@pytest.mark.parametrize("rounds", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_a_run_outlives_every_kind_of_kill(tmp_path, rounds):
    run, rng = Run(tmp_path / "run"), random.Random(rounds)
    victims = ["worker", "replica", "learner", "driver"] * rounds
    if rounds > 1:
        rng.shuffle(victims)
    for victim in victims:
        if not run.job or run.job.poll() is not None:
            # In the long test, a resumed run also has another number of GPUs.
            nodes = rng.choice([1, 2]) if rounds > 1 else 2
            run.submit("grpo.steps=100000", f"cluster.learner_nodes={nodes}")
            assert run.advances(3), run.log.read_text()[-6000:]
        time.sleep(rng.random() * 2)
        rng.choice(drivers() if victim == "driver" else actors(KINDS[victim])).kill()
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
    wait_until(lambda: not drivers(), 400)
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
    wait_until(lambda: not running(*START) and not any(map(actors, KINDS.values())))
    discards = (
        read_lines(run.out / "discards.jsonl") if (run.out / "discards.jsonl").exists() else []
    )
    print(f"{len(trained)} groups trained, {len(discards)} episodes redone")


@pytest.mark.slow
async def test_replicas_keep_their_episodes_drop_their_caches_and_are_replaced(tmp_path):
    words = [*PRACTICE, *SMALL, "cluster={learner_nodes: 1, sampler_gpus: 2}", f"out={tmp_path}"]
    config = load_recipe(ROOT / "recipes/grpo_swegym.yaml", words)[0].config
    join_cluster(config)
    from autocompact.train.cluster.runtime import RayRuntime

    runtime = await asyncio.to_thread(RayRuntime, config, load_tasks(config.tasks))

    async def sample_all():
        requests = [Request(f"episode {n}", [n] * 100, 4, n, [], 1.0, 1.0) for n in range(8)]
        pieces = await asyncio.gather(*map(runtime.sample, requests))
        return {(piece.version, piece.cached) for piece in pieces}, [p.logprobs for p in pieces]

    def on_server(place, change):
        return runtime.pool.replicas[place].server_handle.__ray_call__.remote(change)

    try:
        await runtime.publish(3)
        states, expected = await sample_all()
        assert (states, (await sample_all())[0]) == ({(3, 0)}, {(3, 99)})
        await runtime.publish(4)
        assert (await sample_all())[0] == {(4, 0)}

        # vLLM's engine dies behind a live actor. Then a replica dies within a sync.
        await on_server(0, lambda server: setattr(server.engine, "errored", True))
        await runtime.publish(5)
        assert (len(runtime.pool.replicas), (await sample_all())[0]) == (1, {(5, 0)})
        await on_server(0, lambda s: setattr(s._sampler, "load", lambda *_: os._exit(1)))
        await runtime.publish(6)
        states, found = await sample_all()
        assert states == {(6, 0)}
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)

        await on_server(0, lambda s: setattr(s._sampler._cache, "clear", lambda: 1 / 0))
        with pytest.raises(Interrupted, match="the weight sync failed"):
            await runtime.publish(7)
    finally:
        await runtime.close()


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

    join_cluster(make_config("", policy={"backend": "chat"}, cluster={"device": "cpu"}))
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
        faults.append(lambda: actors("EpisodeWorker")[0].suspend())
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
