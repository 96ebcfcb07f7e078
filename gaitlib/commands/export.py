"""Copy a run's scores, with no image, embedding or model. Or write its model as FILE.onnx."""

import argparse
from pathlib import Path

from gaitlib import GaitError
from gaitlib.commands.options import add_with_names


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", type=Path)
    command.add_argument("folder", type=Path, help="a folder for the scores, or FILE.onnx")
    command.add_argument("--backbone", default="", help="for ONNX; default: the run's first")
    command.add_argument("--combination", default="", help="for ONNX; default: as for identify")
    command.add_argument("--size", default=0, type=int, help="for ONNX: the silhouettes' height")
    add_with_names(command, "the subject names")


def carry_out(arguments: argparse.Namespace) -> None:
    if arguments.folder.suffix.lower() == ".onnx":
        from gaitlib.extras.recogniser import load_model

        model = load_model(arguments.run, arguments.combination, arguments.backbone)
        model.export_onnx(arguments.folder, arguments.size)
        print(f"Wrote {model.name} to {arguments.folder}. docs/python.md says what it takes.")
        return
    if arguments.combination or arguments.backbone or arguments.size:
        raise GaitError("--backbone, --combination and --size go with a FILE.onnx.")
    from gaitlib.report.export import export

    export(arguments.run, arguments.folder, arguments.with_names)
    print(f"Copied the scores of {arguments.run} to {arguments.folder}.")
