"""Load a `.keras` file whose classes or precision this machine lacks. The file is only read.

Earlier versions stored timm's backbones as classes of keras-hub, whose configuration lists
hyperparameters and no layers. Each is replaced by the equivalent graph from `timm_models`.
"""

import io
import json
import math
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py

from gaitlib import GaitError
from gaitlib.networks import timm_models
from gaitlib.networks.backend import keras

type Config = dict[str, Any]

CONFIG_MEMBER = "config.json"
WEIGHTS_MEMBER = "model.weights.h5"
# In the weights file, Keras names a layer's group after its class, and numbers the repetitions.
WEIGHT_GROUPS = {
    "Functional": "functional",
    "EfficientNetBackbone": "efficient_net_backbone",
    "ResNetBackbone": "res_net_backbone",
    "VGGBackbone": "vgg_backbone",
}
MIXED_PRECISIONS = {"mixed_float16", "mixed_bfloat16"}


def load_model(path: Path, precisions: Collection[str]) -> keras.Model:
    """Load the model at `path`. It computes in float32 unless its policy is in `precisions`."""
    with zipfile.ZipFile(path) as archive:
        text = archive.read(CONFIG_MEMBER).decode()
        has_keras_hub = '"module": "keras_hub' in text
        needs_float32 = any(f'"{name}"' in text for name in MIXED_PRECISIONS - set(precisions))
        if not has_keras_hub and not needs_float32:
            return keras.saving.load_model(path, compile=False)
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(text)
    if has_keras_hub:
        buffer = io.BytesIO(members[WEIGHTS_MEMBER])
        with h5py.File(buffer, "r+") as weights:
            _replace_backbones(config, weights, path)
        members[WEIGHTS_MEMBER] = buffer.getvalue()
    if needs_float32:
        config = _convert_to_float32(config)
    members[CONFIG_MEMBER] = json.dumps(config).encode()
    with tempfile.TemporaryDirectory() as directory:
        converted_path = Path(directory, "model.keras")
        with zipfile.ZipFile(converted_path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return keras.saving.load_model(converted_path, compile=False)


def _convert_to_float32(value: Any) -> Any:
    """Return a configuration with float32 for each 16-bit policy, cast and input."""
    if isinstance(value, list | tuple):
        return [_convert_to_float32(item) for item in value]
    if isinstance(value, dict):
        return {key: _convert_to_float32(item) for key, item in value.items()}
    return "float32" if value in {*MIXED_PRECISIONS, "float16", "bfloat16"} else value


def _replace_backbones(model: Config, weights: h5py.Group, path: Path) -> None:
    """Replace keras-hub's backbones in `model` in place, and rename their groups in `weights`."""
    old_names = []
    classes: list[str] = []
    for layer in model["config"]["layers"]:
        class_name = layer["class_name"]
        is_keras_hub = str(layer.get("module")).startswith("keras_hub")
        if not is_keras_hub and class_name != "Functional":
            continue
        backbone = _build_backbone(class_name, layer["config"], path) if is_keras_hub else None
        group_name = _format_group_name(class_name, classes.count(class_name))
        classes.append(class_name)
        old_names.append(group_name)
        if backbone is None:
            _replace_backbones(layer, weights[group_name], path)
        else:
            layer.update(_convert_to_float32(keras.saving.serialize_keras_object(backbone)))
            layer["config"]["name"] = layer["name"]
    # All are Functional now. From the last, so that each new name is free.
    for index, group_name in reversed(list(enumerate(old_names))):
        weights.move(group_name, _format_group_name("Functional", index))


def _format_group_name(class_name: str, index: int) -> str:
    suffix = f"_{index}" if index else ""
    return f"layers/{WEIGHT_GROUPS[class_name]}{suffix}"


def _build_backbone(class_name: str, config: Config, path: Path) -> keras.Model:
    """Build the graph of a keras-hub class from its `config`, with initial weights."""
    if class_name == "VGGBackbone":
        stages = zip(config["stackwise_num_filters"], config["stackwise_num_repeats"], strict=True)
        return timm_models.build_vgg([[filters] * repeats for filters, repeats in stages])
    if class_name == "ResNetBackbone" and not config["use_pre_activation"]:
        return timm_models.build_resnet(
            stem_filters=config["input_conv_filters"][0],
            stage_filters=config["stackwise_num_filters"],
            block_counts=config["stackwise_num_blocks"],
            bottleneck=config["block_type"] == "bottleneck_block",
        )
    if class_name == "EfficientNetBackbone" and set(config["stackwise_block_types"]) == {"v1"}:
        return _build_efficientnet(config)
    raise GaitError(
        f"The model {path} contains a {class_name} of keras-hub with an unsupported architecture."
        f" These are supported: {timm_models.SUPPORTED}. Open it with the version of gaitlib"
        " that trained it, or train it again with a supported one."
    )


def _build_efficientnet(config: Config) -> keras.Model:
    widths = config["stackwise_width_coefficients"]
    stem_filters = _scale_filters(config["stackwise_input_filters"][0], widths[0])
    input_filters = stem_filters
    stages = []
    for stage, width in enumerate(widths):
        depth = config["stackwise_depth_coefficients"][stage]
        squeeze_ratio = config["stackwise_squeeze_and_excite_ratios"][stage]
        blocks = []
        for index in range(math.ceil(depth * config["stackwise_num_repeats"][stage])):
            block = timm_models.InvertedResidual(
                kernel_size=config["stackwise_kernel_sizes"][stage],
                stride=config["stackwise_strides"][stage] if index == 0 else 1,
                expanded_filters=input_filters * config["stackwise_expansion_ratios"][stage],
                squeeze_filters=int(input_filters * squeeze_ratio),
                output_filters=_scale_filters(config["stackwise_output_filters"][stage], width),
            )
            blocks.append(block)
            input_filters = block.output_filters
        stages.append(blocks)
    head_filters = _scale_filters(1280, widths[-1])
    return timm_models.build_efficientnet(stem_filters, stages, head_filters, config["activation"])


def _scale_filters(filters: int, width: float) -> int:
    """Return the multiple of 8 nearest to `filters * width` that is at least 90% of it."""
    scaled = filters * width
    return 8 * max(math.floor(scaled / 8 + 0.5), math.ceil(0.9 * scaled / 8))
