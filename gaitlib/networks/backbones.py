"""The backbones of keras.applications, each behind the input scaling that its weights expect."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from gaitlib import GaitError
from gaitlib.config.catalog import BUILT_IN, Backbone
from gaitlib.networks import devices, graphs, model_files, timm_models
from gaitlib.networks.backend import keras
from gaitlib.runs import presets

IMAGENET_MEAN, IMAGENET_DEVIATION = (np.array(presets.IMAGENET[name]) for name in ("mean", "std"))
CAFFE_MEAN = np.array([123.68, 116.779, 103.939])  # RGB
MOBILENET_FILES = "https://storage.googleapis.com/tensorflow/keras-applications/mobilenet/"
MOBILENET_SIZES = {(side, side): side for side in (128, 160, 192)}  # others get the file for 224


def feature_map(
    image: keras.KerasTensor, backbone: Backbone, weights: str, stride: int = 32
) -> keras.KerasTensor:
    """From RGB bytes to the backbone's last map that is `stride` times smaller."""
    shape = image.shape[1:3]
    model = load(backbone, weights, shape)
    return (graphs.cut(model, shape, stride) if stride < 32 else model)(
        scale(image, backbone, weights)
    )


def trunk(backbone: str, weights: str, size: int) -> keras.Model:
    """The paper's: from (size, size, 3) RGB bytes to the pooled feature vector."""
    image = keras.Input((size, size, 3), dtype="uint8")
    pool = keras.layers.GlobalAveragePooling2D(dtype="float32")
    return keras.Model(image, pool(feature_map(image, BUILT_IN.backbones[backbone], weights)))


def load_trunk(path: Path, weights: str) -> keras.Model:
    """Load a trained encoder, in float32 unless this machine's GPU supports its precision.

    The file describes the whole model, so the initial `weights` do not affect the result.
    """
    if not zipfile.is_zipfile(path):
        raise GaitError(f"The model {path} is missing or damaged.")
    return model_files.load_model(path, devices.list_supported_precisions())


def scale(image: keras.KerasTensor, backbone: Backbone, weights: str) -> keras.KerasTensor:
    rescaling = keras.layers.Rescaling
    if weights.startswith("hf://") or backbone.scaling == "torch":
        own = presets.statistics(weights) if weights.startswith("hf://") else presets.IMAGENET
        mean, deviation = np.array(own["mean"]), np.array(own["std"])
        return rescaling((1 / 255 / deviation).tolist(), (-mean / deviation).tolist())(image)
    if backbone.scaling == "signed":
        return rescaling(1 / 127.5, -1)(image)
    if backbone.scaling == "caffe":  # mean-subtracted BGR
        return keras.ops.flip(rescaling([1, 1, 1], (-CAFFE_MEAN).tolist())(image), axis=-1)
    return rescaling(1)(image)  # EfficientNet and ConvNeXt scale 0..255 themselves


def load(backbone: Backbone, weights: str, shape: tuple[int, int]) -> keras.Model:
    """The convolutional part alone. Weights that cannot be had are an error, never replaced."""
    try:
        if weights.startswith("hf://"):
            return _load_preset(backbone, weights)
        model = _load_application(backbone.application, weights, shape)
    except Exception as error:  # Keras reports a failed download as a bare Exception
        cause = str(error) if isinstance(error, GaitError) else f"{str(error).strip():.300}"
        advice = "Check the connection, or choose" if weights == "imagenet" else "You can choose"
        raise GaitError(
            f"The weights {weights!r} for {backbone.application} cannot be loaded: {cause}\n"
            f"{advice} others with --set weights.BACKBONE=... : a Keras weights file without the"
            " top, hf://timm/NAME, or none to start from random weights."
        ) from None
    if backbone.application.startswith("EfficientNetB") and weights != "imagenet":
        _finish_efficientnet_scaling(model)
    grouped = backbone.application.startswith("ConvNeXt")
    return graphs.with_depthwise_convolutions(model) if grouped else model


def _load_application(name: str, weights: str, shape: tuple[int, int]) -> keras.Model:
    build = partial(getattr(keras.applications, name), include_top=False, input_shape=(*shape, 3))
    if (name, weights) != ("MobileNet", "imagenet"):
        return build(weights=None if weights == "none" else weights)
    # Keras has a checksum for the other backbones' files, and fetches a damaged one again.
    file = f"mobilenet_1_0_{MOBILENET_SIZES.get(shape, 224)}_tf_no_top.h5"
    fetch = partial(keras.utils.get_file, file, MOBILENET_FILES + file, cache_subdir="models")
    path = fetch()
    try:
        return build(weights=path)
    except OSError, ValueError, KeyError, RuntimeError:  # HDF5's, by where the damage lies
        return build(weights=fetch(force_download=True))


def _load_preset(backbone: Backbone, preset: str) -> keras.Model:
    model = timm_models.load_model(presets.folder(preset))
    if backbone.parameters and not np.isclose(model.count_params(), backbone.parameters, rtol=0.02):
        raise GaitError(
            f"It has {model.count_params():,} parameters, and the backbone has"
            f" {backbone.parameters:,.0f}."
        )
    return model


def _finish_efficientnet_scaling(model: keras.Model) -> None:
    """Keras's ImageNet file keeps the deviation where the variance belongs.

    Keras makes up for that only when it downloads the file itself, so we do it for a local copy.
    """
    layer = next(layer for layer in model.layers if isinstance(layer, keras.layers.Normalization))
    mean, variance, count = layer.get_weights()
    if np.allclose(variance, IMAGENET_DEVIATION, atol=1e-3):
        layer.set_weights([mean, variance**2, count])
        layer.finalize_state()
