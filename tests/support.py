"""Helpers that several test files share. Only a model's replies are ever scripted."""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec
import psutil

from autocompact.cli import main
from autocompact.config import Config
from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Message, ToolCall
from autocompact.grading import hidden_tests
from autocompact.grading.grader import Grading
from autocompact.jobs.sections import mode_of, own_sections
from autocompact.models.tokens import Generation, TokenPolicy
from autocompact.records.folder import read_episodes
from autocompact.rl.rewards import load_shaping, reward_of
from autocompact.rl.samples import load_loss, make_batch, score
from autocompact.rollout.runner import Attempt, Runner
from autocompact.tools import built_in

# Tests import these from here too.
from testkit import ROOT as ROOT, needs as needs, shared as shared
from testkit.chat_api import chat_response as chat_response
from testkit.tasks import TASK, task_row as task_row

AUTOCOMPACT = str(Path(sys.executable).with_name("autocompact"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRACTICE = [
    "policy.model=practice_base",
    "prompts=practice",
    "tasks.source=practice_train",
    "context={window: 176, keep_turns: 0, reply_tokens: 16, summary_tokens: 12}",
    "limits.steps=10",
    "threads=1",
]
RULE_JUDGE = ["judge.rules=autocompact.practice.judge:RuleJudge", "judge.continuation_turns=1"]

FIX = ToolCall("edit", {"path": "calc.py", "old": "a - b", "new": "a + b"})
COMPACT, SUBMIT = ToolCall("compact"), ToolCall("submit")
SUMMARY = f"{SUMMARY_HEADING}\nThe fault is in calc.py."


def bash(command):
    return ToolCall("bash", {"command": command})


def make_config(out, **settings):
    return msgspec.convert({"out": str(out), "retries": 0, **settings}, Config)


def sandboxes(settings=None, **limits):
    settings = dict(settings or {})
    settings["sandbox"] = settings.get("sandbox", {}) | limits
    return Sandboxes(make_config("", **settings))


async def patch_of(command, task=TASK, settings=None):
    async with sandboxes(settings).open(task) as workspace:
        assert "[exit code" not in (said := await built_in.bash(workspace.sandbox, 60, command)), (
            said
        )
        return await workspace.patch()


async def grade(task, patch, settings=None, seconds=120):
    config = own_sections(make_config("", limits={"test_seconds": seconds}, **settings or {}))
    return await Grading(config, Sandboxes(config), mode=mode_of(config)).grade(task, patch)


def overrides(settings):
    return [f"{section}={json.dumps(keys)}" for section, keys in settings.items()]


def lines_of(capsys, *words, status=0):
    """What a command prints, by task."""
    assert main([*map(str, words)]) == status
    printed = map(json.loads, capsys.readouterr().out.splitlines())
    return {line.pop("instance_id"): line for line in printed}


def running(*words):
    """The processes on this machine with just that command line."""
    wanted, found = "".join(f"{word}\0" for word in words).encode(), []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] if path.read_bytes() == wanted else []
    return found


def titled(title):
    """The processes whose title starts so. Only for use in the tests' own PID namespace."""
    assert os.environ.get("AUTOCOMPACT_ISOLATED")
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if "".join(p.info["cmdline"] or ()).startswith(title)]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def the_arm(folder):
    return read_json(folder / "run/summary.json")["arms"]["default"]


def the_episode(folder):
    [episode] = read_episodes(folder / "run")
    return episode


