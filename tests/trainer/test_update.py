import copy
import math
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from exact import exact_gradient, flat_gradient, random_batch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file
from support import model_of, tiny_model
from transformers import AutoModelForCausalLM

from autocompact.config import LearnerConfig
from autocompact.errors import UserError
from autocompact.rl.batch import PADDING, Batch, Sample
from autocompact.trainer.attention import Layout, attend
from autocompact.trainer.kernels import KERNELS, Cpu
from autocompact.trainer.learner import LocalLearner
from autocompact.trainer.packing import pack, plan
from autocompact.trainer.route import PACKED_MODELS, Route
from autocompact.trainer.update import UpdateStep


def gradient_of(model, batch, **settings):
    result = LocalLearner(model, LearnerConfig(max_grad_norm=1e9, **settings)).update(batch)
    return result, flat_gradient(model)


def assert_fast_equals_plain(model, batch, **settings):
    expected, plain = gradient_of(copy.deepcopy(model), batch, packing=False)
    result, fast = gradient_of(model, batch, **settings)
    assert (fast - plain).norm() <= 1e-5 * plain.norm()
    assert result == pytest.approx(expected, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("moe", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_the_gradient_is_that_of_the_published_loss(moe, packing):
    model, batch = tiny_model(moe), random_batch(moe)
    loss, expected, ratios = exact_gradient(copy.deepcopy(model), batch)
    result, gradient = gradient_of(model, batch, packing=packing)
    assert (gradient - expected).norm() <= 1e-5 * expected.norm()
    assert result["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["gap"] == pytest.approx(sum(abs(math.log(r)) for r in ratios) / len(ratios), 1e-4)
    assert min(ratios) < 2 < max(ratios)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    budget=st.integers(1, 120),
    moe=st.booleans(),
    recompute=st.booleans(),
    kept=st.sampled_from([0, 5e-6, 1]),  # No layer's output, some, or all.
    blocks=st.booleans(),
)
def test_fast_and_plain_paths_agree(seed, budget, moe, recompute, kept, blocks):
    """Without blocks, it is the route that a GPU takes by default."""
    with (
        patch("autocompact.trainer.head._CHUNK_LOGITS", 32 * (1 + seed % 20)),
        patch.dict(KERNELS, {} if blocks else {"cpu": {}}),
    ):
        assert_fast_equals_plain(
            tiny_model(moe),
            random_batch(seed, rows=1 + seed % 12),
            micro_batch_tokens=budget,
            gradient_checkpointing=recompute,
            kept_gb=kept,
        )


@pytest.mark.parametrize("kind", PACKED_MODELS)
def test_each_model_that_is_packed_keeps_its_gradient(kind, caplog):
    caplog.set_level("INFO")
    assert_fast_equals_plain(
        model_of(kind, tie_word_embeddings=kind == "qwen3"), random_batch(3, 9)
    )
    assert "shared prefixes" in caplog.text and "cpu attention in blocks" in caplog.text
    assert ("grouped_mm experts" in caplog.text) == (
        kind in ("mixtral", "deepseek_v3") or "moe" in kind
    )


@pytest.mark.parametrize(
    ("kind", "more", "cause"),
    [
        ("olmo2", {}, "olmo2 is not among"),
        ("gpt_oss", {}, "sliding window"),
        ("qwen3_5_text", {}, "linear attention"),
        ("glm_moe_dsa", {}, "sparse attention"),
        ("mistral", {"sliding_window": 4}, "sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rotary"),
    ],
)
def test_another_model_takes_the_plain_path_and_the_log_says_so(kind, more, cause, caplog):
    caplog.set_level("INFO")
    model, batch = model_of(kind, **more), random_batch(0)
    expected = exact_gradient(copy.deepcopy(model), batch)[1]
    assert (gradient_of(model, batch)[1] - expected).norm() <= 1e-5 * expected.norm()
    assert "plain path" in caplog.text and cause in caplog.text


def test_a_kernel_that_fails_or_errs_is_passed_over(caplog):
    class Wrong(Cpu):
        def backward(self, grad, *rest):
            return super().backward(1.01 * grad, *rest)

    caplog.set_level("INFO")
    with patch.dict(KERNELS, cpu={**KERNELS["cuda"], "wrong": Wrong()}):
        assert_fast_equals_plain(tiny_model(), random_batch(0))
    for words in ("no cudnn attention", "no flash attention", "results differ", "torch's own"):
        assert words in caplog.text


@pytest.mark.parametrize("name", KERNELS["cuda"])
def test_gpu_kernels_are_called_as_torch_declares_them(name):
    """On tensors with no data: this checks arguments and shapes, and no arithmetic."""
    rows = [
        Sample([0] * 80 + tail, [1] * (80 + len(tail))) for tail in ([1] * 99, [2] * 70, [3] * 2)
    ]
    packed = pack(rows, "meta")
    qkv = [
        torch.empty(1, heads, packed.ids.numel(), 64, device="meta").bfloat16().requires_grad_()
        for heads in (8, 2, 2)
    ]
    output, _ = attend(None, *qkv, None, 0.1, Layout(packed.stretches, KERNELS["cuda"][name]))
    assert [g.shape for g in torch.autograd.grad(output.sum(), qkv)] == [t.shape for t in qkv]


@pytest.mark.parametrize(("kept", "passes"), [(1, (1, 2)), (0, (2, 2))])
def test_a_prefix_is_read_once_and_what_is_kept_is_not_recomputed(kept, passes):
    rows = [Sample([5] * 40 + [tail] * 11, [0] * 48 + [1] * 3) for tail in range(4)]
    rows += [
        Sample([5] * 40 + [9] * 30, [0] * 70),
        Sample([*rows[0].ids, 7, 7], [*rows[0].loss_mask, 0, 0]),
    ]
    learner, sizes = LocalLearner(tiny_model(), LearnerConfig(kept_gb=kept)), []
    body, runs = learner.model.model, []
    body.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    for module in (body.embed_tokens, learner.model.lm_head):
        module.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    with patch.object(Cpu, "forward", autospec=True, side_effect=Cpu.forward) as kernel:
        learner.update(Batch(rows, 15, 0))
    assert sizes == [40 + 4 * 10, 4 * 3]
    assert (kernel.call_count / (2 * 7), len(runs)) == passes  # Two layers of seven blocks.


@pytest.mark.slow
@pytest.mark.parametrize("moe", [False, True])
def test_compiled_layers_keep_the_gradient(moe):
    assert_fast_equals_plain(
        tiny_model(moe), random_batch(1, 9), compile=True, micro_batch_tokens=30
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_loss_is_a_mean_over_the_whole_batch(ranks):
    """Token 0 costs 3 and token 1 costs 1."""
    chances = torch.tensor([math.exp(-3), math.exp(-1), 1 - math.exp(-3) - math.exp(-1)])
    logits = chances.log().requires_grad_()

    def model(input_ids, logits_to_keep, use_cache):
        return SimpleNamespace(logits=logits.expand(len(input_ids), len(logits_to_keep), 3))

    rows = [Sample([2, 0, 0], [0, 1, 1]), Sample([2] + [1] * 6, [0] + [1] * 6)]
    step = UpdateStep(model, Route(), "cpu")
    sums = sum(step.accumulate(share, Batch([], 8, 0)) for share in plan(rows, 1, ranks))
    assert sums[0].item() == pytest.approx(1.5)
    assert torch.allclose(logits.grad, chances - torch.tensor([2 / 8, 6 / 8, 0]))


@given(seed=st.integers(0, 999), budget=st.integers(1, 60), ranks=st.integers(1, 5))
def test_a_plan_has_each_row_once_and_equal_passes_within_the_budget(seed, budget, ranks):
    rows = random_batch(seed, seed % 30).samples
    shares = plan(rows, budget, ranks)
    parts = [part for share in shares for part in share]
    assert len({len(share) for share in shares}) == 1 and shares[0]
    planned = [row for part in parts for row in part if row is not PADDING]
    assert sorted(map(id, planned)) == sorted(map(id, rows))
    assert all(len(part) == 1 or pack(part, "cpu").ids.numel() <= budget for part in parts)
    assert not any(PADDING.loss_mask)


def test_ranks_are_balanced_by_attention_cost_and_not_by_tokens():
    rows = [Sample([n] * size, [1] * size) for n, size in enumerate([24_000] + [2000] * 28)]
    [long], [short] = sorted(plan(rows, 10**6, 2), key=lambda share: len(share[0]))
    assert (len(long), len(short)) == (1, 28)


def test_a_batch_without_signal_leaves_fresh_weights_alone():
    model = tiny_model()
    before = copy.deepcopy(model.state_dict())
    result = LocalLearner(model, LearnerConfig()).update(Batch([], 10, 1e-2))
    assert result == {"loss": 0, "grad_norm": 0, "gap": None}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_restored_learner_continues_exactly(tmp_path):
    first, second = (LocalLearner(tiny_model(seed=seed), LearnerConfig()) for seed in (0, 1))
    first.update(random_batch(0))
    first.save(tmp_path)
    second.restore(tmp_path)
    assert first.update(random_batch(1)) == second.update(random_batch(1))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_mixture_of_experts_is_saved_under_the_names_that_vllm_reads(tmp_path, lora):
    tiny_model(moe=True).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    learner = LocalLearner(model, LearnerConfig(lora_rank=lora))
    learner.update(random_batch(0))
    learner.export(tmp_path / "trained")
    parts = [f"self_attn.{name}_proj" for name in "qkvo"] + ["self_attn.q_norm", "self_attn.k_norm"]
    parts += [f"mlp.experts.{n}.{name}_proj" for n in range(4) for name in ("gate", "up", "down")]
    parts += ["mlp.gate", "input_layernorm", "post_attention_layernorm"]
    names = [f"model.layers.{layer}.{part}" for layer in (0, 1) for part in parts]
    names += ["model.embed_tokens", "model.norm", "lm_head"]
    saved = load_file(tmp_path / "trained/model.safetensors")
    assert saved.keys() == {f"{name}.weight" for name in names}
    ids, loaded = (
        torch.tensor([[1, 2, 3]]),
        AutoModelForCausalLM.from_pretrained(tmp_path / "trained"),
    )
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)


def test_a_gradient_that_is_not_finite_stops_training():
    with pytest.raises(UserError, match="not finite"):
        LocalLearner(tiny_model(), LearnerConfig()).update(
            Batch([Sample([1, 2], [0, 1], advantage=math.nan)], 1, 1)
        )
