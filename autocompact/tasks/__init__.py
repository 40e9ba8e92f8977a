"""Tasks, and how they are loaded from files, data sets and your own code. Read it in this order:

1. `task`: the `Task` type, which is all that the rest of the package knows of a task.
2. `load`: `load_tasks` reads a task set and filters it. This file also splits task sets.
3. `sources`: finds what `tasks.source` names, and yields its rows.
4. `rows`: turns one row into a `Task`, whichever data set's schema it has.

`questions` makes tasks from questions and answers, and `git_source` reads commits from a git
repository. `patches` splits a diff by file, and `official` imports parts of the SWE-bench harness.
"""
