"""`job=sft`: the cold start, which imitates the corrected episodes."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from autocompact.config import Config
from autocompact.episode import FORMAT_VERSION
from autocompact.jobs import evaluate
from autocompact.jobs.closing_check import plan_check
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.lineage import record_lineage
from autocompact.jobs.recipe import Job
from autocompact.jobs.tracking import tracking
from autocompact.jobs.training import export_model, learner_setup
from autocompact.models.formats.load import load_format
from autocompact.records.examples import find_examples, named_tasks
from autocompact.records.folder import TRAINING
from autocompact.report.results import EXAMPLES, read_results
from autocompact.tasks.task import Task
from autocompact.trainer import sft
from autocompact.trainer.checkpoints import Checkpoints
from autocompact.trainer.learner import Learner, LocalLearner
from autocompact.trainer.resuming import is_exported, sound_checkpoint
from autocompact.trainer.sft_data import load_sft_data
from autocompact.utils.files import write_json


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Train on `sft.data`, save the model, and measure how often it compacts on unseen tasks."""
    config, folder = job.config, Path(job.config.out)
    chat = load_format(config.policy)
    data = load_sft_data(config.sft, config.policy.model, chat)
    steps = sft.planned_steps(config.sft, data)
    check = plan_check(config, {example.task for example in data.training})
    record_run(config, {TRAINING: identity(config) | {"sft.data": data.hash}})
    record_lineage(config, named_tasks(find_examples(config.sft.data)))
    write_json(folder / EXAMPLES, {"format": FORMAT_VERSION, **data.describe()})
    with tracking(config) as track:
        if not is_exported(folder, steps):
            start = sound_checkpoint(folder)
            with _learner(config) as learner:
                checkpoints = Checkpoints(folder, learner, config.learner, track, start)
                sft.train_sft(config.sft, config.seed, data, learner, checkpoints)
                export_model(config, learner, chat.tokenizer, steps)
        if check:
            evaluate.run(*check)
            [figures] = read_results(folder / "check").arms.values()
            track({"step": steps, **{f"check/{key}": value for key, value in figures.items()}})


@contextmanager
def _learner(config: Config) -> Iterator[Learner]:
    if config.runtime == "local":
        yield LocalLearner.load(learner_setup(config))
        return
    from autocompact.cluster.learner import RayLearner

    with closing(RayLearner(learner_setup(config), config.cluster)) as learner:
        yield learner
