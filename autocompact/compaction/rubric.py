"""SelfCompact: at intervals the policy judges, by a rubric, whether this is a moment to compact."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct

from autocompact.compaction.base import State, Strategy, Summarize
from autocompact.config import ContextConfig
from autocompact.episode import Message, ProbeVerdict
from autocompact.utils.files import find, read_settings

type Condition = Annotated[str, Meta(pattern=r"^[a-z][a-z_]*$")]
_SHORTEST_QUOTE = 6
_QUOTES = "\"`'\u201c\u201d"
_PROBE = """\
Pause the task, and call no tool. Decide whether this is a good moment to replace your history \
with a summary. Answer each question with yes or no, and with a short passage that shows it, \
copied exactly from your own turns or their results.

{questions}

The verdict is COMPRESS if {rule}. Otherwise it is CONTINUE. Reply in just this form:

{form}
verdict: COMPRESS or CONTINUE"""


class RubricFile(Struct, forbid_unknown_fields=True):
    """A file in configs/rubrics/: yes-or-no questions, and the answers that call for a summary."""

    version: str | int
    conditions: dict[Condition, str]
    compress_when: list[dict[Condition, bool]]  # Any one of these sets of answers.

    def __post_init__(self) -> None:
        if not (self.compress_when and all(self.compress_when)):
            raise ValueError("`compress_when` needs at least one set of answers, and no empty one")
        if unknown := {name for case in self.compress_when for name in case} - {*self.conditions}:
            raise ValueError(f"`compress_when` names {min(unknown)}, which is not a condition")

    def probe(self) -> str:
        """Return the text that puts the questions to the policy."""
        cases = [
            " and ".join(f"{name} is {'yes' if answer else 'no'}" for name, answer in case.items())
            for case in self.compress_when
        ]
        return _PROBE.format(
            questions="\n".join(f"{name}: {text}" for name, text in self.conditions.items()),
            rule=", or if ".join(cases),
            form="\n".join(f'{name}: yes or no | "passage"' for name in self.conditions),
        )

    def judge(self, reply: Message, trajectory: Sequence[Message]) -> ProbeVerdict:
        """Return a reply's verdict. Answers count only with a quote from the trajectory."""
        text = reply.content
        verdicts = {
            said.lower() for said in re.findall(_line("verdict", "compress|continue"), text)
        }
        if reply.calls or reply.problem or len(verdicts) != 1:
            return "unreadable"
        if verdicts == {"continue"}:
            return "continue"
        said = [text for message in trajectory for text in _texts(message)]
        answers = {name: _backed_answer(name, text, said) for name in self.conditions}
        holds = any(case.items() <= answers.items() for case in self.compress_when)
        return "compress" if holds else "unsupported"


def _line(name: str, answers: str) -> str:
    """Return a pattern for the line that answers a question.

    Models like to write it as a list item or in bold. An echo of the form does not match.
    """
    name = name.replace("_", "[_ -]")
    return rf"(?im)^[ \t*#>\d.-]{{0,9}}{name}[* \t]{{0,9}}:[* \t]{{0,9}}({answers})\b(?! or )"


def _backed_answer(name: str, reply: str, trajectory: Sequence[str]) -> bool | None:
    """Return the answer to a question, or None unless its quote is in the trajectory."""
    found = re.search(_line(name, "yes|no") + r"[* \t|:,.-]*(.*)", reply)
    quote = " ".join(found[2].split()) if found else ""
    if len(quote) > 1 and quote[0] in _QUOTES and quote[-1] in _QUOTES:
        quote = quote[1:-1].strip()
    spellings = quote, quote.replace('\\"', '"')
    is_there = any(spelling in text for text in trajectory for spelling in spellings)
    return (
        found[1].lower() == "yes" if found and is_there and quote[_SHORTEST_QUOTE - 1 :] else None
    )


def _texts(message: Message) -> list[str]:
    arguments = (value for call in message.calls for value in call.arguments.values())
    return [" ".join(str(text).split()) for text in (message.content, *arguments)]


class Rubric(Strategy):
    """Probes the policy every `context.every` steps, and summarizes when the rubric says so."""

    always_forces = True

    def __init__(self, config: ContextConfig) -> None:
        super().__init__(config)
        self.keep_turns, self.backstop = 0, int(config.backstop * config.window)

    @cached_property
    def _rubric(self) -> RubricFile:
        return read_settings(find(self.config.rubric, "configs/rubrics", ".yaml"), RubricFile)

    def inputs(self) -> object:
        """Return the probe's text."""
        return self._rubric.probe()

    async def after_step(self, state: State) -> Summarize | None:
        """Probe if it is time, and ask for a summary if the verdict is to compress."""
        if state.steps_since_compaction % self.config.every or state.is_too_late(probed=True):
            return None
        if not (probed := await state.probe(self._rubric.probe())):
            return None
        state.record(verdict := self._rubric.judge(probed[1], state.context[2:]))
        return Summarize("rubric", probed) if verdict == "compress" else None
