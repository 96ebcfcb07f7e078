"""An earlier run whose model this one scores or fine-tunes, and whom that model has seen."""

from pathlib import Path
from typing import NamedTuple

from gaitlib import GaitError, files
from gaitlib.config import protocols
from gaitlib.config.keys import Key
from gaitlib.config.records import TrainedBranch, TrainingJob
from gaitlib.config.settings import Settings
from gaitlib.data import leakage, signatures, store
from gaitlib.runs import lineage, portable
from gaitlib.runs.run import Run, source_of


class Origin(NamedTuple):
    """The branch that another starts from."""

    branch: TrainedBranch
    folder: Path


def origin_of(
    settings: Settings, backbone: str, seed: int, group: tuple[str, ...]
) -> Origin | None:
    """For fine-tuning, a seed that the source lacks takes one of its seeds in turn."""
    if not (source := source_of(settings)):
        return None
    jobs = [job for job in _jobs(source) if job.backbone == backbone]
    in_turn = [jobs[seed % len(jobs)]] if jobs and settings.fine_tune else []
    for job in [job for job in jobs if job.seed == seed] or in_turn:
        for branch in job.branches:
            if branch.modalities == group:
                return Origin(branch, source.branches / branch.folder)
    has = {f"{j.backbone} {b.name} (seed {j.seed})" for j in _jobs(source) for b in j.branches}
    raise GaitError(
        f"{source.out} has no {backbone} {'+'.join(group)} of seed {seed}. It has"
        f" {', '.join(sorted(has))}."
    )


def check_function(settings: Settings, name: str, ours: str) -> None:
    """A model must get its images from the function that it learned on. Empty is gaitlib's."""
    if not (source := source_of(settings)):
        return
    for branch in (branch for job in _jobs(source) for branch in job.branches):
        if name in map(source.settings.parts.store_of, branch.modalities):
            kept = source.branches / branch.folder / f"{name}.ipynb"
            if not portable.alike(ours, portable.read(kept) if kept.exists() else ""):
                theirs = f"the function in {kept}" if kept.exists() else "gaitlib's own function"
                raise GaitError(
                    f"The model learned on {name} from {theirs}. Use that in notebook 02."
                )


def split(run: Run) -> protocols.Split:
    """A run's training and test sequences, once notebook 01 has stored them."""
    index = store.read_index(run.cache / "silhouettes")
    return protocols.split(index, run.settings, not run.settings.model, list_seen_subjects(run))


def list_seen_subjects(run: Run) -> list[str]:
    """Return the names and ranges of the subjects that an inherited model was trained on."""
    return [*_list_subjects_seen_by_name(run.settings), *_list_subjects_seen_by_frames(run)]


def find_shared_names(settings: Settings, test_keys: list[Key]) -> list[str]:
    """Return the test subjects who have the name of a training subject of an earlier model."""
    names = [name for training in settings.trained_on for name in training.subjects]
    return protocols.select(protocols.subjects_of(test_keys), names, as_spelt=True)


def _list_subjects_seen_by_name(settings: Settings) -> list[str]:
    """A name identifies a person within one data path, and in every copy of a published set."""
    datasets = settings.parts.datasets
    is_published = settings.dataset_label == settings.dataset and settings.entry().sequences > 0
    population = datasets[settings.dataset].same_subjects_as or settings.dataset
    same_people = {name for name in datasets if datasets[name].same_subjects_as == population}
    same_people.add(population)
    return [
        name
        for training in settings.trained_on
        if training.data == settings.data_name or (is_published and training.dataset in same_people)
        for name in training.subjects
    ]


def _list_subjects_seen_by_frames(run: Run) -> list[str]:
    source = source_of(run.settings)
    if not source:
        return []
    source_description = lineage.describe_source(run)

    def write_subjects(directory: Path) -> None:
        index = store.read_index(run.cache / "silhouettes")
        own = signatures.compute_stored_signatures(run.cache / "silhouettes", list(index.values()))
        training = lineage.read_training_signatures(source)
        leaked = leakage.find_leaked_subjects([key.subject for key in index], own, training)
        files.write_json(directory / "subjects.json", [leaked, source_description])

    # The cache key follows the closure of `write_subjects`, and so `source_description`.
    return files.read_json(run.cached("leakage.check", write_subjects) / "subjects.json")[0]


def _jobs(source: Run) -> list[TrainingJob]:
    """Those that it scored."""
    if problem := source.problem("evaluate", need_outputs=False):
        raise GaitError(f"The run {source.out} is not finished. {problem}")
    inputs = files.read_json(source.record_path("evaluate"))["inputs"]
    return source.finished_training([name for name in inputs if name.startswith("train-")])
