"""Look inside a Keras model, and rebuild it in part, with its weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gaitlib.networks.backend import keras


class Step(NamedTuple):
    layer: keras.Operation
    given: Any
    made: Any


def trace(model: keras.Model, image: keras.KerasTensor) -> list[Step]:
    """Every operation in order, with its tensors' shapes for this input."""
    steps = []

    def call(layer: keras.Operation, *inputs: Any, **options: Any) -> Any:
        steps.append(Step(layer, inputs[0], layer(*inputs, **options)))
        return steps[-1].made

    plain = keras.Model(model.inputs[0], model.outputs)
    keras.models.clone_model(plain, image, lambda layer: layer, call)
    return steps


def cut(model: keras.Model, shape: tuple[int, int], stride: int) -> keras.Model:
    """The layers up to the last feature map that is `stride` times smaller than the image."""
    image = keras.Input((*shape, 3))
    # A smaller map that is padded can have the same size.
    steps = [s for s in trace(model, image) if not isinstance(s.layer, keras.layers.ZeroPadding2D)]
    maps = [step.made for step in steps if len(step.made.shape) == 4]
    return keras.Model(image, [made for made in maps if made.shape[1] == shape[0] // stride][-1])


def with_depthwise_convolutions(model: keras.Model) -> keras.Model:
    """The same function. Keras gives ConvNeXt a group for each channel, which trains far slower."""

    def swap(layer: keras.Layer) -> keras.Layer:
        if not isinstance(layer, keras.layers.Conv2D) or not 1 < layer.groups == layer.filters:
            return layer
        depthwise = keras.layers.DepthwiseConv2D(
            layer.kernel_size, padding=layer.padding, name=layer.name
        )
        depthwise.build(layer.input.shape)
        kernel, bias = layer.get_weights()
        depthwise.set_weights([kernel.swapaxes(2, 3), bias])
        return depthwise

    return keras.models.clone_model(model, clone_function=swap)


def batch_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    return [each for each in layers_of(model) if isinstance(each, keras.layers.BatchNormalization)]


def layers_of(model: keras.Model) -> Iterator[keras.Layer]:
    """In order, with those of the models inside it."""
    for layer in model.layers:
        yield from layers_of(layer) if isinstance(layer, keras.Model) else [layer]


def summary(model: keras.Model) -> pd.DataFrame:
    """The layers that have weights or change the size of a map."""
    rows = [
        (type(layer).__name__, layer.output.shape[1:], layer.count_params())
        for layer in layers_of(model)
        if layer.weights or "Pooling" in type(layer).__name__
    ]
    return pd.DataFrame(rows, columns=["layer", "output", "parameters"])


def first_maps(trunk: keras.Model, batch: np.ndarray, count: int = 8) -> np.ndarray:
    """The most varied channels of the first convolution for the first image, each 0 to 255."""
    outputs = _until_a_convolution(trunk, batch[:2])  # two, since a batch of one is slow
    maps = keras.ops.convert_to_numpy(outputs)
    maps = np.moveaxis(maps.reshape(-1, *maps.shape[-3:])[0], -1, 0)
    maps = maps[np.argsort(-maps.std(axis=(1, 2), dtype="float32"))[:count]].astype("float32")
    maps -= maps.min(axis=(1, 2), keepdims=True)
    return 255 * maps / np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-6)


def _until_a_convolution(model: keras.Model, batch: Any) -> Any:
    """Return the output of the first 2D or 3D convolution, or else `batch`."""
    image = keras.Input(batch.shape[1:], dtype=model.inputs[0].dtype)
    for layer, given, made in trace(model, image):
        if isinstance(layer, keras.Model) and len(given.shape) >= 4:
            return _until_a_convolution(
                layer, keras.Model(image, given)(batch) if given is not image else batch
            )
        inner = getattr(layer, "layer", layer)  # of a TimeDistributed
        if isinstance(inner, keras.layers.Conv2D | keras.layers.Conv3D):
            return keras.Model(image, made)(batch)
    return batch
