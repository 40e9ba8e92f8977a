"""Grades a patch: runs the task's hidden tests on it, and turns their results into a `Grade`.

A test's result reaches `Grade.resolved`, the 0/1 reward, through these files. Read them in order:

1. `grader`: `Grading.grade` is the entry point. It picks the task's grader and caches the grade.
2. `hidden_tests`: `HiddenTests` drops the patch's changes to tests, and runs the tests on the rest.
3. `trial`: `run_tests` runs the tests once in a sandbox, and collects their results.
4. `verdict`: `judge_run` lists the required tests that did not pass, in `RunVerdict.failed`.
5. `reasons`: `as_grade` sets `resolved` if the tests ended, that list is empty, and there is no
   sign of a forgery.

A forgery is a patch that makes the tests seem to pass without fixing the code. There are three
defences against it:

- `protected` finds the changes to tests and their settings, which are dropped from the patch.
- `witness` records each result inside the test runner, so that printing "PASSED" gains nothing.
- `controls` adds tests that must fail, and `wrong_tests` writes their source.

`Grade.official` is a second verdict, by SWE-bench's own rules on the whole patch. Evaluations
report it as the solve rate, and training does not use it.

`base` has the protocol for a grader of your own, `answers` grades tasks that are questions, and
`keep_version` repairs a side effect of reinstalling a project offline.
"""