class Script:
    """A sampler. A reply is text, a call, a tuple of calls, ids, a Generation or an exception.

    `replies` is a list, or a function of the request.
    """

    def __init__(self, chat, replies):
        self.chat, self.requests, self.pieces = chat, [], []
        self.next = replies if callable(replies) else lambda _, queue=list(replies): queue.pop(0)

    def ids(self, reply):
        if isinstance(reply, list):
            return reply
        if isinstance(reply, str):
            return [*self.chat.tokenizer.encode(reply, add_special_tokens=False), self.chat.end_id]
        calls = reply if isinstance(reply, tuple) else (reply,)
        return self.chat.reply(Message("assistant", "policy", "", calls))

    async def sample(self, request):
        self.requests.append(replace(request, prompt=[*request.prompt]))
        reply = self.next(request)
        if isinstance(reply, BaseException):
            raise reply
        if not isinstance(reply, Generation):
            ids = self.ids(reply)[: request.max_tokens]
            reply = Generation(ids, [-len(self.requests) / 16] * len(ids))
        self.pieces.append(reply)
        return reply

    async def close(self):
        pass


async def play(out, chat, replies, task=TASK, reviewer=None, member=0, **settings):
    """One episode through the real runner, loop, sandbox and grader."""
    config, script = make_config(out, **settings), Script(chat, replies)
    runner = Runner(config, TokenPolicy(chat, script, config.policy), reviewer)
    return await runner.run(Attempt("arm", task.id, task, member, 0)), script


def asks_for_summary(chat, request):
    return "about to be replaced by a summary" in chat.decode(request.prompt[-100:])


def tool_results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


@contextmanager
def serving(answer, keys=None):
    """The URL of a loopback server made from `answer(path, body) -> (status, body[, headers])`."""
    keys = [] if keys is None else keys

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            keys.append((self.path, self.headers["Authorization"]))
            status, response, *headers = answer(self.path, request)
            content = json.dumps(response).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            for name, value in (headers[0] if headers else {"Retry-After-Ms": "1"}).items():
                self.send_header(name, value)
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_model(moe=False, vocabulary=32, seed=0, head_size=8):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": vocabulary}
    shape |= {"initializer_range": 0.2, "attention_dropout": 0.3}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = Qwen3MoeConfig(**shape, **experts, head_dim=head_size) if moe else LlamaConfig(**shape)
    return AutoModelForCausalLM.from_config(config)


def model_of(kind, **more):
    """A tiny model of one of transformers' architectures."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32}
    shape |= {"sliding_window": None, "initializer_range": 0.2, "pad_token_id": None}
    if kind in ("mixtral", "gpt_oss", "deepseek_v3") or "moe" in kind:
        shape |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    if kind == "deepseek_v3" or "moe" in kind:
        shape |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    if kind == "deepseek_v3" or kind.startswith(("glm4_moe", "glm_moe")):
        shape |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    if kind in ("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa"):  # Latent attention.
        del shape["head_dim"]
        shape |= {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
        shape |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    if kind == "glm_moe_dsa":
        shape |= {"index_topk": 64, "index_head_dim": 8, "index_n_heads": 2}
    if kind == "gpt_oss":
        shape |= {"sliding_window": 4}
    if kind == "qwen3_5_text":
        shape |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        shape |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | more))


def logprobs_of(model, prompt, reply, temperature):
    """The reply's log-probabilities, from one plain forward pass of a transformers model."""
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def count_test_runs(monkeypatch):
    """Return a list that gets an item each time that a grader runs a task's tests."""
    runs, real = [], hidden_tests.run_tests
    monkeypatch.setattr(hidden_tests, "run_tests", lambda *given: runs.append(1) or real(*given))
    return runs


def weigh(groups, version=0, config=None):
    """The samples and the token count of the batch that GRPO makes of these groups."""
    config = config or Config()
    settings, shaping = config.grpo, load_shaping(config.grpo, config)
    rewards = [[reward_of(episode, shaping) for episode in group] for group in groups]
    scored = [each for pair in zip(groups, rewards, strict=True) for each in score(*pair, settings)]
    batch = make_batch(scored, version, settings, load_loss(settings), 1.0)
    return batch.samples, batch.tokens


def token_weights(sample):
    """What each token's log-probability is multiplied by in the loss."""
    return [sample.advantage * sample.weight * bit for bit in sample.loss_mask]
