"""timm's EfficientNet, ResNet and VGG as plain Keras layers, without the classifier.

`keras.applications` pads differently and has another BatchNorm epsilon, so it computes other
features from the same weights. A layer with weights is named after timm's module, with
underscores for dots. Stored models are matched to these graphs by weight order: keep that order.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from gaitlib import GaitError
from gaitlib.networks.backend import keras
from gaitlib.runs import presets

layers = keras.layers
type Shapes = Mapping[str, Sequence[int]]  # by timm's tensor name; a kernel is (out, in, h, w)

SUPPORTED = (
    "efficientnet_b0 to efficientnet_b5, efficientnet_lite0, resnet18, resnet26, resnet34,"
    " resnet50, resnet101, resnet152, vgg11, vgg13, vgg16 and vgg19"
)
EFFICIENTNET_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # of the first block of each stage
BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


class InvertedResidual(NamedTuple):
    """One block of an EfficientNet."""

    kernel_size: int
    stride: int
    expanded_filters: int  # equal to the input's channel count in a block without expansion
    squeeze_filters: int  # 0 without squeeze-and-excitation
    output_filters: int


def load_model(directory: Path) -> keras.Model:
    """Build the model in a preset's `directory`, under the global dtype policy, with weights."""
    architecture = json.loads((directory / presets.CONFIG).read_bytes()).get("architecture", "")
    with safe_open(directory / presets.WEIGHTS, "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        model = _build_from_shapes(architecture, shapes)
        timm_names = {name.replace(".", "_"): name for name in shapes}
        for layer in model.layers:
            suffixes = BATCH_NORM_TENSORS[: len(layer.weights)]  # a convolution has the first two
            tensors = [file.get_tensor(timm_names[f"{layer.name}_{each}"]) for each in suffixes]
            layer.set_weights([_transpose_tensor(tensor, layer) for tensor in tensors])
    return model


def _transpose_tensor(tensor: np.ndarray, layer: keras.Layer) -> np.ndarray:
    """Convert a kernel from PyTorch's axis order to that of `layer`."""
    if tensor.ndim != 4:
        return tensor
    is_depthwise = isinstance(layer, layers.DepthwiseConv2D)
    return tensor.transpose((2, 3, 0, 1) if is_depthwise else (2, 3, 1, 0))


def _build_from_shapes(architecture: str, shapes: Shapes) -> keras.Model:
    """Select the family by `architecture`, and read its depths and widths from `shapes`."""
    if re.fullmatch(r"efficientnet_(b[0-5]|lite0)", architecture):
        return build_efficientnet(
            stem_filters=shapes["conv_stem.weight"][0],
            stages=_read_efficientnet_stages(shapes),
            head_filters=shapes["conv_head.weight"][0],
            activation="relu6" if architecture == "efficientnet_lite0" else "swish",
        )
    if re.fullmatch(r"resnet(18|26|34|50|101|152)", architecture):
        stages = [f"layer{number}" for number in (1, 2, 3, 4)]
        return build_resnet(
            stem_filters=shapes["conv1.weight"][0],
            stage_filters=[shapes[f"{stage}.0.conv1.weight"][0] for stage in stages],
            block_counts=[len(_list_blocks(shapes, stage)) for stage in stages],
            bottleneck="layer1.0.conv3.weight" in shapes,
        )
    if re.fullmatch(r"vgg(11|13|16|19)", architecture):
        return build_vgg(_read_vgg_stages(shapes))
    raise GaitError(
        f"timm's architecture {architecture!r} is not supported. These are: {SUPPORTED}."
    )


def _list_blocks(shapes: Shapes, stage: str) -> list[str]:
    """Return the module names of the blocks in `stage`, in order."""
    names = (f"{stage}.{index}" for index in count())
    return list(takewhile(lambda name: f"{name}.bn1.weight" in shapes, names))


def _read_efficientnet_stages(shapes: Shapes) -> list[list[InvertedResidual]]:
    stages = []
    for stage_index, stride in enumerate(EFFICIENTNET_STRIDES):
        blocks = []
        for index, name in enumerate(_list_blocks(shapes, f"blocks.{stage_index}")):
            depthwise = shapes[f"{name}.conv_dw.weight"]
            projection = shapes.get(f"{name}.conv_pwl.weight") or shapes[f"{name}.conv_pw.weight"]
            block = InvertedResidual(
                kernel_size=depthwise[-1],
                stride=stride if index == 0 else 1,
                expanded_filters=depthwise[0],
                squeeze_filters=shapes.get(f"{name}.se.conv_reduce.weight", [0])[0],
                output_filters=projection[0],
            )
            blocks.append(block)
        stages.append(blocks)
    return stages


def _read_vgg_stages(shapes: Shapes) -> list[list[int]]:
    """In timm's `features`, a ReLU follows each convolution, and a pooling layer each stage."""
    stages = []
    index = 0
    while f"features.{index}.weight" in shapes:
        filter_counts = []
        while f"features.{index}.weight" in shapes:
            filter_counts.append(shapes[f"features.{index}.weight"][0])
            index += 2
        stages.append(filter_counts)
        index += 1
    return stages


def build_vgg(stages: Sequence[Sequence[int]]) -> keras.Model:
    """Build a VGG. `stages` has the filter count of each convolution of each stage."""
    image = keras.Input((None, None, 3))
    x = image
    index = 0
    for filter_counts in stages:
        for filters in filter_counts:
            name = f"features_{index}"
            x = layers.Conv2D(filters, 3, padding="same", activation="relu", name=name)(x)
            index += 2
        x = layers.MaxPooling2D(2)(x)
        index += 1
    return keras.Model(image, x)


def build_resnet(
    stem_filters: int, stage_filters: Sequence[int], block_counts: Sequence[int], bottleneck: bool
) -> keras.Model:
    """Build a ResNet v1.5. A bottleneck block outputs four times its `stage_filters`."""
    image = keras.Input((None, None, 3))
    x = _apply_convolution(image, stem_filters, "conv1", kernel_size=7, stride=2)
    x = _apply_batch_norm(x, "bn1", "relu")
    x = layers.ZeroPadding2D(1)(x)
    x = layers.MaxPooling2D(3, strides=2)(x)
    for number, (filters, block_count) in enumerate(
        zip(stage_filters, block_counts, strict=True), 1
    ):
        for index in range(block_count):
            stride = 2 if number > 1 and index == 0 else 1
            x = _apply_residual_block(x, filters, stride, bottleneck, f"layer{number}_{index}")
    return keras.Model(image, x)


def _apply_residual_block(
    x: keras.KerasTensor, filters: int, stride: int, bottleneck: bool, name: str
) -> keras.KerasTensor:
    # The filters, kernel size and stride of each convolution.
    if bottleneck:
        convolutions = [(filters, 1, 1), (filters, 3, stride), (4 * filters, 1, 1)]
    else:
        convolutions = [(filters, 3, stride), (filters, 3, 1)]
    output_filters = convolutions[-1][0]
    shortcut = x
    if stride > 1 or x.shape[-1] != output_filters:
        shortcut = _apply_convolution(x, output_filters, f"{name}_downsample_0", stride=stride)
        shortcut = _apply_batch_norm(shortcut, f"{name}_downsample_1")
    for number, (filter_count, kernel_size, step) in enumerate(convolutions, 1):
        x = _apply_convolution(x, filter_count, f"{name}_conv{number}", kernel_size, step)
        activation = "relu" if number < len(convolutions) else None
        x = _apply_batch_norm(x, f"{name}_bn{number}", activation)
    return layers.Activation("relu")(layers.Add()([shortcut, x]))


def build_efficientnet(
    stem_filters: int,
    stages: Sequence[Sequence[InvertedResidual]],
    head_filters: int,
    activation: str,
) -> keras.Model:
    """Build an EfficientNet (v1), without stochastic depth."""
    image = keras.Input((None, None, 3))
    x = _apply_convolution(image, stem_filters, "conv_stem", kernel_size=3, stride=2)
    x = _apply_batch_norm(x, "bn1", activation)
    for stage_index, blocks in enumerate(stages):
        for index, block in enumerate(blocks):
            x = _apply_inverted_residual(x, block, activation, f"blocks_{stage_index}_{index}")
    x = _apply_convolution(x, head_filters, "conv_head")
    return keras.Model(image, _apply_batch_norm(x, "bn2", activation))


def _apply_inverted_residual(
    x: keras.KerasTensor, block: InvertedResidual, activation: str, name: str
) -> keras.KerasTensor:
    shortcut = x
    norm_names = (f"{name}_bn{number}" for number in count(1))
    expands = block.expanded_filters != x.shape[-1]
    if expands:
        x = _apply_convolution(x, block.expanded_filters, f"{name}_conv_pw")
        x = _apply_batch_norm(x, next(norm_names), activation)
    x = layers.ZeroPadding2D(block.kernel_size // 2)(x)
    x = layers.DepthwiseConv2D(
        block.kernel_size, block.stride, use_bias=False, name=f"{name}_conv_dw"
    )(x)
    x = _apply_batch_norm(x, next(norm_names), activation)
    if block.squeeze_filters:
        gate = layers.GlobalAveragePooling2D()(x)
        gate = layers.Reshape((1, 1, block.expanded_filters))(gate)
        gate = layers.Conv2D(
            block.squeeze_filters, 1, activation=activation, name=f"{name}_se_conv_reduce"
        )(gate)
        gate = layers.Conv2D(
            block.expanded_filters, 1, activation="sigmoid", name=f"{name}_se_conv_expand"
        )(gate)
        x = layers.Multiply()([x, gate])
    projection_name = f"{name}_conv_pwl" if expands else f"{name}_conv_pw"
    x = _apply_convolution(x, block.output_filters, projection_name)
    x = _apply_batch_norm(x, next(norm_names))
    if block.stride == 1 and shortcut.shape[-1] == block.output_filters:
        x = layers.Add()([x, shortcut])
    return x


def _apply_convolution(
    x: keras.KerasTensor, filters: int, name: str, kernel_size: int = 1, stride: int = 1
) -> keras.KerasTensor:
    """Convolve with PyTorch's symmetric padding. Keras's "same" is asymmetric at stride 2."""
    padding = "same" if stride == 1 else "valid"
    if stride > 1 and kernel_size > 1:
        x = layers.ZeroPadding2D(kernel_size // 2)(x)
    return layers.Conv2D(filters, kernel_size, stride, padding, use_bias=False, name=name)(x)


def _apply_batch_norm(
    x: keras.KerasTensor, name: str, activation: str | None = None
) -> keras.KerasTensor:
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)(x)
    return layers.Activation(activation)(x) if activation else x
