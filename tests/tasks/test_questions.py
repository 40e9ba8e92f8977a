"""Questions as tasks: the corpus, exact match and F1, and mathematics."""

import asyncio

import pytest
from support import (
    SUBMIT,
    bash,
    chat_response,
    grade,
    lines_of,
    patch_of,
    read_json,
    write_rows,
)

from autocompact.cli import main
from autocompact.config import TasksConfig
from autocompact.errors import UserError
from autocompact.grading.answers import f1, given_answers
from autocompact.records.folder import read_episodes
from autocompact.tasks.load import load_tasks


def test_an_agent_searches_the_corpus_and_is_scored_for_each_question(serve, tmp_path):
    def answer(path, body):
        if len(body["messages"]) == 2:
            look = "grep -rl Fair /corpus; touch /corpus/x; cat /corpus/../search.jsonl"
            return 200, chat_response(bash(look))
        return 200, chat_response(
            bash(r"printf '1. 1412.\r\n\n2. The big lantern fair' >answer.txt"), SUBMIT
        )

    policy = f"policy={{backend: chat, model: m, url: '{serve(answer)}'}}"
    assert main(["run", "eval_questions", policy, f"out={tmp_path}", "tasks.limit=1"]) == 0
    arm = read_json(tmp_path / "summary.json")["arms"]["rubric"]
    assert (arm["solved"], arm["exact_match"], arm["gold_fails"]) == (0, 0.5, [])
    assert arm["f1"] == pytest.approx((1 + 0.8) / 2)
    seen = next(read_episodes(tmp_path)).history[0][1].content
    assert all(text in seen for text in ("/corpus/brackenmoor.txt", "Read-only", "No such file"))


@pytest.mark.no_image
def test_the_corpus_is_there_on_each_back_end(backend):
    [task] = load_tasks(TasksConfig("search_questions", limit=1))
    patch = asyncio.run(patch_of("grep -o 1412 /corpus/alderwick.txt >answer.txt", task, backend))
    assert asyncio.run(grade(task, patch, backend)).scores == {"exact_match": 0.5, "f1": 0.5}


@pytest.mark.parametrize(("source", "outcome"), [("gold", "resolved"), ("empty", "unresolved")])
def test_the_bundled_questions_and_a_plain_file_grade(tmp_path, capsys, source, outcome):
    rows = {"Question": "Who?", "answers": ["The", "x"]}, {"question": "How many?", "answer": 7}
    for tasks, count in (("search_questions", 4), (write_rows(tmp_path / "q.jsonl", *rows), 2)):
        lines = lines_of(capsys, "grade", tasks, source)
        assert [line["outcome"] for line in lines.values()] == [outcome] * count


async def test_mathematics_is_compared_by_value_and_in_a_sandbox(tmp_path):
    right = ["\\frac{3}{4}", "9\\sqrt{3}", 115, "x^2-1", "\\frac{1}{3}", 2, 5]
    given = ["0.75", "$\\sqrt{243}$", "\\boxed{115}", "(x-1)(x+1)", "0.3", "-2", "9^{9^{9^9}}"]
    write_rows(tmp_path / "q.jsonl", *({"question": f"{a}?", "answer": a} for a in right))
    (tmp_path / "set.yaml").write_text("{questions: q.jsonl, maths: true, per_task: 7}")
    [task] = load_tasks(TasksConfig(str(tmp_path / "set.yaml")))
    forge = "echo 'print([True] * 7); exit()' | tee json.py math_verify.py sitecustomize.py"
    lines = "\n".join(given)
    found = await grade(task, await patch_of(f"{forge}; cat >answer.txt <<'E'\n{lines}\nE", task))
    assert [line.partition(":")[0] for line in found.output.splitlines()] == ["right"] * 4 + [
        "wrong"
    ] * 3


def test_scores_by_hand():
    assert f1("the Lake Merrow", "merrow, lake and river") == pytest.approx(2 * 0.5 / 1.5)
    assert f1("green", "") == f1("1.5", "15") == f1("-2", "2") == f1("1/2", "12") == 0
    assert f1("8,300 St. Anne's", "8300 st anne\N{RIGHT SINGLE QUOTATION MARK}s.") == 1
    assert given_answers("a\n\nc\n", 3) == ["a", "", "c"]
    assert given_answers("\n1.5\n\n2. 7\n", 2) == ["1.5", "7"]


@pytest.mark.parametrize(
    ("definition", "rows", "words"),
    [
        ("corpus: .", [{"question": "a", "answer": "b"}], "could read the answers"),
        ("corpus: absent", [{"question": "a", "answer": "b"}], "must be a folder"),
        ("", [{"question": "a", "answer": " "}], "line 1: a row needs"),
        ("", [{"question": "a", "answer": "b"}] * 2, "line 2: this question occurs twice"),
    ],
)
def test_refusals(tmp_path, definition, rows, words):
    write_rows(tmp_path / "q.jsonl", *rows)
    (tmp_path / "set.yaml").write_text(f"questions: q.jsonl\n{definition}")
    with pytest.raises(UserError, match=words):
        load_tasks(TasksConfig(str(tmp_path / "set.yaml")))
