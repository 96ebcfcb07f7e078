"""What a command may write over, and whether what it wrote is still whole.

It writes only into a folder that is its own: one that it marked before, or one that holds
nothing under the names that it uses. Files under other names are never touched. Results that it
replaces with different ones are kept in `earlier/`.
"""

import filecmp
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from gaitlib import GaitError
from gaitlib.files import (
    CACHE_KEY,
    FORMAT,
    RUN_MARKER,
    read_json,
    read_manifest,
    read_record,
    replacing,
    write_json,
)

SCORE_TABLES = [
    *("rank1", "subjects", "cmc", "history", "occlusion", "summary", "claims", "cost"),
    *("verification", "det"),
]
EXPORTED = [
    "run.json",
    "recipes.csv",
    *(f"{name}.csv{ending}" for name in SCORE_TABLES for ending in ("", ".gz")),
]
SCORES = [
    *EXPORTED,
    "report.html",
    "tables",
    "figures",
    "matches",
    "failures.npz",
    "submission.csv",
]
IN_A_RUN = [
    *SCORES,
    *("benchmarks", "branches", "cache", "cycles.csv", "earlier", "examples.npz", "identify"),
    *("models", "plan.json", "sequences.csv", "settings.json", "stages", "sweep.csv"),
    *("training_signatures.npz", "variants"),
]
REPORTED = ["report.html", "claims.csv", "tables", "figures"]
IDENTIFIED = {  # how each file of `identify` starts
    "matches.csv": b"clip,answer,",
    "gallery.csv": b"role,person,",
    "rates.csv": b"error,rate,",
    "matches.png": b"\x89PNG",
}
COMBINED_REPORT = "stages/report-of-given-runs"  # marks a report that is not the run's own


def refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_symlink() or (any(path.iterdir()) if path.is_dir() else path.exists()):
            raise GaitError(
                f"{path} was not made by gaitlib, and would be overwritten. Choose another output"
                " folder."
            )


def check_folder(out: Path) -> None:
    """Raises unless a run may write there."""
    if not (out / RUN_MARKER).exists():
        brought_along = any(out.glob("branches/*/branch.json"))  # from another run, to reuse
        refuse_foreign(out, [name for name in IN_A_RUN if name != "branches" or not brought_along])
    elif read_record(out / RUN_MARKER):
        read_manifest(out / RUN_MARKER)


def claim(out: Path) -> None:
    check_folder(out)
    if not read_record(out / RUN_MARKER):
        write_json(out / RUN_MARKER, {"format": FORMAT})


def check_executed_notebook(path: Path, source: Path) -> None:
    """A run's folder may be a project's too, whose own notebooks have the same names."""
    if read_record(path):  # a kill can leave half of one
        marks = read_json(path).get("metadata", {}).get("papermill", {})
        if path.samefile(source) or marks.get("input_path") == marks.get("output_path"):
            refuse_foreign(path.parent, [path.name])


def check_table(path: Path, first_columns: str) -> None:
    """Raise unless `path` is free or an earlier table of its kind, and no run or export owns it."""
    check_not_managed(path)
    _check_header(path, first_columns.encode())


def check_not_managed(path: Path) -> None:
    """Raise if `path` is, or is inside, an output of a run, a report or an export."""
    resolved = path.resolve()
    for directory in resolved.parents:
        is_managed = (directory / RUN_MARKER).exists() or _holds_scores(directory)
        if is_managed and resolved.relative_to(directory).parts[0] in [*IN_A_RUN, RUN_MARKER]:
            raise GaitError(f"{path} belongs to the results in {directory}. Choose another path.")


def check_export_directory(directory: Path, run: Path) -> None:
    """Raise unless `directory` is free of exported file names, or holds an earlier export."""
    if directory.resolve() == run.resolve() or (directory / "stages").exists():
        raise GaitError(f"{directory} is a run's own folder. Export to another.")
    check_not_managed(directory)
    if not _holds_scores(directory):
        refuse_foreign(directory, EXPORTED)


def check_report_directory(directory: Path, runs: Sequence[Path]) -> None:
    """Raise if `directory` holds a run that is not among the reported `runs`."""
    check_folder(directory)
    holds_run = any((directory / name).exists() for name in ("settings.json", "sequences.csv"))
    if holds_run and directory.resolve() not in [run.resolve() for run in runs]:
        raise GaitError(
            f"{directory} holds another run, whose report would be replaced. Choose another --out."
        )


def check_identify_directory(directory: Path) -> None:
    """Raise if `directory` holds a file of the user's under a name that `identify` writes."""
    for name, header in IDENTIFIED.items():
        _check_header(directory / name, header)
    if not (directory / "matches.csv").exists():
        refuse_foreign(directory, ["matches.png"])


