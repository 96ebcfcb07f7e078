"""Rank each probe's gallery, and gather the pairs for verification on the way."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gaitlib import GaitError
from gaitlib.config.datasets import Protocol
from gaitlib.config.keys import Key
from gaitlib.config.pairings import Pairing
from gaitlib.files import replacing
from gaitlib.scoring import verification
from gaitlib.scoring.closeness import Combinations, Comparer, Features
from gaitlib.scoring.trials import CELL, Trials

MISS = np.iinfo(np.int32).max  # the rank of a probe whose subject is not in the gallery
MIN_SPREAD = 1e-5  # of unit vectors around their mean; float32 rounding alone gives 1e-7


class Matches(NamedTuple):
    """The arrays are (combinations, trials)."""

    protocol: Protocol
    trials: pd.DataFrame
    rates: dict[tuple[str, str], list[verification.Rates]]  # by headline, for each combination
    rank: np.ndarray  # of the first right gallery sequence; a tie counts against it
    precision: np.ndarray  # average precision
    penalty: np.ndarray  # inverse negative penalty: the precision at the last right sequence
    rival: np.ndarray  # the row of the closest wrong sequence


def unit(features: np.ndarray) -> np.ndarray:
    """Scaled to length 1, so that dot products are cosines."""
    features = features.astype(float)
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-300)


def weigh(features: np.ndarray, modality: str, weights: Mapping[Any, float]) -> np.ndarray:
    """With any weights, a branch's vectors get its weight as their length. The paper has none."""
    return (weights.get(modality, 1) * unit(features)).astype(np.float32) if weights else features


