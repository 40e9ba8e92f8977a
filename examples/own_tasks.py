r"""A task source and a grader: small programs to write, which are graded by what they print.

    autocompact run evaluate policy.model=MODEL tasks.source=examples/own_tasks.py:tasks \
        grader=examples/own_tasks.py:OutputGrader

Training first validates each task: its gold patch must be resolved, and the empty patch must not.
"""

import difflib
from collections.abc import Iterator

from autocompact import Grade, InlineFiles, Submission, Task

STUB = "numbers = [int(word) for word in input().split()]\n"
INPUTS = ["3 1 2", "7", "-4 -4 10 0"]
# For each task: what to print, an expression that gives it, and the output for each of INPUTS.
PROBLEMS = {
    "total": ("their sum", "sum(numbers)", ["6", "7", "2"]),
    "spread": ("the largest less the smallest", "max(numbers) - min(numbers)", ["2", "0", "14"]),
    "distinct": ("how many different ones there are", "len(set(numbers))", ["3", "1", "3"]),
}


def tasks() -> Iterator[Task]:
    """Yield the tasks, which must be the same at each call."""
    for name, (wanted, expression, _) in PROBLEMS.items():
        solved = [STUB, f"print({expression})\n"]
        yield Task(
            id=name,
            statement=f"main.py reads a line of integers. Make it print {wanted}.",
            repository=InlineFiles({"main.py": STUB}),  # Or an `Image`, or a git `Checkout`.
            gold_patch="".join(difflib.unified_diff([STUB], solved, "a/main.py", "b/main.py")),
        )


class OutputGrader:
    """Runs the program on each input, and compares its output with the expected one."""

    async def grade(self, submission: Submission) -> Grade:
        """Return the grade. `resolved` is the 0/1 reward, and `score` is partial credit."""
        *_, outputs = PROBLEMS[submission.task.id]
        failed = []
        # This is a fresh sandbox with the agent's patch applied. The expected outputs stay outside
        # it, so the program cannot read them.
        async with submission.open() as sandbox:
            for line, expected in zip(INPUTS, outputs, strict=True):
                command, stdin = "python main.py 2>/dev/null", f"{line}\n".encode()
                result = await sandbox.run(command, timeout=10, limit=4096, stdin=stdin)
                if result.exit_code or result.text.strip() != expected:
                    failed.append(line)
        reason = f"The output is wrong for the input {failed[0]}." if failed else ""
        return Grade(resolved=not failed, reason=reason, score=1 - len(failed) / len(INPUTS))
