"""Samples from a transformers model in this process, batched across concurrent episodes."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import DynamicCache

from autocompact.config import PolicyConfig
from autocompact.errors import InfrastructureError
from autocompact.models.draw import draw
from autocompact.models.tokens import Generation, Request

# A batch pauses after this many tokens, to let in waiting requests and new weights.
_SLICE_TOKENS = 32
# A prompt with this many new tokens or more is prefilled alone, so that the rest of the batch is
# not padded to its length.
_JOINT_PREFILL = 64
_PREFILL_CHUNK = 1024
# Wait this long for more requests, as a forward pass costs nearly the same for one as for many.
_GATHER_SECONDS = 0.02

type States = torch.Tensor  # One sequence's KV cache: layers x 2 x heads x tokens x depth.


class LocalSampler:
    """A sampler that runs a transformers model on a worker thread, and batches the requests."""

    def __init__(self, model: Any, config: PolicyConfig) -> None:
        self.model = model.eval()
        self._config = config
        self._version = 0
        self._generate = self._together if _has_plain_cache(model.config) else self._one_by_one
        self.busy_seconds = 0.0
        self._cache = PrefixCache(config.cache_tokens)
        self._waiting: list[tuple[Request, asyncio.Future[Generation]]] = []
        self._server: asyncio.Task[None] | None = None
        # There is only one thread, so that the weights never change during a batch.
        self._thread = ThreadPoolExecutor(1)

    async def sample(self, request: Request) -> Generation:
        """Queue the request for the next batch, and return its tokens, which may be unfinished."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        generation: Generation = await future
        return generation

    async def load(self, weights: Mapping[str, torch.Tensor], version: int) -> None:
        """Copy in new weights between two batches, and clear the prefix cache."""

        def swap() -> None:
            for name, parameter in self.model.named_parameters():
                parameter.data.copy_(weights[name].detach())
            self._cache.clear()
            self._version = version

        await asyncio.wrap_future(self._thread.submit(swap))

    async def close(self) -> None:
        """Stop serving requests, and shut down the worker thread."""
        if self._server:
            self._server.cancel()
        self._thread.shutdown(cancel_futures=True)

    async def _serve(self) -> None:
        """Run batches until no request is waiting."""
        while self._waiting:
            if len(self._waiting) < self._config.batch_size:
                await asyncio.sleep(_GATHER_SECONDS)
            batch = self._take_batch()
            if not batch:
                continue
            work = asyncio.wrap_future(self._thread.submit(self._generate, [r for r, _ in batch]))
            await asyncio.wait([work])
            for index, (_, future) in enumerate(batch):
                if future.done():
                    continue
                if error := work.exception():
                    future.set_exception(InfrastructureError(f"the model failed: {error!r}"))
                else:
                    future.set_result(work.result()[index])

    def _take_batch(self) -> list[tuple[Request, asyncio.Future[Generation]]]:
        """Dequeue as many requests as `batch_size` and the size of the KV cache allow."""
        waiting = [entry for entry in self._waiting if not entry[1].done()]
        size, longest = 0, 0
        for request, _ in waiting[: self._config.batch_size]:
            longest = max(longest, len(request.prompt))
            if size and (size + 1) * longest > self._config.cache_tokens:
                break
            size += 1
        self._waiting = waiting[size:]
        return waiting[:size]

    @torch.inference_mode()
    def _one_by_one(self, requests: Sequence[Request]) -> list[Generation]:
        """Sample whole replies with the model's own cache, which is not kept between turns."""
        generations, fields = [], self._config.sampler_request
        for request in requests:
            began, cache, feed = time.monotonic(), None, request.prompt
            ids: list[int] = []
            logprobs: list[float] = []
            while len(ids) < request.max_tokens and not (ids and ids[-1] in request.stop_ids):
                inputs = torch.tensor([feed], device=self.model.device)
                output = self.model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
                [(token, logprob)] = draw(output.logits[:, -1], [request], [ids], fields)
                cache, feed = output.cache, [token]
                ids.append(token)
                logprobs.append(logprob)
            generations.append(Generation(ids, logprobs, self._version, time.monotonic() - began))
            self.busy_seconds += generations[-1].seconds
        return generations

    @torch.inference_mode()
    def _together(self, requests: Sequence[Request]) -> list[Generation]:
        """Sample up to `_SLICE_TOKENS` tokens for each request, in one batch."""
        began = time.monotonic()
        found = [self._cache.find(request.session, request.prompt[:-1]) for request in requests]
        pasts = [self._prefill(r.prompt, past) for r, past in zip(requests, found, strict=True)]
        rows = _Rows(self.model, pasts)
        ids: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        feed = [r.prompt[_length(past) :] for r, past in zip(requests, pasts, strict=True)]
        for _ in range(_SLICE_TOKENS):
            drawn = draw(rows.forward(feed), requests, ids, self._config.sampler_request)
            for row, (request, (token, logprob)) in enumerate(zip(requests, drawn, strict=True)):
                if feed[row]:
                    ids[row].append(token)
                    logprobs[row].append(logprob)
                    ended = token in request.stop_ids or len(ids[row]) == request.max_tokens
                    feed[row] = [] if ended else [token]
            if not any(feed):
                break
        for request, made, states in zip(requests, ids, rows.states(), strict=True):
            self._cache.put(request.session, request.prompt + made[:-1], states)
        # Charge each request only its share, so that an episode's time does not grow with the load.
        seconds = (time.monotonic() - began) / len(requests)
        self.busy_seconds += seconds * len(requests)
        return [
            Generation(made, values, self._version, seconds, _length(past))
            for made, values, past in zip(ids, logprobs, found, strict=True)
        ]

    def _prefill(self, prompt: list[int], past: States | None) -> States | None:
        """Return `past` extended to all but the prompt's last token, if many tokens are new."""
        unread = prompt[_length(past) : -1]
        if len(unread) < _JOINT_PREFILL:
            return past
        row = _Rows(self.model, [past])
        for start in range(0, len(unread), _PREFILL_CHUNK):
            row.forward([unread[start : start + _PREFILL_CHUNK]])
        return row.states()[0]


