"""Snakemake's command line, which also appends its errors to a file: `--quiet all` drops them.

Usage: python -m gaitlib.workflow.snakemake_main ERROR_PATH [SNAKEMAKE ARGUMENTS]
"""

import logging
import sys
from contextlib import suppress
from pathlib import Path

from snakemake import cli
from snakemake.logging import logger


def run_snakemake(error_path: Path, arguments: list[str]) -> None:
    """Exit with Snakemake's status, after appending each error message to `error_path`."""

    def record_error(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            with suppress(OSError), error_path.open("a", encoding="utf-8") as file:  # a full disk
                print(record.getMessage(), file=file)
        return True

    logger.addFilter(record_error)  # not a handler, since Snakemake removes those at startup
    cli.main(arguments)


if __name__ == "__main__":
    run_snakemake(Path(sys.argv.pop(1)), sys.argv[1:])
