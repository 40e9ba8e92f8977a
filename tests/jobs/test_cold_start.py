"""A hub model learns from a collection when to compact, and what to write."""

import asyncio
import json
from collections import defaultdict
from statistics import fmean

import pytest
from msgspec import structs
from support import PRACTICE, RULE_JUDGE, SMOLLM, make_config, read_json

from autocompact.cli import main
from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.episode import Episode
from autocompact.models.load import load_policy
from autocompact.records.folder import read_episodes


def compacts(message):
    return any(call.name == "compact" for call in message.calls)


async def rates(model, episodes):
    """One reply at temperature 1 to every context of the episodes, against the judge's ruling."""
    settings = {"policy": {"model": model, "template": "hermes"}, "context": {"window": 1000}}
    policy = load_policy(make_config("", **settings))
    found = defaultdict(list)

    async def replay(episode):
        session = policy.session(Episode(episode.start))
        bare = {message: structs.replace(message, ids=None) for message in episode.messages}
        for turn, exchange in enumerate(episode.exchanges):
            context = [bare[message] for message in episode.resolve(exchange.call.context)]
            purpose, seed = exchange.call.purpose, episode.start.seed + 1000 * turn
            reply = (await session.reply(context, purpose, 64, seed)).message
            if purpose == "summary":
                text = reply.content.removeprefix(f"{SUMMARY_HEADING}\n")
                whole = text != reply.content and text and not (reply.calls or reply.problem)
                found["well-formed summary"].append(bool(whole))
                found["summary with the right facts"].append(
                    reply.content == exchange.reply.content
                )
            elif compacts(exchange.reply):
                found["compacts at the phase's end"].append(compacts(reply))
            else:
                found["false trigger"].append(compacts(reply))
                found["valid call in mid-phase"].append(bool(reply.calls))

    await asyncio.gather(*map(replay, episodes))
    await policy.close()
    print(model, json.dumps({key: f"{sum(hits)}/{len(hits)}" for key, hits in found.items()}))
    return {key: fmean(hits) for key, hits in found.items()}


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_smollm_learns_to_compact_at_the_end_of_a_phase_and_not_before(tmp_path):
    collect = ["run", "collect", *PRACTICE, *RULE_JUDGE]
    assert main([*collect, f"out={tmp_path}/seen", "tasks.limit=100"]) == 0
    assert main([*collect, f"out={tmp_path}/unseen", "tasks={source: practice, limit: 50}"]) == 0
    words = [
        "runtime=local",
        f"out={tmp_path}/sft",
        f"policy={{model: {SMOLLM}, template: hermes}}",
    ]
    words += [f"sft={{data: {tmp_path}/seen/data/train.parquet, check_tasks: 0}}"]
    words += ["sft={epochs: 1, batch_size: 2, learning_rate: 1e-4}"]
    words += ["learner={gradient_checkpointing: false, micro_batch_tokens: 1}"]
    assert main(["run", "sft_cold_start", *words]) == 0
    print(read_json(tmp_path / "sft/summary.json"))
    unseen = list(read_episodes(tmp_path / "unseen"))
    after, before = (asyncio.run(rates(m, unseen)) for m in (f"{tmp_path}/sft/model", SMOLLM))
    for skill in ("compacts at the phase's end", "well-formed summary"):
        assert before[skill] <= 0.05 and after[skill] >= 0.8
    assert after["false trigger"] <= 0.05 and after["valid call in mid-phase"] >= 0.9
