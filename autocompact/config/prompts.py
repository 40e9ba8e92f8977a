"""Loads the agent's prompts, and the protocol that instructs the judge."""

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
    """The texts that the harness shows to the agent."""

    system: str  # The system prompt.
    compaction_advice: str  # It is appended to the system prompt if the agent has compact().
    task: str  # The first user message, in which `{statement}` stands for the task's text.
    compacting: str  # The tool result that answers compact().
    summary_request: str  # The message that asks for a summary.
    summary_rejected: str  # The message that follows an unusable summary.
    carried_summary: str  # The message that carries a summary, for which `{summary}` stands.

    def opening(self, statement: str, offers_compact: bool) -> list[Message]:
        """Return the system message and the task message with which an episode begins."""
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
    """The judge's instructions, and the version that their first line names."""

    version: str
    text: str


def protocol_path(config: ConversationConfig) -> Path:
    """Return the path of the judge's protocol in the recipe's edition."""
    return _of_edition(find(config.judge.protocol, "judge", ".md"), config.edition)


def _of_edition(path: Path, edition: int) -> Path:
    """Return the path of a file as it was in that edition.

    When a bundled file changes, its earlier text is kept in the folder `edition-N` beside it.
    """
    earlier = path.parent / f"edition-{edition}" / path.name
    return earlier if earlier.is_file() else path


def load_protocol(config: ConversationConfig) -> JudgeProtocol:
    """Read the judge's protocol, whose first line must name a version."""
    path = protocol_path(config)
    text = read_text(path).strip()
    version = re.search(r"\bversion (\w[\w.-]*)", text.partition("\n")[0], re.IGNORECASE)
    if not version:
        raise UserError(f"{path}: the first line must name a version, such as `version 2`")
    return JudgeProtocol(version[1], text)
