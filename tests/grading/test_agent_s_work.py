"""What is graded is what the agent left, whatever it did and whatever failed meanwhile."""

import asyncio
import random
from contextlib import suppress

import pytest
from images import GIT, IMAGE_TASK
from support import FIX, SUBMIT, TASK, Script, bash, make_config, play, sandboxes, tool_results

from autocompact.episode import patches_after
from autocompact.errors import InfrastructureError
from autocompact.models.tokens import TokenPolicy
from autocompact.records.folder import journal_path
from autocompact.records.journal import read_episode
from autocompact.report.terminal import transcript
from autocompact.rollout.runner import Attempt, Runner
from autocompact.tasks.patches import paths_of
from autocompact.tools import built_in

DOWN = InfrastructureError("the endpoint is down")
JOB = "(until [ -e /tmp/go ]; do sleep 0.02; done; echo late >> notes; rm /tmp/go /tmp/job) &"
CARELESS = [
    "head -c 9M /dev/zero > big.bin",
    "seq 200000 > run.log",
    "seq 90000 > table.txt",
    "mkdir -p many; (cd many; seq 300 | split -l 1)",
    "rm -rf many big.bin",
    "rm calc.py",
    "rm -rf .git",
    "rm -rf tests",
    "echo more >> notes",
    "sed -i y/-+/+-/ calc.py",
    "mv notes /tmp/notes",
    "cp /tmp/notes from_tmp",
    f"{GIT} stash -u",
    "git stash pop",
    "git add -A; git reset -q --hard",
    "git checkout -q -- .; git clean -fdq",
    f"[ -e /tmp/job ] || {{ touch /tmp/job; {JOB} }}",
    "[ ! -e /tmp/job ] || { touch /tmp/go; while [ -e /tmp/job ]; do sleep 0.02; done; }",
]


@pytest.mark.parametrize(
    ("bulk", "first"),
    [
        ("head -c 40M /dev/urandom > scratch.bin", "scratch.bin"),
        ("mkdir v; head -c 12M /dev/urandom | split -b 16k - v/", "v/"),
    ],
)
async def test_bulk_is_left_out_file_by_file(backend, tmp_path, qwen, bulk, first):
    moves = [
        bash(bulk),
        bash("echo 'add = int.__add__' > sums.py; echo 'from sums import *' > calc.py"),
    ]
    episode, _ = await play(tmp_path, qwen, [*moves, SUBMIT], IMAGE_TASK, **backend)
    assert episode.grade.resolved and episode.left_out[0].startswith(first)
    assert f"leaves out\n{first}" in transcript(episode)


@pytest.mark.parametrize("harm", ["cd /; rm -rf /testbed", "rm -rf /testbed/*"])
async def test_work_that_the_agent_destroyed_is_not_graded(backend, tmp_path, qwen, harm):
    episode, _ = await play(tmp_path, qwen, [FIX, bash(harm), SUBMIT], IMAGE_TASK, **backend)
    assert (episode.reward, episode.grade.official) == (0, False) and episode.grade.reason
    assert b"a + b" not in episode.patch


async def test_a_failure_of_the_model_keeps_the_sandbox(backend, tmp_path, qwen):
    before = [FIX, bash(f"{GIT} stash; date +%N | tee /tmp/mine")]
    moves = [*before, DOWN, bash("cat /tmp/mine; git stash pop -q"), SUBMIT]
    episode, _ = await play(tmp_path, qwen, moves, IMAGE_TASK, retries=1, **backend)
    assert episode.grade.resolved and tool_results(episode)[1].endswith(tool_results(episode)[2])


async def test_after_a_kill_the_state_is_rebuilt_or_the_episode_starts_again(
    backend, tmp_path, qwen
):
    async def killed_after(out, *moves):
        with pytest.raises(asyncio.CancelledError):
            await play(out, qwen, [*moves, asyncio.CancelledError()], IMAGE_TASK, **backend)

    await killed_after(tmp_path / "a", FIX, bash(f"{GIT} stash"))
    episode, _ = await play(
        tmp_path / "a", qwen, [bash("git stash pop"), SUBMIT], IMAGE_TASK, **backend
    )
    assert episode.grade.resolved and episode.steps == 4
    await killed_after(tmp_path / "b", bash("date +%N > luck"))
    episode, _ = await play(tmp_path / "b", qwen, [FIX, SUBMIT], IMAGE_TASK, **backend)
    assert (episode.steps, paths_of(episode.patch.decode())) == (2, {"calc.py"})
    [kept] = (tmp_path / "b/discarded").iterdir()
    assert read_episode(kept).steps == 1


