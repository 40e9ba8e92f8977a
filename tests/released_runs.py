"""Tiny runs of each job kind, as a released commit stored them in tests/released/COMMIT.tar.zst.

To store those of a release, run this file with that release's Python and `ray` extra:

    PYTHONPATH=. tests/isolated.sh tests/ray_head.sh python tests/released_runs.py /runs
    tar --zstd -cf tests/released/COMMIT.tar.zst -C /runs .
"""

import subprocess
import sys
from pathlib import Path

from support import AUTOCOMPACT, PRACTICE, RULE_JUDGE, task_row, tiny_model, wait_until, write_rows


def commands(folder):
    """Each run's arguments for `autocompact run`. The runs named `*_killed` are unfinished."""
    evaluation = ["evaluate", *PRACTICE, "tasks={source: practice, limit: 6}", "concurrency=2"]
    evaluation += ["arms={own: {}, forced: {context: {strategy: threshold, force_at: 120}}}"]
    evaluation += ["prices={input: 1, output: 5}", "evaluation.budgets=[0.0003]"]
    collection = ["collect", *PRACTICE, *RULE_JUDGE, "tasks.limit=16", "concurrency=2"]
    tiny = f"policy.model={folder}/tiny"
    local = ["runtime=local", "policy.backend=local", "learner.keep_checkpoints=1"]
    sft = ["sft_cold_start", *PRACTICE, *local, tiny, "learner.checkpoint_every=4"]
    sft += [f"sft={{data: {folder}/collection, epochs: 6, batch_size: 2, learning_rate: 1e-3}}"]
    sft += ["sft={validation: 0, check_tasks: 0}"]
    grpo = ["grpo_swegym", *PRACTICE, "tasks.limit=8", "learner.checkpoint_every=2"]
    grpo += ["grpo={steps: 5, batch_size: 2, group_size: 4, learning_rate: 1e-4, eval_share: 0}"]
    on_ray = ["cluster={device: cpu, learner_nodes: 2, learner_gpus: 1, sampler_gpus: 1}"]
    on_ray += ["cluster={tensor_parallel: 1, episode_workers: 1}", "learner.keep_checkpoints=1"]
    runs = {
        "evaluation": evaluation,
        "evaluation_killed": evaluation,
        # These tasks run on autocompact's own Python, which an upgrade changes.
        "inline_killed": [*evaluation, f"tasks.source={folder}/tasks.jsonl", "repeats=6"],
        "collection": collection,
        "collection_killed": collection,
        "sft": sft,
        "sft_killed": sft,
        "grpo": [*grpo, *local, tiny],
        "grpo_killed": [*grpo, *local, "learner.lora_rank=1"],
        "grpo_ray_killed": [*grpo, *on_ray, "learner.lora_rank=1"],
    }
    return {name: ["run", *words, f"out={folder / name}"] for name, words in runs.items()}


def is_midway(run):
    if (metrics := run / "metrics.jsonl").exists():
        updates = len(metrics.read_text().splitlines())
        return updates % 2 and any(run.glob("checkpoints/[0-9]*"))
    journals = [path.read_text() for path in run.glob("episodes/*/*.jsonl")]
    running = [text for text in journals if '"step"' in text]
    return len(journals) >= 5 and any('"grade"' not in text for text in running)


def store(folder):
    from autocompact.config import PolicyConfig
    from autocompact.models.formats.load import load_format

    tokenizer = load_format(PolicyConfig(model="practice_base")).tokenizer
    tiny_model(moe=True, vocabulary=len(tokenizer)).save_pretrained(folder / "tiny")
    tokenizer.save_pretrained(folder / "tiny")
    write_rows(folder / "tasks.jsonl", task_row(problem_statement="a"))
    for name, words in commands(folder).items():
        with subprocess.Popen([AUTOCOMPACT, *words]) as job:
            if name.endswith("_killed"):
                wait_until(lambda name=name: is_midway(folder / name), 600)
                job.kill()
        assert (folder / name / "summary.json").exists() != name.endswith("_killed")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
