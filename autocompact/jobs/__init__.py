"""The jobs, which turn a recipe into a finished run folder. Read it in this order:

1. `recipe` and `sections`: a recipe becomes a list of jobs, each with its own settings.
2. `run`: checks the jobs (`checks`, `overlap`, `plan`), and runs them one after another.
3. `collect`, `sft`, `grpo`, `evaluate` and `optimize`: one module for each value of `job`.

The jobs share `identity` (may a run be resumed?), `admit` (which tasks it uses), `episodes`,
`training`, `lineage` and `tracking`. `regrade` and `timing` finish an evaluation, and `optimizer`
is the model behind `optimize`. `doctor`, `export`, `payback`, `replay`, `submit` and
`task_commands` are the other commands. Only this package asks which job is running.
"""
