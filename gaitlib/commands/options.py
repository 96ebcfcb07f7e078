"""What several commands share."""

import argparse
from pathlib import Path


def add_set(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change one setting"
    )


def add_with_names(command: argparse.ArgumentParser, content: str) -> None:
    """Add the option that keeps `content` of custom data in files made for sharing."""
    command.add_argument("--with-names", action="store_true", help=f"keep {content} of custom data")


def absolute(path: str) -> str:
    return path and str(Path(path).expanduser().absolute())
