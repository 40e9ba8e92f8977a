"""Runs each file in examples/ through the public API, with real sandboxes."""

import ast
import json
import re
import runpy
import shlex
from collections import defaultdict

import nbformat
import pytest
from nbclient import NotebookClient
from support import (
    COMPACT,
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    SUMMARY,
    TASK,
    bash,
    chat_response,
    read_lines,
    tool_results,
    write_rows,
)

import autocompact
from autocompact import ToolCall
from autocompact.cli import main
from autocompact.practice.tasks import practice_task

EXAMPLES = ROOT / "examples"
SCRIPTS = sorted(EXAMPLES.glob("*.py"))
RECALL = "agent.tools=[examples/recall.py:Recall]"
SEARCH = "agent.tools=[examples/corpus_search.py:Search]"
SPANS = "context.strategy=examples/span_compaction.py:SpanCompaction"
CHECKING = "agent.loop=examples/own_agent.py:CheckingAgent"
OWN_TASKS = [
    "tasks.source=examples/own_tasks.py:tasks",
    "grader=examples/own_tasks.py:OutputGrader",
]


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    """The examples are named as in their docstrings, from the repository's root."""
    monkeypatch.chdir(ROOT)


@pytest.fixture
def scripted(serve):
    """Gives the overrides for a chat API that makes these replies, and then submits.

    A reply is a text, a call, a tuple of calls, or an HTTP status.
    """

    def overrides(replies):
        waiting = list(replies)

        def answer(path, body):
            reply = waiting.pop(0) if waiting else SUBMIT
            if isinstance(reply, int):
                return reply, {"error": {"message": "The server refuses."}}
            if isinstance(reply, str):
                return 200, chat_response(content=reply)
            return 200, chat_response(*reply if isinstance(reply, tuple) else [reply])

        return ["policy.backend=chat", "policy.model=m", f"policy.url={serve(answer)}"]

    return overrides


@pytest.fixture
def play(scripted):
    """Rolls out one task with scripted replies, and gives the graded episode."""

    def roll_out(replies, *overrides, task=TASK):
        [episode] = autocompact.roll_out("evaluate", task, *overrides, *scripted(replies))
        assert episode.grade, episode.failures
        return episode

    return roll_out


