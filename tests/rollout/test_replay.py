"""Recorded runs of other agents, replayed through our loop, sandbox and grader."""

import pytest
from real_tasks import UNLIMITED, recorded_runs, replies
from support import play

from testkit.tasks import local_task

pytestmark = pytest.mark.system


async def replay(folder, qwen, run):
    episode, _ = await play(
        folder, qwen, [*replies(run)], local_task(run["instance_id"]), **UNLIMITED
    )
    assert episode.reason == "submitted"
    return episode.grade.resolved


async def test_one_recorded_run_reaches_its_verdict(tmp_path, qwen):
    assert await replay(tmp_path, qwen, recorded_runs()["pallets__flask-5014"])


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_recorded_runs_reach_their_verdicts(tmp_path, qwen):
    runs = recorded_runs()
    found = {name: await replay(tmp_path, qwen, run) for name, run in runs.items()}
    same = [name for name, run in runs.items() if found[name] == run["resolved"]]
    print(f"{len(same)} agree, {sum(map(found.get, same))} resolved; not {runs.keys() - same}")
    assert (len(runs), len(same), sum(map(found.get, same))) == (17, 17, 12)
