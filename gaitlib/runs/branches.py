"""A branch is one trained network, kept under a hash of all that it depends on.

That one rule gives reuse between combinations, resumption, and freedom from stale models.
"""

import json
import math
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock

from gaitlib import GaitError, files
from gaitlib.config.keys import KEY, Key
from gaitlib.config.records import TrainedBranch
from gaitlib.config.settings import AFFECTS, BEYOND_THE_PAPER
from gaitlib.runs import method, migration
from gaitlib.runs.transfer import Origin
from gaitlib.scoring.matching import check_features

SHARED_SETTINGS = {name for name, affects in AFFECTS.items() if affects.hashed == "always"}
FULL, HALF, BFLOAT = "float32", "mixed_float16", "mixed_bfloat16"
# Of its initial value that a moving statistic may keep: 240 steps at a momentum of 0.9, and 2,500
# at 0.99. It is this small because true variances can be tiny, and the weights move meanwhile.
MAX_INITIAL_FRACTION = 1e-11


@dataclass(frozen=True)
class Branch:
    modalities: tuple[str, ...]  # one, or those trained jointly
    recipe: dict[str, Any]  # everything in the hash
    folder: Path
    train: list[Key]
    test: list[Key]
    test_digest: str
    images: int  # in one epoch
    precision: str = FULL
    code: dict[str, str] = field(default_factory=dict)  # a digest of each function that trains it
    samples: tuple[tuple[int, ...], ...] = ()  # what a trunk takes, for each modality
    many: bool = False  # whether a sequence has many images in its first modality
    functions: dict[str, Path] = field(default_factory=dict)  # the user's own, by their store
    origin: Origin | None = None  # the earlier branch that it starts from
    adopted: bool = False  # it is that branch, and is not trained here

    @property
    def name(self) -> str:
        return "+".join(self.modalities)

    @property
    def backbone(self) -> str:
        return self.recipe["backbone"]

    @property
    def seed(self) -> int:
        return self.recipe["seed"]

    @property
    def classes(self) -> int:
        return self.recipe["classes"]

    @property
    def batch_size(self) -> int:
        return min(self.recipe["batch_size"], max(self.images, 1))

    @property
    def steps(self) -> int:
        """In one epoch. A last, short batch is dropped: it would upset batch normalisation."""
        least = math.ceil(self.recipe.get("min_steps", 0) / self.recipe["epochs"])
        steps = max(self.images // self.batch_size, least, 1)
        return min(steps, self.recipe["max_steps"] or steps)

    @property
    def epochs(self) -> int:
        return min(self.recipe["epochs"], (self.recipe["max_steps"] or 10**12) // self.steps)

    @property
    def images_a_step(self) -> int:
        """For a progress bar that moves evenly from one branch to the next."""
        return self.batch_size * sum(math.prod(shape[:-3]) for shape in self.samples)

    @property
    def tuned(self) -> bool:
        """Whether it takes the GPU's path."""
        return self.precision != FULL

    @property
    def network_key(self) -> str:
        """The same for branches that can be trained on one compiled network."""
        shared = {name: self.recipe.get(name) for name in [*SHARED_SETTINGS, *BEYOND_THE_PAPER]}
        own = [
            self.recipe.get(name)
            for name in ("backbone", "weights", "seed", "classes", "code of fit")
        ]
        return files.digest(shared, own, self.samples, self.precision)

    @property
    def trained(self) -> bool:
        return (self.folder / "branch.json").exists()

    @property
    def embedded(self) -> bool:
        return all(path.exists() for path in self.results)

    @property
    def results(self) -> list[Path]:
        made = [self.embeddings_path(modality) for modality in self.modalities]
        return [*made, self.occlusion_path] if self.name == "gei" else made

    @property
    def files(self) -> list[Path]:
        return [self.folder / "branch.json", *map(self.model_path, self.modalities), *self.results]

    @property
    def steps_left(self) -> int:
        if self.trained or self.adopted:
            return 0
        return (self.epochs - len(self.checkpoint_history())) * self.steps

    @property
    def checkpoint_path(self) -> Path:
        return self.folder / "checkpoint.npz"

    @property
    def occlusion_path(self) -> Path:
        return self.folder / f"occlusion-{self.test_digest}.json"

    def has_converged_statistics(self, momentum: float) -> bool:
        """Return whether the training is long enough for batch normalization of this `momentum`."""
        return momentum ** (self.epochs * self.steps) <= MAX_INITIAL_FRACTION

    def checkpoint_history(self) -> list[dict[str, float]]:
        """The epochs that an interrupted training finished."""
        if not self.checkpoint_path.exists():
            return []
        with np.load(self.checkpoint_path) as saved:
            return json.loads(saved["history"].item())

    def prepare(self) -> list[str]:
        """Clear away what is damaged. Returns what the user should hear about work done again."""
        with self.lock():
            damaged = self._discard_damaged()
            for name, path in self.functions.items():
                with files.replacing(self.folder / f"{name}.ipynb") as scratch:
                    shutil.copyfile(path, scratch)
            if self.adopted and self.origin and not self.trained:
                self._adopt(self.origin.folder)
        if self.trained:
            return damaged + migration.list_outdated_methods(self)
        return damaged or self._why_again()

    def _adopt(self, folder: Path) -> None:
        for name in [*(self.model_path(m).name for m in self.modalities), "branch.json"]:
            if not _is_whole(folder / name):
                raise GaitError(f"{folder / name} is missing or damaged.")
            with files.replacing(self.folder / name) as scratch:
                shutil.copyfile(folder / name, scratch)

    def _discard_damaged(self) -> list[str]:
        """Name each file that is cut or lost, and remove what has to be made again for it."""
        record = self.folder / "branch.json"
        models = [self.model_path(modality) for modality in self.modalities]
        made_from_models = [self.embeddings_path(m) for m in self.modalities] + [
            self.occlusion_path
        ]
        present = [path for path in [*made_from_models, self.checkpoint_path] if path.exists()]
        damaged = [path for path in present if not _is_whole(path)]
        lost = [path for path in [record, *models] if not _is_whole(path)] if self.trained else []
        for path in damaged + ([record, *made_from_models] if lost else []):
            path.unlink(missing_ok=True)
        return [f"{path} is damaged or missing, and is made again." for path in lost + damaged]

    def _why_again(self) -> list[str]:
        """How it differs from the latest branch of its name, if one was trained before."""
        alike = self.folder.parent.glob(f"{self.folder.name.rpartition('-')[0]}-*/branch.json")
        latest = max(filter(_is_whole, alike), key=lambda p: p.stat().st_mtime, default=None)
        if not latest:
            return []
        before = files.read_json(latest)
        changed = method.differences(
            before["recipe"] | before.get("code", {}),
            self.recipe | (self.code if "code" in before else {}),
        )
        return [
            f"Training {self.name} again: {changed} changed. The earlier one stays in"
            f" branches/{latest.parent.name}."
        ]

    def lock(self) -> BaseFileLock:
        """A second notebook that wants this branch waits, and then finds it finished."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "branch.lock")

    def model_path(self, modality: str) -> Path:
        return self.folder / f"{modality}.keras"

    def embeddings_path(self, modality: str) -> Path:
        """Named after the test data, so that new test sequences need no new training."""
        return self.folder / f"{modality}-{self.test_digest}.npz"

    def save_embeddings(self, modality: str, one: np.ndarray, mean: np.ndarray | None) -> None:
        """In the format of `gaitlib score`. `mean` is over all sampled frames."""
        check_features(one, self.folder.name)
        arrays = dict(zip(KEY, map(np.array, zip(*self.test, strict=True)), strict=True))
        arrays["features"] = one
        if mean is not None:
            arrays["features_all_frames"] = mean
        with files.replacing(self.embeddings_path(modality)) as scratch:
            np.savez(scratch, allow_pickle=False, **arrays)

    def save_occlusion(self, turned: np.ndarray) -> None:
        files.write_json(self.occlusion_path, turned.tolist())

    def record(self) -> TrainedBranch:
        return TrainedBranch(
            modalities=self.modalities,
            folder=self.folder.name,
            embeddings=[self.embeddings_path(modality).name for modality in self.modalities],
            occlusion=self.occlusion_path.name if self.name == "gei" else "",
            steps=self.origin.branch.steps
            if self.adopted and self.origin
            else self.epochs * self.steps,
            precision=self.precision,
            recipe=self.recipe,
        )


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return bool(files.read_json(path))
        with zipfile.ZipFile(path) as archive:  # models and arrays alike
            return archive.testzip() is None
    except GaitError, OSError, zipfile.BadZipFile:
        return False
