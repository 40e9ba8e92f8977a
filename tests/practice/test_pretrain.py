"""The job that makes the practice models."""

import pytest

import autocompact


@pytest.mark.system
def test_it_makes_a_model_with_the_bundled_vocabulary(tmp_path, practice):
    run = autocompact.run("practice_base", "pretrain.steps=2", {"out": tmp_path})
    model = {"policy.model": run.path / "model", "limits.steps": 1}
    [episode] = autocompact.roll_out("practice_grpo", "practice-train-0", model)
    assert episode.reward == 0 and episode.start.vocabulary == practice.vocabulary
