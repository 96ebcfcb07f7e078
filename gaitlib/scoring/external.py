"""Score anyone's features with the study's own matching."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from gaitlib import GaitError
from gaitlib.config import protocols
from gaitlib.config.datasets import Dataset
from gaitlib.config.keys import KEY, NAMED, Key, one_spelling, typed
from gaitlib.config.settings import Settings
from gaitlib.scoring import accounting, matching, scores, submission, uncertainty

MAX_BYTES = 16 * 2**30
OURS, OPENGAITS = ["features", *KEY[:-1]], ["embeddings", "labels", "types", "views"]
DEFAULT_METRICS = {"features": "cosine", "embeddings": "euclidean"}  # the latter is OpenGait's


class Result(NamedTuple):
    scores: scores.Scores
    summary: pd.DataFrame
    account: accounting.Account
    parts: int  # of a vector
    submission: pd.DataFrame | None  # where there are probes without labels
    metric: str


def score(path: Path, settings: Settings) -> Result:
    """Score the test subjects in the file, by its format's metric unless `settings` sets one."""
    dataset = settings.entry()
    features, sequences, metric = read_features(path, dataset)
    if "metric" in settings.model_fields_set:
        metric = settings.metric
    keys = list(map(Key, *(sequences[name].tolist() for name in KEY), strict=True))
    split = protocols.split(keys, settings, trains=False)

    def only(rows: pd.Series) -> tuple[np.ndarray, pd.DataFrame]:
        kept = features if rows.all() else features[rows.to_numpy()]
        return kept, sequences[rows].reset_index(drop=True)

    features, sequences = only(sequences["subject"].isin({key.subject for key in split.test}))
    _check_no_zero_rows(features, sequences, path)
    ranks, labelled = None, sequences["subject"] != dataset.unlabelled
    if not labelled.all():
        ranks = submission.table({0: features}, sequences, dataset.unlabelled, metric)
    features, sequences = only(labelled)
    tables = []
    for name, protocol in protocols.protocols_for(dataset, sequences).items():
        labels = {"dataset": settings.dataset, "protocol": name, "recipe": "external"}
        system = dict.fromkeys(scores.SYSTEM, scores.NONE) | labels | {"metric": metric}
        matches = matching.match({0: features}, [[0]], sequences, protocol, metric)
        tables.append(scores.tabulate(matches, pd.DataFrame([system]).assign(seed=0)))
    joined, account = scores.join(tables), accounting.account(keys, split, settings)
    summary = uncertainty.summarise(joined.subjects)
    return Result(joined, summary, account, features.shape[1], ranks, metric)


def read_features(path: Path, dataset: Dataset) -> tuple[np.ndarray, pd.DataFrame, str]:
    """Return features of shape (sequences, parts, values), their keys, and the format's metric."""
    arrays = _read_arrays(path)
    title = next(iter(arrays))
    features = _check_shape(arrays.pop(title), title, path)
    table = pd.DataFrame({n: _as_text(arrays[n], n, len(features), path) for n in arrays})
    table = _keys_of_opengait(table, dataset, path) if "labels" in table else table
    if "scene" not in table:
        table["scene"] = Key("").scene
    for name in [*NAMED, "scene"]:
        codes, values = pd.factorize(table[name])
        table[name] = pd.Series(typed(values)).take(codes).array
    if table["scene"].dtype.kind != "i":
        raise GaitError(f"{path}: scene must be whole numbers.")
    names = {name: dataset.subject_name(name) for name in table["subject"].unique()}
    spelt = table["subject"].map(names)
    table["subject"] = spelt.map(one_spelling(names.values()))
    table["condition"] = table["condition"].str.lower()
    if dataset.conditions and (unknown := set(table["condition"]) - set(dataset.conditions)):
        raise GaitError(
            f"{path}: the condition {min(unknown)!r} is not one of {', '.join(dataset.conditions)}."
        )
    if len(twice := table[table.duplicated()]):
        key = Key(*next(twice[KEY].itertuples(index=False)))
        spellings = sorted(set(spelt[table["subject"] == key.subject]))
        alike = f" {' and '.join(spellings)} are one person." if len(spellings) > 1 else ""
        raise GaitError(f"{path} has two rows for {key}.{alike}")
    matching.check_features(features.reshape(len(features), -1), str(path))
    return np.atleast_3d(features).swapaxes(1, 2), table[KEY], DEFAULT_METRICS[title]


