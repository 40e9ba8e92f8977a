"""What the harness says to the agent, and to the judge."""

import re
from pathlib import Path

import msgspec

from autocompact.config import ConversationConfig
from autocompact.episode import Message
from autocompact.errors import UserError
from autocompact.utils.files import BUNDLED, find, read_settings, read_text

SUMMARY_HEADING = "# Auto Context Summary"
_FOLDER = "configs/prompts"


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


def load_prompts(config: ConversationConfig) -> Prompts:
    """Return the default prompts, with the keys that the recipe's file changes."""
    base, path = (
        _of_edition(found, config.edition)
        for found in (BUNDLED / _FOLDER / "default.yaml", find(config.prompts, _FOLDER, ".yaml"))
    )
    texts = read_settings(base, dict[str, str]) | read_settings(path, dict[str, str])
    try:
        prompts = msgspec.convert(texts, Prompts)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from error
    for key, slot in (("task", "{statement}"), ("carried_summary", "{summary}")):
        if slot not in getattr(prompts, key):
            raise UserError(f"{path}: `{key}` must contain {slot}")
    return prompts


class JudgeProtocol(msgspec.Struct, frozen=True):
    version: str
    text: str


def protocol_path(config: ConversationConfig) -> Path:
    return _of_edition(find(config.judge.protocol, "judge", ".md"), config.edition)


def _of_edition(path: Path, edition: int) -> Path:
    """Return the file as it was in that edition. A bundled file that has changed keeps a copy."""
    earlier = path.parent / f"edition-{edition}" / path.name
    return earlier if earlier.is_file() else path


def load_protocol(config: ConversationConfig) -> JudgeProtocol:
    path = protocol_path(config)
    text = read_text(path).strip()
    version = re.search(r"\bversion (\w[\w.-]*)", text.partition("\n")[0], re.IGNORECASE)
    if not version:
        raise UserError(f"{path}: the first line must name a version, such as `version 2`")
    return JudgeProtocol(version[1], text)
