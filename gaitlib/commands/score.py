"""Score anyone's features."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gaitlib import GaitError, files
from gaitlib.commands.options import add_set
from gaitlib.config import profiles
from gaitlib.config.datasets import DATASETS
from gaitlib.runs import outputs

if TYPE_CHECKING:
    import pandas as pd

TABLES = {
    "csv": "the rows of summary.csv",
    "verification": "the rows of verification.csv",
    "det": "the points of the DET curves",
    "submission": "GREW's submission (default: submission.csv, beside --csv)",
}
HEADLINE = ["protocol", "gallery_condition", "probe_condition"]


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "features",
        type=Path,
        help=".npz of features, subject, condition, take, view; or of embeddings, labels, types,"
        " views",
    )
    command.add_argument(
        "--dataset", required=True, type=str.lower, metavar="NAME", help=", ".join(DATASETS)
    )
    command.add_argument(
        "--metric",
        type=str.lower,
        choices=["cosine", "euclidean"],
        help="of each part, and then the mean over parts (default: the `metric` setting if you"
        " set it, or else euclidean for `embeddings` and cosine for `features`)",
    )
    command.add_argument(
        "--profile", default="paper", help="a profile with your own data set, split or protocol"
    )
    for name, content in TABLES.items():
        command.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"write {content} here")
    add_set(command)


def carry_out(arguments: argparse.Namespace) -> None:
    from gaitlib.scoring import external, submission

    source = arguments.features
    given = {"dataset": arguments.dataset, "data": str(source), "metric": arguments.metric}
    chosen = profiles.load(arguments.profile, arguments.set, **given)
    if chosen.validation_subjects:
        raise GaitError("To score validation subjects, name them in test_subjects.")
    paths = {name: path for name in TABLES if (path := getattr(arguments, name))}
    if len({path.resolve() for path in [source, *paths.values()]}) <= len(paths):
        raise GaitError(f"Each table needs a file of its own, and none may overwrite {source}.")
    for name in paths.keys() - {"submission"}:
        outputs.check_table(paths[name], "dataset,protocol,")

    result = external.score(source, chosen)
    if result.submission is not None:
        paths.setdefault("submission", paths.get("csv", Path("here")).with_name("submission.csv"))
        outputs.check_table(paths["submission"], submission.FIRST_COLUMNS)
    elif "submission" in paths:
        raise GaitError(f"{source} has no probes without labels, so there is no submission.")
    metric = f"{result.metric}, the mean over {result.parts} parts"
    print(
        f"{source.name} on the test subjects of {chosen.dataset}, by"
        f" {metric if result.parts > 1 else result.metric}. In percent, with 95% intervals:"
    )
    summary = result.summary.rename(columns={"ci_low": "rank1_low", "ci_high": "rank1_high"})
    _show(summary, ["rank1", "rank5"], ["subjects", "probes", "no_gallery"])
    _show(summary, ["rank10", "map", "minp"], [])
    _show(result.scores.verification, ["eer", "tar_at_1", "tar_at_0_1"], [])
    print(result.account.summary())

    tables = {"csv": result.summary, "submission": result.submission} | result.scores._asdict()
    for name, path in paths.items():
        with outputs.replace_outputs(path.parent, [path.name]) as staging_directory:
            files.write_csv(staging_directory / path.name, tables[name])
    if result.submission is not None:
        probe_count = len(result.submission)
        print(f"The ranks of {probe_count:,} probes without labels are in {paths['submission']}.")


def _show(table: pd.DataFrame, measures: list[str], counts: list[str]) -> None:
    def with_interval(name: str) -> list[str]:
        rows = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        return ["{:.2f} [{:.2f}, {:.2f}]".format(*row) for row in rows]

    shown = table.assign(**{name: with_interval(name) for name in measures})
    print(shown[[*HEADLINE, *measures, *counts]].to_string(index=False), end="\n\n")