def _check_shape(features: np.ndarray, title: str, path: Path) -> np.ndarray:
    """Return `features` as N x D or N x channels x parts, without inner axes of length 1."""
    shape = features.shape
    if features.ndim > 2:
        inner_shape = [length for length in shape[1:] if length != 1]
        features = features.reshape(shape[0], *(inner_shape or [1]))
    if features.ndim not in (2, 3) or features.dtype.kind not in "fiub" or not features.size:
        raise GaitError(
            f"{path}: {title} must be N x D or N x channels x parts numbers, not {features.dtype}"
            f" of shape {shape}."
        )
    # Only OpenGait's format fixes the order of the axes.
    if title == "features" and features.ndim == 3 and features.shape[2] > features.shape[1]:
        raise GaitError(
            f"{path}: features of shape {shape} would be {features.shape[2]} parts of"
            f" {features.shape[1]} channels. Save them as N x channels x parts, with"
            " features.swapaxes(1, 2), or as N x D."
        )
    return features


def _check_no_zero_rows(features: np.ndarray, sequences: pd.DataFrame, path: Path) -> None:
    """Raise for all-zero rows. They have no cosine, and lie near every row in Euclidean space."""
    zero_rows = sequences[~features.any(axis=(1, 2))]
    if len(zero_rows):
        labels = [Key(*row).label for row in zero_rows[:5].itertuples(index=False)]
        raise GaitError(
            f"{path}: {len(zero_rows):,} of the {len(sequences):,} rows to score are all zero,"
            f" starting with {', '.join(labels)}. Extract their features again, or remove the rows."
        )


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Those of whichever format it has more of, the vectors first."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise GaitError(
                    f"{path} unpacks to more than the limit of {MAX_BYTES // 2**30} GB."
                )
        with np.load(path) as saved:
            required = min(OURS, OPENGAITS, key=lambda names: len(set(names) - set(saved)))
            if missing := [name for name in required if name not in saved]:
                raise GaitError(f"{path} lacks {', '.join(missing)}. It holds: {', '.join(saved)}.")
            optional = ["scene"] if required is OURS and "scene" in saved else []
            return {name: saved[name] for name in required + optional}
    except (OSError, ValueError, MemoryError, zipfile.BadZipFile) as error:
        raise GaitError(
            f"{path} cannot be read as a .npz of plain arrays (save text with dtype=str): {error}"
        ) from None


def _as_text(values: np.ndarray, name: str, rows: int, path: Path) -> pd.Series:
    if values.size != rows:
        raise GaitError(f"{path}: {name} has {values.size} values for {rows} rows of features.")
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "backslashreplace")
    text = pd.Series(np.strings.strip(values.ravel().astype(str)))
    if (text == "").any() or pd.isna(values).any():
        raise GaitError(f"{path}: some rows have no {name}.")
    if values.dtype.kind != "f":
        return text
    if name in ("take", "scene") and (values % 1).any():
        raise GaitError(f"{path}: {name} must be whole numbers, not {values[values % 1 > 0][0]}.")
    return text.str.removesuffix(".0")


def _keys_of_opengait(names: pd.DataFrame, dataset: Dataset, path: Path) -> pd.DataFrame:
    """Each pair of a type and a view is read once, whoever it shows."""
    examples = names.drop_duplicates(["types", "views"])
    keys = []
    for label, kind, view in examples.itertuples(index=False):
        if not (key := dataset.opengait_key(label, kind, view)):
            raise GaitError(
                f"{path}: the label, type and view {label}/{kind}/{view} do not fit"
                f" {dataset.opengait_names}. Check --dataset, or describe them with --set pattern."
            )
        keys.append(key)
    which = names.groupby(["types", "views"], sort=False).ngroup()
    return pd.DataFrame(keys).take(which).reset_index(drop=True).assign(subject=names["labels"])
