"""The timing measurement finds a moment that is there, and none in noise."""

import random
import re
from statistics import fmean

import pytest
import yaml
from support import ROOT, read_json, read_lines

from autocompact.analysis.fork_values import Branches, Measurement, Point, Trunk, summarize_timing
from autocompact.cli import main
from autocompact.config import PolicyConfig
from autocompact.models.formats.load import load_format
from autocompact.records.examples import read_examples
from autocompact.trainer.sft_data import encode


@pytest.fixture
def measure(tmp_path_factory):
    """quickstart_timing with no training."""
    recipe = yaml.safe_load((ROOT / "recipes/quickstart_timing.yaml").read_text())
    del recipe["grpo"], recipe["learner"]
    path = tmp_path_factory.mktemp("recipe") / "measure.yaml"
    path.write_text(yaml.dump(recipe | {"stages": {}, "arms": {"start": {}}}))
    return ["run", str(path), "timing.continuations=2"]


def point(steps, compact, go_on, phase="locating"):
    costs = [[cost] * len(go_on) for cost in (1, 3)]
    return Point(steps, 100 * steps, phase, Branches(compact, costs[0]), Branches(go_on, costs[1]))


def summary(trunks, arms=None, fixed=None):
    return summarize_timing(Measurement(1, trunks, 0), arms or {}, fixed)


def test_figures_are_those_worked_out_by_hand():
    """Half of the tasks need a compaction after step 1, and the others after step 2."""
    yes, no = [True] * 2, [False] * 2
    trunks = [
        Trunk(f"t{n}", False, [point(1, [yes, no][n % 2], no), point(2, [no, yes][n % 2], no)])
        for n in range(40)
    ]
    arms = {"best": 1, "halfway": 0.75, "fixed": 0.5, "none": 0}
    arms = {name: {trunk.task: rate for trunk in trunks} for name, rate in arms.items()}
    found, won = summary(trunks, arms)
    assert [found[key]["mean"] for key in ("never", "fixed", "oracle", "headroom")] == [
        0,
        0.5,
        1,
        0.5,
    ]
    assert [arm["headroom_won"] for arm in won.values()] == [1, 0.5, 0, -1]
    value = {key: each["mean"] for key, each in found["value"].items() if key != "points"}
    assert value == {"solved": 0.5, "cost_usd": -2, "helped": 0.5, "destroyed": 0, "by_chance": 0}
    assert [row["points"] for row in found["by_length"]] == [40, 40]
    found, won = summary(trunks, arms, "halfway")
    assert (found["headroom"]["mean"], won["fixed"]["headroom_won"]) == (0.25, -1)


def test_neither_noise_nor_a_trunk_s_luck_passes_for_headroom():
    """A state's chance of success wanders, and is the same whether or not it compacts."""
    draw, false_alarms, rooms = random.Random(0), 0, []
    for _ in range(20):
        trunks = []
        for task in range(40):
            chance, points = 0.5, []
            for step in range(1, 5):
                ways = ([draw.random() < chance for _ in range(4)] for _ in range(2))
                points.append(point(step, *ways))
                chance += draw.choice([-0.15, 0.15])
            trunks.append(Trunk(str(task), False, points))
        found, won = summary(trunks, {"arm": {trunk.task: 1 for trunk in trunks}})
        false_alarms += won["arm"]["headroom_won"] is not None
        rooms.append(found["headroom"]["mean"])
    assert false_alarms <= 1 and -0.08 < sum(rooms) / len(rooms) < 0


def test_with_no_point_there_is_no_figure():
    for trunks in ([], [Trunk("t", True, [])]):
        found, won = summary(trunks, {"arm": {"t": 1}})
        assert (found["value"]["solved"], won) == (None, {"arm": {"headroom_won": None}})


def assert_finds_the_moment(run):
    gains = {"early": [], "right": [], "short": []}
    for trunk in read_json(run / "timing.json")["trunks"]:
        moment = re.match(r"moment(\d)", trunk["task"])
        for at in trunk["points"]:
            kind = "short" if not moment else "right" if at["steps"] == int(moment[1]) else "early"
            gains[kind].append(fmean(at["compact"]["solved"]) - fmean(at["go_on"]["solved"]))
    early, right, short = map(fmean, gains.values())
    print(f"gains: early {early:.3f}, right {right:.3f}, short {short:.3f}")
    assert right > 0.7 and abs(early) < 0.1 and short <= 0


@pytest.mark.system
def test_it_finds_the_moment_that_the_tasks_were_built_with(tmp_path, measure):
    words = [*measure, f"out={tmp_path}", "tasks.limit=16"]
    assert main(words) == 0
    assert_finds_the_moment(tmp_path)
    found = read_json(tmp_path / "summary.json")
    assert found["timing"]["headroom"]["interval"][0] > 0 > found["arms"]["start"]["headroom_won"]
    assert "timing_by_phase" in (tmp_path / "report.html").read_text()

    chat, taught = load_format(PolicyConfig(model="timing_base")), set()
    for example in read_examples(tmp_path / "forks/data/train.jsonl"):
        encoded, [*_, seen, reply] = encode(example, chat), example.messages
        trained = [token for token, flag in zip(encoded.ids, encoded.mask, strict=True) if flag]
        assert encoded.recorded and trained == chat.reply(reply.as_message())
        if example.task.startswith("moment"):
            taught.add((reply.tool_calls[0].function.name, "The limit is" in seen.content))
    assert taught == {("compact", True)}

    def written():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("**/episodes/*/*")}

    before = written()
    assert main(words) == 0 and written() == before
    assert read_json(tmp_path / "summary.json") == found


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_grpo_wins_headroom_only_with_the_tool(tmp_path):
    assert main(["run", "quickstart_timing", f"out={tmp_path}"]) == 0
    assert_finds_the_moment(tmp_path)
    arms = read_json(tmp_path / "summary.json")["arms"]
    assert arms["grpo"]["headroom_won"] > 0.3
    assert max(arms[name]["headroom_won"] for name in ("start", "grpo_no_tool")) < 0


@pytest.mark.system
def test_where_timing_cannot_matter_there_is_no_headroom(tmp_path, measure, capsys):
    assert main([*measure, f"out={tmp_path}", "tasks={source: timing_short, limit: 8}"]) == 0
    found = read_json(tmp_path / "summary.json")
    assert found["timing"]["headroom"]["mean"] <= 0 and found["timing"]["points"] >= 16
    assert found["arms"]["start"]["headroom_won"] is None
    assert "timing shows no gain here" in capsys.readouterr().out
    lost = read_lines(tmp_path / "forks/data/train.jsonl")  # An early compaction loses the number.
    assert lost and all(example["kinds"] == [] for example in lost)
