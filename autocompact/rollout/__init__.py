"""Running episodes, with their sandboxes, retries and grades. Read it in this order:

1. `runner`: runs one episode to its grade, and limits how many run at once.
2. `rebuild`: brings a fresh sandbox to the state of an episode that is resumed or forked.

Two modules run before any episode: `prepare` pulls or builds the tasks' environments, and
`validate` finds the tasks whose reward can be trusted.
"""
