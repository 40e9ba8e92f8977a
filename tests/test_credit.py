"""Fork credit's expected gradient, on a case small enough to list every outcome."""

from itertools import product
from unittest.mock import patch

import pytest

from autocompact.episode import (
    FORMAT_VERSION,
    Call,
    Episode,
    Fork,
    Grade,
    Message,
    Start,
    Step,
    ToolCall,
    Usage,
)
from autocompact.train import credit

CHANCES, SOLVES = (0.2, 0.6), {0: 0.1, 1: 0.9, None: 0.3}  # By the choice at which it compacts.


def episode(at, solved, *more):
    entries = []
    for number in range(3 if at is None else at + 2):
        name = "compact" if number - 1 == at else "bash"
        entries += [Message("assistant", "policy", "", (ToolCall(name),))]
        entries += [Call("action", [], number, "stop", Usage(1, 1), 0), Step(0, free=True)]
    return Episode(Start(FORMAT_VERSION, "e", "", "", 0, 0, []), [*entries, *more, Grade(solved)])


@pytest.mark.parametrize("rate", [0.3, 1])
def test_the_expected_gradient_is_the_true_one(rate):
    (p, q), found = CHANCES, [0.0, 0.0]
    go_on = q * SOLVES[1] + (1 - q) * SOLVES[None]
    true = [p * (1 - p) * (SOLVES[0] - go_on), (1 - p) * q * (1 - q) * (SOLVES[1] - SOLVES[None])]
    paths = {0: p, 1: (1 - p) * q, None: (1 - p) * (1 - q)}
    for (at, chance), bits in product(paths.items(), product([True, False], repeat=5)):
        for bit, odds in zip(bits, (SOLVES[at], SOLVES[0], SOLVES[1], rate, rate), strict=True):
            chance *= odds if bit else 1 - odds
        trunk = episode(at, bits[0])
        reached = range(len(trunk.exchanges) - 1)
        forks = [episode(n, bits[1 + n], Fork("e", n + 1, True)) for n in reached]
        with patch.object(credit, "drawn", return_value=[n + 1 for n in reached if bits[3 + n]]):
            given = credit.credits(trunk, forks, rate, lambda each: each.reward)
        for n in reached:
            weight = given.get(trunk.exchanges[n + 1].reply, (bits[0] - 0.4) / 0.5)
            found[n] += chance * weight * ((n == at) - CHANCES[n])  # The logit's score.
    assert found == pytest.approx([value / 0.5 for value in true])
