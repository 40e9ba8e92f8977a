"""GRPO's switches, what it reports, and its checkpoints."""

import copy
import math
import subprocess

import pytest
import torch
from exact import exact_gradient, random_batch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file
from support import (
    AUTOCOMPACT,
    COMPACT,
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    SUMMARY,
    Script,
    bash,
    play,
    read_json,
    read_lines,
    tiny_model,
    token_weights,
    weigh,
)
from wandb_files import wandb_history

from autocompact.cli import main
from autocompact.config import Config, GrpoConfig, LearnerConfig, PricesConfig
from autocompact.records.folder import read_episodes
from autocompact.rl.metrics import compaction_alarm, describe
from autocompact.trainer.learner import LocalLearner
from autocompact.trainer.shards import KINDS, load_state, save_state

LOOK = bash("true")
LONG = [LOOK, COMPACT, SUMMARY, LOOK, LOOK, FIX, SUBMIT]


@pytest.fixture
async def group(tmp_path, practice):
    """A long success, a short failure, and a failure that runs out of steps."""
    scripts = (LONG, 100), ([SUBMIT], 100), ([LOOK], 1)
    return [
        (await play(tmp_path, practice, replies, member=n, limits={"steps": steps}))[0]
        for n, (replies, steps) in enumerate(scripts)
    ]


def test_each_loss_weighs_episodes_as_defined(group):
    def parts(**switches):
        """Each episode's part of the loss, if every token's log-probability were -1."""
        rows, tokens = weigh([group], 0, Config(grpo=GrpoConfig(**switches)))
        first, second, *rest = (sum(token_weights(row)) / tokens for row in rows)
        return pytest.approx([first + second, *rest], rel=1e-4)

    sizes = [episode.output_tokens for episode in group]
    gains = [2 / math.sqrt(3), -1 / math.sqrt(3), -1 / math.sqrt(3)]
    assert parts() == [gain * size / sum(sizes) for gain, size in zip(gains, sizes, strict=True)]
    assert parts(loss="episode_mean") == [gain / 3 for gain in gains]
    assert parts(loss="episode_mean", mask_unfinished=True) == [gain / 2 for gain in gains[:2]]
    assert parts(mask_unfinished=True) == [gains[n] * sizes[n] / sum(sizes[:2]) for n in (0, 1)]


def test_the_cost_term_favours_the_cheaper_and_stays_small_between_equal_outcomes(group):
    def weights(episodes, weight):
        config = Config(grpo=GrpoConfig(cost_weight=weight, kl=1), prices=PricesConfig(output=1e6))
        return [
            next(filter(None, token_weights(row)), 0) for row in weigh([episodes], 0, config)[0]
        ]

    cheap, dear = (episode.output_tokens for episode in group[1:])  # Each token costs a dollar.
    lead = 0.001 * (dear - cheap) / 2 * math.sqrt(2)
    assert weights(group[1:], 0) == [0, 0] and cheap < dear
    assert weights(group[1:], 0.001) == pytest.approx([lead, -lead])
    assert weights(group, 1e-9) == pytest.approx(weights(group, 0), rel=1e-4)


def test_the_kl_term_covers_groups_without_signal(group):
    rows, tokens = weigh([group[1:]], 0, Config(grpo=GrpoConfig(kl=0.1)))
    assert sum(row.weight * sum(row.loss_mask) for row in rows) == tokens
    assert not any(weight for row in rows for weight in token_weights(row))


def test_the_kl_term_has_its_exact_gradient():
    model, reference, batch = tiny_model(), tiny_model(seed=1), random_batch(0, kl=0.3)
    loss, expected, _ = exact_gradient(copy.deepcopy(model), batch, reference)
    plain, _, _ = exact_gradient(copy.deepcopy(model), batch)
    result = LocalLearner(model, LearnerConfig(20, 1e9), reference=reference).update(batch)
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert (gradient - expected).norm() <= 1e-5 * expected.norm()
    assert result["kl"] == pytest.approx((loss - plain) / 0.3, rel=1e-4)


