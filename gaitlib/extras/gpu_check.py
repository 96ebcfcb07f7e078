"""Whether a machine trains every recipe: real steps on the GPU path and off it, compared."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gaitlib.config import profiles
from gaitlib.config.settings import Settings
from gaitlib.extras.training_speed import Trial
from gaitlib.networks import devices
from gaitlib.scoring.matching import unit

LOSS_GAP, LEAST_COSINE = 0.1, 0.99
# Recipes that agree in these take the same kind of step.
KIND = {"backbones", "trainings", "optimizer", "loss", "classifier_weight", "width", "stride"}


class Outcome(NamedTuple):
    failure: str  # empty if it passed
    float32_loss: float = np.nan
    tuned_loss: float = np.nan  # on the GPU path, in the precision of `select_precision`
    cosine: float = np.nan  # the least, between the two paths' vectors from the same weights
    peak_gb: float = np.nan


def recipes(reduced: bool) -> dict[str, Settings]:
    """One branch for each backbone of each built-in profile, by a name such as "paper vgg16"."""
    found: dict[str, tuple[str, Settings]] = {}
    for name in sorted(profiles.BUILT_IN, key=lambda name: (name != "paper", name)):
        profile = profiles.load(name)
        if profile.sweep or profile.max_steps:
            continue
        for backbone in profile.backbones:
            alone = "sh" if profile.parts.backbones[backbone].sets else "gei"
            combination = "gei+sh" if "joint" in profile.trainings else alone
            # So few steps would leave the statistics of the random start in batch normalisation.
            recipe = profile.changed(
                backbones=backbone, combinations=combination, batch_norm_momentum=0
            )
            recipe = _reduced(recipe) if reduced else recipe
            found.setdefault(recipe.model_dump_json(include=KIND), (f"{name} {backbone}", recipe))
    return dict(found.values())


def _reduced(recipe: Settings) -> Settings:
    small = recipe.changed(aligned_size=64, hidden_units=16, walks_a_person=2, batch_size=4)
    if recipe.parts.backbones[recipe.backbones[0]].sets:
        return small.changed(image_width=32, set_size=2, width=4, strip_units=8)
    return small.changed(image_size=32, image_width=0, stride=4)


def select_precision() -> str:
    """Return the dtype policy that `compare` uses on the GPU path."""
    return devices.select_precision(Settings(gpu_path=True))


def compare(recipe: Settings, steps: int) -> Outcome:
    """Train from one start on the same batches, on the GPU's path and off it."""
    # Loss scaling may skip the first steps, so at the recipe's rate the two would drift apart.
    recipe = recipe.changed(learning_rate=1e-6)
    with tempfile.TemporaryDirectory() as scratch:
        full = Trial(recipe.changed(gpu_path=False), Path(scratch))
        full.fit(steps)
        half = Trial(recipe.changed(gpu_path=True), Path(scratch))
        trunk = half.network.trunks[0]
        start = [weights.numpy().copy() for weights in trunk.trainable_weights]
        half.fit(steps)
        full.network.trunks[0].set_weights(trunk.get_weights())
        cosine = float(np.min(np.sum(_vectors(full) * _vectors(half), axis=1)))
    exact, rounded = (trial.network.history[0]["loss"] for trial in (full, half))
    failure = ""
    end = [weights.numpy() for weights in trunk.trainable_weights]
    if all(map(np.array_equal, start, end, strict=True)):
        failure = f"in {select_precision()}, no step changed the weights"
    elif not abs(rounded - exact) <= LOSS_GAP * exact:
        failure = f"the losses differ by over {LOSS_GAP:.0%}"
    elif not cosine >= LEAST_COSINE:
        failure = f"the cosine is under {LEAST_COSINE}"
    return Outcome(failure, exact, rounded, cosine, devices.peak_bytes() / 2**30)


def _vectors(trial: Trial) -> np.ndarray:
    trunk, modality = trial.network.trunks[0], trial.branch.modalities[0]
    return unit(
        trial.notebook.feed.embed(trunk, trial.images, modality, trial.branch.test[:2], 0)[1]
    )
