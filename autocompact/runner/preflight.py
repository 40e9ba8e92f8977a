"""The check that every task fits the window, before the first episode starts."""

from collections.abc import Sequence

from autocompact.agent.tools import tool_schemas
from autocompact.agent.window import Window
from autocompact.compaction import find_strategy
from autocompact.config import Config
from autocompact.policies.load import load_ruler
from autocompact.prompts import load_prompts
from autocompact.tasks.task import Task


def check_room(config: Config, tasks: Sequence[Task]) -> None:
    """Refuses a window in which some task cannot even begin."""
    strategy = find_strategy(config.context.strategy)(config.context)
    prompts, offers = load_prompts(config), strategy.offers_tool
    ruler = load_ruler(config.policy, tool_schemas(offers))
    for task in tasks:
        opening = prompts.opening(task.statement, offers)
        Window(strategy, prompts, ruler, opening).check_opening(task.id)
