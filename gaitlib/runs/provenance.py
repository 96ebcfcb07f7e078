"""Find out what a run's scores came from, for its `run.json`."""

import platform
import statistics
import subprocess
from pathlib import Path

import pandas as pd
import psutil
from joblib import cpu_count

from gaitlib import files
from gaitlib.config.datasets import Protocol
from gaitlib.config.keys import Key
from gaitlib.config.protocols import Split, as_ranges, subjects_of
from gaitlib.config.records import TrainedBranch, TrainingJob
from gaitlib.config.settings import AFFECTS, Settings
from gaitlib.data import store
from gaitlib.files import PACKAGE
from gaitlib.modalities.images import Modalities
from gaitlib.runs.lineage import has_complete_evidence
from gaitlib.runs.planning import schedule
from gaitlib.runs.record import (
    BranchTraining,
    RunRecord,
    StoredSettings,
    TrainedBackbone,
    TrainingShare,
)
from gaitlib.runs.run import Run, source_of
from gaitlib.runs.transfer import find_shared_names, list_seen_subjects
from gaitlib.runs.versions import list_versions
from gaitlib.scoring import accounting

RECIPE = [name for name, affects in AFFECTS.items() if affects.noted and name != "extra"]
WHOLE = 0.95  # of a data set's sequences; every real copy has a few that cannot be used


def hardware() -> str:
    return (
        f"{platform.system()} {platform.machine()}, {cpu_count()} cores,"
        f" {psutil.virtual_memory().total / 2**30:.0f} GB"
    )


def departures(settings: Settings, job: TrainingJob) -> list[str]:
    """How a job's training differs from the paper's."""
    ours, paper = (
        settings.changed(**job.changes),
        Settings(dataset=settings.dataset, catalog=settings.catalog),
    )
    found = [f"{name} {value}" for name, value in ours.extra.items()] + [
        f"{name} {getattr(ours, name)}"
        for name in RECIPE
        if getattr(ours, name) != getattr(paper, name)
    ]
    trained = dict.fromkeys(branch.modalities[-1] for branch in job.branches)
    for name in ("epochs", "batch_size", "augment"):
        used, published = (
            {m: schedule(s, job.backbone, m)[name] for m in trained} for s in (ours, paper)
        )
        if used != published:
            each = "/".join(f"{modality} {value}" for modality, value in used.items())
            found.append(
                f"{name} {each if len(set(used.values())) > 1 else next(iter(used.values()))}"
            )
    return found


def describe_run(
    run: Run,
    jobs: list[TrainingJob],
    split: Split,
    scored: list[Key],
    protocols: dict[str, Protocol],
) -> RunRecord:
    settings, source = run.settings, run.require("preprocess")
    images = Modalities(run.cache, settings)
    found = files.read_csv(run.out / "sequences.csv")["subject"]
    lost = set(split.test) - set(scored)
    seen = list_seen_subjects(run)
    account = accounting.account(images.keys("gei"), split, settings, found, lost, seen)
    trained_on = {
        branch.name: _trained_on(split.train, [images.keys(m) for m in branch.modalities])
        for job in jobs
        for branch in job.branches
    }
    # Whichever side of the split they are on: a model from elsewhere has no training side.
    unusable = len(lost) + len(split.train) - min(had.sequences for had in trained_on.values())
    usable = len(images.keys("gei")) - unusable
    earlier_run = source_of(settings)
    synthetic = settings.dataset_label != settings.dataset
    size, grey = _aligned_frames(run) if source["kind"] == "pickle" else (None, False)
    return RunRecord(
        dataset=settings.dataset_label,
        recipe=settings.recipe,
        synthetic=synthetic,
        whole=not synthetic and 0 < WHOLE * settings.entry().sequences <= usable,
        source=source["kind"],
        frame_size=size,
        grey_edges=grey,
        flow_source=source["flow_source"],
        data_fingerprint=source["content"],
        train_subjects=as_ranges(account.trained),
        test_subjects=as_ranges(account.tested),
        train_count=len(account.trained),
        test_count=len(account.tested),
        train_sequences=len(split.train),
        test_sequences=account.test_sequences,
        left_out=len(lost),
        has_source_evidence=earlier_run is None or has_complete_evidence(earlier_run),
        shared_name_count=len(find_shared_names(settings, split.test)),
        views=list(account.views),
        account=account,
        trained_on=trained_on,
        protocols=protocols,
        backbones={
            name: _describe_backbone(run, [job for job in jobs if job.backbone == name])
            for name in dict.fromkeys(job.backbone for job in jobs)
        },
        settings=StoredSettings(**settings.model_dump()),
        versions=list_versions(),
        commit=_commit(),
        hardware=hardware(),
    )


def _aligned_frames(run: Run) -> tuple[tuple[int, int], bool]:
    """Their commonest height and width, and whether any walk has grey pixels."""
    firsts = [frames[0] for frames in store.read_index(run.cache / "silhouettes").values()]
    size = statistics.mode((int(row["frame_height"]), int(row["frame_width"])) for row in firsts)
    return size, any(row["channels"] != store.BITS for row in firsts)


def _describe_backbone(run: Run, jobs: list[TrainingJob]) -> TrainedBackbone:
    """`jobs` are the seeds of one backbone."""
    job = jobs[-1]
    saved = {branch.name: branch.read_facts(run.branches) for branch in job.branches}
    first = next(iter(saved.values()))
    trainings = [_describe_training(run, each, b) for each in jobs for b in each.branches]
    return TrainedBackbone(
        weights=first["recipe"]["weights"],
        departures=departures(run.settings, job),
        fewest_steps=min(branch.steps for branch in job.branches),
        capped=any(branch.is_capped(run.branches) for branch in job.branches),
        skipped=job.skipped,
        device=" and ".join(sorted({training.device for training in trainings})),
        precision=" and ".join(sorted({training.precision for training in trainings})),
        trainings=trainings,
        weights_revision=first.get("weights_revision"),
        flops=first.get("flops"),
        branch_flops={name: facts.get("flops") for name, facts in saved.items()},
        branches={b.name: files.digest(b.recipe | {"seed": 0}) for b in job.branches},
    )


def _describe_training(run: Run, job: TrainingJob, branch: TrainedBranch) -> BranchTraining:
    facts = branch.read_facts(run.branches)
    return BranchTraining(
        branch=branch.name,
        seed=job.seed,
        device=facts["device"],
        precision=branch.precision,
        versions=facts.get("versions", {}),
        weights_revision=facts.get("weights_revision"),
    )


def _trained_on(train: list[Key], modalities: list[set[Key]]) -> TrainingShare:
    """A branch trains on the sequences that have all of its modalities."""
    keys = set(train).intersection(*modalities)
    subjects = set(subjects_of(keys))
    without = [name for name in subjects_of(train) if name not in subjects]
    return TrainingShare(subjects=len(subjects), sequences=len(keys), without=without)


def training_history(folder: Path, jobs: list[TrainingJob]) -> pd.DataFrame:
    rows = [
        {"backbone": job.backbone, "seed": job.seed, "branch": branch.name} | epoch
        for job in jobs
        for branch in job.branches
        for epoch in files.read_json(folder / branch.folder / "branch.json")["history"]
    ]
    return pd.DataFrame(rows)


def _commit() -> str:
    if not (PACKAGE.parent / ".git").exists():
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(
            command, cwd=PACKAGE, capture_output=True, text=True, check=False
        ).stdout.strip()
    except OSError:
        return ""
