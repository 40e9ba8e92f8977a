import copy
import math
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from exact import exact_gradient, random_batch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import tiny_model
from transformers import AutoModelForCausalLM

from autocompact.config import LearnerConfig
from autocompact.errors import UserError
from autocompact.train.learner import LocalLearner
from autocompact.train.update import PADDING, Batch, Row, micro_batch_loss, plan


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99), budget=st.integers(1, 80), moe=st.booleans(), recompute=st.booleans()
)
def test_the_gradient_is_exact_however_the_batch_is_cut(seed, budget, moe, recompute):
    model, batch = tiny_model(moe), random_batch(seed)
    loss, expected, ratios = exact_gradient(copy.deepcopy(model), batch)
    config = LearnerConfig(budget, max_grad_norm=1e9, gradient_checkpointing=recompute)
    with patch("autocompact.train.update._CHUNK_LOGITS", 32 * budget):
        result = LocalLearner(model, config).update(batch)
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert (gradient - expected).norm() <= 1e-5 * expected.norm()
    assert result["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["gap"] == pytest.approx(sum(abs(math.log(r)) for r in ratios) / len(ratios), 1e-4)
    assert min(ratios) < 2 < max(ratios)


@pytest.mark.parametrize(("budget", "ranks"), [(100, 1), (1, 1), (100, 2)])
def test_the_loss_is_a_mean_over_the_whole_batch(budget, ranks):
    """Token 0 costs 3 and token 1 costs 1."""
    chances = torch.tensor([math.exp(-3), math.exp(-1), 1 - math.exp(-3) - math.exp(-1)])
    logits = chances.log().requires_grad_()

    def model(input_ids, logits_to_keep, use_cache):
        return SimpleNamespace(logits=logits.expand(len(input_ids), len(logits_to_keep), 3))

    rows = [Row([2, 0, 0], [0, 1, 1]), Row([2] + [1] * 6, [0] + [1] * 6)]
    passes = [rows for share in plan(rows, budget, ranks) for rows in share]
    loss = sum(micro_batch_loss(model, rows, Batch([], 8, 0), "cpu")[0] for rows in passes)
    loss.backward()
    assert loss.item() == pytest.approx(1.5)
    assert torch.allclose(logits.grad, chances - torch.tensor([2 / 8, 6 / 8, 0]))


@pytest.mark.parametrize(("segments", "padding"), [((3, 5), 0), ((2, 7), 1)])
def test_ranks_get_equal_passes_and_padding_has_no_weight(segments, padding):
    shares = plan([Row([1, 2], [0, 1])] * sum(segments), max_tokens=2, ranks=2)
    rows = [row for share in shares for rows in share for row in rows]
    assert len(shares[0]) == len(shares[1])
    assert (len(rows), rows.count(PADDING)) == (sum(segments) + padding, padding)
    assert not any(PADDING.weights)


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
    """The names are those of `Qwen3MoeModel.load_weights` in vLLM 0.24."""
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
            Batch([Row([1, 2], [0, math.nan])], 1, 1)
        )
