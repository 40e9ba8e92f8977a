"""Fetches a recipe's model, tasks and environments, so that it can then run with no network.

Usage: python -m autocompact_rehearsal.fetch RECIPE [key=value ...]
"""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import UserError
from autocompact.jobs.checks import check_recipe
from autocompact.jobs.recipe import load_recipe
from autocompact.rollout.prepare import prepare_all
from autocompact.tasks.load import held_out_sets, is_generated, load_tasks
from autocompact.utils.files import find_model


def fetch(recipe: Path, overrides: list[str]) -> None:
    """Check the recipe, and fetch the model, task sets and environments of its own job."""
    check_recipe(jobs := load_recipe(recipe, overrides))
    config = jobs[-1].config
    for name in {config.policy.model, config.policy.tokenizer or config.policy.model}:
        if not Path(find_model(name)).is_dir():
            snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
    tasks = load_tasks(config.tasks)
    if not config.tasks.allow_overlap:
        list(held_out_sets(config.tasks))
    if not is_generated(config.tasks):
        # The job itself reports each task whose environment cannot be built.
        list(prepare_all(Sandboxes(config), tasks, config.images.parallel))


if __name__ == "__main__":
    try:
        fetch(Path(sys.argv[1]), sys.argv[2:])
    except (UserError, HfHubHTTPError) as error:
        print(f"autocompact: {error}", file=sys.stderr)
        sys.exit(2)
