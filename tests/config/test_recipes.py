import pytest
from support import PRACTICE, ROOT

from autocompact.cli import main
from autocompact.jobs.recipe import load_recipe
from autocompact.records.folder import locked


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda p: p.stem)
def test_every_recipe_passes_a_dry_run(path, tmp_path, capsys):
    (data := tmp_path / "examples.jsonl").touch()
    own = {"collect": ["judge.rules=a:B"], "sft_cold_start": [f"sft.data={data}"]}
    blanks = [*PRACTICE, *own.get(path.stem, [])] * ("???" in path.read_text())
    if ("arms:" in path.read_text() and blanks) or "_verified_" in path.stem:
        blanks = ["policy={backend: chat, model: m, url: 'http://localhost/v1'}", PRACTICE[2]]
    assert main(["run", path.stem, "--dry-run", *blanks, f"out={tmp_path}/run"]) == 0
    assert "job:" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_the_training_recipes_hold_the_published_settings():
    [job] = load_recipe(ROOT / "recipes/grpo_swegym.yaml")
    config, grpo = job.config, job.config.grpo
    assert (grpo.loss, grpo.kl, config.learner.lora_rank) == ("token_mean", 0, None)
    assert config.policy.base == "Qwen/Qwen3-Coder-30B-A3B-Instruct"
    assert (config.runtime, config.tasks.source) == ("ray", "swe_gym")
    assert (grpo.group_size, grpo.batch_size, grpo.learning_rate) == (8, 64, 1e-6)
    assert (config.limits.steps, config.context.window, config.context.force_at) == (
        50,
        32768,
        None,
    )
    cold_start = load_recipe(ROOT / "recipes/sft_cold_start.yaml", ["sft.data=x"])[0].config
    assert config.policy.model == f"{cold_start.out}/model"
    sft = cold_start.sft
    assert (sft.epochs, sft.batch_size, sft.learning_rate) == (2, 8, 5e-7)
    annotation = load_recipe(ROOT / "recipes/annotate_swerebench.yaml")[0].config
    assert (annotation.tasks.source, annotation.tasks.limit) == ("swe_rebench", 379)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quikstart", "quickstart"),
        ("evaluate", "policy.model"),
        ("quickstart contxt.window=1", "did you mean context?"),
        ("quickstart context.Window=1", "did you mean context.window?"),
        ("quickstart stages.grpo.grpo.step=1", "did you mean stages.grpo.grpo.steps?"),
        ("quickstart arms.base.policy.modle=x", "arms.base.policy.modle"),
        ("quickstart arms.base.seed=1", "`seed` must be the same"),
        ("quickstart arms.base.context.window=20", "context.window=20"),
        ("quickstart seed", "key=value"),
        ("quickstart seed=one", "seed: Expected `int`"),
        ("quickstart seed=[", "seed: it is not valid YAML"),
        ("quickstart seed=${nope}", "nope"),
        ("quickstart context=5", "context"),
        ("quickstart out=", "`out`"),
        ("quickstart tasks.limit=0", "tasks.limit"),
        ("quickstart policy.backend=sglang", "use chat, local, vllm"),
        ("quickstart policy.backend=chat", "needs policy.url"),
        ("quickstart policy.url=localhost:80", "http://HOST:PORT/v1"),
        ("quickstart policy.url=http://me:key@localhost/v1", "policy.api_key_env"),
        ("quickstart policy.model=./absent", "./absent"),
        ("quickstart policy.top_p=0.9", "top_p"),
        ("quickstart tasks.source=absent.jsonl", "absent.jsonl"),
        ("quickstart tasks.ids=[nobody]", "nobody"),
        ("quickstart prompts=absent", "absent"),
        ("quickstart context.force_at=999", "context.force_at"),
        ("quickstart context.window=10", "context.window=10"),
        ("quickstart context.window=30", "context.window=30 leaves no room"),
        ("quickstart sandbox.backend=podman", "use apptainer, auto, bubblewrap, docker"),
        ("quickstart stages.sft.runtime=ray out=here", "must be an absolute path"),
        ("quickstart tasks.source=practice_train", "set practice_train: practice-train-0, pr"),
        ("quickstart stages.collect.judge.rules=absent:Judge", "judge.rules"),
        ("quickstart stages.grpo.grpo.epochs=1 stages.grpo.tasks.limit=3", "grpo.epochs"),
        ("annotate_swerebench judge.model=''", "set judge.model"),
        ("annotate_swerebench judge.url=http://me:key@localhost/v1", "judge.api_key_env"),
        ("annotate_swerebench judge.prices.input=0 judge.prices.output=0", "judge.prices"),
        ("annotate_swerebench judge.protocol=README.md", "must name a version"),
        ("annotate_swerebench judge.api=completions", "use chat, responses, terminal"),
        ("sft_cold_start sft.data=absent", "absent is neither"),
        ("grpo_swegym policy.model=practice_base policy.temperature=2.5", "between 0.01 and 2"),
        ("grpo_swegym out=relative", "absolute path"),
        ("grpo_swegym policy.backend=chat", "token ids"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(tmp_path, capsys, words, cause):
    recipe, *overrides = words.split()
    assert main(["run", recipe, f"out={tmp_path}/run", *overrides]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "run").exists()


def test_a_choice_may_be_in_any_letter_case():
    [job] = load_recipe(ROOT / "recipes/grpo_swegym.yaml", ["policy.backend=vLLM"])
    assert job.config.policy.backend == "vllm"


def test_a_recipe_as_windows_saves_it_is_the_same(tmp_path):
    original = ROOT / "recipes/quickstart.yaml"
    copy = tmp_path / original.name
    copy.write_bytes(b"\xef\xbb\xbf" + original.read_bytes().replace(b"\n", b"\r\n"))
    assert load_recipe(copy) == load_recipe(original)


@pytest.mark.parametrize("content", [b"a: [", b"- a", b"\xff\xfe", b"seed: 1\nseed: 2", b"5"])
def test_a_broken_recipe_is_named(tmp_path, capsys, content):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert main(["run", str(tmp_path / "mine.yaml")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "mine.yaml" in line


def test_a_folder_in_use_or_with_other_content_is_left_alone(tmp_path, capsys):
    words = ["run", "evaluate", *PRACTICE, "tasks.limit=1", f"out={tmp_path}"]
    with locked(tmp_path):
        assert main(words) == 2
    assert "another job" in capsys.readouterr().err
    (tmp_path / "report.html").write_text("mine")
    assert main(words) == 2
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_job_that_starts_vllm_says_when_it_is_missing(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert main(["run", "annotate_swerebench", f"out={tmp_path}/run"]) == 2
    assert "`vllm` is not on PATH" in capsys.readouterr().err
