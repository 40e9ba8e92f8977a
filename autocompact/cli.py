"""The command line. A command imports what it needs itself, so that `--help` is quick."""

import argparse
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import autocompact
from autocompact.errors import Interrupted, UserError
from autocompact.utils import stopping

if TYPE_CHECKING:
    from autocompact.config import Config

log = logging.getLogger("autocompact")


def run(arguments: argparse.Namespace) -> None:
    """Run or resume a recipe, or with `--dry-run` print its settings and its plan."""
    if arguments.dry_run:
        from autocompact.jobs.plan import dry_run
        from autocompact.jobs.run import load_checked

        print(dry_run(load_checked(arguments.recipe, arguments.overrides, dry_run=True)[1]), end="")
        return
    finished = autocompact.run(arguments.recipe, *arguments.overrides)
    print(*filter(None, [finished.describe(), f"Report: {finished.path}/report.html"]), sep="\n")


def doctor(arguments: argparse.Namespace) -> None:
    """Check that every node can run a recipe, and print each finding."""
    from autocompact.jobs.doctor import examine
    from autocompact.jobs.plan import plan_recipe
    from autocompact.jobs.run import load_checked

    _, jobs = load_checked(arguments.recipe, arguments.overrides)
    if len(jobs) > 1:
        raise UserError("the doctor takes a recipe without stages")
    for line in plan_recipe(jobs):
        print(line)
    failed = []
    for found in examine(jobs[0].config):
        print(f"{'ok  ' if found.passed else 'FAIL'} {found.place}: {found.check}: {found.detail}")
        failed += [] if found.passed else [f"{found.check} on {found.place}"]
    if failed:
        raise UserError(f"these checks failed: {', '.join(failed)}")


def submit(arguments: argparse.Namespace) -> None:
    """Submit a recipe to Ray, with the files of the current folder."""
    from autocompact.jobs.checks import require
    from autocompact.jobs.recipe import load_recipe
    from autocompact.utils.files import find

    # The paths in it are the cluster's, so only its keys can be checked here.
    load_recipe(find(arguments.recipe, "recipes", ".yaml"), arguments.overrides)
    require({"ray": "ray", "pathspec": "ray"})

    from autocompact.jobs.submit import submit

    job = submit(arguments.recipe, arguments.overrides, arguments.address)
    print(f"Submitted. To follow it: ray job logs --follow {job}")


def export(arguments: argparse.Namespace) -> None:
    """Turn a checkpoint into a model folder."""
    from autocompact.jobs.checks import require

    require({"torch": "train"})

    from autocompact.jobs.export import export_checkpoint

    checkpoint = export_checkpoint(arguments.checkpoint, arguments.output, arguments.model)
    print(f"{checkpoint} is in {arguments.output}")


def grade(arguments: argparse.Namespace) -> None:
    """Grade patches by their tasks' tests."""
    from autocompact.jobs.task_commands import run_grade

    run_grade(_settings(arguments), arguments.predictions, arguments.log)


def prepare(arguments: argparse.Namespace) -> None:
    """Pull or build the tasks' environments, or with `--dry-run` list their images."""
    from autocompact.jobs.task_commands import list_tasks, run_prepare

    (list_tasks if arguments.dry_run else run_prepare)(_settings(arguments))


def validate(arguments: argparse.Namespace) -> None:
    """Find the tasks whose reward can be trusted."""
    from autocompact.jobs.task_commands import run_validate

    run_validate(_settings(arguments), arguments.output, arguments.log)


def _settings(arguments: argparse.Namespace) -> Config:
    from autocompact.jobs.recipe import load_settings
    from autocompact.tasks.load import check_excluded

    config = load_settings(arguments.tasks, arguments.overrides)
    check_excluded([config.tasks])
    return config


def report(arguments: argparse.Namespace) -> None:
    """Write one report for the runs, with its exports, and print their paths."""
    from autocompact.report.exports import export_report
    from autocompact.report.html import Report

    path = arguments.output or arguments.runs[0] / "report.html"
    if path.suffix.lower() not in (".html", ".htm") or (
        arguments.output and not path.parent.is_dir()
    ):
        raise UserError(f"--output must be an .html file in a folder that exists, not {path}")
    if path.exists() and b": autocompact</title>" not in path.read_bytes()[:4096]:
        raise UserError(f"{path} is not a report, and would be overwritten")
    made = Report(arguments.runs, path, arguments.difficulty_from)
    made.write()
    print(path, *export_report(made), sep="\n")


def show(arguments: argparse.Namespace) -> None:
    """List a run's episodes, or print one episode's transcript."""
    from autocompact.records.folder import find_episode
    from autocompact.report.results import read_results
    from autocompact.report.terminal import arms_summary, episode_list, transcript

    if arguments.episode is None:
        results = read_results(arguments.run)
        print(episode_list(results), arms_summary(results.arms), sep="\n\n")
    else:
        print(transcript(find_episode(arguments.run, arguments.episode)))


