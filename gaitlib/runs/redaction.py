"""Remove the subject names and paths of custom data from what is made for sharing.

A pseudonym is an HMAC of the subject's name, keyed by the run's `data_fingerprint`. That is a
digest of the stored frames, so every run on the same frames has the same pseudonyms. A redacted
record holds only a hash of the fingerprint, so it cannot confirm a guessed name.
"""

import hmac
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from gaitlib.config.datasets import DATASETS, Dataset, Protocol
from gaitlib.config.partitions import Partition
from gaitlib.config.profiles import PATHS
from gaitlib.config.settings import Training, is_named_weights
from gaitlib.files import digest
from gaitlib.runs.record import RunRecord, StoredSettings
from gaitlib.scoring.accounting import Account
from gaitlib.scoring.scores import CONDITIONS, SYSTEM
from gaitlib.scoring.uncertainty import PSEUDONYM

REDACTED = "redacted"
# A sweep appends ".AXIS-VALUE" to the recipe. The values of these axes may be names or paths.
PRIVATE_AXES = [*PATHS, "train_subjects", "test_subjects", "pattern", "weights", "extra", "catalog"]
PRIVATE_CHOICE = re.compile(rf"\.({'|'.join(PRIVATE_AXES)})[.-].*")
ABSOLUTE_PATH = re.compile(r'"(/|~/|\\\\|[A-Za-z]:[\\/])')  # at the start of a JSON string


def is_custom(dataset_label: str) -> bool:
    """Return whether the data is neither synthetic nor a published benchmark."""
    is_published = dataset_label in DATASETS and DATASETS[dataset_label].sequences > 0
    is_synthetic = dataset_label.startswith("synthetic-")
    return not (is_published or is_synthetic)


def is_redacted(record: RunRecord) -> bool:
    """Return whether the subjects of `record` are pseudonyms."""
    return record.data_fingerprint.startswith(REDACTED)


def has_private_names(record: RunRecord) -> bool:
    """Return whether `record` names subjects of custom data, its own or its source model's."""
    if is_custom(record.dataset) and not is_redacted(record):
        return True
    return any(is_custom(each.dataset) and each.subjects for each in record.settings.trained_on)


def compute_pseudonym(name: str, data_fingerprint: str) -> str:
    """Return the pseudonym of the subject `name` in the data with that fingerprint."""
    return f"subject-{_sign(name, data_fingerprint)}"


def redact_fingerprint(data_fingerprint: str) -> str:
    """Return a value that identifies the same data, and does not reveal the pseudonyms' key."""
    return f"{REDACTED}-{digest(data_fingerprint)}"


def redact_subjects(subjects: pd.DataFrame, record: RunRecord) -> pd.DataFrame:
    """Return the rows of `subjects.csv` with pseudonyms, in an order independent of the names."""
    if not _has_named_subjects(record):
        return subjects
    names = subjects["subject"].unique()
    pseudonyms = {name: compute_pseudonym(name, record.data_fingerprint) for name in names}
    redacted = subjects.assign(subject=subjects["subject"].map(pseudonyms))
    redacted = redacted.drop(columns=PSEUDONYM, errors="ignore")
    # The headlines keep their order, since the first protocol is the default one.
    headlines = redacted.groupby([*SYSTEM, "seed", *CONDITIONS], sort=False).ngroup()
    ordered = redacted.assign(headline=headlines).sort_values(["headline", "subject"])
    return ordered.drop(columns="headline").reset_index(drop=True)


def redact_recipe(record: RunRecord) -> str:
    """Return the recipe's name, without the names and paths that a sweep appended to it."""
    recipe = record.settings.recipe
    match = PRIVATE_CHOICE.search(recipe)
    if not match or not _has_named_subjects(record):
        return recipe
    settings = record.settings
    has_private_value = {
        "weights": not all(map(is_named_weights, settings.weights.values())),
        "extra": any(_is_private(value, record) for value in settings.extra.values()),
    }
    axes = re.findall(rf"\.({'|'.join(PRIVATE_AXES)})(?=[.-])", recipe)
    if not any(has_private_value.get(axis, True) for axis in axes):
        return recipe
    prefix = f"{recipe[: match.start()]}.{match[1]}"[:90]
    return f"{prefix}-{_sign(match[0], record.data_fingerprint)[:8]}"


def remove_directories(record: RunRecord) -> RunRecord:
    """Return `record` with only the last component of each path setting."""
    settings = record.settings
    changes: dict[str, Any] = {key: Path(getattr(settings, key)).name for key in PATHS}
    changes["partition_lists"] = settings.partition_lists.model_copy(
        update={"file": changes["partition"]}
    )
    changes["weights"] = {name: trained.weights for name, trained in record.backbones.items()}
    changes["trained_on"] = [
        training.model_copy(update={"data": Path(training.data).name})
        for training in settings.trained_on
    ]
    return record.model_copy(update={"settings": settings.model_copy(update=changes)})


def redact_record(record: RunRecord) -> RunRecord:
    """Return a copy of `record` without names or paths of custom data. It is idempotent."""
    redacted = remove_directories(record.model_copy(deep=True))
    changes: dict[str, Any] = {"extra": dict(record.settings.extra)}
    for name, value in record.settings.extra.items():
        if _is_private(value, record):
            changes["extra"][name] = REDACTED
            _redact_departure(redacted, name)
    if any(is_custom(training.dataset) for training in record.settings.trained_on):
        changes["trained_on"] = list(map(_redact_training, redacted.settings.trained_on))
        changes |= _redact_paths(record.settings, ["model", "fine_tune"])
    if _has_named_subjects(record):
        changes |= _redact_settings(record)
        _redact_names(redacted, record)
    redacted.settings = redacted.settings.model_copy(update=changes)
    return redacted


