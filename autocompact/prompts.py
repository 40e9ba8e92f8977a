"""What the harness says to the agent, and to the judge."""

import re

import msgspec

from autocompact.episode import Message
from autocompact.errors import UserError
from autocompact.files import find, read_settings, read_text

SUMMARY_HEADING = "# Auto Context Summary"


class Prompts(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    system: str
    compaction_advice: str  # Ends the system prompt where the agent has compact().
    task: str  # `{statement}` stands for the task's text.
    compacting: str  # The result of compact().
    summary_request: str
    summary_rejected: str
    carried_summary: str  # `{summary}` stands for the summary.

    def opening(self, statement: str, offers_compact: bool) -> list[Message]:
        system = self.system + (self.compaction_advice if offers_compact else "")
        return [
            Message("system", "harness", system),
            Message("user", "harness", self.task.replace("{statement}", statement)),
        ]


def load_prompts(name: str) -> Prompts:
    path = find(name, "configs/prompts", ".yaml")
    prompts = read_settings(path, Prompts)
    for key, slot in (("task", "{statement}"), ("carried_summary", "{summary}")):
        if slot not in getattr(prompts, key):
            raise UserError(f"{path}: `{key}` must contain {slot}")
    return prompts


class JudgeProtocol(msgspec.Struct, frozen=True):
    version: str
    text: str


def load_protocol(name: str) -> JudgeProtocol:
    path = find(name, "judge", ".md")
    text = read_text(path).strip()
    version = re.search(r"\bversion (\w[\w.-]*)", text.partition("\n")[0], re.IGNORECASE)
    if not version:
        raise UserError(f"{path}: the first line must name a version, such as `version 2`")
    return JudgeProtocol(version[1], text)
