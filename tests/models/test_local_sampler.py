import asyncio
import random
from collections import Counter

import pytest
import torch
from support import model_of, tiny_model
from transformers import AutoModelForCausalLM, GPT2Config, LogitsProcessorList
from transformers.generation import logits_process

from autocompact.config import LearnerConfig, PolicyConfig
from autocompact.models.local import LocalSampler, PrefixCache
from autocompact.models.tokens import Request
from autocompact.rl.batch import Batch, Sample
from autocompact.trainer.learner import LocalLearner


def request(session, prompt, seed=0, max_tokens=8, temperature=1.0, top_p=1.0):
    return Request(str(session), prompt, max_tokens, seed, [0], temperature, top_p)


@torch.no_grad()
def logprobs_of(model, prompt, ids, temperature=1.0):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()


def learned_positions():
    return AutoModelForCausalLM.from_config(
        GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2)
    )


@pytest.mark.parametrize("make", [tiny_model, lambda: tiny_model(moe=True), learned_positions])
@pytest.mark.parametrize("cache_tokens", [65536, 300])
async def test_batched_cached_sampling_agrees_with_a_plain_pass(make, cache_tokens):
    model = make()
    sampler = LocalSampler(model, PolicyConfig(cache_tokens=cache_tokens))

    async def converse(session):
        rng, prompt = random.Random(session), []
        for turn in range(4):
            kept = prompt[: len(prompt) // 2] if turn == 2 else prompt  # As after a compaction.
            prompt = kept + rng.choices(range(1, 32), k=rng.choice([1, 9, 90]))
            piece = await sampler.sample(request(session, prompt, session, rng.randint(1, 40), 0.5))
            expected = logprobs_of(model, prompt, piece.ids, 0.5)
            assert piece.logprobs == pytest.approx(expected, abs=2e-4)
            prompt += piece.ids

    await asyncio.gather(*map(converse, range(8)))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "deepseek_v3", "glm4_moe"])
async def test_other_architectures_agree_with_a_plain_pass(kind):
    sampler = LocalSampler(model := model_of(kind), PolicyConfig())
    asked = [request(n, [*range(1, 9 * n)], n, 12, 0.5) for n in (1, 2, 3)]
    for each, piece in zip(asked, await asyncio.gather(*map(sampler.sample, asked)), strict=True):
        expected = logprobs_of(model, each.prompt, piece.ids, 0.5)
        assert piece.logprobs == pytest.approx(expected, abs=2e-4)


async def test_request_s_fields_shape_the_draw_as_in_transformers():
    fields = {"repetition_penalty": 1.5, "temperature": 2, "min_p": 0.1, "top_k": 9, "top_p": 0.8}
    steps = LogitsProcessorList([logits_process.RepetitionPenaltyLogitsProcessor(1.5)])
    steps += [logits_process.TemperatureLogitsWarper(2.0), logits_process.MinPLogitsWarper(0.1)]
    steps += [logits_process.TopKLogitsWarper(9), logits_process.TopPLogitsWarper(0.8)]
    sampler = LocalSampler(model := tiny_model(), PolicyConfig(request=fields))
    piece, ids = await sampler.sample(request("s", [*range(1, 12)], max_tokens=20)), [*range(1, 12)]
    for token, logprob in zip(piece.ids, piece.logprobs, strict=True):
        scores = steps(torch.tensor([ids]), model(torch.tensor([ids])).logits[:, -1].detach())
        assert logprob == pytest.approx(scores.log_softmax(-1)[0, token].item(), abs=2e-4)
        ids.append(token)


async def test_concurrent_episodes_share_passes_and_a_turn_reads_only_what_it_adds():
    model, shapes = tiny_model(), []
    model.register_forward_pre_hook(
        lambda _, __, options: shapes.append(tuple(options["input_ids"].shape)), with_kwargs=True
    )
    sampler = LocalSampler(model, PolicyConfig())
    first = await asyncio.gather(*(sampler.sample(request(n, [3] * 20, n, 1)) for n in range(6)))
    again = [request(n, [3] * 20 + piece.ids + [4, 5], n, 1) for n, piece in enumerate(first)]
    second = await asyncio.gather(*map(sampler.sample, again))
    assert shapes == [(6, 20), (6, 3)]
    assert [piece.cached for piece in second] == [20] * 6


async def test_new_weights_empty_the_cache_and_mark_the_tokens():
    sampler, new = LocalSampler(tiny_model(), PolicyConfig()), tiny_model(seed=1).eval()
    asked = request("s", [5] * 512)
    await sampler.sample(asked)
    assert (await sampler.sample(asked)).cached == 511
    await sampler.load(dict(new.named_parameters()), version=4)
    piece = await sampler.sample(asked)
    assert (piece.cached, piece.version) == (0, 4)
    assert piece.logprobs == pytest.approx(logprobs_of(new, asked.prompt, piece.ids), abs=2e-4)


async def test_a_reply_depends_on_its_seed_and_not_on_its_batch():
    sampler = LocalSampler(tiny_model(), PolicyConfig())
    requests = [request(n, [7, 8, 9], seed=1000 * n) for n in range(5)]
    together = [piece.ids for piece in await asyncio.gather(*map(sampler.sample, requests))]
    assert together == [(await sampler.sample(asked)).ids for asked in requests]
    assert len(set(map(tuple, together))) == 5


async def test_tokens_are_drawn_at_the_rates_that_are_reported():
    sampler = LocalSampler(tiny_model(), PolicyConfig(batch_size=500))
    requests = [request(n, [7], n, max_tokens=1, top_p=0.6) for n in range(4000)]
    pieces = await asyncio.gather(*map(sampler.sample, requests))
    counts = Counter(piece.ids[0] for piece in pieces)
    reported = {piece.ids[0]: torch.tensor(piece.logprobs[0]).exp().item() for piece in pieces}
    assert sum(reported.values()) == pytest.approx(1, abs=1e-4)
    assert len(reported) < 16
    assert {token: n / 4000 for token, n in counts.items()} == pytest.approx(reported, abs=0.025)
    greedy = await sampler.sample(request("g", [7], max_tokens=1, temperature=0))
    assert greedy.ids == [max(reported, key=reported.get)]


async def test_sampler_and_learner_both_apply_the_temperature():
    model = tiny_model(vocabulary=2)
    model.lm_head = torch.nn.Linear(32, 2)
    model.lm_head.load_state_dict({"weight": torch.zeros(2, 32), "bias": torch.tensor([2.0, 0.0])})
    piece = await LocalSampler(model, PolicyConfig()).sample(request("s", [1], temperature=0.5))
    assert (piece.ids, piece.logprobs) == ([0], [pytest.approx(-0.0181, abs=1e-4)])
    row = Sample([1, 0], [0, 1], [0, *piece.logprobs], on_policy=[False, True])
    result = LocalLearner(model, LearnerConfig()).update(Batch([row], 1, 0, temperature=0.5))
    assert (result["loss"], result["gap"]) == pytest.approx((0.0181, 0), abs=1e-4)


async def test_new_weights_are_refused_if_the_cache_cannot_be_emptied(monkeypatch):
    sampler = LocalSampler(tiny_model(), PolicyConfig())
    monkeypatch.setattr(PrefixCache, "clear", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await sampler.load(dict(tiny_model(seed=1).named_parameters()), version=4)
