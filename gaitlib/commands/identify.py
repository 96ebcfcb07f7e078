"""Match new clips with a gallery of people."""

import argparse
from pathlib import Path

from gaitlib import GaitError
from gaitlib.commands.options import absolute
from gaitlib.runs import outputs
from gaitlib.runs.run import NOTEBOOKS
from gaitlib.workflow import jobs


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a run's folder, or a model in its models/")
    command.add_argument(
        "clips", nargs="+", metavar="clip", help="a video, an array, or a folder of masks or clips"
    )
    command.add_argument("--gallery", required=True, help="a folder of clips for each person")
    command.add_argument(
        "--validation", default="", help="people filmed like the clips, to set the threshold"
    )
    command.add_argument("--backbone", default="", type=str.lower, help="default: the run's first")
    command.add_argument("--combination", default="", help="default: gei+hconl, or else the first")
    command.add_argument("--top", default=3, type=int, help="matches to list (default: 3)")
    command.add_argument("--out", default="results/clips", help="default: results/clips")


def carry_out(arguments: argparse.Namespace) -> None:
    from gaitlib.workflow.execute import execute

    paths = {
        name: absolute(getattr(arguments, name))
        for name in ("model", "gallery", "validation", "out")
    }
    clips = [absolute(clip) for clip in arguments.clips]
    for path in filter(None, [paths["model"], paths["gallery"], paths["validation"], *clips]):
        if not Path(path).exists():
            raise GaitError(f"{path} does not exist.")
    if arguments.top < 1:
        raise GaitError("--top must be 1 or more.")
    choices = {name: getattr(arguments, name) for name in ("backbone", "combination", "top")}
    results = Path(paths["out"]) / "identify"
    outputs.check_identify_directory(results)
    execute(
        jobs.notebook("identify"),
        results / NOTEBOOKS["identify"],
        paths | choices | {"clips": clips},
    )
    print(f"Done: {results / 'matches.csv'}, with matches.png, gallery.csv and rates.csv")
