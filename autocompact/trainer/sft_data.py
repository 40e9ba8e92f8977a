"""Reads an SFT job's examples, encodes them, and splits them into training and validation."""

import logging
import math
from array import array
from dataclasses import dataclass
from typing import Any

import jinja2
from msgspec import structs

from autocompact.config import SftConfig
from autocompact.episode import Message
from autocompact.errors import UserError
from autocompact.models.formats.chat import ChatFormat
from autocompact.models.formats.encoder import ContextEncoder
from autocompact.models.formats.reasoning import closes_reasoning, split_reasoning
from autocompact.models.weights import read_limits
from autocompact.records.examples import Example, find_examples, read_examples
from autocompact.utils.hashing import digest

log = logging.getLogger(__name__)

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class SftData:
    """The encoded examples of an SFT job, and an account of those that were left out."""

    training: list[Encoded]
    validation: list[Encoded]
    too_long: dict[str, int]  # The length of each example that was left out as too long.
    without_loss: int  # The number of examples that have no token to train on.

    @property
    def hash(self) -> str:
        """A digest of every example's ids and loss mask."""
        return digest([_content(example) for example in (*self.training, *self.validation)])

    def describe(self) -> dict[str, Any]:
        """Return the counts that `summary.json` gives for the data."""
        used = [*self.training, *self.validation]
        return {
            "training": len(self.training),
            "validation": len(self.validation),
            "trained_tokens": sum(sum(example.mask) for example in self.training),
            "longest": max(len(example.ids) for example in used),
            "with_recorded_ids": sum(example.recorded for example in used),
            "without_loss": self.without_loss,
            "too_long": self.too_long,
        }


def load_sft_data(settings: SftConfig, model: str, chat: ChatFormat) -> SftData:
    """Read and encode `sft.data`, check that it fits the model, and hold out validation tasks."""
    positions, vocabulary = read_limits(model)
    path, corrections_only = find_examples(settings.data), settings.loss == "corrections"
    every = [encode(example, chat, corrections_only) for example in read_examples(path)]
    usable = [example for example in every if example.ids]
    if not usable:
        wanted = "corrected reply" if corrections_only else "reply"
        raise UserError(f"sft.data: {path} holds no {wanted} that can be trained on")
    if foreign := next((e.id for e in usable if max(e.ids) >= vocabulary), None):
        raise UserError(f"{foreign} has a token that {model} lacks")
    most = min(settings.max_tokens or math.inf, positions or math.inf)
    too_long = {example.id: len(example.ids) for example in usable if len(example.ids) > most}
    if too_long:
        _report(too_long, most, len(usable), settings.too_long == "skip")
    fitting = [example for example in usable if example.id not in too_long]
    held = _validation_tasks(fitting, settings.validation)
    return SftData(
        training=[example for example in fitting if _task(example) not in held],
        validation=[example for example in fitting if _task(example) in held],
        too_long=too_long,
        without_loss=len(every) - len(usable),
    )


def _report(too_long: dict[str, int], most: float, total: int, skip: bool) -> None:
    """Warn of the examples that are too long, or raise UserError if they cannot be skipped."""
    longest = sorted(too_long, key=lambda name: -too_long[name])[:_NAMES_SHOWN]
    text = f"{len(too_long)} of {total} examples are longer than {most} tokens, the longest being "
    text += ", ".join(f"{name} ({too_long[name]})" for name in longest)
    if not skip or len(too_long) == total:
        advice = "raise sft.max_tokens if the model allows, or leave them out by sft.too_long=skip"
        raise UserError(f"{text}: {advice}")
    log.warning("%s. They are left out, and listed in summary.json", text)


def _validation_tasks(examples: list[Encoded], share: float) -> set[str]:
    """Choose the tasks to hold out. Whole tasks are held out, as a task's examples share text."""
    tasks = sorted(set(map(_task, examples)), key=digest)
    return set(tasks[: min(math.ceil(share * len(tasks)), len(tasks) - 1)])


def _task(example: Encoded) -> str:
    return example.task or _content(example)


def _content(example: Encoded) -> str:
    return digest(example.ids.tobytes(), example.mask)


@dataclass(frozen=True)
class Encoded:
    """One SFT example as token ids and a loss mask."""

    id: str
    task: str
    ids: array[int]  # A list would take nine times the memory.
    mask: bytes
    recorded: bool  # True if the ids are the rollout's own, and were not tokenized here.


def encode(example: Example, chat: ChatFormat, corrections_only: bool = False) -> Encoded:
    """Return an example's ids and loss mask, using the recorded ids if they suit this tokenizer.

    The result ends with its last trained token, so it is empty if there is none.
    """
    ids = example.input_ids
    mask = example.correction_mask if corrections_only else example.loss_mask
    recorded = bool(ids) and example.ids_for == example.fingerprint(chat.vocabulary)
    if not (recorded and ids and mask):
        try:
            ids, mask = _tokenized(example, chat, corrections_only)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{example.id} does not fit the chat template: {error}") from error
    trained = bytes(mask).rstrip(b"\0")
    return Encoded(example.id, example.task, array("i", ids[: len(trained)]), trained, recorded)


def _tokenized(
    example: Example, chat: ChatFormat, corrections_only: bool
) -> tuple[list[int], list[int]]:
    """Tokenize with the rollouts' encoder, so that each reply has its context at inference."""
    encoder, context, mask = ContextEncoder(chat, example.tools), list[Message](), list[int]()
    for turn in example.messages:
        message = turn.as_message()
        if turn.role == "assistant":
            if chat.has_reasoning and not message.reasoning:
                opened = closes_reasoning(message.content) and chat.opens_reasoning
                reasoning, answer = split_reasoning(message.content, opened)
                message = structs.replace(message, content=answer, reasoning=reasoning)
            reply = chat.reply(message)
            message = structs.replace(message, ids=reply)
            mask += [0] * (encoder.size(context) - len(mask))
            mask += [int(turn.loss and (turn.corrected or not corrections_only))] * len(reply)
        context.append(message)
    return encoder.encode(context), mask
