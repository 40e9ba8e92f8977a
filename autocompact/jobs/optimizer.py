"""The model that studies episodes and rewrites a guideline. Each reply is paid for once."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from autocompact.compaction.base import as_text
from autocompact.config import Config
from autocompact.episode import FORMAT_VERSION, Episode, Message
from autocompact.errors import InfrastructureError, Stopped
from autocompact.models.helper import Helper
from autocompact.models.load import load_helper, load_policy
from autocompact.records.cost import price
from autocompact.utils.concurrency import for_each, retried
from autocompact.utils.files import find, read_json, read_settings, write_json
from autocompact.utils.hashing import derive_seed
from autocompact.utils.stopping import run_loop

type Question = Callable[[Helper], str]  # It makes a question's text fit the model's window.


class Instructions(Struct, forbid_unknown_fields=True):
    """The optimizer's prompts: two for the utility step, and two for the compression step."""

    diagnose: str
    improve: str
    find_unused: str
    shorten: str


class Answer(Struct):
    """One stored reply of the optimizer, with its cost."""

    text: str
    usd: float
    format: int = FORMAT_VERSION


def load_instructions(config: Config) -> Instructions:
    """Read the prompts that `optimize.prompts` names."""
    return read_settings(find(config.optimize.prompts, "configs/optimizer", ".yaml"), Instructions)


class Optimizer:
    """Puts questions to the optimizer model, and stores its answers in the run folder."""

    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, Path(config.out, "optimizer")
        self._prices = config.optimizer.prices if config.optimizer.prices.are_set else config.prices

    @property
    def spent_usd(self) -> float:
        """The cost of all stored answers."""
        return sum(read_json(path, Answer).usd for path in self._folder.glob("*.json"))

    def ask(self, instructions: str, questions: dict[str, Question]) -> list[str]:
        """Return the answer to each named question, asking only those with no stored answer."""
        self._folder.mkdir(exist_ok=True)
        paths = {name: self._folder / f"{name}.json" for name in questions}
        if left := {name: questions[name] for name, path in paths.items() if not path.exists()}:
            self._answer(instructions, left)
        return [read_json(path, Answer).text for path in paths.values()]

    def _answer(self, instructions: str, questions: dict[str, Question]) -> None:
        """Load the model, store its answers, and close it, as the policy may need its GPUs."""
        config = self._config
        own, settings = load_helper(config, config.optimizer, "optimizer")
        model = own or load_policy(config)

        async def answer(name: str) -> None:
            helper = Helper(model, settings, name)
            request = helper.request(instructions, questions[name](helper))
            seeds, usd = iter(range(config.retries + 1)), 0.0

            async def attempt() -> str:
                nonlocal usd
                reply = await helper.reply(request, derive_seed(config.seed, name, next(seeds)))
                usd += price(reply.usage, self._prices)
                text = reply.message.content.strip()
                if reply.message.problem or not text:
                    raise InfrastructureError("it is empty or cut off (see optimizer.reply_tokens)")
                return text

            try:
                text = await retried(attempt, config.retries)
            except InfrastructureError as error:
                raise Stopped(f"the optimizer gave no answer to {name}: {error}") from error
            write_json(self._folder / f"{name}.json", Answer(text, usd))

        async def answer_all() -> None:
            try:
                await for_each(questions, answer, config.concurrency)
            finally:
                await model.close()

        run_loop(answer_all())


def about_episodes(**episodes: Episode | None) -> Question:
    """Return a question that shows a task and its episodes, each tagged with its keyword."""
    shown = {tag: episode for tag, episode in episodes.items() if episode}

    def question(helper: Helper) -> str:
        task = next(iter(shown.values())).messages[1].content
        parts = {"task": helper.clip(task, 0.1)}
        parts |= {tag: helper.clip(_course(e), 0.8 / len(shown)) for tag, e in shown.items()}
        return _tagged(parts)

    return question


def about_guideline(guideline: str, findings: Sequence[str], number: int, count: int) -> Question:
    """Return a question that shows a guideline and the findings, and asks for one proposal."""

    def question(helper: Helper) -> str:
        listed = "\n\n".join(helper.clip(text, 0.7 / len(findings)) for text in findings)
        # An endpoint may ignore seeds, or sample greedily, and the proposals must still differ.
        closing = f"This is proposal {number} of {count}. Each should take its own approach."
        return f"{_tagged({'guideline': guideline, 'findings': listed})}\n\n{closing}"

    return question


def proposed(answer: str) -> str:
    """Return the last guideline that an answer holds in tags, or else the whole answer."""
    found = re.findall(r"<guideline>(.*?)</guideline>", answer, re.DOTALL)
    return (found[-1].strip() if found else "") or answer


def _tagged(parts: dict[str, str]) -> str:
    return "\n\n".join(f"<{tag}>\n{text}\n</{tag}>" for tag, text in parts.items())


def _course(episode: Episode) -> str:
    """Return an episode's transcript, with each compression's text after the turns it replaced."""
    latest = {turn[0]: place for place, turn in enumerate(episode.history)}
    turns = [as_text(turn) for turn in episode.history]
    for rewrite in episode.rewrites:
        before = set(rewrite.before)
        new: list[Message] = [message for message in rewrite.after if message not in before]
        place = max((latest[message] for message in before if message in latest), default=0)
        turns[place] += "\n\n[compression: the agent saw only this]\n"
        turns[place] += "\n".join(message.content for message in new)
    return "\n\n".join([*turns, f"[outcome: {episode.outcome}, ended by {episode.reason}]"])
