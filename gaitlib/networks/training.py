"""What surrounds `model.fit`: the learning rate, checkpoints, and saving a finished branch."""

import json
import math
import time
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from gaitlib import GaitError, files
from gaitlib.networks import backbones, cost, graphs
from gaitlib.networks.backend import keras
from gaitlib.runs import presets, versions
from gaitlib.runs.branches import HALF, Branch

WARM_UP = 0.05  # share of the steps, under the cosine schedule

STATISTICS_BATCH_COUNT = 50

# JAX says this of an epoch whose last call has fewer steps than the others. All of them are taken.
warnings.filterwarnings("ignore", "Your input ran out of data")


def learning_rate(branch: Branch, step: int) -> float:
    peak, done = branch.recipe["learning_rate"], (step + 1) / (branch.epochs * branch.steps + 1)
    peak *= 0.1 ** sum(done > share for share in branch.recipe.get("decay_at", []))
    if branch.recipe["schedule"] == "constant":
        return peak
    return peak * min(done / WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2


class EachStep(keras.callbacks.Callback):
    """Sets the learning rate from outside the graph, so that all branches can share one graph."""

    def __init__(self, branch: Branch, epoch: int, bar: tqdm) -> None:
        super().__init__()
        self.branch, self.epoch, self.bar, self.rate = branch, epoch, bar, math.nan
        bar.set_postfix_str(f"{branch.name}, epoch {epoch + 1} of {branch.epochs}", refresh=False)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self.steps_a_call = model.steps_per_execution  # under JAX, self.model copies all weights
        # The schedule scales the rate that `optimizer()` chose, which need not be the setting.
        setting = float(np.float32(self.branch.recipe["learning_rate"]))
        self.scale = model.initial_learning_rate / setting

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        branch, steps = self.branch, min(self.steps_a_call, self.branch.steps - batch)
        rate = self.scale * learning_rate(branch, self.epoch * branch.steps + batch + steps // 2)
        if self.scale and rate != self.rate:
            self.model.optimizer.learning_rate = self.rate = rate
        self.bar.update(steps * branch.images_a_step)


class Network:
    """A compiled model that trains one branch after another, each from the same start.

    Building and tracing a backbone takes longer than a short training, so it is done once.
    """

    def __init__(self, model: keras.Model, trunks: list[keras.Model]) -> None:
        self.model, self.trunks = model, trunks
        if not model.optimizer.built:  # building it again would reset its loss scale
            model.optimizer.build(model.trainable_variables)
        # Left to the first step, making the metrics' variables has TensorFlow trace it twice.
        made = keras.tree.map_structure(lambda y: keras.ops.ones((2, *y.shape[1:])), model.output)
        people = keras.tree.map_structure(lambda _: keras.ops.zeros((2,), "int32"), made)
        model.compute_loss(None, people, made)
        model.compute_metrics(None, people, made)
        # Mixed precision wraps the optimizer. Its own state comes last, so any device can resume.
        inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        # 0 tells `EachStep` to leave an optimizer alone that has a schedule of its own.
        has_schedule = not isinstance(inner.learning_rate, keras.Variable)
        model.initial_learning_rate = 0.0 if has_schedule else float(inner.learning_rate)
        variables = [
            *model.trainable_variables,
            *model.non_trainable_variables,
            *inner.variables,
            *model.optimizer.variables,
        ]
        self._variables = list({id(variable): variable for variable in variables}.values())
        self._start = self._values()
        self.history: list[dict[str, float]] = []
        self.timing_seconds = 0.0  # tracing among them, which counts as training time

    def resume(self, branch: Branch) -> range:
        """Go to the branch's last checkpoint, or to the start. Returns the epochs left."""
        values, self.history = self._start, branch.checkpoint_history()
        if self.history:
            with np.load(branch.checkpoint_path) as saved:
                values = [saved.get(f"arr_{index}", start) for index, start in enumerate(values)]
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        if branch.origin and not self.history:
            for modality, trunk in zip(branch.modalities, self.trunks, strict=True):
                path = branch.origin.folder / branch.model_path(modality).name
                _take_weights(trunk, path, branch.recipe["weights"])
        self._clock, self.timing_seconds = time.perf_counter() - self.timing_seconds, 0.0
        return range(len(self.history), branch.epochs)

    def end_epoch(self, branch: Branch, logs: dict[str, list[float]]) -> None:
        epoch, loss = len(self.history) + 1, logs["loss"][0]
        if not math.isfinite(loss):
            raise GaitError(
                f"The loss of {branch.folder.name} is {loss} in epoch {epoch}."
                f" {self._explain_nonfinite_loss(branch)}"
            )
        accuracies = (logs[name][0] for name in logs if name.endswith("accuracy"))
        self.history.append(
            {
                "epoch": epoch,
                "loss": loss,
                "accuracy": 100 * next(accuracies, math.nan),
                "seconds": self._lap(),
            }
        )
        if epoch < branch.epochs:
            with files.replacing(branch.checkpoint_path) as scratch:
                np.savez(scratch, *self._values(), history=json.dumps(self.history))

    def _explain_nonfinite_loss(self, branch: Branch) -> str:
        """Loss scaling skips a step whose gradients overflow, so the weights then stay finite."""
        weights = map(keras.ops.convert_to_numpy, self.model.trainable_variables)
        if branch.precision == HALF and all(np.isfinite(values).all() for values in weights):
            return (
                "The weights are finite, so an activation exceeded float16's maximum of 65504. Add"
                " --set gpu_path=false to train in float32."
            )
        return "Lower learning_rate."

    def save(self, branch: Branch, trunks: list[keras.Model], device: str) -> None:
        """Keep the trunks whole. The classifier on top knows only the training subjects."""
        self.history[-1]["seconds"] += self._lap()  # whatever was fitted after the last epoch
        for modality, trunk in zip(branch.modalities, trunks, strict=True):
            with files.replacing(branch.model_path(modality)) as scratch:
                trunk.save(scratch)
        flops = cost.of_a_sequence(trunks[0], branch.many, branch.recipe.get("test_sets", 0))
        facts = {"device": device, "flops": flops, "history": self.history}
        facts["versions"] = versions.list_training_versions(keras.backend.backend())
        facts |= presets.provenance(branch.recipe["weights"]).recorded | {"code": branch.code}
        files.write_json(branch.folder / "branch.json", {"recipe": branch.recipe} | facts)
        branch.checkpoint_path.unlink(missing_ok=True)

    def _lap(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before

    def _values(self) -> list[np.ndarray]:
        return [np.array(keras.ops.convert_to_numpy(variable)) for variable in self._variables]


def estimate_batch_statistics(
    model: keras.Model, batches: keras.utils.PyDataset, branch: Branch
) -> None:
    """Estimate the statistics of each batch normalization again, if they have not converged.

    After n steps, a moving statistic still holds `momentum ** n` of its initial value. A short
    training then has a low loss and poor embeddings. The new estimate is the mean over
    `STATISTICS_BATCH_COUNT` training batches, with the final weights.
    """
    step_count = branch.epochs * branch.steps
    # A momentum of 1 asks for statistics that never change.
    layers = [each for each in graphs.batch_norms(model) if each.trainable and each.momentum < 1]
    momenta = [layer.momentum for layer in layers]
    if branch.has_converged_statistics(max(momenta, default=0)):
        return
    batch_count = min(STATISTICS_BATCH_COUNT, step_count)
    batches = batches.for_epoch(branch.epochs, batch_count)
    try:
        for index in range(batch_count):
            for layer in layers:
                layer.momentum = index / (index + 1)  # which makes it a running mean
            inputs, _ = batches[index]
            model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs), training=True)
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum


def _take_weights(trunk: keras.Model, path: Path, weights: str) -> None:
    """Whitening, which comes last, is left behind: it is fitted anew on the new people."""
    saved = backbones.load_trunk(path, weights).get_weights()[: len(trunk.weights)]
    if [each.shape for each in saved] != [tuple(each.shape) for each in trunk.weights]:
        raise GaitError(f"{path} has other layers than the network that notebook 03 builds.")
    trunk.set_weights(saved)


def reused(build: Callable[[Branch], Network]) -> Callable[[Branch], Network]:
    """Let branches share a network, where nothing but their images and schedules differ."""
    networks: dict[str, Network] = {}

    @wraps(build)
    def network_for(branch: Branch) -> Network:
        if branch.network_key not in networks:
            for oldest in list(networks)[:-1]:  # a large backbone fills a GPU
                del networks[oldest]
            networks[branch.network_key] = build(branch)
        return networks[branch.network_key]

    return network_for
