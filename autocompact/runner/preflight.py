"""What is done for all tasks before the first episode starts."""

from collections.abc import Sequence

from tqdm import tqdm

from autocompact.agent.tools import tool_schemas
from autocompact.agent.window import Window
from autocompact.compaction import STRATEGIES
from autocompact.config import Config, SandboxConfig
from autocompact.episode import FORMAT_VERSION, Episode, Start
from autocompact.errors import UserError
from autocompact.policies.load import load_ruler
from autocompact.prompts import load_prompts
from autocompact.sandbox.bubblewrap import check_bubblewrap
from autocompact.tasks.environment import prepare
from autocompact.tasks.load import NEEDS_DOCKER
from autocompact.tasks.task import SourceRelease, Task


def check_sandbox(config: SandboxConfig, tasks: Sequence[Task]) -> None:
    if config.backend == "docker":
        raise UserError(f"set sandbox.backend=bubblewrap: otherwise tasks {NEEDS_DOCKER}")
    check_bubblewrap(overlay=any(isinstance(task.repository, SourceRelease) for task in tasks))


def check_room(config: Config, tasks: Sequence[Task]) -> None:
    """Refuses a window in which some task cannot even begin."""
    prompts, offers = load_prompts(config.prompts), STRATEGIES[config.context.strategy].offers_tool
    blank = Episode(Start(FORMAT_VERSION, "", "", "", 0, 0, tool_schemas(offers)))
    ruler = load_ruler(config.policy, blank)
    for task in tasks:
        opening = prompts.opening(task.statement, offers)
        Window(config.context, prompts, ruler, opening).check_opening(task.id)


def prepare_environments(tasks: Sequence[Task]) -> None:
    releases = [task.repository for task in tasks if isinstance(task.repository, SourceRelease)]
    for release in tqdm(releases, "environments", unit="task", disable=not releases):
        prepare(release)