def check_features(features: np.ndarray, origin: str) -> None:
    """Broken features must never pass for a low score."""
    if not np.isfinite(features).all():
        raise GaitError(f"The features of {origin} are not all finite numbers.")
    sample = unit(features[:: max(len(features) // 1000, 1)])
    if np.linalg.norm(sample - sample.mean(axis=0), axis=1).mean() < MIN_SPREAD:
        raise GaitError(
            f"The features of {origin} collapsed: every sequence has the same vector. For a short"
            " training, lower batch_norm_momentum or raise batch_size; otherwise lower"
            " learning_rate."
        )


def match(
    features: Features,
    combinations: Combinations,
    sequences: pd.DataFrame,
    protocol: Protocol,
    metric: str = "cosine",
    lost: Sequence[Key] = (),
) -> Matches:
    """Match each combination's concatenated features. Rows of `features` follow `sequences`.

    `lost` is as in `pairings.galleries`.
    """
    trials = Trials(protocol, sequences, lost)
    pairs = sum(len(each.gallery) * len(each.probes) for each in trials.galleries)
    comparer = Comparer(features, combinations, metric, pairs)
    ends = np.cumsum([len(each.probes) for each in trials.galleries])
    counted = np.split(trials.table["weight"].to_numpy() > 0, ends[:-1])
    ranked: list[list[np.ndarray]] = []
    rates = {}
    for conditions, own in groupby(zip(trials.galleries, counted, strict=True), _conditions):
        headline = _Headline(trials, comparer, list(own))
        ranked += headline.ranked()
        if len(headline.subjects):
            rates[conditions] = headline.rates()
    arrays = (np.concatenate(blocks, axis=1) for blocks in zip(*ranked, strict=True))
    return Matches(protocol, trials.table, rates, *arrays)


def nearest(
    features: Features, probes: np.ndarray, gallery: np.ndarray, metric: str, count: int
) -> np.ndarray:
    """The rows of each probe's closest gallery sequences, by all the features together."""
    comparer = Comparer(features, [list(features)], metric, len(probes) * len(gallery))
    found, count = [], min(count, len(gallery))
    for _, (closeness,) in comparer.blocks(probes, gallery):
        best = np.argpartition(-closeness, count - 1, axis=1)[:, :count]
        order = np.argsort(-np.take_along_axis(closeness, best, axis=1), axis=1)
        found.append(gallery[np.take_along_axis(best, order, axis=1)])
    return np.concatenate(found)


def save(path: Path, matches: Matches, systems: pd.DataFrame, sequences: pd.DataFrame) -> None:
    """Each probe's result. The three tables are stored column by column, as in `trials.probe`."""
    arrays = {"rank": matches.rank, "rival": matches.rival}
    trials = matches.trials[[*CELL, "probe", "subject"]]
    for name, table in {"trials": trials, "systems": systems, "sequences": sequences}.items():
        arrays |= {f"{name}.{column}": np.array(table[column].tolist()) for column in table}
    with replacing(path) as scratch:
        np.savez_compressed(scratch, allow_pickle=False, **arrays)


def _conditions(gallery: tuple[Pairing, np.ndarray]) -> tuple[str, str]:
    return gallery[0].gallery_condition, gallery[0].probe_condition


class _Headline:
    """One gallery condition and one probe condition: its galleries, and which probes count."""

    def __init__(
        self, trials: Trials, comparer: Comparer, galleries: list[tuple[Pairing, np.ndarray]]
    ) -> None:
        self.trials, self.comparer, self.galleries = trials, comparer, galleries
        probes = np.concatenate([each.probes[counts] for each, counts in galleries])
        self.subjects = np.unique(trials.subjects[probes])
        pairs = sum(len(each.gallery) * int(counts.sum()) for each, counts in galleries)
        self.step = pairs // verification.MAX_IMPOSTORS + 1
        self.genuine = verification.Pairs(len(comparer.combinations))
        self.impostors = verification.Pairs(len(comparer.combinations))
        self.rng = np.random.default_rng(0)
        # Scores are kept in float32, so they count from one among them and not from zero.
        self.origins: dict[int, float] = {}

    def ranked(self) -> Iterator[list[np.ndarray]]:
        """The arrays of `Matches`, for one block of probes after another."""
        for each, counts in self.galleries:
            for some, arrays in self.comparer.blocks(each.probes, each.gallery):
                results = self._block(each.probes[some], each.gallery, counts[some], arrays)
                yield [np.stack(result) for result in zip(*results, strict=True)]

    def _block(
        self,
        probes: np.ndarray,
        gallery: np.ndarray,
        counts: np.ndarray,
        arrays: Iterator[np.ndarray],
    ) -> Iterator[tuple[np.ndarray, ...]]:
        probed, enrolled = self.trials.subjects[probes], self.trials.subjects[gallery]
        rows, columns, nth = _right_pairs(probed, enrolled)
        valid = np.ones(len(rows), bool)
        if (cameras := self.trials.cameras) is not None:
            valid = cameras[probes[rows]] != cameras[gallery[columns]]
        places = {  # in a flattened block
            self.genuine: (rows * len(gallery) + columns)[valid & counts[rows]],
            self.impostors: self._impostors(probed, enrolled, counts),
        }
        for pairs, kept in places.items():
            pairs.subjects.append(probed.astype(np.int32)[kept // len(gallery)])
        for number, closeness in enumerate(arrays):
            origin = self.origins.setdefault(number, closeness[0].max())
            for pairs, kept in places.items():
                pairs.scores[number].append((closeness.take(kept) - origin).astype(np.float32))
            own = np.full((len(probes), nth.max(initial=0) + 1), -np.inf, closeness.dtype)
            own[rows, nth] = np.where(valid, closeness[rows, columns], -np.inf)
            closeness[rows, columns] = -np.inf
            yield *_rank(own, closeness), gallery[closeness.argmax(axis=1)].astype(np.int32)

    def rates(self) -> list[verification.Rates]:
        scores = (pairs.by_subject(self.subjects) for pairs in (self.genuine, self.impostors))
        return list(map(verification.rates, *scores, strict=True))

    def _impostors(self, probes: np.ndarray, gallery: np.ndarray, counts: np.ndarray) -> np.ndarray:
        places = verification.sample(len(probes) * len(gallery), self.step, self.rng)
        rows, columns = np.divmod(places, len(gallery))
        return places[counts[rows] & (probes[rows] != gallery[columns])]


def _right_pairs(
    probes: np.ndarray, gallery: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row, column and running count within the row of each pair that shows one subject."""
    order = np.argsort(gallery, kind="stable")
    first, last = (gallery[order].searchsorted(probes, side) for side in ("left", "right"))
    rows = np.repeat(np.arange(len(probes)), last - first)
    nth = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return rows, order[first[rows] + nth], nth


def _rank(own: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the wrong sequences ahead of each right one. That needs no sort of the gallery."""
    own = -np.sort(-own, axis=1)
    bits = (np.packbits(others >= right[:, None], axis=1) for right in own.T)  # quicker to count
    ahead = np.stack([np.bitwise_count(each).sum(axis=1, dtype=np.int32) for each in bits], axis=1)
    present, place = np.isfinite(own), np.arange(1, own.shape[1] + 1)
    precisions, count = present * place / (place + ahead), np.maximum(present.sum(axis=1), 1)
    return (
        np.where(present[:, 0], ahead[:, 0] + 1, MISS),
        (precisions.sum(axis=1) / count).astype(np.float32),
        precisions[np.arange(len(own)), count - 1].astype(np.float32),
    )
