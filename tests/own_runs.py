"""Runs that use all of own_parts.py at once, on either runtime."""

import json
import runpy
import shutil

from own_parts import PARTS
from support import ROOT, bash, chat_response

import autocompact
from autocompact import ToolCall


def answer(path, body):
    """A model that looks, stamps, forgets its look, and then answers in words."""
    seen = json.dumps(body["messages"])
    if "[step 1]" not in seen and "[step 2]" not in seen:
        return 200, chat_response(bash("echo looked"))
    if "[step 2]" not in seen:
        return 200, chat_response(ToolCall("stamp", {"word": "ok", "times": 2}))
    if "looked" in seen:
        return 200, chat_response(ToolCall("forget", {"turns": 1}))
    return 200, chat_response(content="Done.")


def given_as(form, parts, folder):
    """The parts as names in a file that only this process sees, or as objects of no module."""
    shutil.copy(ROOT / "tests/own_parts.py", folder / "mine.py")
    found = runpy.run_path(str(folder / "mine.py"))
    return {
        key: f"mine.py:{name}" if form == "files" else found[name] for key, name in parts.items()
    }


def run_with_own_parts(form, job, folder, serve, *overrides):
    """The working folder must be `folder`."""
    parts = given_as(
        form, PARTS | ({"judge.rules": "Approves"} if job == "collect" else {}), folder
    )
    if job == "collect":  # A collection teaches compact(), so it takes no other strategy.
        del parts["context.strategy"]
    replies = iter([ToolCall("stamp", {"word": "okok"})])
    model = (
        answer if job == "evaluate" else lambda *_: (200, chat_response(*[*replies], content="."))
    )
    policy = {"backend": "chat", "model": "m", "url": serve(model)}
    settings = {"policy": policy, "out": folder / job, "tasks.limit": 2 if job == "evaluate" else 1}
    run = autocompact.run(job, parts, settings, *overrides)
    episodes = list(run.episodes())
    assert [(e.start.task, e.reward, e.reason) for e in episodes] == [
        ("okok", 1, "submitted"),
        ("other", 0, "submitted"),
    ][: settings["tasks.limit"]]
    if job == "collect":
        assert {exchange.review.reason for exchange in episodes[0].exchanges} == {"It will do."}
        return run
    assert [m.content for m in episodes[0].context[3:]] == [
        "stamped on our host\n[step 2]",
        "Done.",
    ]
    arm = run.summary["arms"]["default"]
    assert (arm["solved"], arm["score"], arm["compacted"]) == (0.5, 0.4, 1)
    return run