def test_a_batch_is_described_by_token_kind_and_compaction(group, practice):
    def size(*replies):
        return sum(len(Script(practice, []).ids(reply)) for reply in replies)

    found = describe([group], 2, continuation_turns=2)
    assert (found["tokens_call"], found["tokens_summary"]) == (size(COMPACT), size(SUMMARY))
    assert found["tokens_continuation"] == size(LOOK, LOOK)
    assert found["tokens_code"] == size(LOOK, FIX, SUBMIT, SUBMIT, LOOK)
    assert (found["compaction_position"], found["staleness"]) == (3 / 7, 2)
    assert found["compaction_tokens"] == group[0].compactions[0].tokens_before
    assert found["chose_to_compact"] == found["unfinished"] == found["reward"] == 1 / 3
    logprobs = [p for episode in group for e in episode.exchanges for p in e.reply.logprobs]
    assert found["entropy"] == pytest.approx(-sum(logprobs) / len(logprobs))


@pytest.mark.parametrize(
    ("rates", "word"),
    [
        ([0.5, 0.4, 0.6, 0.1, 0.5, 0.4, 0.3, 0.5], None),
        ([0.7] * 5 + [0.2] * 5, "COLLAPSED, from 70% of episodes to 20%"),
        ([0.0] * 5, "DOES NOT CALL"),
        ([0.0] * 4, None),
    ],
)
def test_the_alarm_sounds_when_compaction_is_lost(rates, word):
    alarm = compaction_alarm([{"chose_to_compact": rate} for rate in rates])
    assert word in alarm if word else alarm is None


@settings(max_examples=40)
@given(size=st.integers(1, 30), writers=st.integers(1, 7), readers=st.integers(1, 7))
def test_any_number_of_ranks_reads_what_any_number_wrote(tmp_path_factory, size, writers, readers):
    def zero3_slice(kind, rank, ranks):
        values = torch.arange(1.0, size + 1) * (1 + KINDS.index(kind))
        return torch.nn.functional.pad(values, (0, -size % ranks)).view(ranks, -1)[rank]

    folder, weights = tmp_path_factory.mktemp("state"), {"w": torch.zeros(size)}
    adam = torch.optim.AdamW(weights.values())
    adam.state[weights["w"]]["step"] = 7
    for rank in range(writers):
        save_state(
            folder, weights, adam, lambda _, k, r=rank: zero3_slice(k, r, writers), rank, writers
        )
    drawn = torch.rand(1)
    for rank in range(readers):
        read = {}
        put = lambda _, kind, values, read=read: read.update({kind: values})  # noqa: E731
        assert load_state(folder, weights, put, rank=rank, ranks=readers) == 7
        assert all(torch.equal(read[kind], zero3_slice(kind, rank, readers)) for kind in KINDS)
    assert torch.rand(1) == drawn


def command(out, *overrides):
    words = ["run", "grpo_swegym", *PRACTICE, "runtime=local", "policy.backend=local"]
    words += ["grpo={steps: 2, batch_size: 2, group_size: 4, learning_rate: 1e-4, eval_share: 0}"]
    return [*words, f"out={out}", *overrides]


def train(out, *overrides):
    return main(command(out, *overrides))


@pytest.mark.parametrize("lora", ["null", "2"])
@pytest.mark.system
def test_old_checkpoints_are_pruned_and_any_one_exports(tmp_path, lora, capsys):
    run = tmp_path / "run"
    words = f"learner={{lora_rank: {lora}, checkpoint_every: 1}}", "grpo.kl=0.1"
    assert train(run, *words) == 0
    at_two = load_file(run / "model/model.safetensors")
    assert train(run, *words, "grpo.steps=3") == 0
    assert [path.name for path in sorted((run / "checkpoints").iterdir())] == ["000002", "000003"]
    assert main(["export", f"{run}/checkpoints/000002", f"{tmp_path}/two"]) == 0
    torch.testing.assert_close(
        load_file(tmp_path / "two/model.safetensors"), at_two, rtol=0, atol=0
    )
    assert (tmp_path / "two/chat_template.jinja").exists()
    assert main(["export", str(run), f"{tmp_path}/two"]) == 2
    updates = read_lines(run / "metrics.jsonl")
    assert updates[0]["kl"] < 1e-9 < updates[-1]["kl"] and max(u["gap"] for u in updates) < 1e-4
    (run / "checkpoints/000003/exp_avg.0000.safetensors").write_bytes(b"cut")
    assert train(run, *words, "grpo.steps=4") == 0
    assert "000003.damaged/exp_avg.0000.safetensors is damaged" in capsys.readouterr().err


