"""The jobs: from a recipe to a finished run folder.

`run` runs a recipe's stages, each by the module of its `job` key: `collect`, `sft`, `grpo`,
`evaluate` or `optimize`. Only this package asks which job is running.
"""
