"""Which data a run's folder belongs to, and whether that data is synthetic."""

import os
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from gaitlib import GaitError
from gaitlib.config.settings import SYNTHETIC_MARKER, Settings
from gaitlib.data import archives
from gaitlib.files import digest, read_json

MAX_LISTED_TAR_BYTES = 2**25  # listing a tar reads all of it; notebook 01 does that for the rest


def is_synthetic(data: Path) -> bool:
    """Whether the walkers' marker lies in the data, or in the folder that it was taken from."""
    if data.is_file() and zipfile.is_zipfile(data):
        with zipfile.ZipFile(data) as archive:
            return any(name.endswith(SYNTHETIC_MARKER) for name in archive.namelist())
    if data.is_file() and data.stat().st_size < MAX_LISTED_TAR_BYTES:
        with suppress(*archives.DAMAGED), tarfile.open(data) as tar:  # notebook 01 reports those
            if any(member.name.endswith(SYNTHETIC_MARKER) for member in tar):
                return True
    inside = (data.glob("*/" * depth + SYNTHETIC_MARKER) for depth in range(3))
    return (data.parent / SYNTHETIC_MARKER).exists() or any(any(found) for found in inside)


def describe(settings: Settings) -> dict[str, Any]:
    """For the record of notebook 01, which outlives the data."""
    return {
        "synthetic": settings.dataset_label != settings.dataset,
        "listing": _listing(settings.data),
    }


def was_synthetic(record: dict[str, Any], out: Path) -> bool:
    if "synthetic" not in record and (out / "run.json").exists():  # format 1 keeps it only there
        record = read_json(out / "run.json")
    return bool(record.get("synthetic"))


def refuse_other_data(record: dict[str, Any], settings: Settings, out: Path) -> None:
    """Data may grow in its place, and may be moved or copied. Anything else is another study."""
    dataset, data = record["settings"]["dataset"], record["settings"]["data"]
    same = dataset == settings.dataset and bool(data) == bool(settings.data)
    if same and data != settings.data:
        before = record.get("listing") or _listing(data)
        same = before in ("", _listing(settings.data))
    if not same:
        raise GaitError(
            f"{out} holds results of other data: {dataset}, from {data or 'the synthetic walkers'}."
            " Choose another --out. If it is the same data in another form, copy branches/ there"
            " first, and nothing is trained again."
        )


def _listing(data: str) -> str:
    """Of the files' names and sizes, which a copy keeps. Empty if there is no such data."""
    if not data or not Path(data).exists():
        return ""
    summary = ""
    for folder, names in archives.walk(Path(data)):
        paths = filter(os.path.exists, (f"{folder}/{name}" for name in names))
        summary = digest(summary, [(os.path.relpath(p, data), os.path.getsize(p)) for p in paths])
    return summary
