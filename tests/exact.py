"""The published loss written out token by token, for the update step to be held to."""

import math
import random

import torch

from autocompact.rl.batch import Batch, Sample


def random_batch(seed, rows=5, temperature=0.7, learning_rate=1e-2, kl=0.0):
    rng, made = random.Random(seed), []
    for _ in range(rows):
        length, advantage = rng.randint(3, 14), rng.uniform(-2, 2)
        sampled = [False, *(rng.random() < 0.5 for _ in range(length - 2)), True]
        ids = [rng.randrange(32) for _ in sampled]
        if made and rng.random() < 0.7:  # Often a prefix in common, and at times all of it.
            known = rng.choice(made).ids[: rng.randint(1, length)]
            ids[: len(known)] = known
        logprobs = [rng.uniform(-7, -2) * flag for flag in sampled]
        made.append(Sample(ids, sampled, logprobs, advantage, on_policy=sampled))
    return Batch(made, sum(sum(row.on_policy) for row in made) + 3, learning_rate, temperature, kl)


def exact_gradient(model, batch, reference=None):
    """The loss, its gradient, and each token's ratio. One forward pass for every token."""
    model.eval().zero_grad()
    loss, ratios = 0, []
    for row in batch.samples:
        for place, is_trained in enumerate(row.loss_mask):
            if is_trained:
                logits = model(torch.tensor([row.ids[:place]])).logits[0, -1]
                logprob = (logits / batch.temperature).log_softmax(-1)[row.ids[place]]
                ratios.append(math.exp(logprob.item() - row.logprobs[place]))
                loss = loss - row.advantage * min(ratios[-1], 2) * logprob / batch.tokens
                if reference:
                    logits = (
                        reference.eval()(torch.tensor([row.ids[:place]])).logits[0, -1].detach()
                    )
                    ratio = (logits / batch.temperature).softmax(-1)[row.ids[place]] / logprob.exp()
                    loss = loss + batch.kl * (ratio - ratio.log() - 1) / batch.tokens
    loss.backward()
    return loss.item(), flat_gradient(model), ratios


def flat_gradient(model):
    """A sparse attention's indexer gets no gradient."""
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
