"""SFT: next-token loss on the replies of the corrected trajectories."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs
from tqdm import tqdm

from autocompact.config import Config, SftConfig
from autocompact.episode import Compaction, Episode, Exchange, Step
from autocompact.formats.chat import ChatFormat
from autocompact.formats.encoder import ContextEncoder
from autocompact.train.checkpoints import Checkpoints
from autocompact.train.learner import Learner
from autocompact.train.segments import Segment, segments
from autocompact.train.update import Batch, Row


def examples(episodes: Iterable[Episode], chat: ChatFormat) -> list[Row]:
    """One for each segment, so that no token is trained twice in an epoch."""
    rows = []
    for episode in episodes:
        if episode.outcome == "error":
            continue
        same_ids = episode.start.vocabulary == chat.vocabulary
        for segment in segments(episode) if same_ids else _tokenized(episode, chat):
            weights = [0.0] * len(segment.ids)
            for exchange, span in segment.replies:
                weights[span] = [float(_worth_imitating(exchange))] * (span.stop - span.start)
            if any(weights):
                rows.append(Row(segment.ids, weights))
    return rows


def _worth_imitating(exchange: Exchange) -> bool:
    if isinstance(exchange.result, Compaction):
        return exchange.result.accepted and not exchange.reply.problem
    return isinstance(exchange.result, Step) and not exchange.result.invalid


def _tokenized(episode: Episode, chat: ChatFormat) -> Iterator[Segment]:
    """The segments that this model would have had, for an episode of a chat API or other model."""
    encoder = ContextEncoder(chat, episode.start.tools)
    bare = {message: structs.replace(message, ids=None) for message in episode.messages}
    segment = Segment()
    for exchange in episode.exchanges:
        prompt = encoder.encode([bare[m] for m in episode.resolve(exchange.call.context)])
        if prompt[: len(segment.ids)] != segment.ids:
            yield segment
            segment = Segment()
        segment.extend(prompt[len(segment.ids) :], chat.reply(exchange.reply), exchange)
    yield segment


def planned_steps(config: SftConfig, rows: Sequence[Row]) -> int:
    return config.epochs * math.ceil(len(rows) / config.batch_size)


def train_sft(config: Config, rows: list[Row], learner: Learner, checkpoints: Checkpoints) -> None:
    size, batches = config.sft.batch_size, []
    for epoch in range(config.sft.epochs):
        order = random.Random(f"{config.seed}:{epoch}").sample(rows, len(rows))
        batches += [order[start : start + size] for start in range(0, len(order), size)]
    done = checkpoints.progress.step
    for batch in (bar := tqdm(batches[done:], "sft", len(batches), initial=done, unit="step")):
        tokens = sum(int(sum(row.weights)) for row in batch)
        result = learner.update(Batch(batch, tokens, config.sft.learning_rate))
        checkpoints.record(
            {"loss": result["loss"], "grad_norm": result["grad_norm"], "tokens": tokens}
        )
        bar.set_postfix(loss=result["loss"], refresh=False)
    checkpoints.save()
