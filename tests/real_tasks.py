"""Real tasks and other agents' recorded runs on them, from the outside data."""

import json
import re
import shlex

from support import SUBMIT, bash, read_lines, shared

from autocompact.episode import ToolCall

FLASK, DJANGO, SYMPY = "pallets__flask-5014", "django__django-14999", "sympy__sympy-21847"
UNLIMITED = {
    "context": {"strategy": "none", "window": 1 << 20, "reply_tokens": 1 << 16},
    "limits": {"steps": 10**9},
}


def replies(run):
    """The one adapter: each recorded reply as our tool calls, or as text where it ran nothing."""
    for message in run["messages"]:
        if message["role"] != "assistant":
            continue
        if calls := message.get("tool_calls"):
            yield tuple(openhands_call(**call["function"]) for call in calls)
        elif len(blocks := re.findall(r"```bash\s*\n(.*?)\n```", message["content"], re.S)) != 1:
            yield "No call."  # mini-swe-agent refused such a reply too.
        else:
            yield SUBMIT if blocks[0].startswith("echo COMPLETE_TASK") else bash(blocks[0])


def openhands_call(name, arguments):
    moved = re.sub(r"/workspace/\w+__\w+__[\d.]+", "/testbed", arguments)
    given = json.loads(moved.replace("/workspace", "/tmp"))
    match name, given.get("command"):
        case "execute_bash", command:
            return bash(command)
        case "str_replace_editor", "view":
            first, last = json.loads(given.get("view_range", "[1, 2000]"))
            return bash(f"sed -n {first},{last}p {shlex.quote(given['path'])}")
        case "str_replace_editor", "create":
            return ToolCall("edit", {"path": given["path"], "old": "", "new": given["file_text"]})
        case "str_replace_editor", "str_replace":
            change = {"old": given["old_str"], "new": given["new_str"]}
            return ToolCall("edit", {"path": given["path"], **change})
    return {"think": bash("true"), "finish": SUBMIT}[name]


def recorded_runs():
    local = {row["instance_id"] for row in read_lines(shared("tasks/local.jsonl"))}
    runs = read_lines(shared("trajectories/runs.jsonl"))
    return {run["instance_id"]: run for run in runs if run["instance_id"] in local}
