"""Time notebook 03's own `fit`, beside its floor and beside the way of the paper's authors."""

import io
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from joblib import parallel_config
from scipy import ndimage

from gaitlib.config import protocols
from gaitlib.config.catalog import MODALITIES
from gaitlib.config.settings import Settings
from gaitlib.data import inventory
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.networks import augmentation, devices, training
from gaitlib.networks.backend import keras
from gaitlib.processes import progress
from gaitlib.runs import planning
from gaitlib.runs.branches import FULL, HALF
from gaitlib.runs.notebooks import training_notebook
from gaitlib.synthetic import layouts

CASIA_B_TRAINING = 74 * 110  # sequences
FEW_WALKERS = {"dataset": "casia-c", "walkers": {"subjects": 4, "train_subjects": 2, "frames": 12}}


class Speed(NamedTuple):
    backbone: str
    batch: int
    ours: float  # images a second
    authors: float
    constant: float  # ours, on one batch that is already in memory
    tracing_seconds: float

    @property
    def times_the_authors(self) -> float:
        return self.ours / self.authors


class Trial:
    """The last branch of a recipe's first backbone, on a few walkers. It is saved in `folder`.

    The weights are random, since their values do not change the work.
    """

    def __init__(self, settings: Settings, folder: Path) -> None:
        one_epoch = {"epochs": 1, "min_steps": 0, "max_steps": 0, "whiten": 0, "weights": "none"}
        # At a momentum of 0, no statistics are estimated again after the steps that are timed.
        self.settings = settings.changed(one_epoch, FEW_WALKERS, batch_norm_momentum=0)
        backbone, example = settings.backbones[0], _example_cache(settings.aligned_size)
        self.images = Modalities(Path(example.name), self.settings)
        split = protocols.split(self.images.keys("gei"), self.settings)
        devices.tune(self.settings)
        precision = keras.config.dtype_policy().name
        given = self.images, split, folder / "branches"
        self.branch = planning.plan(self.settings, backbone, 0, *given, precision=precision)[-1]
        self.notebook = training_notebook(self.settings, backbone, self.images)
        built = self.notebook.network_for(self.branch)
        # Loss scaling starts high, and skips steps until it has come down. A trial has too few for
        # that. A skipped step also imposes no constraint, so both precisions start with them.
        if precision == HALF:
            built.model.optimizer.dynamic_scale.assign(16.0)
        for weights in (each for each in built.model.trainable_weights if each.constraint):
            weights.assign(weights.constraint(weights))
        self.network = training.Network(built.model, built.trunks)
        vars(self.notebook)["network_for"] = lambda branch: self.network

    def fit(self, steps: int) -> float:
        """From the initial weights. Returns the seconds that a run would record."""
        branch = replace(self.branch, images=steps * self.branch.recipe["batch_size"])
        self.notebook.fit(branch, progress("", steps, disable=True))
        return self.network.history[0]["seconds"]


class Drawn(keras.utils.PyDataset):
    def __init__(self, draw: Callable[[], tuple], steps: int) -> None:
        super().__init__()
        self.draw, self.steps = draw, steps

    def for_epoch(self, epoch: int) -> Drawn:
        return self

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple:
        return self.draw()


def measure(backbone: str, batch: int = 4, seconds: float = 3, **changes: object) -> Speed:
    """The paper's recipe on GEIs, which it augments unless the batch is 1."""
    settings = Settings().changed(
        changes, backbones=backbone, combinations="gei", batch_size=batch, augment=batch > 1
    )
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(settings, Path(scratch))
        least, feed = trial.network.model.steps_per_execution, trial.notebook.feed
        tracing, ours = trial.fit(least), _steps_a_second(trial.fit, least, seconds)
        first = feed.Batches(trial.images, replace(trial.branch, images=batch), trial.settings)[0]
        vars(trial.notebook)["feed"] = SimpleNamespace(
            Batches=lambda images, branch, settings: Drawn(lambda: first, branch.steps)
        )
        constant = _steps_a_second(trial.fit, least, seconds)
        (fit := _as_the_authors(trial, Path(scratch)))(1)
        authors = _steps_a_second(fit, 1, seconds)
    return Speed(backbone, batch, batch * ours, batch * authors, batch * constant, tracing)