def _check_header(path: Path, header: bytes) -> None:
    if path.is_dir():
        raise GaitError(f"{path} is a directory, where a file is to be written.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(len(header)) != header:
                refuse_foreign(path.parent, [path.name])


def _holds_scores(directory: Path) -> bool:
    return "data_fingerprint" in read_record(directory / "run.json")


@contextmanager
def replace_outputs(directory: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield a staging directory, whose files then replace the files `names` in `directory`.

    If any existing file would change or disappear, all of them are first kept in `earlier/`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as temporary_path:
        staging_directory = Path(temporary_path)
        yield staging_directory
        existing = [name for name in names if (directory / name).is_file()]
        unchanged = filecmp.cmpfiles(directory, staging_directory, existing, shallow=False)[0]
        if unchanged != existing:
            archive_files(directory, existing)
        for name in existing:
            if not (staging_directory / name).exists():
                (directory / name).unlink()
        for path in list(staging_directory.iterdir()):
            path.replace(directory / path.name)


def archive_files(directory: Path, names: Sequence[str]) -> None:
    """Copy the files `names` to a new directory in `earlier/`, and print where they are."""
    first_choice = _get_archive_path(directory / names[0])
    archive = first_choice
    number = 1
    while archive.exists():  # several results may have been written within one second
        number += 1
        archive = first_choice.with_name(f"{first_choice.name}-{number}")
    _copy_to_archive(directory, names, archive)
    print(f"The earlier results are kept in {archive}.")


def keep_report(out: Path, is_combined: bool) -> Path | None:
    """Copy the report in `out` to `earlier/`, unless a run is only updating its own report.

    `is_combined` says whether the new report is of given runs. Return the copy's directory.
    """
    marker = out / COMBINED_REPORT
    if not (out / "report.html").exists() or not (is_combined or marker.exists()):
        return None
    archive = _get_archive_path(out / "report.html", suffix="-report")
    if not archive.exists():
        _copy_to_archive(out, REPORTED, archive)
    return archive


def finish_report(out: Path, is_combined: bool, archive: Path | None) -> None:
    """Record the kind of the report in `out`, and drop the `archive` if it is the same report."""
    if is_combined:
        (out / COMBINED_REPORT).touch()
    else:
        (out / COMBINED_REPORT).unlink(missing_ok=True)
    if archive and archive.exists():
        drop_if_repeated(archive, out, "report.html")
    if archive and archive.exists():
        print(f"The earlier report is kept in {archive}.")


def _get_archive_path(path: Path, suffix: str = "") -> Path:
    """Return a directory in the `earlier/` beside `path`, named after its modification time."""
    modified = datetime.fromtimestamp(path.stat().st_mtime)
    return path.parent / "earlier" / f"{modified:%Y-%m-%d-%H%M%S}{suffix}"


def _copy_to_archive(directory: Path, names: Iterable[str], archive: Path) -> None:
    temporary_path = archive.with_name(".partial")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(parents=True)
    for name in names:
        if (directory / name).is_dir():
            shutil.copytree(directory / name, temporary_path / name)
        elif (directory / name).exists():
            shutil.copy(directory / name, temporary_path / name)
    temporary_path.rename(archive)


def remove_outdated(out: Path, job: str, written: list[Path]) -> None:
    """Remove what only an earlier pass of this job wrote. The user's files beside them stay."""
    listing = out / "stages" / f"{job}-files.txt"
    names = [path.relative_to(out).as_posix() for path in written]
    before = listing.read_text("utf-8").splitlines() if listing.exists() else []
    for path in (out / name for name in set(before) - set(names)):
        if path.is_file():
            path.unlink()
    with replacing(listing) as scratch:
        scratch.write_text("\n".join(names), "utf-8")


def keep_scores(out: Path) -> Path | None:
    """Copy a run's scores to `earlier/`, under the time at which they were made."""
    if not (out / "run.json").exists():
        return None
    kept = _get_archive_path(out / "run.json")
    if not kept.exists():
        _copy_to_archive(out, SCORES, kept)
    return kept


def drop_if_repeated(kept: Path, out: Path, name: str = "summary.csv") -> None:
    """Delete the copy `kept` if its file `name` equals the one in `out`."""
    before, now = (checksums(folder, [folder / name]) for folder in (kept, out))
    if before == now:
        shutil.rmtree(kept)
        if not any(kept.parent.iterdir()):
            kept.parent.rmdir()


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, list[int]]:
    """The size and CRC of each file that exists, by its path from `folder`."""
    return {
        Path(os.path.relpath(path, folder)).as_posix(): [path.stat().st_size, _crc(path)]
        for path in paths
        if path.is_file()
    }


def damage(folder: Path, expected: dict[str, list[int]], recorded: Path) -> str:
    """Names the first file that is not as it was. Only those newer than their record are read."""
    for name, (size, crc) in expected.items():
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        touched = path.stat().st_mtime_ns > recorded.stat().st_mtime_ns
        if path.stat().st_size != size or (touched and _crc(path) != crc):
            return f"{path} is damaged or was changed"
        if path.name == CACHE_KEY and (lost := damage(path.parent, read_json(path)["files"], path)):
            return lost
    return ""


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc
