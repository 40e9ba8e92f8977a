"""Loads the judge that a recipe names, and holds its verdicts to the protocol."""

from collections.abc import Sequence
from typing import Protocol, cast

from autocompact.agent.review import Question, Verdict
from autocompact.collect.model_judge import ModelJudge
from autocompact.collect.protocol import Rules
from autocompact.collect.terminal_judge import TerminalJudge
from autocompact.config import Config
from autocompact.episode import Message, ReviewPoint
from autocompact.errors import InfrastructureError, UserError
from autocompact.plugins import load_class
from autocompact.policies.endpoint import OPENAI_KEY, read_key
from autocompact.policies.load import load_ruler, takes_parallel_calls


class Judge(Protocol):
    async def __call__(self, question: Question) -> Verdict: ...

    def progress(self) -> str:
        """A few words for the progress bar."""

    async def close(self) -> None: ...


class RuleClass(Protocol):
    """What `judge.rules` names."""

    async def review(
        self, point: ReviewPoint, context: Sequence[Message], proposal: Message
    ) -> Verdict:
        """`context` is exactly what the policy saw when it made the proposal."""


class CheckedRules:
    def __init__(self, judge: RuleClass, rules: Rules) -> None:
        self._judge, self._rules = judge, rules

    async def __call__(self, question: Question) -> Verdict:
        verdict = await self._judge.review(question.point, question.context, question.proposal)
        try:
            return self._rules.checked(question, verdict)
        except ValueError as fault:
            raise InfrastructureError(f"the judge broke the protocol: {fault}") from None

    def progress(self) -> str:
        return ""

    async def close(self) -> None:
        """Rules hold nothing open."""


def check_judge(config: Config) -> None:
    """The faults that would otherwise show only at the first verdict."""
    settings = config.judge
    if settings.rules:
        _load_class(settings.rules)
    if settings.kind == "model" and not settings.url and not read_key(settings):
        variable = settings.api_key_env or OPENAI_KEY
        raise UserError(f"the judge needs a key in {variable}, or a judge.url")


def load_judge(config: Config) -> Judge:
    rules = Rules(
        config.context, load_ruler(config.policy).count, takes_parallel_calls(config.policy)
    )
    if config.judge.rules:
        return CheckedRules(_load_class(config.judge.rules)(), rules)
    if config.judge.kind == "terminal":
        return TerminalJudge(config, rules)
    return ModelJudge(config, rules)


def _load_class(place: str) -> type[RuleClass]:
    found = load_class(place, "judge.rules")
    if not hasattr(found, "review"):
        raise UserError(f"judge.rules: {place} is not a class with a `review` method")
    return cast(type[RuleClass], found)
