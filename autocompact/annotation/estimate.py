"""What a paid judge is likely to cost, before anything is spent."""

from pathlib import Path

from autocompact.annotation.ledger import Ledger
from autocompact.config import RolloutConfig
from autocompact.config.prompts import load_protocol
from autocompact.episode import Usage
from autocompact.records.cost import price
from autocompact.tasks.load import count_tasks

# Means of 18 public runs of coding agents on SWE-bench and SWE-Gym, in Qwen's tokens.
_TURNS = 45
_TOKENS_PER_TURN = 830
# Assumed.
_OPENING_TOKENS = 1500
_VERDICT_TOKENS = 500


def estimate(config: RolloutConfig, repeats: int) -> list[str]:
    """In words. It assumes no compaction, which would shorten the requests."""
    judge, episodes = config.judge, count_tasks(config.tasks)[0] * repeats
    fixed = len(load_protocol(config).text) // 4
    turns, reply = min(_TURNS, config.limits.steps), min(_VERDICT_TOKENS, judge.max_tokens)
    sizes = [
        fixed + min(config.context.window, _OPENING_TOKENS + turn * _TOKENS_PER_TURN)
        for turn in range(1, turns + 1)
    ]
    warm = [Usage(size, reply, seen) for size, seen in zip(sizes, [0, *sizes], strict=False)]
    cold = [Usage(size, reply) for size in sizes]
    with_cache, without = (episodes * sum(price(u, judge.prices) for u in s) for s in (warm, cold))
    cap = "none" if judge.max_usd is None else f"${judge.max_usd:,.2f}"
    spent = Ledger(Path(config.out), judge.prices).spend.usd
    return [
        f"Estimated judge cost: ${with_cache:,.2f}, or ${without:,.2f} if its cache never hits.",
        f"That is {episodes} episodes of {turns} verdicts, at judge.prices, with "
        f"{_TOKENS_PER_TURN} new input and {reply} output tokens each.",
        f"Spent so far: ${spent:,.2f}. Cap (judge.max_usd): {cap}.",
    ]
