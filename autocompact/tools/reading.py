"""Recognizes commands that only read, after which the work tree need not be looked at again.

It knows a small part of the shell's grammar. Whatever it does not know may write.
"""

import re
import shlex

_LONGEST = 2000
_READERS = "cat cd cut diff echo grep head ls nl pwd stat tail tr true wc which".split()
_GIT_READERS = "blame diff grep log show status".split()
_FIND_TESTS = "a and iname ipath maxdepth mindepth name not o or path print prune size type".split()
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\$`]|\\[^\n])*\"""")
_WORD = rf"(?:[\w./*=:,+@%^~-]|{_QUOTED.pattern})+"
_TOKEN = re.compile(rf"[ \t]*(?:2>(?:/dev/null|&1)(?![^\s;&|])|(&&|\|\|?|[;\n])|({_WORD}))")
_ADDRESS = r"(?:\+?\d+|\$|/[^/\\\[\n]*/)"
_PRINTS_LINES = re.compile(rf"(?:{_ADDRESS}(?:,{_ADDRESS})?p;? ?)+")


def only_reads(command: str) -> bool:
    """Return whether a shell command is certain to change nothing."""
    if len(text := command.strip(" \t\n")) > _LONGEST:
        return False
    commands: list[list[str]] = [[]]
    position = 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            return False
        position = token.end()
        if token[1]:
            commands.append([])
        elif token[2]:
            commands[-1].append(token[2])
    return all(_is_reader(words) for words in commands if words)


def _is_reader(words: list[str]) -> bool:
    if words[0] in _READERS:
        return True
    if "*" in _QUOTED.sub("", " ".join(words)):  # It could expand to an option.
        return False
    match shlex.split(" ".join(words)):
        case ["sed", "-n", script, *files]:
            return bool(_PRINTS_LINES.fullmatch(script)) and all(f[:1] != "-" for f in files)
        case ["find", *rest]:
            return all(word[1:] in _FIND_TESTS for word in rest if word.startswith("-"))
        case ["git", command, *rest] if command in _GIT_READERS:
            return not any(re.match(r"--o[up]|-\w*O", word) for word in rest)
    return False
