"""The asynchronous loop, with real episodes and a learner that only records."""

import asyncio
import threading
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace
from support import (
    COMPACT,
    SUBMIT,
    SUMMARY,
    TASK,
    Script,
    bash,
    make_config,
    play,
    read_lines,
    token_weights,
    wait_until,
)

from autocompact.errors import InfrastructureError, Interrupted, UserError
from autocompact.models.tokens import Generation, TokenPolicy
from autocompact.rl.schedule import Schedule
from autocompact.rollout.runner import Runner
from autocompact.trainer.checkpoints import (
    Checkpoints,
    Progress,
    saved_checkpoints,
    sound_checkpoint,
)
from autocompact.trainer.grpo import Grpo
from autocompact.utils.files import write_json


class Recording:
    """Sampler, learner and runtime in one."""

    def __init__(self, out, chat, tasks=10, settings=None, **grpo):
        self.config = make_config(
            out,
            prompts="practice",
            grpo={"group_size": 2, "batch_size": 2, **grpo},
            learner={"checkpoint_every": 1},
            **settings or {},
        )
        self.tasks = [replace(TASK, id=f"t{number}") for number in range(tasks)]
        self.learner, self.version, self.batches, self.requests = self, None, [], []
        self.gap = 0.0
        self.submit = Script(chat, []).ids(SUBMIT)
        self.run = Runner(self.config, TokenPolicy(chat, self, self.config.policy)).run

    async def before_sampling(self, group):
        pass

    def during_update(self):
        pass

    async def sample(self, request):
        if request.session == "probe":
            return Generation([1, 2], [-1.0, -1.0], self.version)
        await self.before_sampling(int(request.session.split("/")[1].split(".")[0].lstrip("t")))
        self.requests.append(request)
        return Generation(self.submit, [-1.0] * len(self.submit), self.version)

    def update(self, batch):
        self.during_update()
        self.batches.append(batch)
        return {"gap": self.gap}

    async def publish(self, version):
        self.version = version

    def metrics(self):
        return {}

    def save(self, folder):
        pass

    restore = save

    async def train(self):
        run = Path(self.config.out)
        await Grpo(
            self.config,
            self.config.grpo,
            self.tasks,
            self,
            Checkpoints(run, self, self.config.learner, start=sound_checkpoint(run)),
        ).train()
        return read_lines(run / "metrics.jsonl")


async def test_sampling_goes_on_while_the_learner_updates(tmp_path, practice):
    loop = Recording(tmp_path, practice, steps=2)
    updating, sampled = threading.Event(), threading.Event()

    async def before_sampling(group):
        while group >= 2 and not updating.is_set():
            await asyncio.sleep(0.01)
        if group >= 2:
            sampled.set()

    def during_update():
        updating.set()
        assert sampled.wait(30)

    loop.before_sampling, loop.during_update = before_sampling, during_update
    assert [update["groups"] for update in await loop.train()] == [[0, 1], [2, 3]]
    assert len({request.seed for request in loop.requests}) == 8


@pytest.mark.parametrize("bound", [0, 1, 2])
async def test_a_slow_group_is_waited_for_at_the_bound(tmp_path, practice, bound):
    loop = Recording(tmp_path, practice, steps=5, max_staleness=bound)

    async def before_sampling(group):
        if group == 0:
            while loop.version < bound:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.5)

    loop.before_sampling = before_sampling
    updates = await loop.train()
    assert 0 in updates[bound]["groups"]
    assert max(update["staleness"] for update in updates) <= bound
    assert sorted(group for update in updates for group in update["groups"]) == [*range(10)]


@given(size=st.integers(1, 4), bound=st.integers(0, 3), rng=st.randoms(use_true_random=False))
def test_in_any_finishing_order_the_ledger_keeps_the_bound_and_moves_on(size, bound, rng):
    schedule, finished, version = Schedule(), set(), 0
    while version < 8:
        schedule.admit(version, (bound + 1) * size, None)
        if batch := schedule.choose(finished, version, size, bound):
            assert all(version - schedule.pending.pop(group) <= bound for group in batch)
            finished -= set(batch)
            version += 1
        else:
            group = rng.choice(sorted(schedule.pending.keys() - finished))
            if schedule.dropped < 5 and rng.random() < 0.2:
                del schedule.pending[group]
                schedule.dropped += 1
            else:
                finished.add(group)


async def test_a_batch_counts_groups_not_segments(tmp_path, practice):
    loop = Recording(tmp_path, practice, steps=2, max_staleness=0)
    fix = bash("sed -i s/-/+/ calc.py")

    async def run(attempt):
        count = 1 if attempt.member else [3, 5, 2, 7][int(attempt.name)] - 1
        replies = [bash("true"), COMPACT, SUMMARY] * (count - 1) + [fix] * attempt.member
        out = tmp_path / attempt.name
        return (await play(out, practice, [*replies, SUBMIT], member=attempt.member))[0]

    loop.run = run
    await loop.train()
    assert [sum(any(token_weights(row)) for row in batch.samples) for batch in loop.batches] == [
        8,
        9,
    ]


@pytest.mark.parametrize("tasks", [6, 4])
async def test_a_group_that_hangs_is_replaced_until_the_tasks_run_out(tmp_path, practice, tasks):
    settings = {"policy": {"timeout": 0.5}}
    loop = Recording(tmp_path, practice, tasks, settings, steps=1, epochs=1, batch_size=4)
    loop.before_sampling = lambda group: asyncio.sleep(3600 if group == 2 else 0)
    if tasks == 6:
        assert (await loop.train())[0]["groups"] == [0, 1, 3, 4]
    else:
        with pytest.raises(UserError, match="tasks ran out"):
            await loop.train()


