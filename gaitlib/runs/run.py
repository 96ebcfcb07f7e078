"""A run folder: its settings, which stages are finished, and its cache.

Each stage ends by writing a record of the settings it used and the records it built on.
That is how a notebook, or `gaitlib run`, tells finished work from missing or stale work.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from gaitlib import GaitError
from gaitlib.config import profiles, sweeps
from gaitlib.config.records import TrainingJob, job_name
from gaitlib.config.settings import Settings, affecting
from gaitlib.data import archives
from gaitlib.files import (
    CACHE_KEY,
    RUN_MARKER,
    digest,
    from_project,
    read_json,
    read_manifest,
    read_record,
    write_json,
)
from gaitlib.runs import method, origins, outputs
from gaitlib.runs.parameters import refuse_unknown_parameters

NOTEBOOKS = {
    "preprocess": "01_preprocess.ipynb",
    "modalities": "02_modalities.ipynb",
    "train": "03_train.ipynb",
    "evaluate": "04_evaluate.ipynb",
    "report": "05_tables_and_figures.ipynb",
    "cost": "06_cost_and_speed.ipynb",
    "identify": "07_identify.ipynb",
}

# A cache is rebuilt when its code, its source or the raw data changes, or one of these settings.
_DATA, _IMAGES = affecting("preprocess") - {"catalog"}, {"aligned_size", "clean_masks", "extra"}
_OWN = _IMAGES | {"frames", "catalog"}  # for a modality of the user's
CACHES = {
    "synthetic": ({"dataset", "walkers"}, ""),
    "silhouettes": (_DATA, "synthetic"),
    "gei": (_IMAGES, "silhouettes"),
    "baseline-gei": (_IMAGES, "silhouettes"),
    "flow": ({"aligned_size", "frames"}, "silhouettes"),
}

_BEGUN: dict[Path, BaseFileLock] = {}  # kept by the kernel, since a cell may be run again


def stage_of(job: str) -> str:
    return job.split("-")[0]


def _settings_of(job: str) -> set[str]:
    return affecting("evaluate" if job == "cost" else stage_of(job))


def _located(given: Settings) -> Settings:
    """With absolute paths, and labelled as synthetic if the data says so."""
    given = given.changed(profiles.anchored(given.model_dump(), from_project))
    if given.data and Path(given.data).exists():
        return given.changed(synthetic=origins.is_synthetic(Path(given.data)))
    return given


def _wait_for(path: Path) -> BaseFileLock:
    """Take a lock, which the system frees if this process dies."""
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        print(
            f"Waiting for another process to finish {path.stem} in this folder. If that is a"
            " notebook which stopped halfway, restart its kernel.",
            flush=True,
        )
        lock.acquire()
    return lock


def _load(profile: str, overrides: Sequence[str], **given: str) -> tuple[Settings, str]:
    """The settings, and the folder that their run has by default."""
    source = str(from_project(profile)) if "." in profile or os.sep in profile else profile
    overrides = [overrides] if isinstance(overrides, str) else overrides
    loaded = _located(profiles.load(source, overrides, **given))
    if Path(source).with_name(RUN_MARKER).exists():  # a run's own settings.json
        return loaded, os.environ.get("GAITLIB_OUT", str(Path(source).parent))
    name = loaded.recipe if loaded.trained_on else Path(profile).stem
    return loaded, os.environ.get("GAITLIB_OUT", f"results/{name}-{loaded.dataset_label}")


def source_of(settings: Settings) -> Run | None:
    """The earlier run whose model these settings take."""
    if not (given := settings.model or settings.fine_tune):
        return None
    if not (record := Path(given, "run.json")).is_file():
        raise GaitError(f"The run {given}, whose model this one takes, is missing.")
    return Run(Settings(**read_manifest(record)["settings"]), out=given)


class Run:
    def __init__(
        self,
        profile: str | Path | Settings = "",
        data: str = "",
        dataset: str = "",
        out: str | Path = "",
        overrides: Sequence[str] = (),
        in_sweep: bool = False,
    ) -> None:
        """The first five are every notebook's parameters."""
        if isinstance(profile, Settings):
            self.settings = _located(profile)
        else:
            refuse_unknown_parameters()
            profile = str(profile or os.environ.get("GAITLIB_PROFILE", "demo"))
            self.settings, usual = _load(profile, overrides, data=str(data or ""), dataset=dataset)
            out = out or usual
        self.out = out = from_project(out)
        self._inputs: dict[str, str] = {}
        self._kept: Path | None = None
        read = self._record("preprocess") if self.settings.data else {}
        if read and not self.data.exists():
            self.settings = self.settings.changed(synthetic=origins.was_synthetic(read, out))
        elif read.get("is_marked_synthetic") is not None:
            self.settings = self.settings.changed(synthetic=read["is_marked_synthetic"])
        # The variants of a sweep keep their branches and caches in the sweep's folder.
        in_sweep |= out.parent.name == "variants" and (out.parents[1] / RUN_MARKER).exists()
        home = out.parents[1] if in_sweep else out
        self.branches, self.cache = home / "branches", home / "cache"
        if in_sweep:
            self.cache /= digest(self._values(_DATA | _OWN))
        for path in filter(None, (self.settings.data, self.settings.videos)):
            if Path(path).resolve().is_relative_to(home.resolve()):
                raise GaitError(
                    f"The output folder {home} holds the raw data, which stays read-only. Choose"
                    " another."
                )
        for source in filter(None, (self.settings.model, self.settings.fine_tune)):
            if Path(source).resolve() == home.resolve():
                raise GaitError(f"{home} holds the model to start from. Choose another --out.")
        if (out / RUN_MARKER).exists():
            outputs.check_folder(out)

    def __repr__(self) -> str:
        return (
            f"Run of {self.settings.recipe} on {self.settings.dataset_label}, in {self.out.name}/"
        )

    def check_folder(self) -> None:
        """Refuse a folder that holds the user's own files, or results of other data."""
        outputs.check_folder(self.out)
        if self.branches.exists() and (read := self._record("preprocess")):
            origins.refuse_other_data(read, self.settings, self.out)

    @cached_property
    def variants(self) -> list[Run]:
        """The runs of a sweep; none if this is no sweep."""
        return [
            Run(variant.settings, out=self.out / "variants" / variant.folder, in_sweep=True)
            for variant in sweeps.variants(self.settings)
        ]

    # Raw data

    @property
    def data(self) -> Path:
        return Path(self.settings.data or self.cache / "synthetic")

    @property
    def videos(self) -> Path | None:
        if self.settings.data:
            return Path(self.settings.videos) if self.settings.videos else None
        return self.data / "videos" if any((self.data / "videos").glob("*")) else None

    @property
    def _raw_data(self) -> list[Path]:
        return [Path(root) for root in (self.settings.data, self.settings.videos) if root]

    @cached_property
    def fingerprint(self) -> str:
        """Of the raw data, as it is when first asked."""
        return digest([archives.fingerprint(root) for root in self._raw_data])

    def cached(self, name: str, build: Callable[[Path], None], *code: Callable) -> Path:
        """The cache folder `name`, filled by `build` unless it is whole and up to date.

        `code` is what `build` calls, where that is bookkeeping and so is not looked into.
        """
        fields, source = CACHES.get(name, (_OWN, "silhouettes"))
        folder, record = self.cache / name, self.cache / name / CACHE_KEY
        made_from = method.of_functions(build, *code) | self._values(fields)
        if name == "silhouettes":  # later caches follow this one, and need no raw data at hand
            entry = self.settings.parts.datasets[self.settings.dataset].model_dump()
            made_from["the data"] = digest(self.fingerprint, entry)
        if source:
            made_from[source] = digest(read_record(self.cache / source / CACHE_KEY).get("from"))
        lock = _wait_for(self.cache / f"{name}.lock")
        try:
            if before := read_record(record):
                changed = method.differences(before["from"], made_from)
                why = (
                    f"{changed} changed"
                    if changed
                    else outputs.damage(folder, before["files"], record)
                )
                if not why:
                    return folder
                print(f"Making cache/{name} again: {why}.", flush=True)
            record.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            build(folder)
            write_json(
                record,
                {"from": made_from, "files": outputs.checksums(folder, sorted(folder.rglob("*")))},
            )
        finally:
            lock.release()
        return folder

    # Stages

    @cached_property
    def training_jobs(self) -> dict[str, dict[str, Any]]:
        """The grid: each job's name and notebook parameters."""
        return {
            job_name(b, s): {"backbone": b, "seed": s}
            for b in self.settings.backbones
            for s in self.settings.seeds
        }

    def record_path(self, job: str) -> Path:
        return self.out / "stages" / f"{job}.json"

    def begin(self, job: str) -> None:
        """Until `finish`, the job counts as not done, and no other process can begin it."""
        if self.settings.sweep and job not in ("cost", "report"):
            raise GaitError(
                "A sweep runs through `gaitlib run`. To step through one of its variants, give that"
                " one's settings.json as the profile."
            )
        if job == "preprocess":
            self.check_folder()
        outputs.claim(self.out)
        if (path := self.record_path(job).with_suffix(".lock")) not in _BEGUN:
            _BEGUN[path] = _wait_for(path)
        if job == "evaluate":
            self._kept = outputs.keep_scores(self.out)
        self.record_path(job).unlink(missing_ok=True)

    def finish(self, job: str, made: Sequence[Path], **facts: Any) -> None:
        if lost := [path for path in made if not path.is_file()]:
            raise GaitError(f"{lost[0]} is missing. Run {NOTEBOOKS[stage_of(job)]} from the top.")
        checksums = outputs.checksums(self.out, made)
        record = {
            "settings": self._values(_settings_of(job)),
            "inputs": self._inputs,
            "outputs": list(checksums),
            "checksums": checksums,
        } | facts
        if job == "preprocess":
            record |= origins.describe(self.settings)
        write_json(self.record_path(job), record | {"digest": digest(record)})
        if self._kept and self._kept.exists():
            outputs.drop_if_repeated(self._kept, self.out)
            if self._kept.exists():
                print(f"The earlier scores are kept in {self._kept.relative_to(self.out.parent)}.")
        self.release(job)

    def release(self, job: str) -> None:
        if lock := _BEGUN.pop(self.record_path(job).with_suffix(".lock"), None):
            lock.release()

    def require(self, job: str) -> dict[str, Any]:
        """The record of a job that this one builds on, or an error that says what to run."""
        if problem := self.problem(job):
            raise GaitError(problem)
        # Results may be moved away from their data. Where the data is at hand, it must be the same.
        if (
            job in ("preprocess", "modalities")
            and self._raw_data
            and all(root.exists() for root in self._raw_data)
            and read_json(self.record_path("preprocess"))["fingerprint"] != self.fingerprint
        ):
            raise GaitError(f"Run notebook {NOTEBOOKS['preprocess']} again: the data has changed.")
        record = read_json(self.record_path(job))
        self._inputs[job] = record["digest"]
        return record

    def require_scores(self) -> None:
        """This run's own, or those of every variant of its sweep."""
        for variant in self.variants:
            self._inputs[f"{variant.out.name}/evaluate"] = variant.require("evaluate")["digest"]
        if not self.variants:
            self.require("evaluate")

    def problem(self, job: str, need_outputs: bool = True) -> str:
        """Why a job's results cannot be used with these settings; empty if they can."""
        if not self.record_path(job).exists():
            earlier = list(NOTEBOOKS)[: list(NOTEBOOKS).index(stage_of(job))]
            missing = [NOTEBOOKS[s] for s in earlier if not any(self.out.glob(f"stages/{s}*.json"))]
            names = ", then ".join([*missing, NOTEBOOKS[stage_of(job)]])
            return f"Run {names} first, with the same parameters: {self.out} has no such results."
        for owner, name, _ in self._built_on(job):
            if problem := owner.problem(name, need_outputs=False):
                return problem
        why = self.why_outdated(job, need_outputs)
        return why and f"Run notebook {NOTEBOOKS[stage_of(job)]} again: {why}."

    def why_outdated(self, job: str, need_outputs: bool = True) -> str:
        """What has happened since the job finished, if it bears on its results."""
        if not (record := self._record(job)):
            return f"{self.record_path(job)} is missing or damaged"
        now = self._values(_settings_of(job))
        # A record lacks the settings that were added since, whose defaults change nothing.
        before = (
            Settings().model_dump(mode="json")
            | {"gpu_path": self.settings.gpu_path}
            | record["settings"]
        )
        if changed := method.differences({name: before[name] for name in now}, now):
            return f"{changed} changed"
        for owner, name, expected in self._built_on(job):
            if owner._record(name).get("digest") != expected:
                return f"{NOTEBOOKS[stage_of(name)]} has new results"
        if not need_outputs:
            return ""
        if lost := [path for path in record["outputs"] if not (self.out / path).exists()]:
            return f"{self.out / lost[0]} is missing"
        return outputs.damage(self.out, record.get("checksums", {}), self.record_path(job))

    def _built_on(self, job: str) -> Iterator[tuple[Run, str, str]]:
        """The run, name and digest of each job whose results this one used."""
        for path, expected in self._record(job).get("inputs", {}).items():
            folder, _, name = path.rpartition("/")
            yield (
                next((run for run in self.variants if run.out.name == folder), self),
                name,
                expected,
            )

    def _record(self, job: str) -> dict[str, Any]:
        return read_record(self.record_path(job))

    def finished_training(self, only: Sequence[str] = ()) -> list[TrainingJob]:
        """The training jobs named, or else all that fit these settings."""
        present = sorted(path.stem for path in self.out.glob("stages/train-*.json"))
        names = only.replace(",", " ").split() if isinstance(only, str) else only
        names = names or [n for n in present if n in self.training_jobs or not self.problem(n)]
        jobs = [TrainingJob(**self.require(name)) for name in names or list(self.training_jobs)[:1]]
        for job in jobs:
            if any(each.backbone == job.backbone and each.changes != job.changes for each in jobs):
                raise GaitError(
                    f"The seeds of {job.backbone} were trained with different epochs or"
                    f" image_size. Run {NOTEBOOKS['train']} alike for each."
                )
        return jobs

    def first_models(self, backbone: str, owner: Run) -> dict[str, Path]:
        """The first combination's trunks, once trained. `owner` is this run or a variant."""
        if owner.problem(name := job_name(backbone, owner.settings.seeds[0])):
            return {}
        job = TrainingJob(**(record := owner._record(name)))
        self._inputs[name if owner is self else f"{owner.out.name}/{name}"] = record["digest"]
        first = next(each for each in owner.settings.combinations if each not in job.skipped)
        return {m: job.branch_with(m).model_path(self.branches, m) for m in first.split("+")}

    def _values(self, fields: set[str]) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", include=fields)
