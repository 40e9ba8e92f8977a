"""Separates a reply's reasoning from its answer, so that it is never run or used as a summary."""

import re

OPEN, CLOSE = "<think>", "</think>"
# A closing tag in quotes is only a mention, and does not match.
_BARE_CLOSE = re.compile(rf"(?<![`'\"]){CLOSE}(?![`'\"])")


def split_reasoning(text: str, opened: bool = False) -> tuple[str, str]:
    """Return the reasoning and the answer. Reasoning that is never closed leaves no answer.

    `opened` says that the prompt ended with the opening tag, so the text starts inside the block.
    """
    if not (opened or text.lstrip().startswith(OPEN)):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(OPEN).partition(CLOSE)
    return reasoning.strip(), answer.lstrip()


def closes_reasoning(text: str) -> bool:
    """Return whether the text closes a block of reasoning that it did not open itself.

    A chat API does not show its prompt, so this is the only sign that the prompt opened one.
    """
    close = _BARE_CLOSE.search(text)
    return bool(close) and OPEN not in text.partition(CLOSE)[0]
