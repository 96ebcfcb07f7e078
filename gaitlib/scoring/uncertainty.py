"""Intervals and paired tests. Subjects are resampled, since one person's probes go together.

All of it works on the rows of `subjects.csv`, so runs can be combined without their embeddings.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from gaitlib.scoring import bootstrap
from gaitlib.scoring.bootstrap import ALPHA
from gaitlib.scoring.scores import CONDITIONS, SYSTEM

MEASURES = ["rank1", "rank5", "rank10", "rank20", "map", "minp"]
PSEUDONYM = "pseudonym"  # a column of subjects.csv in a run on custom data


class Difference(NamedTuple):
    """In points of rank-1."""

    effect: float
    error: float  # its standard error
    subjects: int

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """95% for all of the `comparisons` at once (Bonferroni)."""
        reach = stats.t.ppf(1 - ALPHA / 2 / comparisons, self.subjects - 1) * self.error
        return max(self.effect - reach, -100), min(self.effect + reach, 100)

    @property
    def p_value(self) -> float:
        return float(2 * stats.t.sf(abs(self.effect) / self.error, self.subjects - 1))


def _bootstrap(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean over the last axis, in each resample of the subjects."""
    draws = bootstrap.resamples(len(weights))
    return (values * weights) @ draws.T / (draws @ weights)


def _get_sort_keys(subjects: pd.DataFrame) -> pd.Series:
    """Return what orders the subjects for resampling, so that an export has its run's intervals."""
    if PSEUDONYM in subjects and subjects[PSEUDONYM].notna().all():
        return subjects[PSEUDONYM]
    return subjects["subject"]


def interval(values: np.ndarray, weights: np.ndarray, probes: int) -> tuple[np.ndarray, np.ndarray]:
    """95% interval of the weighted mean of the subjects' percentages, which are the last axis."""
    means = np.average(values, axis=-1, weights=weights)
    return bootstrap.bounds(means, _bootstrap(values, weights), len(weights), probes)


def summarise(subjects: pd.DataFrame) -> pd.DataFrame:
    """The rows of `summary.csv`: means over seeds, intervals, and the spread between seeds."""
    rows = []
    # Early runs lack some measures, which then stay empty.
    columns = subjects.reindex(columns=["seed", "weight", "probes", *MEASURES]).to_numpy(float)
    codes = pd.factorize(_get_sort_keys(subjects), sort=True)[0]
    groups = subjects.groupby([*SYSTEM, *CONDITIONS], sort=False).indices
    for labels, index in sorted(groups.items(), key=lambda item: item[1][0]):
        index = index[np.lexsort((codes[index], columns[index, 0]))]
        seeds = len(np.unique(columns[index, 0]))
        own = columns[index].T.reshape(columns.shape[1], seeds, -1)  # (columns, seeds, subjects)
        weights, probes, values = own[1, 0], int(own[2, 0].sum()), own[3:]
        by_seed = np.average(values, axis=-1, weights=weights)
        low, high = interval(values.mean(axis=1), weights, probes)
        spread = by_seed[0].std(ddof=1) if seeds > 1 else np.nan
        absent = int((values[MEASURES.index("map"), 0] == 0).sum())  # only they have no precision
        measured = np.column_stack([by_seed.mean(axis=1), low, high]).ravel()
        rows.append((*labels, *measured, seeds, spread, len(weights), probes, absent))
    counts = ["seeds", "seed_sd", "subjects", "probes", "no_gallery"]
    names = ["rank1", "ci_low", "ci_high", *bootstrap.with_bounds(MEASURES[1:])]
    summary = pd.DataFrame(rows, columns=[*SYSTEM, *CONDITIONS, *names, *counts])
    return summary[list(dict.fromkeys([*SYSTEM, *CONDITIONS, *names[:4], "map", *counts, *names]))]


def difference(first: pd.DataFrame, second: pd.DataFrame) -> Difference:
    """Paired over subjects. Each side is averaged over its systems, conditions and seeds.

    The error is the bootstrap's, plus the spread between seeds where there are several.
    """
    means, weights, seed_variance = [], [], 0.0
    for side in (first, second):
        weighted = side.assign(hits=side["rank1"] * side["weight"])
        system = ["backbone", "combination"]
        # A system with more seeds is better known, but must not weigh more.
        weighted[["hits", "weight"]] = weighted[["hits", "weight"]].div(
            weighted.groupby(system)["seed"].transform("nunique"), axis=0
        )
        by_subject, by_seed = (
            weighted.groupby(by)[["hits", "weight"]].sum()
            for by in (["subject"], [*system, "seed"])
        )
        means.append(by_subject["hits"] / by_subject["weight"])
        weights.append(by_subject["weight"].to_numpy())
        seeds = (by_seed["hits"] / by_seed["weight"]).groupby(system)
        seed_variance += (seeds.var() / seeds.size()).sum() / seeds.ngroups**2
    if not means[0].index.equals(means[1].index):
        raise ValueError("A paired comparison needs the same subjects on both sides.")
    gaps, subjects = (means[0] - means[1]).to_numpy(), len(means[0])
    sort_keys = dict(zip(first["subject"], _get_sort_keys(first), strict=True))
    order = np.argsort(means[0].index.map(sort_keys))
    variance = _bootstrap(gaps[order], weights[0][order]).var() * subjects / max(subjects - 1, 1)
    # If all subjects agree the bootstrap sees no error, yet one probe could have gone otherwise.
    one_probe = 100 / first.drop_duplicates([*CONDITIONS, "subject"])["probes"].sum()
    error = (
        np.sqrt(variance + seed_variance)
        if variance > 1e-12
        else np.hypot(one_probe, np.sqrt(seed_variance))
    )
    return Difference(float(np.average(gaps, weights=weights[0])), float(error), subjects)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Adjusted so that the chance of any false finding stays under the level (Holm 1979)."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]


def pool_conditions(subjects: pd.DataFrame) -> pd.DataFrame:
    """Rows like those of `subjects.csv` for the mean over all conditions.

    Where a protocol has an overall group of its own, that group is the mean.
    """
    if "in_mean" in subjects:
        subjects = subjects[subjects["in_mean"].fillna(True).astype(bool)]
    measures = [name for name in MEASURES if name in subjects]
    weighted = subjects.assign(**subjects[measures].mul(subjects["weight"], axis=0))
    # A probe that meets several galleries is still one probe.
    weighted["probes"] *= ~weighted.duplicated([*SYSTEM, "seed", "subject", "probe_condition"])
    sums = weighted.groupby([*SYSTEM, "seed", "subject"], sort=False)[
        [*measures, "weight", "probes"]
    ].sum(min_count=1)
    sums[measures] = sums[measures].div(sums["weight"], axis=0)
    pooled = sums.reset_index().assign(**dict.fromkeys(CONDITIONS, "mean"))
    if PSEUDONYM in subjects:
        sort_keys = dict(zip(subjects["subject"], _get_sort_keys(subjects), strict=True))
        pooled[PSEUDONYM] = pooled["subject"].map(sort_keys)
    return pooled