def table(speeds: list[Speed]) -> pd.DataFrame:
    return pd.DataFrame(s._asdict() | {"times_the_authors": s.times_the_authors} for s in speeds)


def projected_hours(speeds: list[Speed]) -> pd.DataFrame:
    """The paper's six branches on all of CASIA-B, for each backbone. It needs batches 4 and 1."""
    paper, pace = Settings(), {(speed.backbone, speed.batch): speed.ours for speed in speeds}
    hours = {speed.backbone: 0.0 for speed in speeds}
    for backbone, modality in product(hours, MODALITIES):
        schedule = planning.schedule(paper, backbone, modality)
        images = CASIA_B_TRAINING * (paper.frames if paper.parts.has_frames([modality]) else 1)
        seconds = schedule["epochs"] * images / pace[backbone, schedule["batch_size"]]
        hours[backbone] += seconds / 3600
    return pd.DataFrame(hours.items(), columns=["backbone", "projected hours"])


def _steps_a_second(fit: Callable[[int], float], steps: int, seconds: float) -> float:
    """From one epoch that lasts long enough."""
    while (taken := fit(steps)) < seconds:
        steps *= max(2, min(round(1.3 * seconds / taken), 16))
    return steps / taken


@cache
def _example_cache(aligned_size: int) -> tempfile.TemporaryDirectory:
    """It is removed when the process ends."""
    scratch = tempfile.TemporaryDirectory()
    settings = Settings().changed(FEW_WALKERS, aligned_size=aligned_size)
    raw, silhouettes, geis = (Path(scratch.name, name) for name in ("raw", "silhouettes", "gei"))
    silhouettes.mkdir()
    geis.mkdir()
    with redirect_stderr(io.StringIO()), parallel_config("threading"):  # too little for a pool
        layouts.write(raw, settings.dataset, settings.walkers)
        inventory.build(silhouettes, raw, None, settings.entry())
        building.build(geis, silhouettes, settings)
    return scratch


def _as_the_authors(trial: Trial, folder: Path) -> Callable[[int], float]:
    """Keras's stock model in float32, fed as by its old ImageDataGenerator. Gives a timed `fit`."""
    settings, branch, rng = trial.settings, trial.branch, np.random.default_rng(0)
    paths = [str(folder / f"{number}.png") for number in range(len(branch.train))]
    for path, key in zip(paths, branch.train, strict=True):
        cv2.imwrite(path, trial.images.example("gei", key, settings.aligned_size))

    def read(path: str) -> np.ndarray:
        image = np.array(keras.utils.load_img(path, target_size=settings.image_shape), "float32")
        if not branch.recipe["augment"]:
            return image
        move = augmentation.draw_move(rng, settings.image_shape, settings.rotation, settings.shift)
        channels = np.moveaxis(image, -1, 0)
        return np.dstack(
            [ndimage.affine_transform(c, move, order=1, mode="nearest") for c in channels]
        )

    def draw() -> tuple:
        chosen = rng.choice(paths, branch.recipe["batch_size"])
        return np.stack([read(path) for path in chosen]), np.zeros(len(chosen), int)

    def fit(steps: int) -> float:
        began = time.perf_counter()
        model.fit(devices.stream(Drawn(draw, steps)), shuffle=False, verbose=0)
        return time.perf_counter() - began

    keras.config.set_dtype_policy(FULL)
    stock = getattr(keras.applications, settings.parts.backbones[branch.backbone].application)(
        include_top=False, weights=None, input_shape=(*settings.image_shape, 3), pooling="avg"
    )
    model = keras.Model(stock.input, trial.notebook.softmax_head(stock.output, branch.classes))
    options = devices.compile_options(tuned=False)
    model.compile(trial.notebook.optimizer(), trial.notebook.loss, metrics=["accuracy"], **options)
    return fit
