"""Copy a run's scores, without images, paths, or the subject names of custom data."""

import gzip
import shutil
from pathlib import Path

from gaitlib import GaitError, files
from gaitlib.report import results
from gaitlib.runs import outputs, redaction
from gaitlib.runs.record import RunRecord

COMPRESS_OVER = 300_000  # bytes
MADE_BY = {"claims": "report", "cost": "cost"}  # the others come with run.json


def export(run: Path, folder: Path, with_names: bool = False) -> None:
    """Export the scores in `run`. Of a sweep, export its table and its first variant's scores.

    Unless `with_names` is true, pseudonyms replace the subject names of custom data.
    """
    outputs.check_export_directory(folder, run)
    variants = results.variants_in(run)
    if variants and not results.is_current(run, "report"):
        raise GaitError(f"The sweep in {run} has no report of its latest scores. Run it again.")
    scored = variants[0] if variants else run
    (study,) = results.load_checked([scored.absolute()])
    record = study.record
    if with_names:
        shared_record = redaction.remove_directories(record)
    else:
        shared_record = redaction.redact_record(record)
    _check_no_names_remain(folder, shared_record)
    recipes = {} if with_names else results.get_redacted_recipes(run)
    tables = {"recipes.csv": run / "tables/recipes.csv"} if variants else {}
    for name in outputs.SCORE_TABLES:
        if name not in MADE_BY or results.is_current(scored, MADE_BY[name]):
            paths = scored.glob(f"{name}.csv*")
            tables |= {path.name: path for path in paths if path.name in outputs.EXPORTED}
    with outputs.replace_outputs(folder, outputs.EXPORTED) as staging_directory:
        shared_record.write(staging_directory)
        for name, source in tables.items():
            path = _copy_uncompressed(source, staging_directory / name.removesuffix(".gz"))
            if (
                path.stem == "subjects"
                and shared_record.data_fingerprint != record.data_fingerprint
            ):
                files.write_csv(path, redaction.redact_subjects(files.read_csv(path), record))
            _rename_recipes(path, recipes)
            _compress_if_large(path)


def _check_no_names_remain(folder: Path, shared_record: RunRecord) -> None:
    """Raise if a replaced export would carry names along in the `earlier/` of one without."""
    if redaction.has_private_names(shared_record):
        return
    for path in [folder / "run.json", *folder.glob("earlier/*/run.json")]:
        if path.is_file() and redaction.has_private_names(RunRecord.read(path.parent)):
            raise GaitError(
                f"{path.parent} holds an export with the subject names of custom data, which would"
                " be shared with this one. Export to a new directory."
            )


def _copy_uncompressed(source: Path, destination: Path) -> Path:
    if source.suffix == ".gz":
        destination.write_bytes(gzip.decompress(source.read_bytes()))
    else:
        shutil.copyfile(source, destination)
    return destination


def _rename_recipes(path: Path, recipes: dict[str, str]) -> None:
    """Replace each key of `recipes` by its value. Long keys go first: one may start another."""
    for recipe in sorted(recipes, key=len, reverse=True):
        path.write_bytes(path.read_bytes().replace(recipe.encode(), recipes[recipe].encode()))


def _compress_if_large(path: Path) -> None:
    if path.stem in results.TABLES and path.stat().st_size > COMPRESS_OVER:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()