def _has_named_subjects(record: RunRecord) -> bool:
    return is_custom(record.dataset) and not is_redacted(record)


def _sign(text: str, key: str) -> str:
    return hmac.digest(key.encode(), text.encode(errors="surrogatepass"), "sha256").hex()[:12]


def _redact_list(names: Iterable[str], record: RunRecord) -> list[str]:
    """Return the pseudonyms of `names`, sorted so that the names' order is lost."""
    return sorted(compute_pseudonym(name, record.data_fingerprint) for name in names if name)


def _list_sides(record: RunRecord) -> tuple[list[str], list[str]]:
    """Return the training and the test subjects. An early record has only ranges of them."""
    if record.account:
        return record.account.trained, record.account.tested
    return record.train_subjects.split(", "), record.test_subjects.split(", ")


def _contains_name(text: str, record: RunRecord) -> bool:
    """Return whether `text` holds the non-numeric name of a subject, between non-letters."""
    if not _has_named_subjects(record):
        return False
    trained, tested = _list_sides(record)
    unused = record.account.neither.values() if record.account else []
    names = [*trained, *tested, *(name for group in unused for name in group)]
    folded = text.casefold()
    return any(
        re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", folded)
        for name in map(str.casefold, names)
        if name and name in folded and not name.isdecimal()
    )


def _is_private(value: Any, record: RunRecord) -> bool:
    """Return whether an `extra` setting holds a path, or the name of a subject."""
    text = json.dumps(value, ensure_ascii=False)
    has_relative_path = _has_named_subjects(record) and ("/" in text or "\\" in text)
    return bool(ABSOLUTE_PATH.search(text)) or has_relative_path or _contains_name(text, record)


def _redact_departure(record: RunRecord, name: str) -> None:
    for trained in record.backbones.values():
        trained.departures = [
            f"{name} {REDACTED}" if departure.startswith(f"{name} ") else departure
            for departure in trained.departures
        ]


def _redact_training(training: Training) -> Training:
    """Drop the names: the fingerprint of a benchmark run is public, and so is no key for them."""
    if not is_custom(training.dataset):
        return training
    return training.model_copy(update={"data": REDACTED, "subjects": []})


def _redact_paths(settings: StoredSettings, keys: Iterable[str]) -> dict[str, str]:
    """Whether a path is set has a meaning, so a placeholder replaces it."""
    return {key: REDACTED for key in keys if getattr(settings, key)}


def _redact_settings(record: RunRecord) -> dict[str, Any]:
    """Return the changes to the settings of a run on custom data."""
    settings = record.settings
    trained, tested = _list_sides(record)
    datasets = {
        name: _redact_dataset(dataset) for name, dataset in settings.catalog.datasets.items()
    }
    return _redact_paths(settings, PATHS) | {
        "recipe": redact_recipe(record),
        "pattern": "",
        "sweep": {},
        "partition_lists": Partition(),
        "train_subjects": _redact_list(trained, record) if settings.train_subjects else [],
        "test_subjects": _redact_list(tested, record) if settings.test_subjects else [],
        "gallery": _redact_takes(settings.gallery, record),
        "probes": _redact_takes(settings.probes, record),
        "catalog": settings.catalog.model_copy(update={"datasets": datasets}),
    }


def _redact_dataset(dataset: Dataset) -> Dataset:
    """Keep what a report reads of a catalog entry. The record has the protocols that were used."""
    retained = dataset.model_dump(include={"schedule", "claims", "sequences", "roles"})
    return Dataset(layouts=DATASETS["folders"].layouts, **retained)


def _redact_takes(value: Any, record: RunRecord) -> Any:
    """Replace each take in the dumped groups `value` that is named after a subject."""
    if isinstance(value, dict):
        return {key: _redact_takes(item, record) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_takes(item, record) for item in value]
    if isinstance(value, str) and _contains_name(value, record):
        return f"take-{_sign(value, record.data_fingerprint)}"
    return value


def _redact_protocol(protocol: Protocol, record: RunRecord) -> Protocol:
    fields = protocol.model_dump()
    fields["gallery"] = _redact_takes(fields["gallery"], record)
    fields["probes"] = _redact_takes(fields["probes"], record)
    listed = [
        key._replace(
            subject=compute_pseudonym(key.subject, record.data_fingerprint),
            take=_redact_takes(key.take, record),
        )
        for key in protocol.listed
    ]
    fields["listed"] = sorted(listed, key=str)
    return Protocol(**fields)


def _redact_account(account: Account, record: RunRecord) -> Account:
    changes: dict[str, Any] = {
        field: _redact_list(getattr(account, field), record)
        for field in ("trained", "tested", "no_gallery", "partial_gallery")
    }
    changes["neither"] = {
        reason: _redact_list(names, record) for reason, names in account.neither.items()
    }
    return account.model_copy(update=changes)


def _redact_names(redacted: RunRecord, record: RunRecord) -> None:
    """Replace the names in the fields of `redacted`, which is a deep copy of `record`."""
    trained, tested = _list_sides(record)
    redacted.data_fingerprint = redact_fingerprint(record.data_fingerprint)
    redacted.recipe = record.recipe.replace(record.settings.recipe, redact_recipe(record))
    redacted.train_subjects = ", ".join(_redact_list(trained, record))
    redacted.test_subjects = ", ".join(_redact_list(tested, record))
    if record.account:
        redacted.account = _redact_account(record.account, record)
    for share in redacted.trained_on.values():
        share.without = _redact_list(share.without, record)
    redacted.protocols = {
        name: _redact_protocol(protocol, record) for name, protocol in record.protocols.items()
    }
