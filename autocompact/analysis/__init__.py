"""Computes a run's statistics from its episodes. Read it in this order:

1. `figures`: reduces each episode to a few numbers, and gathers them into an `Arm`, which is one of
   the configurations that a run compares.
2. `summary`: reduces an arm to its entry in summary.json, and compares arms in pairs.
3. `intervals`: the confidence intervals and tests that those use.
4. `budgets`: where each spending budget would have stopped an episode.
5. `behaviour`: when the agent compacted, and what work it repeated afterwards.

`fork_values` analyses a timing measurement. `task_list` stores an evaluation's tasks, `predictions`
reads and writes SWE-bench's patch files, and `harness` has the official harness grade those.
"""
