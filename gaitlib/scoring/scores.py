"""From matches to the tables that a run saves."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from gaitlib.scoring import verification
from gaitlib.scoring.matching import Matches
from gaitlib.scoring.trials import CELL, CONDITIONS

SYSTEM = [
    "dataset",
    "protocol",
    "recipe",
    "backbone",
    "combination",
    "training",
    "test_frames",
    "flow_source",
    "metric",
]
NONE = "none"  # in a system column that does not apply
CLEANED = "-cleaned"  # ends the backbone of a classical baseline on cleaned masks
# On CASIA-B, each classical baseline scores higher by cosine than by Euclidean distance.
BASELINE_METRIC = "cosine"
CMC_RANKS = range(1, 21)


class Scores(NamedTuple):
    """Each is saved as the CSV file of its name."""

    rank1: pd.DataFrame  # a row for each cell of the view-by-view tables
    subjects: pd.DataFrame  # each subject's part in each headline, which the statistics resample
    cmc: pd.DataFrame
    verification: pd.DataFrame  # a row for each headline and seed
    det: pd.DataFrame  # a row for each point of their curves


def tabulate(matches: Matches, systems: pd.DataFrame) -> Scores:
    """`systems` has the system columns and the seed of each row of the matches."""
    trials, rank, overall = matches.trials, matches.rank, matches.protocol.overall
    cells = _means(
        systems, trials.assign(weight=1.0 * trials["scored"]), CELL, {"rank1": rank == 1}
    )
    measures = {"rank1": rank == 1, "rank5": rank <= 5, "map": matches.precision}
    measures |= {"rank10": rank <= 10, "rank20": rank <= 20, "minp": matches.penalty}
    subjects = _means(systems, trials, [*CONDITIONS, "subject"], measures)
    subjects["in_mean"] = (subjects["probe_condition"] == overall) | (not overall)
    cmc = _means(systems, trials, CONDITIONS, {f"rank{k}": rank <= k for k in CMC_RANKS})
    return Scores(
        cells.drop(columns="weight"),
        subjects,
        cmc.drop(columns=["weight", "probes"]),
        *_verification(matches, systems),
    )


def join(parts: list[Scores]) -> Scores:
    return Scores(*(pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True)))


def _means(
    systems: pd.DataFrame, trials: pd.DataFrame, by: list[str], values: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Weighted means in percent, for each system and each group of trials."""
    counted = trials[trials["weight"] > 0]
    groups = counted.groupby(by, sort=False)
    table = groups.agg(probes=("probe", "nunique"), weight=("weight", "sum")).reset_index()
    group = groups.ngroup().to_numpy()
    shares = counted["weight"].to_numpy() / table["weight"].to_numpy()[group]
    average = sparse.csr_array((shares, (group, counted.index)), shape=(len(table), len(trials)))
    means = {name: 100 * (average @ value.T).T.ravel() for name, value in values.items()}
    names = dict.fromkeys(table.select_dtypes("category"), str)
    return systems.merge(table.astype(names), how="cross").assign(**means)


def _verification(matches: Matches, systems: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows, points = [], []
    for number, system in enumerate(systems.itertuples(index=False)):
        for conditions, rates in matches.rates.items():
            rows.append((*system, *conditions, *rates[number].measures))
            points += [(*system, *conditions, *point) for point in rates[number].curve.tolist()]
    labels = [*systems, *CONDITIONS]
    return (
        pd.DataFrame(rows, columns=[*labels, *verification.COLUMNS]),
        pd.DataFrame(points, columns=[*labels, "far", "frr"]),
    )
