"""Tests that test_ray.py runs on one Ray head, in its network namespace."""

import copy
import math
import sys
from contextlib import closing

import pytest
import ray
import torch
from acon_models import Models, code_task
from exact import exact_gradient, random_batch
from judge_server import JudgeServer, revised, ruling
from own_runs import given_as, run_with_own_parts
from support import (
    PRACTICE,
    make_config,
    read_json,
    read_lines,
    tiny_model,
    titled,
    wait_until,
    write_rows,
)
from transformers import AutoModelForCausalLM

import autocompact
from autocompact.annotation.protocol import SUMMARY_PARTS
from autocompact.cli import main
from autocompact.cluster.connection import join_cluster
from autocompact.config import LearnerConfig
from autocompact.errors import UserError
from autocompact.jobs.training import learner_setup
from autocompact.records.folder import read_episodes
from autocompact.rl.batch import Batch, Sample
from autocompact.trainer.learner import LocalLearner, trainable
from autocompact.trainer.lora import merged_weights
from autocompact.trainer.shards import load_state

CLUSTER = "cluster={device: cpu, learner_nodes: 1, learner_gpus: 2, sampler_gpus: 1}"
ON_RAY = ["runtime=ray", CLUSTER, "cluster={tensor_parallel: 1, episode_workers: 2}"]


def first_gradient(worker):
    """After one step, Adam's first moment is a tenth of the gradient."""
    from deepspeed.utils import safe_get_full_optimizer_state

    trained = [weight for weight in worker._model.parameters() if weight.requires_grad]
    return 10 * torch.cat([safe_get_full_optimizer_state(w, "exp_avg").flatten() for w in trained])


def ray_learner(folder, nodes, gpus, bf16=False, **settings):
    cluster = {"device": "cpu", "learner_nodes": nodes, "learner_gpus": gpus, "sampler_gpus": 1}
    cluster["bf16"] = bf16
    policy = {"model": str(folder / "start")}
    config = make_config(folder, job="grpo", cluster=cluster, policy=policy, **settings)
    join_cluster(config.cluster)
    from autocompact.cluster.learner import RayLearner

    return closing(RayLearner(learner_setup(config), config.cluster))


def assert_same_weights(folder, model):
    trained = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(trained, dict(merged_weights(model)), rtol=0, atol=2e-4)


def in_small_chunks(ranks):
    """So that the ranks have unequal numbers of them."""

    def shrink(_):
        from autocompact.trainer import head

        head._CHUNK_LOGITS = 3 * 32

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.get([worker.__ray_call__.remote(shrink) for worker in ranks.workers.workers])


def test_two_zero3_ranks_match_one_process_and_resume_exactly(tmp_path):
    model = tiny_model(moe=True)
    model.save_pretrained(tmp_path / "start")
    # Several passes with shared prefixes, in which all but attention is recomputed.
    learner = {"micro_batch_tokens": 14, "kept_gb": 1e-5, "max_grad_norm": 1e9}
    local = LocalLearner(model, LearnerConfig(**learner))
    loss, gradient, _ = exact_gradient(copy.deepcopy(model), random_batch(0))
    with ray_learner(tmp_path, 2, 1, learner=learner) as ranks:
        in_small_chunks(ranks)
        assert ranks.loss(random_batch(0)) == pytest.approx(loss, rel=1e-4)
        results = [ranks.update(random_batch(0))]
        theirs, _ = ray.get([w.__ray_call__.remote(first_gradient) for w in ranks.workers.workers])
        print("relative error of the gradient:", (theirs - gradient).norm() / gradient.norm())
        assert (theirs - gradient).norm() <= 1e-5 * gradient.norm()
        ranks.save(tmp_path)
        results += [ranks.update(random_batch(seed)) for seed in (1, 2)]
        for seed, result in enumerate(results):
            assert result == pytest.approx(local.update(random_batch(seed)), rel=1e-3)
        ranks.export(tmp_path / "unbroken")
        with pytest.raises(UserError, match="not finite"):
            ranks.update(Batch([Sample([1, 2], [0, 1], advantage=math.nan)], 1, 1))
    with ray_learner(tmp_path, 1, 2, learner=learner) as resumed:
        in_small_chunks(resumed)
        resumed.restore(tmp_path)
        assert [resumed.update(random_batch(seed)) for seed in (1, 2)] == results[1:]
        resumed.export(tmp_path / "resumed")
    first, second = (tmp_path / name / "model.safetensors" for name in ("unbroken", "resumed"))
    assert first.read_bytes() == second.read_bytes()
    assert_same_weights(tmp_path / "resumed", model)


