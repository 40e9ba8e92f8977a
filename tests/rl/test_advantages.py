"""The episode is the statistical unit, and each sampled token is trained once."""

import pytest
from support import COMPACT, FIX, SUBMIT, SUMMARY, bash, play, token_weights, weigh

from autocompact.config import GrpoConfig
from autocompact.errors import InfrastructureError
from autocompact.rl.rewards import advantages


async def group_of(out, chat, *shapes):
    """Real episodes, from a (reward, number of segments) for each."""
    group = []
    for member, (reward, count) in enumerate(shapes):
        ending = {1: [FIX, SUBMIT], 0: [SUBMIT], None: [InfrastructureError("down")]}[reward]
        replies = [bash("true"), COMPACT, SUMMARY] * (count - 1) + [bash("true"), *ending]
        group.append((await play(out, chat, replies, member=member))[0])
    return group


def advantage_of(row):
    [value] = set(token_weights(row)) - {0.0}
    return value


async def test_two_compactions_one_advantage_on_every_sampled_token_and_no_other(tmp_path, qwen):
    replies = [bash("cat calc.py"), COMPACT, SUMMARY, FIX, COMPACT, f"{SUMMARY} Fixed.", SUBMIT]
    episode, script = await play(tmp_path, qwen, replies)
    other, its_script = await play(tmp_path, qwen, [SUBMIT], member=1)
    (*rows, _), tokens = weigh([[episode, other]], version=0)
    advantage = 0.5 / (0.5**0.5 + 1e-6)

    # From what the sampler saw alone: each reply lies right after the prompt that it was sent.
    exchanges = list(zip(script.requests, script.pieces, strict=True))
    for row, made in zip(rows, [exchanges[:3], exchanges[3:6], exchanges[6:]], strict=True):
        weights, logprobs = [0.0] * len(row.ids), [0.0] * len(row.ids)
        for request, piece in made:
            span = slice(len(request.prompt), len(request.prompt) + len(piece.ids))
            assert row.ids[: span.stop] == request.prompt + piece.ids
            weights[span], logprobs[span] = [advantage] * len(piece.ids), piece.logprobs
        assert token_weights(row) == pytest.approx(weights)
        assert row.logprobs == logprobs

    trained = [
        i for row in rows for i, weight in zip(row.ids, token_weights(row), strict=True) if weight
    ]
    assert trained == [i for reply in replies for i in script.ids(reply)]
    assert tokens == len(trained) + len(its_script.pieces[0].ids)
    carried = qwen.decode(
        [i for i, w in zip(rows[2].ids, token_weights(rows[2]), strict=True) if not w]
    )
    assert all(text in carried for text in ("cat calc.py", "a + b", f"{SUMMARY} Fixed."))


async def test_the_baseline_counts_episodes_not_segments(tmp_path, qwen):
    rows, _ = weigh([await group_of(tmp_path, qwen, (1, 4), (0, 1), (0, 2), (0, 1))], version=0)
    centred = [advantage_of(row) * (0.5 + 1e-6) for row in rows]  # The rewards' deviation is 0.5.
    assert centred == pytest.approx([0.75] * 4 + [-0.25] * 4)


async def test_each_segment_has_its_own_mask(tmp_path, qwen):
    first, second, _ = weigh([await group_of(tmp_path, qwen, (1, 2), (0, 1))], version=0)[0]
    assert advantage_of(first) == advantage_of(second)
    assert first.on_policy[: len(second.ids)] != second.on_policy[: len(first.ids)]
    for row in (first, second):
        assert [bool(weight) for weight in token_weights(row)] == row.on_policy


async def test_a_lone_survivor_learns_nothing(tmp_path, qwen):
    group = await group_of(tmp_path, qwen, (None, 1), (None, 2), (1, 3), (None, 1))
    assert advantages([episode.reward for episode in group], GrpoConfig()) == [
        None,
        None,
        0.0,
        None,
    ]
    assert all(set(token_weights(row)) == {0.0} for row in weigh([group], version=0)[0])


async def test_an_error_has_no_loss_and_no_part_in_the_baseline(tmp_path, qwen):
    group = await group_of(tmp_path, qwen, (1, 1), (0, 1), (0, 1), (None, 2))
    rows, tokens = weigh([group], version=0)
    centred = [advantage_of(row) * (3**-0.5 + 1e-6) for row in rows]
    assert centred == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    assert tokens == sum(episode.output_tokens for episode in group[:3])


async def test_a_group_without_signal_costs_no_work_but_counts_in_the_mean(tmp_path, qwen):
    mixed = await group_of(tmp_path / "mixed", qwen, (1, 1), (0, 1))
    flat = await group_of(tmp_path / "flat", qwen, (1, 2), (1, 1))
    rows, tokens = weigh([mixed, flat], version=0)
    assert (len(rows), tokens) == (2, sum(episode.output_tokens for episode in mixed + flat))
