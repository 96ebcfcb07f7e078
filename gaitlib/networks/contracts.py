"""Check a job's networks before the first training step, so that no training is lost to them."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gaitlib import GaitError
from gaitlib.networks import backbones, cost
from gaitlib.networks.backend import keras
from gaitlib.networks.training import Network
from gaitlib.runs import migration
from gaitlib.runs.branches import Branch
from gaitlib.runs.job import Job

MAX_WHITENED_LENGTH = 16_384  # its covariance then takes 2 GB


def check_branches(job: Job, network_for: Callable[[Branch], Network], feed: Any) -> None:
    """Do all that follows a training, on the untrained networks of custom or edited code.

    Args:
        network_for: Notebook 03's function that builds and compiles a branch's network.
        feed: The module that makes the backbone's batches and embeddings.

    Raises:
        GaitError: If a network fails any of it. The message names the backbone and the step.
    """
    is_in_catalog = job.backbone in job.settings.catalog.backbones
    for branch in job.branches:
        if not branch.trained and (is_in_catalog or not migration.is_stock_code(branch)):
            _check_branch(job, branch, network_for, feed)


def _check_branch(
    job: Job, branch: Branch, network_for: Callable[[Branch], Network], feed: Any
) -> None:
    with _report_failure(branch, "cannot be built"):
        network = network_for(branch)
    for modality, trunk in zip(branch.modalities, network.trunks, strict=True):
        with _report_failure(branch, "gives no usable vector"):
            _check_output_shape(trunk, bool(job.settings.whiten))
        with _report_failure(branch, "could not be loaded again"):
            check_serialization(trunk)
            with tempfile.TemporaryDirectory() as directory:
                trunk.save(Path(directory, "trunk.keras"))
                loaded = backbones.load_trunk(Path(directory, "trunk.keras"), "none")
        with _report_failure(branch, "cannot embed a sequence"):
            features = feed.embed(loaded, job.images, modality, branch.train[:2], branch.seed)[1]
            if not np.isfinite(features).all():
                raise ValueError("its vectors are not finite")
        with _report_failure(branch, "has layers whose cost cannot be counted"):
            has_frames = job.settings.parts.has_frames([modality])
            cost.of_a_sequence(trunk, has_frames, job.settings.test_sets)
    with _report_failure(branch, f"has no usable value of the loss {job.settings.loss}"):
        inputs, targets = feed.Batches(job.images, branch, job.settings)[0]
        loss = network.model.test_on_batch(inputs, targets, return_dict=True)["loss"]
        if not np.isfinite(loss):
            raise ValueError(f"it is {loss} on the first batch")


def _check_output_shape(trunk: keras.Model, is_whitened: bool) -> None:
    shapes = [tuple(output.shape[1:]) for output in trunk.outputs]
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise ValueError(f"it returns the shapes {shapes} for a sample, and not one (values,)")
    if is_whitened and shapes[0][0] > MAX_WHITENED_LENGTH:
        raise ValueError(
            f"its {shapes[0][0]:,} values exceed the {MAX_WHITENED_LENGTH:,} that can be whitened."
            " Pool or project them, or set whiten=0"
        )


def check_serialization(trunk: keras.Model) -> None:
    """Raise `ValueError` if `trunk` holds code that only the notebook has."""
    for name in _list_custom_objects(keras.saving.serialize_keras_object(trunk)):
        raise ValueError(f"it holds the custom {name}. Use Keras's own layers and keras.ops")


def _list_custom_objects(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and config.get("class_name") == "__lambda__":
        yield "lambda"
    elif isinstance(config, dict) and "module" in config and "class_name" in config:
        is_function = config["class_name"] == "function"
        if config["class_name"] == "Lambda" or not str(config["module"]).startswith("keras"):
            yield (
                f"function {config['config']}" if is_function else f"{config['class_name']} object"
            )
    if isinstance(config, dict | list | tuple):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _list_custom_objects(item)


@contextmanager
def _report_failure(branch: Branch, problem: str) -> Iterator[None]:
    try:
        yield
    except GaitError:
        raise
    except Exception as error:  # the user's code and each backend have their own
        raise GaitError(
            f"The {branch.name} branch of {branch.backbone} {problem}: {str(error).strip():.600}"
            "\nNothing was trained."
        ) from error