async def test_a_run_in_which_everything_fails_stops_and_says_why(tmp_path, practice):
    loop = Recording(tmp_path, practice, settings={"policy": {"timeout": 0.01}}, steps=3)
    loop.before_sampling = lambda group: asyncio.sleep(3600)
    with pytest.raises(UserError, match="sampler was silent"):
        await loop.train()


async def test_a_resumed_run_trains_each_group_once_and_keeps_finished_episodes(tmp_path, practice):
    first, second = (Recording(tmp_path, practice, steps=5) for _ in range(2))

    def crash():
        if len(first.batches) == 2:
            raise RuntimeError("killed")

    first.during_update = crash
    with pytest.raises(RuntimeError, match="killed"):
        await first.train()
    updates = await second.train()
    assert sorted(group for update in updates for group in update["groups"]) == [*range(10)]
    sessions = [request.session for request in first.requests + second.requests]
    assert (len(second.batches), len(sessions), len(set(sessions))) == (3, 20, 20)


async def test_episodes_of_weights_that_were_lost_are_sampled_again(tmp_path, practice):
    await Recording(tmp_path, practice, steps=2, max_staleness=0).train()
    (tmp_path / "checkpoints").rename(tmp_path / "lost")
    again = Recording(tmp_path, practice, steps=2, max_staleness=0)
    await again.train()
    assert len(again.requests) == len([*(tmp_path / "discarded").iterdir()]) == 4
    lost = read_lines(tmp_path / "discards.jsonl")
    assert {(line["reason"], line["steps"], line["compactions"]) for line in lost} == {
        ("lost_weights", 1, 0)
    }


async def test_after_a_kill_just_the_untrained_groups_are_trained(tmp_path, practice):
    first, second = (
        Recording(tmp_path, practice, epochs=1, batch_size=1, max_staleness=4) for _ in range(2)
    )

    async def before_sampling(group):
        await asyncio.sleep(3600 if group == 2 or group > 4 else 0.4 * group)

    def crash():
        if len(first.batches) == 3:
            raise RuntimeError("killed")

    first.before_sampling, first.during_update = before_sampling, crash
    with pytest.raises(RuntimeError, match="killed"):
        await first.train()
    trained = [group for update in await second.train() for group in update["groups"]]
    assert (trained[:3], sorted(trained[3:])) == ([0, 1, 3], [2, 4, 5, 6, 7, 8, 9])


async def test_a_late_resume_admits_no_flood(tmp_path, practice):
    loop, admitted = Recording(tmp_path, practice, steps=60, batch_size=4, stall_seconds=1), set()
    (saved := tmp_path / "checkpoints/000050").mkdir(parents=True)
    write_json(saved / "progress.json", Progress(metrics=[{}] * 50, schedule=Schedule(200)))

    async def run(attempt):
        admitted.add(int(attempt.name))
        await asyncio.sleep(3600)

    loop.run = run
    with pytest.raises(Interrupted, match=r"no group ended in grpo\.stall_seconds=1"):
        await loop.train()
    assert admitted == set(range(200, 208))


async def test_the_gap_is_measured_when_a_whole_batch_is_stale(tmp_path, practice):
    loop = Recording(tmp_path, practice, steps=2)
    loop.during_update = lambda: wait_until(lambda: len(loop.requests) == 8)
    await loop.train()
    [probe] = loop.batches[1].samples
    assert (probe.ids[-2:], sum(probe.on_policy), any(token_weights(probe))) == ([1, 2], 2, False)


async def test_an_update_with_a_wide_gap_stops_the_run_and_is_not_kept(tmp_path, practice):
    loop = Recording(tmp_path, practice, steps=5)
    loop.during_update = lambda: setattr(loop, "gap", 0.2 * len(loop.batches))
    with pytest.raises(UserError, match=r"differ by 0\.4"):
        await loop.train()
    assert (loop.version, saved_checkpoints(tmp_path)[-1].name) == (2, "000002")


@pytest.mark.parametrize("failing", [1, 3])
async def test_some_errors_are_logged_and_too_many_stop_the_run(tmp_path, practice, failing):
    loop = Recording(tmp_path, practice, steps=3, group_size=8)

    async def run(attempt):
        reply = InfrastructureError("out of order") if attempt.member < failing else SUBMIT
        return (await play(tmp_path / attempt.name, practice, [reply], member=attempt.member))[0]

    loop.run = run
    if failing == 3:
        with pytest.raises(UserError, match=r"max_error_rate.*out of order"):
            await loop.train()
    else:
        assert sum(update["discarded"] for update in await loop.train()) == 6
    assert {line["reason"] for line in read_lines(tmp_path / "discards.jsonl")} == {"error"}


async def test_training_ends_once_its_tokens_are_spent_and_goes_on_with_more(tmp_path, practice):
    step = 4 * len(Script(practice, []).ids(SUBMIT))
    for most, steps in ((step + 1, 2), (step + 1, 2), (3 * step, 3)):
        updates = await Recording(tmp_path, practice, steps=5, max_tokens=most).train()
        assert [update["tokens"] for update in updates] == [step] * steps