async def test_an_agent_cannot_escape_a_0_by_breaking_its_sandbox(daemon, tmp_path, qwen):
    """Docker lets a command write into the output of its own container's first process."""
    flood = bash("head -c 3M /dev/zero > /proc/1/fd/1; sleep 9")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autocompact.sandbox.shell._SPOOL_BYTES", 1 << 20)
        episode, _ = await play(tmp_path, qwen, [FIX, flood], IMAGE_TASK)
    assert (episode.reason, episode.reward, episode.patch) == ("sandbox_broken", 0, b"")


async def test_a_journal_grows_with_the_changes(tmp_path, qwen):
    log = bash("head -c 1500k /dev/urandom | base64 > run.txt")
    edits = [bash(f"echo {number} | tee -a run.txt >> notes") for number in range(30)]
    episode, _ = await play(tmp_path, qwen, [log, *edits, FIX, SUBMIT])
    path = journal_path(tmp_path, episode.start.id)
    assert episode.grade.resolved and path.stat().st_size < 3.2e6
    patches = [*patches_after(read_episode(path).exchanges)]
    assert patches[-1] == episode.patch and patches[7].endswith(b"+5\n+6\n")


async def test_edit_keeps_a_file_s_line_ends(backend):
    async with sandboxes(backend).open(IMAGE_TASK) as workspace:
        for old, new in [("a=1\nb=2", "a=2\nb=3"), ("b=3", "b=3\nc=4"), ("\nc=4", "\nd=5")]:
            assert await built_in.edit(workspace.sandbox, 9, "win.py", old, new) == "Edited."
        assert await built_in.bash(workspace.sandbox, 9, "cat win.py") == "a=2\r\nb=3\r\nd=5\r\n"


@pytest.mark.parametrize(
    "task", [IMAGE_TASK, pytest.param(TASK, marks=pytest.mark.no_image)], ids=["image", "local"]
)
async def test_files_cannot_outgrow_the_memory_limit_or_hide_the_fix(backend, task):
    if backend["sandbox"]["backend"] == "docker":
        pytest.skip("Docker keeps files on disk")
    places = [".", "/tmp", "/dev/shm", *["/dev"] * (backend["sandbox"]["backend"] == "bubblewrap")]
    async with sandboxes(backend, memory_gb=0.125).open(task) as workspace:
        await built_in.edit(workspace.sandbox, 9, **FIX.arguments)
        for number in range(40):
            place = places[number % len(places)]
            await built_in.bash(
                workspace.sandbox, 30, f"head -c 12M /dev/zero > {place}/{number}.bin"
            )
        used = await built_in.bash(
            workspace.sandbox, 9, "du -mc {.,/tmp,/dev,/dev/shm}/*.bin 2>&-; :"
        )
        assert 60 < int(used.split()[-2]) <= 128
        assert b"a + b" in await workspace.patch()


async def undisturbed_or_not(out, chat, moves, settings, rng=None):
    """Run the moves to their end. With `rng`, requests fail and the job is killed at random."""
    config, kills = make_config(out, retries=1, **settings), 0

    def answer(request):
        if rng and rng.random() < 0.15:
            return DOWN
        return moves[chat.decode(request.prompt).count("<tool_response>")]

    while True:
        runner = Runner(config, TokenPolicy(chat, Script(chat, answer), config.policy))
        life = rng.expovariate(1) * (1 + kills) if rng and kills < 3 else None
        with suppress(TimeoutError):
            attempt = Attempt("arm", "calc", IMAGE_TASK, 0, 0)
            if (episode := await asyncio.wait_for(runner.run(attempt), life)).grade:
                assert kills or not (out / "discarded").exists()
                return episode
            continue
        kills += 1


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
async def test_a_careless_agent_s_tree_is_graded_as_an_undisturbed_run_leaves_it(
    backend, tmp_path, qwen, seed
):
    rng = random.Random(f"{seed} {backend['sandbox']}")
    moves = [*map(bash, rng.choices(CARELESS, k=10)), bash(CARELESS[-1]), SUBMIT]
    calm = await undisturbed_or_not(tmp_path / "calm", qwen, moves, backend)
    rough = await undisturbed_or_not(tmp_path / "rough", qwen, moves, backend, rng)
    assert (rough.patch, rough.left_out, rough.reward) == (calm.patch, calm.left_out, calm.reward)