@pytest.mark.parametrize(
    "switch",
    [
        {"lora_rank": 2},
        pytest.param({"offload_optimizer": True}, marks=pytest.mark.slow),
        pytest.param({"compile": True, "kept_gb": 1e-5}, marks=pytest.mark.slow),
    ],
    ids=min,
)
def test_a_checkpoint_moves_between_one_process_and_two_ranks(tmp_path, switch):
    def local_learner():
        model = tiny_model(moe=True)
        return LocalLearner(model, LearnerConfig(**switch), reference=copy.deepcopy(model))

    tiny_model(moe=True).save_pretrained(tmp_path / "start")
    unbroken, batches = local_learner(), [random_batch(seed, kl=0.5) for seed in range(4)]
    unbroken.update(batches[0])
    unbroken.save(tmp_path)
    with ray_learner(tmp_path, 1, 2, learner=switch, grpo={"kl": 0.5}) as ranks:
        ranks.restore(tmp_path)
        for batch in batches[1:3]:
            assert ranks.update(batch) == pytest.approx(unbroken.update(batch), rel=1e-3)
        ranks.save(tmp_path)
        ranks.export(tmp_path / "trained")
    assert_same_weights(tmp_path / "trained", unbroken.model)
    (back := local_learner()).restore(tmp_path)
    assert back.update(batches[3]) == pytest.approx(unbroken.update(batches[3]), rel=1e-3)


def test_in_bf16_small_steps_add_up_and_rotary_frequencies_stay_exact(tmp_path):
    def masters(folder):
        flat = {}
        load_state(folder, trainable(model), lambda w, _, v: flat.update({w: v}), ("weights",))
        return torch.cat(list(flat.values()))

    def frequencies(worker):
        return worker._model.model.rotary_emb.inv_freq

    model = tiny_model(moe=True)
    exact = model.model.rotary_emb.inv_freq.clone()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(tmp_path / "start")
    start = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    local, batch = LocalLearner(model, LearnerConfig()), random_batch(0, learning_rate=1e-6)
    with ray_learner(tmp_path, 1, 2, bf16=True, learner={"micro_batch_tokens": 1}) as ranks:
        assert torch.equal(
            ray.get(ranks.workers.workers[0].__ray_call__.remote(frequencies)), exact
        )
        for _ in range(4):
            assert ranks.update(batch) == pytest.approx(local.update(batch), rel=0.1)
        ranks.save(tmp_path)
        moved = masters(tmp_path) - start
        expected = torch.cat([weight.detach().flatten() for weight in model.parameters()]) - start
        assert torch.cosine_similarity(moved, expected, 0) > 0.9
        assert moved.norm().item() == pytest.approx(expected.norm().item(), rel=0.05)
        results = [ranks.update(random_batch(seed)) for seed in (1, 2)]
        ranks.restore(tmp_path)
        assert [ranks.update(random_batch(seed)) for seed in (1, 2)] == results


