"""Count a network's work, and time it."""

import math
import timeit
from typing import Any

import numpy as np

from gaitlib.networks import devices, graphs
from gaitlib.networks.backend import keras
from gaitlib.networks.pooling import split_at_pooling

TYPICAL_WALK = 80  # frames in a sequence of CASIA-B


def multiply_adds(model: keras.Model, given: Any = None) -> int:
    """In layers with kernels, for one sample or for `given`. We count each as one FLOP."""
    like = model.inputs[0] if given is None else given
    batch_size = 1 if given is None else given.shape[0]
    sample = keras.Input(like.shape[1:], batch_size, like.dtype)
    return sum(_count_layer(*step) for step in graphs.trace(model, sample))


def _count_layer(layer: keras.Operation, inputs: Any, outputs: Any) -> int:
    if isinstance(layer, keras.Model):
        return multiply_adds(layer, inputs)
    if isinstance(layer, keras.layers.TimeDistributed):
        frames = keras.Input(inputs.shape[2:], math.prod(inputs.shape[:2]), inputs.dtype)
        return _count_layer(layer.layer, frames, layer.layer(frames))
    weights = getattr(layer, "weights", [])
    kernel_size = sum(math.prod(each.shape) for each in weights if each.name.endswith("kernel"))
    if not kernel_size:
        return 0
    if isinstance(layer, keras.layers.EinsumDense):  # each strip has weights of its own
        return kernel_size * inputs.shape[0]
    is_recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
    positions = inputs if is_recurrent else keras.tree.flatten(outputs)[0]
    return kernel_size * math.prod(positions.shape[:-1])  # each weight is used at each position


def sets_of_a_sequence(trunk: keras.Model, many: bool, test_sets: int) -> float:
    """How many of its inputs a trunk sees at test time. A modality has `many` images, or one."""
    if len(trunk.input_shape) == 4 or not many:
        return 1
    return test_sets or TYPICAL_WALK / trunk.input_shape[1]


def of_a_sequence(trunk: keras.Model, many: bool, test_sets: int) -> int:
    """Multiply-adds at test time: for one image, for `test_sets` sets, or for a whole walk."""
    set_count = sets_of_a_sequence(trunk, many, test_sets)
    parts = split_at_pooling(trunk) if many and not test_sets else None
    if parts is None:
        return math.ceil(set_count) * multiply_adds(trunk)
    a_frame = multiply_adds(parts[0])
    return multiply_adds(trunk) + (TYPICAL_WALK - trunk.input_shape[1]) * a_frame


def latency(trunk: keras.Model, many: bool, test_sets: int, repeats: int = 7) -> float:
    """Median seconds for one sequence, once the trunk is traced."""
    sets = sets_of_a_sequence(trunk, many, test_sets)
    shape = (math.ceil(sets), *trunk.input_shape[1:])
    batch = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    trunk.jit_compile = devices.uses_xla(tuned=False)
    trunk.predict_on_batch(batch)
    seconds = timeit.repeat(lambda: trunk.predict_on_batch(batch), number=1, repeat=repeats)
    return float(np.median(seconds)) * sets / len(batch)
