"""The evidence that a run keeps with its models: whom they were trained on, and which way.

Neither depends on `cache/`. A run that takes another's model inherits both.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from gaitlib import GaitError, files
from gaitlib.config import protocols
from gaitlib.config.keys import Key
from gaitlib.data import direction, inventory, screening, signatures, store
from gaitlib.data.signatures import Signature
from gaitlib.runs.run import Run, source_of
from gaitlib.synthetic import layouts

SIGNATURE_FILE = "training_signatures.npz"


def write_training_signatures(run: Run, training_keys: list[Key]) -> Path:
    """Store the signatures of `training_keys`, after those of every earlier model of the chain."""
    directory = run.cache / "silhouettes"
    index = store.read_index(directory)
    sequences = [] if run.settings.model else [index[key] for key in training_keys]
    digest = files.digest(store.content_digest(sequences), describe_source(run))
    path = run.out / SIGNATURE_FILE
    with FileLock(run.out / "stages/signatures.lock"):  # the jobs of a run share the file
        if signatures.read_digest(path) != digest:
            source = source_of(run.settings)
            inherited = read_training_signatures(source) if source else []
            computed = signatures.compute_stored_signatures(directory, sequences)
            signatures.save_signatures(path, inherited + computed, digest)
    return path


def describe_source(run: Run) -> list:
    """Return JSON values that change whenever the source run's training sequences do."""
    source = source_of(run.settings)
    if not source:
        return []
    training = [training.model_dump() for training in run.settings.trained_on]
    content = files.read_record(source.record_path("preprocess")).get("content")
    return [training, content, signatures.read_digest(source.out / SIGNATURE_FILE)]


def read_training_signatures(run: Run) -> list[Signature]:
    """Return the signatures of all sequences that the models of `run` were trained on.

    Version 0.1 stored none, so for its runs they are computed from the cache or the raw data.
    """
    if (run.out / SIGNATURE_FILE).exists():
        return signatures.load_signatures(run.out / SIGNATURE_FILE)
    source = _find_source(run)
    inherited = read_training_signatures(source) if source else []
    if run.settings.model or not _has_frames(run):
        return inherited
    with _open_silhouettes(run) as directory:
        index = store.read_index(directory)
        sequences = [index[key] for key in protocols.split(index, run.settings).train]
        return inherited + signatures.compute_stored_signatures(directory, sequences)


def has_complete_evidence(run: Run) -> bool:
    """Return whether `read_training_signatures` covers every model of the chain."""
    if (run.out / SIGNATURE_FILE).exists():
        return files.read_record(run.out / "run.json").get("has_source_evidence", True)
    source = _find_source(run)
    if run.settings.trained_on and not (source and has_complete_evidence(source)):
        return False
    return bool(run.settings.model) or _has_frames(run)


def _find_source(run: Run) -> Run | None:
    """Return the run whose model `run` took, unless there is none or it has been moved."""
    path = run.settings.model or run.settings.fine_tune
    return source_of(run.settings) if Path(path, "run.json").is_file() else None


def measure_direction(directory: Path) -> int:
    """Return the direction of most sequences in a store: LEFT, RIGHT, or 0 if there is none."""
    sequences = [frames for frames in store.read_index(directory).values() if len(frames) > 1]
    return screening.usual_heading(directory, sequences)


def read_direction(run: Run) -> int:
    """Return the walking direction that the models of a finished run expect, or 0."""
    record = files.read_json(run.record_path("preprocess"))
    if "direction" in record:
        return record["direction"]
    if _has_cache(run) or (record.get("own_data") and _has_frames(run)):
        with _open_silhouettes(run) as directory:
            return measure_direction(directory)
    # Custom sequences of which none was mirrored may all go right, as the next ones then will.
    if record.get("own_data") and not files.read_csv(run.out / "sequences.csv")["turned"].any():
        return 0
    return direction.LEFT


def select_input_direction(run: Run) -> int:
    """Return the direction to which `run` mirrors custom data. 0 leaves it to the defaults."""
    source = source_of(run.settings)
    if not source:
        return 0
    if source.settings.data == run.settings.data:  # it is mirrored exactly as it was there
        return files.read_json(source.record_path("preprocess")).get("input_direction", 0)
    return read_direction(source) or direction.LEFT


@contextmanager
def _open_silhouettes(run: Run) -> Iterator[Path]:
    """Yield the run's frame store, or else a temporary one that is rebuilt from its raw data."""
    if _has_cache(run):
        yield run.cache / "silhouettes"
        return
    settings = run.settings
    input_direction = select_input_direction(run) if _find_source(run) else 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        data = Path(settings.data or f"{temporary_directory}/synthetic")
        if not settings.data:
            layouts.write(data, settings.dataset, settings.walkers)
        directory = Path(temporary_directory, "silhouettes")
        directory.mkdir()
        dataset = settings.entry()
        inventory.build(directory, data, None, dataset, input_direction, checks_duplicates=False)
        yield directory


def _has_cache(run: Run) -> bool:
    return (run.cache / "silhouettes" / files.CACHE_KEY).exists()


def _has_frames(run: Run) -> bool:
    """Return whether the run's cache or its unchanged raw data is at hand."""
    if _has_cache(run) or not run.settings.data:
        return True
    try:
        return run.fingerprint == files.read_json(run.record_path("preprocess"))["fingerprint"]
    except GaitError:  # the data was moved
        return False
