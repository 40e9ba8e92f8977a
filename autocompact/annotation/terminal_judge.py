"""A person as the judge."""

import asyncio
import sys
from multiprocessing.pool import ThreadPool

from autocompact.agent.review import Question, Verdict
from autocompact.annotation.protocol import COMPACT, SUMMARY_PARTS, Rules, summary_text
from autocompact.config import ConversationConfig
from autocompact.config.prompts import protocol_path
from autocompact.episode import ToolCall, spelled
from autocompact.errors import UserError
from autocompact.utils.files import harmless

_MENUS = {
    "trigger": "[k]eep, [c]ompact, or [a]ction in place of a wrong compact()",
    "summary": "[k]eep, or [r]evise",
    "continuation": "[k]eep, another [a]ction, or [o]ff track",
}


class TerminalJudge:
    """Shows each proposal in the terminal, and reads a person's verdict from standard input."""

    def __init__(self, config: ConversationConfig, rules: Rules) -> None:
        self._rules = rules
        self._shown: tuple[str, list[str]] = "", []
        # Neither a daemon thread nor an unbuffered read holds up Ctrl-C.
        self._reader = ThreadPool(1)
        self._input = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
        print(f"The protocol: {protocol_path(config)}")

    async def __call__(self, question: Question) -> Verdict:
        """Show the question, and ask until the person gives a verdict that is allowed."""
        self._show(question)
        while True:
            try:
                return self._rules.checked(question, await self._verdict(question))
            except ValueError as fault:
                print(f"Not accepted: {fault}.")

    def progress(self) -> str:
        """Return no text, as no progress bar is shown to a person who judges."""
        return ""

    async def close(self) -> None:
        """Close the thread that reads the input."""
        self._reader.close()

    def _show(self, question: Question) -> None:
        """Print the proposal after the new messages, or after the whole of a new context."""
        texts = [f"== {m.role}\n{spelled(m)}" for m in (*question.context, question.proposal)]
        episode, shown = self._shown
        if episode != question.episode or texts[: len(shown)] != shown:
            shown = []
            print(f"\n{'#' * 20} {question.episode}: the agent's whole context")
        for text in texts[len(shown) : -1]:
            print(harmless(text), end="\n\n")
        size = f"{question.sizes[-1]} of {self._rules.context.window} tokens"
        print(harmless(f"== PROPOSAL ({question.point}), at {size}\n{spelled(question.proposal)}"))
        self._shown = question.episode, texts[:-1]

    async def _verdict(self, question: Question) -> Verdict:
        content, calls = "", tuple[ToolCall, ...]()
        choice = (await self._line(f"{_MENUS[question.point]}? ")).strip().lower()
        if choice in ("k", "keep"):
            return Verdict("Kept.")
        if choice in ("c", "compact"):
            calls = COMPACT
        elif choice in ("r", "revise") and question.point == "summary":
            content = summary_text({part: await self._text(part) for part in SUMMARY_PARTS})
        elif choice in ("a", "action"):
            calls = (await self._call(question),)
        elif choice not in ("o", "off", "off track"):
            raise ValueError("type one of the letters in brackets")
        reason = (await self._line("Why? ")).strip() or "No reason was given."
        return Verdict(reason, content, calls, off_track=not (content or calls))

    async def _call(self, question: Question) -> ToolCall:
        tools = {t["function"]["name"]: t["function"]["parameters"] for t in question.tools}
        name = (await self._line(f"Tool ({', '.join(tools)})? ")).strip().lower()
        if name not in tools:
            raise ValueError("there is no such tool")
        return ToolCall(name, {key: await self._text(key) for key in tools[name]["properties"]})

    async def _text(self, name: str) -> str:
        print(f"{name}, ended by a line that holds only a dot:")
        lines = []
        while (line := await self._line("")) != ".":
            lines.append(line)
        return "\n".join(lines)

    async def _line(self, prompt: str) -> str:
        print(prompt, end="", flush=True)
        typed = self._reader.apply_async(self._input.readline)
        while not typed.ready():
            await asyncio.sleep(0.01)
        if not (line := typed.get()):
            raise UserError("the judge's input has ended; the same command resumes")
        return line.decode("utf-8-sig").rstrip("\r\n")
