"""Draws the local sampler's next tokens, applying vLLM's sampling options in vLLM's order."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autocompact.models.tokens import Request


def draw(
    logits: torch.Tensor,
    requests: Sequence[Request],
    made: Sequence[list[int]],
    fields: Mapping[str, Any],
) -> list[tuple[int, float]]:
    """Sample one token for each request, and return it with its log-probability.

    A draw depends on the request's seed, and not on the rest of the batch. `made` has the tokens
    that each request has drawn so far, and `fields` is `policy.request`.
    """
    logits = logits.double()
    if (penalty := fields.get("repetition_penalty") or 1) != 1:
        for row, request, ids in zip(logits, requests, made, strict=True):
            seen = torch.tensor([*{*request.prompt, *ids}], device=row.device)
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    stated = {key: value for key, value in fields.items() if value is not None}
    settings = [
        (
            stated.get("temperature", request.temperature) or 1e-9,
            stated.get("top_p", request.top_p),
            random.Random(request.seed + len(ids)).random(),
        )
        for request, ids in zip(requests, made, strict=True)
    ]
    temperature, top_p, uniform = logits.new_tensor(settings).T[:, :, None]
    chances = (logits / temperature).softmax(-1)
    if min_p := stated.get("min_p"):
        chances = chances * (chances >= min_p * chances.amax(-1, keepdim=True))
    if 0 < (top_k := int(stated.get("top_k", 0))) < chances.shape[1]:
        chances = chances * (chances >= chances.topk(top_k).values[:, -1:])
    if (top_p < 1).any():
        ranked, order = chances.sort(descending=True)
        kept = ranked.cumsum(-1) - ranked < top_p * ranked.sum(-1, keepdim=True)
        chances = chances.scatter(1, order, ranked * kept)
    cumulative = chances.cumsum(-1)
    total = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, uniform * total, right=True)
    logprobs = (chances.gather(1, tokens) / total).log()
    return list(zip(tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True))
