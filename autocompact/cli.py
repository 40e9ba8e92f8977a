"""The command line. A command imports what it needs itself, so that `--help` is quick."""

import argparse
import hashlib
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from autocompact.errors import UserError

if TYPE_CHECKING:
    from autocompact.config import Config

log = logging.getLogger("autocompact")


def run(arguments: argparse.Namespace) -> None:
    import msgspec

    from autocompact.files import find
    from autocompact.jobs.checks import check_installed, check_recipe
    from autocompact.recipe import load_recipe

    path = find(arguments.recipe, "recipes", ".yaml")
    jobs = load_recipe(path, arguments.overrides)
    check_recipe(jobs)
    if arguments.dry_run:
        print("---\n".join(msgspec.yaml.encode(job.config).decode() for job in jobs), end="")
        for job in jobs:
            if job.config.job == "collect" and job.config.judge.kind == "model":
                from autocompact.collect.estimate import estimate

                print("\n".join(f"# {line}" for line in estimate(job.config)))
        return
    check_installed(jobs)

    from autocompact.jobs.run import run_recipe
    from autocompact.report.results import arms_table, headlines
    from autocompact.report.terminal import table

    # Under `ray job submit` this may be the head node's copy, not the one that the user edited.
    source = f"{path.absolute()} (sha256 {hashlib.sha256(path.read_bytes()).hexdigest()[:12]})"
    results = run_recipe(jobs, source)
    if results.arms:
        print(table(arms_table(results)))
    for line in headlines(results):
        print(line)
    print(f"Report: {jobs[-1].config.out}/report.html")


def grade(arguments: argparse.Namespace) -> None:
    from autocompact.jobs.task_commands import run_grade

    run_grade(_settings(arguments), arguments.predictions)


def prepare(arguments: argparse.Namespace) -> None:
    from autocompact.jobs.task_commands import list_tasks, run_prepare

    (list_tasks if arguments.dry_run else run_prepare)(_settings(arguments))


def validate(arguments: argparse.Namespace) -> None:
    from autocompact.jobs.task_commands import run_validate

    run_validate(_settings(arguments), arguments.output)


def _settings(arguments: argparse.Namespace) -> "Config":
    from autocompact.recipe import load_settings

    return load_settings(arguments.tasks, arguments.overrides)


def report(arguments: argparse.Namespace) -> None:
    from autocompact.report.html import with_stages, write_report

    path = arguments.output or arguments.runs[0] / "report.html"
    write_report([results for run in arguments.runs for results in with_stages(run)], path)
    print(path)


def show(arguments: argparse.Namespace) -> None:
    from autocompact.journal import read_episode
    from autocompact.report.results import arms_table, read_results
    from autocompact.report.terminal import episode_list, table, transcript
    from autocompact.runner.folder import journal_path

    if arguments.episode is None:
        results = read_results(arguments.run)
        print(episode_list(results), table(arms_table(results)), sep="\n\n")
    elif episode := read_episode(journal_path(arguments.run, arguments.episode)):
        print(transcript(episode))
    else:
        raise UserError(f"no episode {arguments.episode}: `autocompact show RUN` lists them")


def _parser() -> argparse.ArgumentParser:
    description = "Teach coding agents to manage their own context."
    parser = argparse.ArgumentParser(prog="autocompact", description=description)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("run", help="run a recipe, or resume it")
    command.add_argument("recipe", help="a YAML file, or a bundled name such as quickstart")
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    command.add_argument(
        "--dry-run", action="store_true", help="print the settings and a cost estimate"
    )
    command.set_defaults(handler=run)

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
        if handler is validate:
            command.add_argument("--output", type=Path, help="a YAML task set of the kept tasks")
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        command.set_defaults(handler=handler)

    command = commands.add_parser("report", help="write one HTML report for the runs")
    command.add_argument("runs", nargs="+", type=Path, metavar="run")
    command.add_argument("--output", type=Path, help="default: report.html in the first run")
    command.set_defaults(handler=report)

    command = commands.add_parser("show", help="list a run's episodes, or print one")
    command.add_argument("run", type=Path)
    command.add_argument("episode", nargs="?")
    command.set_defaults(handler=show)
    return parser


def main(words: list[str] | None = None) -> int:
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
        arguments.handler(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"autocompact: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("autocompact: interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0