def replay(arguments: argparse.Namespace) -> None:
    """Continue an episode from one of its turns, and print the new turns."""
    from autocompact.jobs.replay import replay
    from autocompact.report.terminal import transcript

    fork = arguments.episode, arguments.turn, arguments.compact
    out, episodes = replay(arguments.run, *fork, arguments.overrides)
    print(transcript(episodes[0], first_turn=arguments.turn), end="\n\n")
    for episode in episodes:
        print(f"{episode.outcome}: autocompact show {out} {episode.start.id}")


def payback(arguments: argparse.Namespace) -> None:
    """Print after how many further calls a compaction has paid for itself."""
    from autocompact.jobs.payback import payback_table
    from autocompact.report.terminal import table

    lengths = arguments.length, arguments.summary, arguments.kept, arguments.verdict
    print(table(payback_table(arguments.overrides, *lengths)))


def _parser() -> argparse.ArgumentParser:
    description = "Teach coding agents to manage their own context."
    parser = argparse.ArgumentParser(prog="autocompact", description=description)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for handler, purpose in (
        (run, "run a recipe, or resume it"),
        (doctor, "check that every node can run a recipe"),
        (submit, "run a recipe on Ray, with the files of this folder"),
    ):
        command = commands.add_parser(handler.__name__, help=purpose)
        command.add_argument("recipe", help="a YAML file, or a bundled name such as quickstart")
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        if handler is run:
            command.add_argument("--dry-run", action="store_true", help="print settings and plan")
        if handler is submit:
            command.add_argument("--address", help="of Ray's job server; default: RAY_ADDRESS")
        command.set_defaults(handler=handler)

    command = commands.add_parser("export", help="turn a checkpoint into a model folder")
    command.add_argument(
        "checkpoint", type=Path, help="RUN/checkpoints/STEP, or RUN for its newest"
    )
    command.add_argument("output", type=Path)
    command.add_argument("--model", help="the run's starting model, if it has moved")
    command.set_defaults(handler=export)

    for handler, purpose in (
        (prepare, "pull or build the tasks' images and environments"),
        (validate, "find the tasks whose reward can be trusted"),
        (grade, "grade patches by their tasks' tests"),
    ):
        command = commands.add_parser(handler.__name__, help=purpose)
        command.add_argument("tasks", help="a name in envs/, a hub id, or a file")
        if handler is grade:
            command.add_argument("predictions", help="a SWE-bench predictions file, gold or empty")
        if handler is prepare:
            command.add_argument("--dry-run", action="store_true", help="list images and commands")
        else:
            command.add_argument("--log", action="store_true", help="print the tests' output too")
        if handler is validate:
            command.add_argument("--output", type=Path, help="a YAML task set of the kept tasks")
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        command.set_defaults(handler=handler)

    command = commands.add_parser("report", help="write one report for the runs, and its exports")
    command.add_argument("runs", nargs="+", type=Path, metavar="run")
    command.add_argument("--output", type=Path, help="default: report.html in the first run")
    command.add_argument(
        "--difficulty-from", type=Path, metavar="RUN", help="bin tasks by this other run's results"
    )
    command.set_defaults(handler=report)

    command = commands.add_parser("show", help="list a run's episodes, or print one")
    command.add_argument("run", type=Path)
    command.add_argument("episode", nargs="?")
    command.set_defaults(handler=show)

    command = commands.add_parser("replay", help="continue an episode from one of its turns")
    command.add_argument("run", type=Path)
    command.add_argument("episode")
    purpose = "the first turn to take anew, as `show` numbers them"
    command.add_argument("--from", dest="turn", type=int, required=True, help=purpose)
    command.add_argument("--compact", action="store_true", help="compact at that turn")
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    command.set_defaults(handler=replay)

    command = commands.add_parser("payback", help="further calls after which a compaction has paid")
    command.add_argument("overrides", nargs="*", default=[], metavar="prices.key=value")
    for name, default, purpose in (
        ("length", None, "in the context"),
        ("summary", None, "in the summary"),
        ("kept", 0, "that stay beside the summary (default: 0)"),
        ("verdict", 60, "in a probe's reply; 0 if there is no probe (default: 60)"),
    ):
        command.add_argument(f"--{name}", type=int, default=default, help=f"tokens {purpose}")
    command.set_defaults(handler=payback)
    return parser


def main(words: list[str] | None = None) -> int:
    """Run the command that `words` or else `sys.argv` gives, and return the exit status."""
    words = sys.argv[1:] if words is None else words
    # argparse ends the overrides at an option that stands among them.
    arguments, rest = (parser := _parser()).parse_known_args(words)
    if rest and (not hasattr(arguments, "overrides") or any(w.startswith("-") for w in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_MININTERVAL", "10")
    try:
        with stopping.handling_signals():
            stopping.blocking(lambda: arguments.handler(arguments))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"autocompact: {' '.join(str(error).split())}", file=sys.stderr)
        return os.EX_TEMPFAIL if isinstance(error, Interrupted) else 2
    except KeyboardInterrupt:
        print("autocompact: interrupted; the same command resumes", file=sys.stderr)
        return stopping.exit_code()
    return 0
