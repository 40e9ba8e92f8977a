"""Writes docs/reference/keys.md and api.md from the source. A test checks that they are current."""

import ast
import inspect
import io
import json
import re
import sys
import tokenize
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

import autocompact
from autocompact import config, episode, testing

NOTICE = "<!-- docs/generate_reference.py writes this page. Edit the source instead. -->"
KEYS_OPENING = """\
# Recipe keys

Set a key in a [recipe](../recipes.md), as a `key=value` word on the command line, or in a mapping
[in Python](../library.md). A default is published only where its line says so, and all others are
ours. A bundled recipe may set other values, and marks those that are published."""
API_OPENING = """\
# Python API

Import these names from `autocompact`. [The library](../library.md) shows how to run things with
them, and [Extending](../extending.md) how to replace a part."""
GROUPS = {
    "Running": "run run_async roll_out roll_out_async open_run Run samples",
    "Records": "Episode Message ToolCall Grade Sample",
    "Tools and agents": "Tool ToolContext Bash Edit Submit Agent Toolbox Conversation",
    "Strategies and judges": "Strategy State Summarize ContextTool Judge Verdict",
    "Tasks and grading": "TaskSource Task Image Checkout InlineFiles Grader Submission",
    "Sandboxes": "SandboxBackend Environment Sandbox Result",
    "Training": "Reward Loss Tokens",
    "Errors": "UserError InfrastructureError SandboxLost",
}
REACHED = [episode.Start, episode.Exchange, episode.Call, episode.Usage, episode.Rewrite]
# These are for the journal's reader and writer.
HIDDEN = {"Episode.apply", "Episode.number", "Grade.is_final", "Strategy.all_tools"}


@cache
def source_of(module: str) -> tuple[ast.Module, dict[int, tuple[str, bool]]]:
    """Return a module's tree, and by line each comment with whether it stands alone."""
    text = inspect.getsource(sys.modules[module])
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    comments = {
        token.start[0]: (token.string.removeprefix("#").strip(), token.line.lstrip()[0] == "#")
        for token in tokens
        if token.type == tokenize.COMMENT
    }
    return ast.parse(text), comments


def node_of(thing: Any) -> Any:
    """Return the definition of a class or a function."""
    tree = source_of(thing.__module__)[0]
    return next(node for node in tree.body if getattr(node, "name", None) == thing.__name__)


def attributes(kind: type) -> Iterator[tuple[str, Any, str]]:
    """Yield each public attribute that a class defines: its name, its node and its comment."""
    body, comments = node_of(kind).body, source_of(kind.__module__)[1]
    made = [line for node in body if getattr(node, "name", "") == "__init__" for line in node.body]
    for node in (*body, *made):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            target = ast.unparse(
                node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            )
            if found := re.fullmatch(
                r"self\.([a-z]\w*)" if node in made else r"([a-z]\w*)", target
            ):
                first, last = node.lineno, node.end_lineno or node.lineno
                while comments.get(first - 1, ("", False))[1]:
                    first -= 1
                said = [comments[line][0] for line in range(first, last + 1) if line in comments]
                yield found[1], node, " ".join(said)


def row(*cells: str) -> str:
    """Return a row of a Markdown table."""
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def keys_page() -> str:
    """Return the page of every key, with a table for each section."""
    parts, seen = [NOTICE, KEYS_OPENING], dict[type, str]()

    def add(kind: Any, place: str, known: set[str]) -> None:
        defaults, rows, sections = kind(), [], []
        classes = [each for each in kind.__mro__ if each.__module__ == config.__name__]
        for name, node, comment in (found for each in classes for found in attributes(each)):
            if isinstance(value := getattr(defaults, name), config.Section):
                sections.append((f"{place}{name}", type(value), comment))
            elif name not in known:
                choices = re.findall(r"'(\w+)'", ast.unparse(node.annotation))
                one_of = f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""
                default = json.dumps(msgspec.to_builtins(value))
                rows.append(row(f"`{place}{name}`", f"`{default}`", comment + one_of))
        parts.append("\n".join([row("Key", "Default", "Meaning"), "|---|---|---|", *rows]))
        for name, section, comment in sorted(sections, key=lambda each: ORDER.index(each[0])):
            parts.extend([f"## {name}", comment or inspect.getdoc(section) or ""])
            base = next((each for each in section.__mro__ if each in seen), None)
            if base:
                more = "" if base is section else ", and these"
                parts[-1] += f" It takes the keys of [{seen[base]}](#{seen[base]}){more}."
            if base is not section:
                seen[section] = name
                add(section, f"{name}.", set(base.__struct_fields__) if base else set())

    add(config.Config, "", set())
    return "\n\n".join(parts) + "\n"


ORDER = (
    "tasks policy agent context limits sandbox images prices judge judge.prices compressor "
    "compressor.prices sft grpo learner cluster evaluation timing optimize optimizer wandb pretrain"
).split()


def signature(node: Any) -> str:
    """Return a function's first line, without `self`."""
    arguments = re.sub(r"^self(, /)?(, )?", "", ast.unparse(node.args))
    opening = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    return f"{opening}{node.name}({arguments}) -> {ast.unparse(node.returns)}"


def entry(thing: Any, title: str = "") -> Iterator[str]:
    """Yield the paragraphs about one class or function."""
    node = node_of(thing)
    yield f"### {title or thing.__name__}"
    if not isinstance(thing, type):
        yield f"```python\n{signature(node)}\n```"
    yield ast.get_docstring(node) or ""
    if not isinstance(thing, type) or thing in (
        autocompact.Bash,
        autocompact.Edit,
        autocompact.Submit,
    ):
        return
    rows, methods = [], []
    for kind in reversed(
        [each for each in thing.__mro__ if each.__module__.startswith("autocompact.")]
    ):
        for name, defined, comment in attributes(kind):
            annotation = getattr(defined, "annotation", None)
            rows.append(
                row(f"`{name}`", f"`{ast.unparse(annotation)}`" if annotation else "", comment)
            )
        for member in node_of(kind).body:
            name = getattr(member, "name", "_")
            if (name[0] == "_" and name != "__call__") or f"{thing.__name__}.{name}" in HIDDEN:
                continue
            text = " ".join((ast.get_docstring(member) or "").split())
            if any("property" in ast.unparse(each) for each in member.decorator_list):
                rows.append(row(f"`{name}`", f"`{ast.unparse(member.returns)}`", text))
            else:
                methods.append(f"- `{signature(member)}`\\\n  {text}")
    if rows:
        yield "\n".join([row("Attribute", "Type", "Meaning"), "|---|---|---|", *rows])
    if methods:
        yield "\n".join(methods)


def api_page() -> str:
    """Return the page of every public name."""
    assert sorted(" ".join(GROUPS.values()).split()) == autocompact.__all__, "update GROUPS"
    parts = [NOTICE, API_OPENING]
    for group, names in GROUPS.items():
        parts.append(f"## {group}")
        parts += [part for name in names.split() for part in entry(getattr(autocompact, name))]
    parts += ["## Records within an episode", "These are in `autocompact.episode`."]
    parts += [part for kind in REACHED for part in entry(kind)]
    parts += ["## autocompact.testing", inspect.getdoc(testing.SandboxContract) or ""]
    return "\n\n".join(parts) + "\n"


PAGES = {"keys.md": keys_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parent / "reference" / name).write_text(page())
