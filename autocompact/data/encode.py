"""An example as the token ids that SFT trains on."""

from array import array
from dataclasses import dataclass

import jinja2
from msgspec import structs

from autocompact.data.examples import Example
from autocompact.episode import Message
from autocompact.errors import UserError
from autocompact.formats.chat import ChatFormat
from autocompact.formats.encoder import ContextEncoder
from autocompact.formats.reasoning import closes_reasoning, split_reasoning


@dataclass(frozen=True)
class Encoded:
    id: str
    task: str
    ids: array[int]  # A list would take nine times the memory.
    mask: bytes
    recorded: bool  # These are the ids of the rollout, and were not tokenized here.


def encode(example: Example, chat: ChatFormat, corrections_only: bool = False) -> Encoded:
    """It ends with its last trained token, so it is empty if it has none."""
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
    """By the rollout loop's own encoder, so each reply has the context of its inference."""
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
