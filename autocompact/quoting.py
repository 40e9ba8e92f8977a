"""Shell commands from template strings, in which every value stays text."""

import shlex
from string.templatelib import Template


def shell(template: Template) -> str:
    """Render a command, quoting each value as one word and each list as a word for each item.

    For example, `shell(t"cat {path}")` reads that one file, whatever characters its name has.
    """
    return "".join(part if isinstance(part, str) else _quoted(part.value) for part in template)


def _quoted(value: object) -> str:
    return shlex.join(map(str, value if isinstance(value, list) else [value]))
