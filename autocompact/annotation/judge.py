"""Loads the judge that a recipe names, and holds its verdicts to the protocol."""

from collections.abc import Sequence
from typing import Protocol

from autocompact.agent.review import Question, Verdict
from autocompact.annotation.model_judge import ModelJudge
from autocompact.annotation.protocol import Rules
from autocompact.annotation.terminal_judge import TerminalJudge
from autocompact.config import RolloutConfig
from autocompact.episode import Message, ReviewPoint
from autocompact.errors import InfrastructureError, UserError
from autocompact.models.endpoint import OPENAI_KEY, read_key
from autocompact.models.load import load_counter, takes_parallel_calls
from autocompact.utils import plugins


class JobJudge(Protocol):
    """A judge as a job uses it: it is called with a question, and returns a checked verdict."""

    async def __call__(self, question: Question) -> Verdict:
        """Return the verdict on one proposal."""

    def progress(self) -> str:
        """Return a few words for the progress bar."""

    async def close(self) -> None:
        """Finish any work that is under way, and free the judge's resources."""


class Judge(Protocol):
    """Reviews each of the model's proposals in a collection, before it is acted on."""

    async def review(
        self, point: ReviewPoint, context: Sequence[Message], proposal: Message
    ) -> Verdict:
        """Keep or correct a proposal. `context` is exactly what the policy saw when it made it.

        `point` is "summary" for a summary, "continuation" for the first actions after one, and
        "trigger" for any other action, where the question is whether to compact instead.
        """


class CheckedRules:
    """Wraps a `Judge` that is written in Python, and checks each verdict against the protocol."""

    def __init__(self, judge: Judge, rules: Rules) -> None:
        self._judge, self._rules = judge, rules

    async def __call__(self, question: Question) -> Verdict:
        """Return the judge's verdict, or raise InfrastructureError if it breaks the protocol."""
        verdict = await self._judge.review(question.point, question.context, question.proposal)
        try:
            return self._rules.checked(question, verdict)
        except ValueError as fault:
            raise InfrastructureError(f"the judge broke the protocol: {fault}") from None

    def progress(self) -> str:
        """Return no text, as there is no spending to show."""
        return ""

    async def close(self) -> None:
        """Do nothing, as such a judge holds nothing open."""


def check_judge(config: RolloutConfig) -> None:
    """Raise UserError for a fault that would otherwise show only at the first verdict."""
    settings = config.judge
    if settings.rules:
        plugins.instance(settings.rules, "judge.rules", "review")
    if settings.kind == "model" and not settings.url and not read_key(settings):
        variable = settings.api_key_env or OPENAI_KEY
        raise UserError(f"the judge needs a key in {variable}, or a judge.url")


def load_judge(config: RolloutConfig) -> JobJudge:
    """Return the judge that the recipe names: Python rules, a person or a model."""
    rules = Rules(
        config.context, load_counter(config.policy).count, takes_parallel_calls(config.policy)
    )
    if config.judge.rules:
        return CheckedRules(plugins.instance(config.judge.rules, "judge.rules", "review"), rules)
    if config.judge.kind == "terminal":
        return TerminalJudge(config, rules)
    return ModelJudge(config, rules)
