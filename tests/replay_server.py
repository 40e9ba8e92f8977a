"""Recorded runs behind a chat API and vLLM's completions route, counted in Qwen's real tokens."""

import json
import re
from collections import Counter

from real_tasks import recorded_runs, replies
from support import COMPACT, SUBMIT, Script, chat_response

from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.episode import ToolCall
from testkit.tasks import local_task

# About 300 tokens, where the recipes allow 2,048.
SUMMARY = f"{SUMMARY_HEADING}\n" + "I have read setup.py, and ruled it out. " * 25 + "Next: test."


class Replay:
    """Plays a task's recorded replies in order, whatever the context holds, and then starts again.

    With `compact_every`, it calls compact() after so many of them where that tool is offered.
    """

    def __init__(self, qwen, names, compact_every=None):
        self.qwen, self.compact_every, self.sizes = qwen, compact_every, []
        runs = recorded_runs()
        self.scripts = {
            local_task(name).statement.strip()[:80].encode("ascii", "ignore").decode(): [
                *replies(runs[name])
            ]
            for name in names
        }
        self.places, self.compacted, self.probes = Counter(), {}, 0

    def __call__(self, path, body):
        if path.endswith("/chat/completions"):
            size, text = self._render(body)
            self.sizes.append((size, body["max_completion_tokens"]))
        else:
            size, text = len(body["prompt"]), self.qwen.decode(body["prompt"])
            self.sizes.append((size, body["max_tokens"]))
        reply = self.reply(text.encode("ascii", "ignore").decode())
        ids = Script(self.qwen, []).ids(reply)
        if "prompt" in body:
            ids = ids[: body["max_tokens"]]
            logprobs = {"token_logprobs": [0.0] * len(ids)}
            return 200, {"choices": [{"token_ids": ids, "logprobs": logprobs}]}
        calls = [reply] if isinstance(reply, ToolCall) else reply
        response = chat_response(content=reply) if isinstance(reply, str) else chat_response(*calls)
        return 200, response | {"usage": {"prompt_tokens": size, "completion_tokens": len(ids)}}

    def reply(self, text):
        if "about to be replaced by a summary" in text[-500:] or "You compress" in text[:100]:
            return SUMMARY
        if "verdict: COMPRESS or CONTINUE" in text[-100:]:
            return self._verdict(text)
        [task] = (start for start in self.scripts if start in text)
        if text.count("<|im_start|>assistant") == 1 and SUMMARY_HEADING not in text:
            self.places[task] = self.compacted[task] = 0
        place, script = self.places[task], self.scripts[task]
        due = self.compact_every and place - self.compacted[task] >= self.compact_every
        if due and "<name>compact</name>" in text:
            self.compacted[task] = place
            return COMPACT
        self.places[task] += 1
        return script[place] if place < len(script) else SUBMIT

    def _verdict(self, text):
        """COMPRESS at every other probe, with the latest command as evidence."""
        self.probes += 1
        commands = re.findall(r"<parameter=command>\n(.{8,40})", text)
        if self.probes % 2 or not commands:
            return "verdict: CONTINUE"
        answers = {"phase_over": "yes", "summarizable": "yes", "progress": "yes", "stuck": "no"}
        lines = [f'{name}: {answer} | "{commands[-1]}"' for name, answer in answers.items()]
        return "\n".join([*lines, "verdict: COMPRESS"])

    def _render(self, body):
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        text = self.qwen.tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), add_generation_prompt=True, tokenize=False
        )
        return len(self.qwen.tokenizer.encode(text)), text