@pytest.mark.parametrize(
    ("form", "job"),
    [
        ("objects", "evaluate"),
        pytest.param("files", "evaluate", marks=pytest.mark.slow),
        pytest.param("objects", "collect", marks=pytest.mark.slow),
    ],
)
def test_own_parts_reach_the_workers(form, job, tmp_path, serve, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The workers' folder is another.
    run_with_own_parts(form, job, tmp_path, serve, *ON_RAY)


@pytest.mark.slow
def test_own_parts_train_on_vllm(tmp_path):
    parts = {"grpo.reward": "by_length", "grpo.loss": "doubled", "sandbox.backend": "Hosted"}
    words = [*PRACTICE, *ON_RAY, f"out={tmp_path}/run", given_as("objects", parts, tmp_path)]
    run = autocompact.run("grpo_swegym", *words, "grpo={steps: 2, batch_size: 2, eval_share: 0}")
    for update in run.metrics:
        assert update["gap"] < 1e-4 and update["grad_norm"] > 0
        assert update["shaped_reward"] < update["reward"]
    assert len(run.metrics) == 2


@pytest.mark.slow
def test_annotation_outlives_a_worker_and_sft_trains_on_it(tmp_path, serve):
    def decide(entries):
        if len(judge.requests) == 25:
            titled("ray::EpisodeWorker")[0].kill()
        if entries[-1]["point"] == "summary":
            return revised(**dict.fromkeys(SUMMARY_PARTS, "."))
        return ruling(
            "compact" if len(entries) == 5 and entries[-1]["point"] == "trigger" else "keep"
        )

    judge, collection = JudgeServer(serve, decide), tmp_path / "collection"
    words = ["run", "annotate_swerebench", *PRACTICE, *ON_RAY, *judge.settings(), "tasks.limit=16"]
    words += ["policy.backend=local", "context={window: 400, summary_tokens: 140}", "concurrency=4"]
    words += ["limits.steps=4", f"out={collection}"]
    assert main([*words, "judge.max_usd=0.35"]) == 2
    assert (
        len(judge.requests) > 25 and read_json(collection / "data/card.json")["spend"]["usd"] < 0.35
    )
    assert main(words) == 0
    episodes = list(read_episodes(collection))
    assert len(episodes) == 16 and all(episode.grade for episode in episodes)
    assert len(judge.requests) == sum(len(episode.exchanges) for episode in episodes)

    sft = ["run", "sft_cold_start", "policy.model=practice_base", "threads=1"]
    sft += [f"sft={{data: {collection}, learning_rate: 1e-4, check_tasks: 2, validate_every: 2}}"]
    assert main([*sft, *ON_RAY, f"out={tmp_path}/ray", "cluster.episode_workers=1"]) == 0
    assert main([*sft, "runtime=local", f"out={tmp_path}/local", "sft.check_tasks=0"]) == 0
    on_ray, local = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("ray", "local"))
    assert on_ray == [pytest.approx(update, rel=1e-3) for update in local]
    check = read_json(tmp_path / "ray/summary.json")["check"]
    assert (check["episodes"], check["errors"]) == (2, 0)


@pytest.mark.slow
def test_an_evaluation_with_budgets_and_a_compressor_is_the_same_as_on_one_machine(tmp_path, serve):
    url, tasks = serve(Models()), write_rows(tmp_path / "tasks.jsonl", *map(code_task, range(4)))
    (tmp_path / "tuned.yaml").write_text("{version: 2, history: Keep every code., observation: ''}")
    words = ["run", "evaluate", f"tasks.source={tasks}", "prices.output=50000", "repeats=2"]
    words += [f"policy={{backend: chat, model: agent, url: '{url}'}}"]
    words += [f"compressor={{backend: chat, model: compressor, url: '{url}'}}"]
    words += [
        f"context={{strategy: guideline, history_tokens: 400, guideline: {tmp_path}/tuned.yaml}}"
    ]
    words += ["evaluation.budgets=[1, 2, 100]"]
    assert (
        main([*words, *ON_RAY, f"out={tmp_path}/ray"]) == main([*words, f"out={tmp_path}/one"]) == 0
    )
    on_ray, local = (
        read_json(tmp_path / n / "summary.json")["arms"]["default"] for n in ("ray", "one")
    )
    assert [(at["work_tree"], at["ungraded"]) for at in on_ray["budgets"]] == [
        (0, 0),
        (0, 0),
        (1, 0),
    ]
    assert on_ray["budgets"] == local["budgets"] and on_ray["compacted"] == 1
    assert next(read_episodes(tmp_path / "ray")).interims


@pytest.mark.slow
def test_forks_run_on_ray_as_in_one_process(tmp_path):
    words = [
        "run",
        "evaluate",
        *PRACTICE,
        "policy.model=timing_base",
        "context.observation_tokens=56",
    ]
    words += ["tasks={source: timing, limit: 4}", "timing={after_steps: [2, 3], continuations: 2}"]
    assert main([*words, f"out={tmp_path}/local"]) == 0
    assert main([*words, *ON_RAY, f"out={tmp_path}/ray"]) == 0
    local, on_ray = (read_json(tmp_path / name / "timing.json") for name in ("local", "ray"))
    assert on_ray == local and any(trunk["points"] for trunk in local["trunks"])


@pytest.mark.slow
def test_a_model_is_served_by_vllm_in_a_ray_actor(tmp_path):
    words = ["run", "evaluate", *PRACTICE, *ON_RAY, "policy.backend=vllm", "tasks.limit=24"]
    assert main([*words, f"out={tmp_path}"]) == 0
    arm = read_json(tmp_path / "summary.json")["arms"]["default"]
    assert (arm["episodes"], arm["errors"]) == (24, 0) and arm["solved"] > 0
    wait_until(lambda: not titled("VLLM::"))