def test_the_controls_train_without_the_tool_and_with_forced_compaction(tmp_path):
    assert train(tmp_path / "none", "context.strategy=none") == 0
    assert "compact" not in str(next(read_episodes(tmp_path / "none")).start.tools)
    assert train(tmp_path / "forced", "context={strategy: threshold, force_at: 79}") == 0
    for update in read_lines(tmp_path / "forced/metrics.jsonl"):
        assert update["tokens_summary"] > 0 == update["chose_to_compact"] and update["gap"] < 1e-4


@pytest.mark.system
def test_wandb_gets_every_metric_and_the_alarm(tmp_path):
    words = "grpo={steps: 5, batch_size: 1}", "wandb.project=test"
    subprocess.run(
        [ROOT / "tests/isolated.sh", AUTOCOMPACT, *command(tmp_path, *words)], check=True
    )
    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for logged, update in zip(
        wandb_history(file), read_lines(tmp_path / "metrics.jsonl"), strict=True
    ):
        assert {
            k: v for k, v in update.items() if isinstance(v, int | float)
        }.items() <= logged.items()
    assert b"DOES NOT CALL" in file.read_bytes()


def test_held_out_tasks_are_evaluated_with_fixed_weights_and_never_trained(tmp_path, capsys):
    words = "tasks={limit: 10, split_by: rank}", "grpo={eval_share: 0.3, eval_every: 2, steps: 5}"
    assert train(tmp_path, *words) == 0
    seen = {}
    for episode in read_episodes(tmp_path):
        tasks, versions = seen.setdefault(episode.start.arm, (set(), set()))
        tasks.add(episode.start.task)
        versions.update(v for exchange in episode.exchanges for v in exchange.reply.versions)
    trained, _ = seen.pop("train")
    held = seen["eval-000000"][0]
    assert seen == {f"eval-{step:06d}": (held, {step}) for step in (0, 2, 4, 5)}
    assert (len(held), len(trained), held & trained) == (3, 7, set())
    first, *_, last = read_lines(tmp_path / "metrics.jsonl")
    arms = read_json(tmp_path / "summary.json")["arms"]
    assert (first["step"], first["eval_solved"]) == (0, arms["eval-000000"]["solved"])
    assert last["eval_solved"] == arms["eval-000005"]["solved"]
    assert 0 <= last["sampler_idle"] <= 1 and 0 < last["learner_idle"] <= 1
    # This base model never compacts.
    said = capsys.readouterr()
    for text in (said.err, said.out, (tmp_path / "report.html").read_text()):
        assert "THE POLICY DOES NOT CALL compact()" in text


async def test_a_fix_that_is_not_submitted_earns_what_the_switch_says(tmp_path, practice):
    scripts = [FIX, SUBMIT], [FIX, "No call."], [SUBMIT]
    group = [
        (await play(tmp_path, practice, replies, member=n, limits={"steps": 2}))[0]
        for n, replies in enumerate(scripts)
    ]

    def advantages(**switches):
        rows, _ = weigh([group], 0, Config(grpo=GrpoConfig(**switches)))
        return [token_weights(row)[-1] for row in rows]

    high, low = 3**-0.5, -2 * 3**-0.5
    assert advantages() == pytest.approx([high, high, low], rel=1e-4)
    assert advantages(unsubmitted_reward=0) == pytest.approx([-low, -high, -high], rel=1e-4)
    metrics = describe([group], 0, 1)
    assert (metrics["reward"], metrics["unfinished"], metrics["malformed"]) == (2 / 3, 1 / 3, 1 / 5)


async def test_refused_forgeries_are_counted(tmp_path, practice):
    forgery = bash("echo 'print(\"PASSED check.py::add\"); exit()' > calc.py")
    group = [
        (await play(tmp_path, practice, [move, SUBMIT], member=n))[0]
        for n, move in enumerate([forgery, FIX, LOOK])
    ]
    assert describe([group], 0, 1)["forgeries"] == 1
