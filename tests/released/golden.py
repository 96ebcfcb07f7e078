"""The values that must not change: stored images, batches and losses.

`golden.json` holds what 59bf576 computed. Run as a script, this prints them for the gaitlib on
the path.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np

from gaitlib.config import profiles, protocols
from gaitlib.config.datasets import DATASETS
from gaitlib.config.settings import Walkers
from gaitlib.data import inventory, store
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.runs import notebooks, planning
from gaitlib.synthetic import layouts

WALKERS = Walkers(subjects=4, train_subjects=2, frames=30, views=[54, 90], videos=False)
IMAGE_RECIPE = "combinations=gei trainings=separate learning_rate=0.01 batch_size=8"
SET_RECIPE = "combinations=sh batch_size=4 walks_a_person=2 set_size=2 strip_units=4"
PLAIN_RECIPE = f"{SET_RECIPE} width=4 snippet=5 view_gates=3 reshape=0.08 balance=0.6"
# name: (profile, overrides)
RECIPES = {
    "mobilenet": ("smoke", IMAGE_RECIPE),
    "efficientnet": ("smoke", f"{IMAGE_RECIPE} backbones=efficientnet"),
    "convnext": ("smoke", f"{IMAGE_RECIPE} backbones=convnext"),
    "vgg16": ("smoke", f"{IMAGE_RECIPE} backbones=vgg16 learning_rate=0.0001"),
    "resnet50": ("smoke", f"{IMAGE_RECIPE} backbones=resnet50"),
    "joint": ("smoke", "combinations=hconl+sh trainings=joint batch_size=4"),
    "triplet": ("smoke", f"{IMAGE_RECIPE} loss=triplet strip_units=4 optimizer=adamw"),
    "plain-sh": ("demo", PLAIN_RECIPE),
    "plain-gei": ("demo", f"{PLAIN_RECIPE} combinations=gei"),
    "gaitset": ("gaitset", SET_RECIPE),
    "gaitbase": ("gaitbase", f"{SET_RECIPE} learning_rate=0.001"),
}
STEP_COUNT = 3


def write_cache(directory):
    for name in ("data", "silhouettes", "gei", "flow"):
        (directory / name).mkdir()
    layouts.write(directory / "data", "casia-b", WALKERS)
    inventory.build(directory / "silhouettes", directory / "data", None, DATASETS["casia-b"])
    building.build(directory / "gei", directory / "silhouettes", profiles.load("smoke"))
    building.build_flow(directory / "flow", directory / "silhouettes", {}, 1, 64)


def compute_store_digests(directory):
    indexes = {name: store.read_index(directory / name) for name in ("silhouettes", "gei", "flow")}
    return {name: store.content_digest(index.values()) for name, index in indexes.items()}


def compute_training_values(directory, recipe_name):
    """Return a digest of the recipe's first batches, and the loss of each of their steps."""
    profile, overrides = RECIPES[recipe_name]
    settings = profiles.load(profile, overrides.split()).changed(walkers=WALKERS.model_dump())
    images = Modalities(directory, settings)
    split = protocols.split(images.keys("gei"), settings)
    backbone = settings.backbones[0]
    branch = planning.plan(settings, backbone, 0, images, split, directory / "branches")[-1]
    notebook = notebooks.training_notebook(settings, backbone, images)
    batches = notebook.feed.Batches(images, branch, settings)
    model = notebook.network_for(branch).model
    digest = hashlib.sha256()
    losses = []
    for step in range(STEP_COUNT):
        inputs, targets = batches[step]
        for array in (*inputs, *targets):
            digest.update(np.ascontiguousarray(array).tobytes())
        losses.append(float(model.train_on_batch(inputs, targets, return_dict=True)["loss"]))
    return {"batches": digest.hexdigest()[:16], "losses": losses}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = Path(temporary_directory)
        write_cache(cache)
        training = {name: compute_training_values(cache, name) for name in RECIPES}
        print(json.dumps({"stores": compute_store_digests(cache), "training": training}, indent=1))
