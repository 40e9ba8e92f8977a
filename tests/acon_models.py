"""A scripted agent, compressor and optimizer, and the task on which they work."""

import json
import re

from support import SUBMIT, bash, chat_response, task_row

PROPOSALS = {
    "ut": [
        "Be brief.",
        "Keep file names.",
        "Keep every code, and the log.",
        "Be kind.",
        "Be neat.",
    ],
    "utco": ["Say nothing.", "Keep every code, and the log too.", "Keep every code.", "Eh.", "Eh."],
}
LOG = "The log is long. " * 20


class Models:
    """The agent reads a code, reads two logs, and must then write the code down."""

    def __init__(self):
        self.asked, self.quota = [], 10**9

    def __call__(self, path, body):
        messages = body["messages"]
        if body["model"] == "optimizer" and self.count("optimizer") >= self.quota:
            return 402, {"error": {"code": "insufficient_quota", "message": "No quota."}}
        self.asked.append(body)
        assert ("tools" in body) == (body["model"] == "agent")
        reply = getattr(self, body["model"])(messages)
        given = {"content": reply} if isinstance(reply, str) else {}
        size = len(json.dumps(messages)) // 4
        return 200, chat_response(*([] if given else reply), **given, prompt_tokens=size)

    def count(self, model):
        return sum(body["model"] == model for body in self.asked)

    def agent(self, messages):
        if "log 2" in messages[-1]["content"]:
            [code, *_] = [*re.findall(r"code (\d+)", json.dumps(messages)), "0"]
            return bash(f"echo {code} >answer"), SUBMIT
        if len(messages) == 2:
            return [bash("cat clue; touch seen; seq 150")]
        return [bash(f"echo log {2 if 'log 1' in messages[-1]['content'] else 1}; seq 150")]

    def compressor(self, messages):
        guideline, history = (message["content"] for message in messages)
        codes = re.findall(r"code \d+", history)[:1] if "every code" in guideline else []
        return " ".join(["I have read the clue.", *codes, LOG * ("log" in guideline)])

    def optimizer(self, messages):
        if number := re.search(r"proposal (\d) of 5", messages[1]["content"]):
            step = "utco" if "writes less" in messages[0]["content"] else "ut"
            return f"Here it is. <guideline>{PROPOSALS[step][int(number[1]) - 1]}</guideline>"
        return "The code matters."


def code_task(number):
    check = f'print("PASSED" if open("answer").read().strip() == "{number}" else "FAILED", "c")'
    patch = f"--- /dev/null\n+++ b/check.py\n@@ -0,0 +1 @@\n+{check}\n"
    made = task_row(instance_id=f"t{number}", test_patch=patch, FAIL_TO_PASS=["c"])
    made["local_env"]["files"] = {"clue": f"code {number}\n"}
    return made
