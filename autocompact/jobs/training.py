"""What the jobs that change weights share: setting up the learner, and saving the model."""

from pathlib import Path
from typing import Any

from autocompact.config import Config
from autocompact.jobs.lineage import write_lineage
from autocompact.trainer.checkpoints import LENGTH, exported_steps, saved_checkpoints
from autocompact.trainer.learner import Learner, LearnerSetup
from autocompact.trainer.lora import export_adapter
from autocompact.utils.results import atomic_folder


def learner_setup(config: Config) -> LearnerSetup:
    """Return the part of the recipe that a learner needs."""
    has_reference = bool(config.grpo.kl)
    return LearnerSetup(
        config.policy.model, config.learner, config.seed, config.threads, has_reference
    )


def export_model(config: Config, learner: Learner, tokenizer: Any, length: object) -> None:
    """Write the run's `model/` with its tokenizer and lineage, and with LoRA its `adapter/`.

    The tokenizer carries the chat template that the model was trained with.
    """
    run = Path(config.out)
    label = f"step-{exported_steps(run)}"  # An earlier model is set aside under this label.
    if config.learner.lora_rank and (saved := saved_checkpoints(run)):
        export_adapter(saved[-1], config.learner, config.policy.model, run / "adapter", label)
    with atomic_folder(run / "model", label) as folder:
        learner.export(folder)
        tokenizer.save_pretrained(folder)
        write_lineage(run, folder)
        (folder / LENGTH).write_text(str(length))
