"""Narrow timm presets with seeded random weights, under timm's tensor names and axis order."""

import json

import numpy as np
from safetensors.numpy import save_file

STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8)
RESNET_FILTERS = (64, 8, 8, 16)  # keras-hub requires 64 in the first stage
RESNET_BLOCK_COUNTS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}
VGG_FILTERS = (4, 6, 8, 8, 10)
VGG_REPEATS = {"vgg16": (2, 2, 3, 3, 3)}
# EfficientNet-B0's stages: block count, kernel size, expansion ratio and output filters.
EFFICIENTNET_STAGES = [
    (1, 3, 1, 16),
    (2, 3, 6, 24),
    (2, 5, 6, 40),
    (3, 3, 6, 80),
    (3, 5, 6, 112),
    (4, 5, 6, 192),
    (1, 3, 6, 320),
]
ARCHITECTURES = ["efficientnet_b0", "resnet18", "resnet50", "vgg16"]


class Tensors(dict):
    def __init__(self):
        super().__init__()
        self.rng = np.random.RandomState(0)  # its stream is the same in every NumPy version

    def add_convolution(self, name, outputs, inputs, size=1, bias=False):
        deviation = np.sqrt(2 / (inputs * size * size))
        self[f"{name}.weight"] = self.rng.normal(0, deviation, (outputs, inputs, size, size))
        if bias:
            self[f"{name}.bias"] = self.rng.normal(0, 0.1, outputs)

    def add_batch_norm(self, name, channels):
        # Small variances make the output sensitive to epsilon.
        self[f"{name}.weight"] = self.rng.uniform(0.07, 0.13, channels)
        self[f"{name}.bias"] = self.rng.normal(0, 0.1, channels)
        self[f"{name}.running_mean"] = self.rng.normal(0, 0.1, channels)
        self[f"{name}.running_var"] = self.rng.uniform(0.008, 0.016, channels)


def add_efficientnet(tensors):
    tensors.add_convolution("conv_stem", 32, 3, 3)
    tensors.add_batch_norm("bn1", 32)
    inputs = 32
    for stage, (block_count, size, ratio, outputs) in enumerate(EFFICIENTNET_STAGES):
        for index in range(block_count):
            name = f"blocks.{stage}.{index}"
            expanded = inputs * ratio
            if ratio > 1:
                tensors.add_convolution(f"{name}.conv_pw", expanded, inputs)
                tensors.add_convolution(f"{name}.conv_pwl", outputs, expanded)
                norm_channels = [expanded, expanded, outputs]
            else:
                tensors.add_convolution(f"{name}.conv_pw", outputs, expanded)
                norm_channels = [expanded, outputs]
            tensors.add_convolution(f"{name}.conv_dw", expanded, 1, size)
            tensors.add_convolution(f"{name}.se.conv_reduce", inputs // 4, expanded, bias=True)
            tensors.add_convolution(f"{name}.se.conv_expand", expanded, inputs // 4, bias=True)
            for number, channels in enumerate(norm_channels, 1):
                tensors.add_batch_norm(f"{name}.bn{number}", channels)
            inputs = outputs
    tensors.add_convolution("conv_head", 1280, inputs)
    tensors.add_batch_norm("bn2", 1280)


def add_resnet(tensors, architecture):
    tensors.add_convolution("conv1", 64, 3, 7)
    tensors.add_batch_norm("bn1", 64)
    inputs = 64
    for stage, filters in enumerate(RESNET_FILTERS):
        convolutions = [(filters, 3), (filters, 3)]
        if architecture == "resnet50":
            convolutions = [(filters, 1), (filters, 3), (4 * filters, 1)]
        for index in range(RESNET_BLOCK_COUNTS[architecture][stage]):
            name = f"layer{stage + 1}.{index}"
            if index == 0 and (stage > 0 or architecture == "resnet50"):
                tensors.add_convolution(f"{name}.downsample.0", convolutions[-1][0], inputs)
                tensors.add_batch_norm(f"{name}.downsample.1", convolutions[-1][0])
            for number, (outputs, size) in enumerate(convolutions, 1):
                tensors.add_convolution(f"{name}.conv{number}", outputs, inputs, size)
                tensors.add_batch_norm(f"{name}.bn{number}", outputs)
                inputs = outputs


def add_vgg(tensors, architecture):
    index = 0
    inputs = 3
    for filters, repeats in zip(VGG_FILTERS, VGG_REPEATS[architecture], strict=True):
        for _ in range(repeats):
            tensors.add_convolution(f"features.{index}", filters, inputs, 3, bias=True)
            inputs = filters
            index += 2
        index += 1


def write_preset(directory, architecture):
    tensors = Tensors()
    if architecture.startswith("resnet"):
        add_resnet(tensors, architecture)
    elif architecture.startswith("vgg"):
        add_vgg(tensors, architecture)
    else:
        add_efficientnet(tensors)
    arrays = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(arrays, directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": STATISTICS}
    (directory / "config.json").write_text(json.dumps(config))