def _has_plain_cache(config: Any) -> bool:
    """Return whether every layer keeps all keys and values, and nothing else.

    Only such rows can be padded and joined. Padding would shift a sliding window.
    """
    layers = set(getattr(config, "layer_types", None) or ["full_attention"])
    unusual = ("sliding_window", "kv_lora_rank", "index_topk")
    return layers == {"full_attention"} and not any(getattr(config, key, None) for key in unusual)


def _length(states: States | None) -> int:
    return 0 if states is None else states.shape[-2]


class _Rows:
    """Sequences of different lengths in one KV cache. A mask hides the padding between tokens."""

    def __init__(self, model: Any, pasts: Sequence[States | None]) -> None:
        self._model, self._cache = model, DynamicCache()
        lengths = torch.tensor([_length(past) for past in pasts], device=model.device)
        width = int(lengths.max())
        self._mask = torch.arange(width, device=model.device) < lengths[:, None]
        if width:
            like = next(past for past in pasts if past is not None)
            layers, _, heads, _, depth = like.shape
            joint = like.new_zeros(layers, 2, len(pasts), heads, width, depth)
            for row, past in enumerate(pasts):
                if past is not None:
                    joint[:, :, row, :, : _length(past)] = past
            for layer, (keys, values) in enumerate(joint):
                self._cache.update(keys, values, layer)

    def forward(self, feed: Sequence[list[int]]) -> torch.Tensor:
        """Feed each row its new tokens, and return the logits after its last one."""
        width = max(map(len, feed))
        padded = [[-1] * (width - len(tokens)) + tokens for tokens in feed]
        ids = torch.tensor(padded, device=self._mask.device)
        self._mask = torch.cat([self._mask, ids >= 0], dim=1)
        logits: torch.Tensor = self._model(
            input_ids=ids.clamp(min=0),
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1)[:, -width:] - 1).clamp(min=0),
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[:, -1]

    def states(self) -> list[States]:
        """Return each row's keys and values, without the padding."""
        layers: list[Any] = self._cache.layers
        joint = torch.stack([states for layer in layers for states in (layer.keys, layer.values)])
        joint = joint.unflatten(0, (-1, 2))
        return [
            joint[:, :, row].index_select(3, m.nonzero()[:, 0]) for row, m in enumerate(self._mask)
        ]


class PrefixCache:
    """Keeps the KV cache of each session's latest sequence, and evicts the least recently used."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._tokens = 0
        self._entries: dict[str, tuple[list[int], States]] = {}  # Least recently used first.

    def find(self, session: str, ids: list[int]) -> States | None:
        """Return the states of the longest cached prefix of `ids`, or None if there is none."""
        if session not in self._entries:
            return None
        known, states = self._entries[session]
        shared = min(len(known), len(ids))
        if known[:shared] != ids[:shared]:
            shared = next(index for index in range(shared) if known[index] != ids[index])
        return states[..., :shared, :] if shared else None

    def put(self, session: str, ids: list[int], states: States) -> None:
        """Replace the session's entry, and evict others until it fits."""
        self._drop(session)
        while self._entries and self._tokens + len(ids) > self._max_tokens:
            self._drop(next(iter(self._entries)))
        self._entries[session] = ids, states
        self._tokens += len(ids)

    def clear(self) -> None:
        """Drop every entry."""
        self._entries.clear()
        self._tokens = 0

    def _drop(self, session: str) -> None:
        if entry := self._entries.pop(session, None):
            self._tokens -= len(entry[0])
