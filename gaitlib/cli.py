"""The `gaitlib` command."""

import argparse
import sys

from gaitlib import GaitError
from gaitlib.commands import check_gpu, export, identify, init, report, run, score

COMMANDS = [run, score, report, identify, export, init, check_gpu]


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(
        prog="gaitlib", description="A reproducible study of multi-modal gait recognition."
    )
    commands = main.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(action=module.carry_out)
    return main


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    separator_index = argv.index("--") if "--" in argv else len(argv)
    forwarded = argv[separator_index + 1 :]
    arguments = parser().parse_args(argv[:separator_index], argparse.Namespace(snakemake=forwarded))
    if forwarded and arguments.action is not run.carry_out:
        parser().error(
            f"unrecognized arguments after --: {' '.join(forwarded)}. Only `gaitlib run` takes"
            " any, for Snakemake. Remove the --."
        )
    try:
        arguments.action(arguments)
    except (GaitError, OSError) as error:
        sys.exit(f"gaitlib: {error}")
    except KeyboardInterrupt:
        sys.exit("\ngaitlib: interrupted. The same command carries on from here.")
