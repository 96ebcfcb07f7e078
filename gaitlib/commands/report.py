"""Tables and figures from the scores of one or more runs."""

import argparse
from pathlib import Path

from gaitlib.commands.options import absolute, add_with_names
from gaitlib.files import from_project


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN")
    command.add_argument(
        "--out", default=str(from_project("results/report")), help="default: results/report"
    )
    command.add_argument("--published", default="", help="your copy of tables/published.csv")
    command.add_argument(
        "--compare",
        action="append",
        nargs=2,
        default=[],
        metavar="SYSTEM",
        help="pair two systems, as in: --compare improved/gei+sh whitened",
    )
    add_with_names(command, "the subject names and images")


def carry_out(arguments: argparse.Namespace) -> None:
    from gaitlib.runs import outputs
    from gaitlib.runs.run import NOTEBOOKS
    from gaitlib.workflow import jobs
    from gaitlib.workflow.execute import execute

    out, runs = Path(absolute(arguments.out)), list(map(absolute, arguments.runs))
    outputs.check_report_directory(out, list(map(Path, runs)))
    overrides = [f"published={absolute(arguments.published)}"] if arguments.published else []
    if arguments.with_names:
        overrides.append("with_names=true")
    parameters: dict[str, object] = {"runs": runs, "out": str(out), "overrides": overrides}
    if arguments.compare:
        _print_comparisons(runs, arguments.compare, arguments.with_names)
        parameters["compare"] = arguments.compare
    execute(jobs.notebook("report"), out / "notebooks" / NOTEBOOKS["report"], parameters)
    print(f"Done: {out / 'report.html'}")


def _print_comparisons(runs: list[str], names: list[list[str]], with_names: bool) -> None:
    """First, so that neither the answer nor a mistyped name waits for the figures."""
    from gaitlib.report import comparison, results
    from gaitlib.report.typeset import Table

    rows, notes = comparison.paired(results.load_checked(runs, with_names), names)
    print(Table("", "Paired differences in rank-1", rows, notes).to_markdown(), flush=True)