def load(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def results_by_step(episode):
    return [[message.content for message in turn[1:]] for turn in episode.history]


# What holds for every example.


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_an_example_is_short_and_imports_only_public_names(path):
    assert len(path.read_text().splitlines()) <= 85
    assert private_names(ast.parse(path.read_text())) == []


def private_names(tree):
    """The names of our package that the code uses, and that are not public."""
    used = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                used += [alias.name for alias in node.names]
            case ast.ImportFrom():
                used += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute(value=ast.Name(id="autocompact")):
                used.append(f"autocompact.{node.attr}")
    public = {f"autocompact.{name}" for name in autocompact.__all__}
    return [name for name in used if name.startswith("autocompact.") and name not in public]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_the_command_in_an_example_s_docstring_is_accepted(path, tmp_path):
    docstring = ast.get_docstring(ast.parse(path.read_text())).replace("\\\n", "")
    [command] = re.findall(r"^ *autocompact (run .*)", docstring, re.MULTILINE)
    assert f"examples/{path.name}:" in command
    command = command.replace("MODEL", "practice_base").replace("TASKS", "practice_train")
    assert main([*shlex.split(command), f"out={tmp_path}/run", "--dry-run"]) == 0


def test_the_readme_lists_every_example():
    listed = re.findall(r"^\| \[(\S+)\]\(\1\)", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in (*SCRIPTS, *EXAMPLES.glob("*.ipynb")))


# recall.py


def recall(text):
    return ToolCall("recall", {"text": text})


def test_recall_finds_only_what_compaction_dropped(play):
    replies = [bash("cat calc.py"), recall("a - b"), COMPACT, SUMMARY, recall("A - B")]
    replies += [COMPACT, SUMMARY, recall("a - b"), recall("cat calc"), recall(".*"), recall(" ")]
    episode = play(replies, RECALL, "context.keep_turns=0")
    nothing, line = ["Nothing that was removed contains this text."], ["step 1:     return a - b"]
    assert results_by_step(episode)[1:-1] == [
        nothing,  # The line is still in the context.
        line,
        line,  # The earlier searches are dropped too, and are not found.
        ["step 1: cat calc.py"],
        nothing,
        ["Error: `text` is empty."],
    ]


def test_recall_finds_masked_results_and_bounds_its_answer(play):
    replies = [bash("seq -f row%g 30; printf '%0900d needle %0900d' 0 0"), bash("true")]
    replies += [bash("true"), (recall("row"), recall("needle 0"))]
    episode = play(replies, RECALL, "context={strategy: mask_observations, keep_turns: 1}")
    rows, needle = results_by_step(episode)[3]
    assert rows.splitlines()[19:] == ["step 1: row20", "[10 more: try a longer text]"]
    assert needle == f"step 1: {'0' * 149} needle {'0' * 151}"


# corpus_search.py


def search(query, **more):
    return ToolCall("search", {"query": query, **more})


def test_search_leads_to_the_answers_of_a_task_with_two_questions(scripted, tmp_path):
    replies = [search("harbour ships the slate quarried at Dunmarrow", count=1)]
    replies += [search("Alderwick chartered"), search("the fair of Brackenmoor")]
    replies += [bash("printf '1412\\nLantern Fair\\n' >answer.txt")]
    settings = ["tasks.limit=1", "repeats=1", f"out={tmp_path}", *scripted(replies)]
    [episode] = autocompact.run("eval_questions", SEARCH, *settings).episodes("none")
    harbour, charter, fair = (result.splitlines() for result in tool_results(episode)[:3])
    assert len(harbour) == 1 and harbour[0].startswith("/corpus/alderwick.txt:2: Its harbour")
    assert len(charter) == 5 and "1412" in charter[0]
    assert "Lantern Fair" in fair[0]
    assert episode.reward == 1


def test_a_query_stays_text(scripted, tmp_path):
    queries = ["$(touch a) `touch b`; touch c", "' \" \\ --help\n*", "café\0", "xyzzy " * 2000, ""]
    replies = [bash("echo 'raise SystemExit(3)' >heapq.py"), *map(search, queries)]
    replies += [search("KELP's", count=0), search("KELP", count=20), bash("ls")]
    settings = ["tasks={source: search_questions, limit: 1}", f"out={tmp_path}"]
    [episode] = autocompact.run("evaluate", SEARCH, *settings, *scripted(replies)).episodes()
    _, words, *others, refused, kelp, listing, _ = tool_results(episode)
    assert all(line.startswith("/corpus/") for line in words.splitlines())  # They contain "a".
    assert others == ["No passage has any of these words."] * 4
    assert refused.startswith("Error: `count`")
    assert len(kelp.splitlines()) == 2
    assert listing.split() == ["heapq.py"]


# span_compaction.py


def compress(first, last, note="note"):
    return ToolCall("compress", {"first": first, "last": last, "note": note})


def echoes(count):
    return [bash(f"printf out{step}") for step in range(1, count + 1)]


def seen(episode):
    """The results and notes that the model saw at its last call."""
    context = episode.resolve(episode.exchanges[-1].call.context)
    return [message.content for message in context[2:] if message.role != "assistant"]


def test_a_span_is_replaced_in_its_place(play):
    episode = play([*echoes(4), compress(2, 3), FIX], SPANS)
    assert seen(episode) == [
        "out1\n[step 1]",
        "[steps 2-3]\nnote",
        "out4\n[step 4]",
        "Edited.\n[step 6]",
    ]
    [rewrite] = episode.rewrites
    [note] = set(rewrite.after) - set(rewrite.before)
    assert (note.role, note.author, rewrite.compaction.trigger) == ("user", "compressor", "model")
    assert episode.reward == 1


def test_a_forced_summary_outlasts_a_span_around_it(play):
    large = bash("seq 3000")
    settings = "context={force_at: 4000, keep_turns: 1, observation_tokens: 8000}"
    episode = play([*echoes(2), large, SUMMARY, bash("true"), compress(1, 4)], SPANS, settings)
    assert [each.trigger for each in episode.compactions] == ["forced", "model"]
    summary, note = seen(episode)
    assert SUMMARY in summary and note == "[steps 1-4]\nnote"


def test_bad_spans_are_answered_and_change_nothing(play):
    bad = compress(0, 1), compress(2, 1), compress(1, 4), compress(-2, -1), compress(1, 10**30)
    episode = play([compress(1, 1), *echoes(2), bad, compress("one", 2)], SPANS)
    first, _, _, ranges, [mistyped], _ = results_by_step(episode)
    assert first == ["Error: this needs 1 <= first <= last <= 0.\n[step 1]"]
    assert len(ranges) == 5 and all("first <= last <= 3." in result for result in ranges)
    assert mistyped.startswith("Error: `first` must be of type integer")
    assert not episode.compacted


def test_a_span_takes_in_an_earlier_note_whole_or_not_at_all(play):
    refused = compress(1, 2), compress(3, 4), compress(2, 2), compress(5, 5)
    replies = [*echoes(4), compress(2, 3, "inner"), refused, compress(1, 1, "[steps 1-9]\nfirst")]
    episode = play([*replies, compress(2, 6, "outer")], SPANS)
    *overlaps, gone = results_by_step(episode)[5]
    assert overlaps == ["Error: steps 2-3 are one note. Include all of them, or none."] * 3
    assert gone.startswith("Error: none of steps 5-5")  # That step only called `compress`.
    assert seen(episode) == ["[steps 1-1]\n[steps 1-9]\nfirst", "[steps 2-6]\nouter"]


def test_several_calls_in_one_reply_act_in_their_order(play):
    calls = compress(3, 4, "b"), compress(1, 2, "a")
    assert seen(play([*echoes(4), calls], SPANS)) == ["[steps 1-2]\na", "[steps 3-4]\nb"]

    episode = play([*echoes(3), (compress(1, 2), compress(2, 3), FIX)], SPANS)
    note, third, _, overlap, edited = seen(episode)
    assert (note, third, edited) == ("[steps 1-2]\nnote", "out3\n[step 3]", "Edited.\n[step 4]")
    assert overlap.startswith("Error: steps 1-2 are one note")
    assert episode.reward == 1


def test_spans_are_known_after_a_resume(scripted, tmp_path):
    policy = scripted([*echoes(3), compress(1, 2), 400, compress(2, 3), compress(1, 5, "all")])
    words = ["evaluate", TASK, SPANS, *policy, f"out={tmp_path}"]
    with pytest.raises(autocompact.UserError, match="HTTP 400"):
        autocompact.roll_out(*words)
    [episode] = autocompact.roll_out(*words)
    assert len(episode.failures) == 1
    assert results_by_step(episode)[4][0].startswith("Error: steps 1-2 are one note")
    assert seen(episode) == ["[steps 1-5]\nall"]


def demonstration(task, is_right):
    """Read the documents, compress them, and put the limit or a wrong value in the module."""
    files = task.repository.files
    documents = [path for path in files if path.endswith(".md")]
    [limit] = re.findall(r"The limit is (\d+)", files[documents[-1]])
    reads = [bash(f"cat {path}") for path in files]
    reads.insert(len(documents), compress(1, len(documents), f"The limit is {limit}."))
    fix = {"path": [*files][-1], "old": "None", "new": limit if is_right else "0"}
    return [*reads, ToolCall("edit", fix)]


def sft_rows(episode):
    """One row for each segment: up to the reply that rewrote the context, and up to the last."""
    for calls in (episode.rewrites[0].calls, len(episode.exchanges)):
        exchange = episode.exchanges[calls - 1]
        messages = [*episode.resolve(exchange.call.context), exchange.reply]
        yield {"messages": [m.as_chat() for m in messages], "tools": episode.start.tools}


@pytest.mark.system
def test_a_real_model_learns_to_compress_spans_and_trains_under_grpo(play, tmp_path):
    # The model need only learn these few tasks by heart. Half of its demonstrations fail, so that
    # a group has mixed rewards.
    tasks = [practice_task("train", number, filler_words=4) for number in range(2)]
    settings = [SPANS, "prompts=practice", "context={window: 768, reply_tokens: 160}", "threads=1"]
    shown = [play(demonstration(t, ok), *settings, task=t) for t in tasks for ok in (True, False)]
    assert [episode.reward for episode in shown] == [1, 0, 1, 0]
    data = write_rows(tmp_path / "shown.jsonl", *(row for e in shown for row in sft_rows(e)))
    settings += [{"tasks.source": tasks}, "learner.gradient_checkpointing=false", "limits.steps=12"]
    sft = {"data": data, "epochs": 100, "batch_size": 8, "learning_rate": 2e-3}
    job = {"job": "sft", "sft": sft, "policy.model": "practice_base", "out": tmp_path / "sft"}
    autocompact.run("evaluate", *settings, job, "learner.checkpoint_every=1000")

    grpo = {"steps": 3, "batch_size": 2, "group_size": 6, "max_staleness": 0, "learning_rate": 1e-5}
    job = {"job": "grpo", "grpo": grpo, "policy.model": tmp_path / "sft/model"}
    run = autocompact.run(
        "evaluate", *settings, job, "policy.temperature=0.6", f"out={tmp_path}/rl"
    )
    assert len(run.metrics) == 3
    assert all(update["grad_norm"] > 0 and update["gap"] < 1e-4 for update in run.metrics)

    episodes, samples = [*run.episodes()], defaultdict(list)
    for sample in run.samples():
        samples[sample.episode].append(sample)
    rewritten = [episode for episode in episodes if episode.compacted]
    assert len(episodes) == 36 and len(rewritten) >= 12
    for episode in rewritten:
        rewrite = episode.rewrites[0]
        reply = episode.exchanges[rewrite.calls - 1].reply
        assert reply.author == "policy" and reply.logprobs
        [note] = set(rewrite.after) - set(rewrite.before)
        assert note.content == "[steps {first}-{last}]\n{note}".format(**reply.calls[0].arguments)
        assert set(rewrite.before) - set(rewrite.after)
        # The call is the last thing that the first sample trains.
        first, *later = samples[episode.start.id]
        assert later and first.ids[-len(reply.ids) :] == reply.ids
    assert {e.reward for e in rewritten if samples[e.start.id][0].advantage} == {0, 1}

    for episode in episodes:
        replies = [exchange.reply for exchange in episode.exchanges]
        sampled = [pair for r in replies for pair in zip(r.ids, r.logprobs, strict=True)]
        assert sampled == [
            (token, logprob)
            for each in samples[episode.start.id]
            for token, logprob, bit in zip(each.ids, each.logprobs, each.loss_mask, strict=True)
            if bit
        ]
    in_masks = sum(sum(sample.loss_mask) for each in samples.values() for sample in each)
    assert in_masks == sum(update["tokens"] for update in run.metrics)


# length_penalty.py and clipped_loss.py


def test_the_length_penalty_is_bounded_and_spares_failures(play):
    penalty, episode = load("length_penalty.py", "LengthPenalty"), play([FIX])
    assert episode.output_tokens == 40
    assert penalty(0.5, tokens=80)(episode, 1.0) == 0.75
    assert penalty(0.5, tokens=10)(episode, 1.0) == 0.5
    assert penalty(0.5, tokens=80)(episode, 0.0) == 0


def test_the_clipped_loss_has_ppo_s_gradient_for_each_token():
    import torch

    cases = [(r, a) for r in (0.1, 0.79, 0.81, 1, 1.25, 1.29, 1.31, 5) for a in (-1.5, 0, 0.7)]
    ratios, advantages = torch.tensor(cases, dtype=torch.float64).T
    sampled = torch.linspace(-6, -2, len(cases), dtype=torch.float64)
    logprobs = (sampled + ratios.log()).requires_grad_()
    loss = load("clipped_loss.py", "ClippedLoss")(low=0.2, high=0.3)
    losses = loss(autocompact.Tokens(logprobs, sampled, advantages))
    losses.sum().backward()
    for (ratio, advantage), value, gradient in zip(cases, losses, logprobs.grad, strict=True):
        held = min(ratio, 1.3) if advantage > 0 else max(ratio, 0.8)
        assert value.item() == pytest.approx(-advantage * held)
        assert gradient.item() == pytest.approx(-advantage * ratio if held == ratio else 0)


@pytest.mark.system
def test_grpo_trains_with_the_length_penalty_and_the_clipped_loss(tmp_path):
    words = ["job=grpo", *PRACTICE, "tasks.limit=8", f"out={tmp_path}", "grpo.min_std=0.35"]
    words += ["grpo={steps: 2, batch_size: 4, group_size: 8, max_staleness: 0}"]
    words += ["grpo.reward=examples/length_penalty.py:LengthPenalty"]
    assert main(["run", "evaluate", *words, "grpo.loss=examples/clipped_loss.py:ClippedLoss"]) == 0
    run = autocompact.open_run(tmp_path)
    samples = [*run.samples()]
    for sample in samples:
        episode = run.episode(sample.episode)
        expected = episode.reward * (1 - 0.2 * episode.output_tokens / 32768)
        assert sample.reward == pytest.approx(expected, abs=1e-12)
    assert len(run.metrics) == 2
    assert any(0 < update["shaped_reward"] < update["reward"] for update in run.metrics)
    for update in run.metrics:
        assert (update["grad_norm"] > 0) == (update["reward"] > 0)
        # On-policy, each token's clipped loss is minus its advantage. The default loss is not.
        batch = [s for s in samples if int(re.search(r"\d+", s.episode)[0]) in update["groups"]]
        expected = -sum(s.advantage * sum(s.loss_mask) for s in batch) / update["tokens"]
        assert update["loss"] == pytest.approx(expected, abs=1e-4)


# own_agent.py


def test_the_agent_accepts_submit_only_once_the_check_passes(play):
    broken = ToolCall("edit", {"path": "calc.py", "old": "a - b", "new": "a +"})
    mended = ToolCall("edit", {"path": "calc.py", "old": "a +", "new": "a + b"})
    replies = ["No call.", (FIX, SUBMIT), broken, SUBMIT, (mended, bash("echo def >'a $b.py'"))]
    episode = play([*replies, SUBMIT, bash("rm a*.py")], CHECKING)
    [no_call], [*_, alone], _, [changed], _, [new], _, last = results_by_step(episode)
    assert no_call.startswith("Call a tool") and alone.startswith("Call submit() alone")
    assert changed.startswith("Not submitted") and '"calc.py", line 2' in changed
    assert new.startswith("Not submitted") and '"a $b.py", line 1' in new
    assert last == ["Submitted."]
    assert (episode.reason, episode.reward) == ("submitted", 1)


def test_the_agent_s_check_passes_over_a_deleted_file(play):
    assert play([bash("rm calc.py")], CHECKING).steps == 2


# own_judge.py


def test_the_judge_s_compaction_becomes_sft_data(scripted, tmp_path):
    def create(path):
        return ToolCall("edit", {"path": path, "old": "", "new": "x"})

    replies = [create("early"), *echoes(4), FIX, bash("echo discarded"), SUMMARY]
    replies += [*echoes(2), create("soon"), *echoes(2), create("last")]
    judge = "judge.rules=examples/own_judge.py:CompactAfterEdit"
    settings = {"tasks.source": [TASK], "tasks.validate": False, "out": tmp_path}
    [episode] = autocompact.run("collect", judge, settings, *scripted(replies)).episodes()
    corrected = [n for n, each in enumerate(episode.exchanges) if each.reply.author == "judge"]
    assert corrected == [6] and episode.compacted and episode.reward == 1
    rows = read_lines(tmp_path / "data/train.jsonl")
    [taught] = [m for m in rows[0]["messages"] if m["corrected"]]
    assert taught["loss"] and taught["tool_calls"][0]["function"]["name"] == "compact"
    assert "discarded" not in json.dumps(rows)


# own_tasks.py


def test_own_tasks_are_valid_and_graded_by_their_output(scripted, tmp_path):
    replies = [bash("echo 'print(sum(numbers))' >>main.py"), SUBMIT]
    replies += [bash("echo 'print(max(numbers) - 1)' >>main.py"), SUBMIT]
    settings = ["tasks.validate=true", "tasks.validation_repeats=1", "concurrency=1"]
    run = autocompact.run("evaluate", *OWN_TASKS, *settings, f"out={tmp_path}", *scripted(replies))
    grades = {episode.start.task: episode.grade for episode in run.episodes()}
    assert {name: (grade.resolved, grade.score) for name, grade in grades.items()} == {
        "total": (True, 1),
        "spread": (False, pytest.approx(1 / 3)),
        "distinct": (False, 0),
    }
    assert grades["spread"].reason == "The output is wrong for the input 7."


# plot_run.ipynb


def read_notebook():
    notebook = nbformat.read(EXAMPLES / "plot_run.ipynb", as_version=4)
    return notebook, [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_notebook_has_no_outputs_and_uses_only_public_names():
    notebook, cells = read_notebook()
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert private_names(ast.parse("\n".join(cell.source for cell in cells))) == []


@pytest.mark.system
def test_the_notebook_trains_plots_and_rolls_out_in_a_kernel(tmp_path, monkeypatch):
    def execute(skip_last=False):
        notebook, cells = read_notebook()
        notebook.cells = cells[:-1] if skip_last else cells
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
        outputs = [output for cell in cells for output in cell.outputs]
        plots = [output for output in outputs if "image/png" in output.get("data", ())]
        return len(plots), "".join(output.get("text", "") for output in cells[-1].outputs)

    monkeypatch.delenv("RUN", raising=False)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    plots, printed = execute()
    assert plots == 2
    assert len(set(re.findall(r"(\S+): reward [01]\.0, advantage", printed))) == 4
    [made] = tmp_path.glob("plot_run.*")
    assert len(autocompact.open_run(made).metrics) == 4

    monkeypatch.setenv("RUN", str(made))
    assert execute(skip_last=True)[0] == 2
    assert [*tmp_path.glob("plot_run.*")] == [made]
