"""timm's backbones and stored models, against the outputs that fixtures/record.py recorded."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm_presets
from timm_presets import IMAGES

from gaitlib import GaitError
from gaitlib.config.catalog import BUILT_IN, Backbone
from gaitlib.networks import backbones, cost, devices, graphs, timm_models, training
from gaitlib.networks.backend import keras
from gaitlib.runs import presets

pytestmark = pytest.mark.filterwarnings("ignore:__array__")
FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = dict(np.load(FIXTURES / "keras-hub-outputs.npz"))
PRESET = "hf://timm/test"
ANY_BACKBONE = Backbone(label="preset")


@pytest.fixture(autouse=True)
def mock_preset(tmp_path, monkeypatch):
    """Resolve every preset to `tmp_path`, on a machine without a GPU."""
    monkeypatch.setattr(presets, "folder", lambda preset: tmp_path)
    monkeypatch.setattr(presets, "statistics", lambda preset: timm_presets.STATISTICS)
    monkeypatch.setattr(devices, "gpus", list)
    yield
    keras.config.set_dtype_policy("float32")


def build_encoder(stride=32):
    image = keras.Input(IMAGES.shape[1:], dtype="uint8")
    features = backbones.feature_map(image, ANY_BACKBONE, PRESET, stride)
    return keras.Model(image, keras.layers.GlobalAveragePooling2D(dtype="float32")(features))


def assert_matches_recording(encoder, name):
    expected = EXPECTED[f"{name}-features"]
    tolerance = 1e-4 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 10 * tolerance  # it depends on the image
    np.testing.assert_allclose(encoder(IMAGES), expected, atol=tolerance)
    weight_sums = [weights.sum() for weights in encoder.get_weights()]  # fine-tuning uses the order
    np.testing.assert_allclose(weight_sums, EXPECTED[f"{name}-weight-sums"], atol=1e-3)


def list_compute_dtypes(model):
    return {layer.compute_dtype for layer in graphs.layers_of(model) if layer.weights}


@pytest.mark.parametrize("stride", [32, 8])
@pytest.mark.parametrize("architecture", timm_presets.ARCHITECTURES)
def test_preset_matches_keras_hub(tmp_path, architecture, stride):
    timm_presets.write_preset(tmp_path, architecture)
    encoder = build_encoder(stride)
    assert_matches_recording(encoder, f"{architecture}-{stride}")
    assert cost.multiply_adds(encoder) == EXPECTED[f"{architecture}-{stride}-multiply-adds"]


@pytest.mark.parametrize("architecture", ["densenet121", "resnet50d", "tf_efficientnet_b0"])
def test_preset_of_unsupported_architecture_raises(tmp_path, architecture):
    timm_presets.write_preset(tmp_path, "vgg16")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture}))
    with pytest.raises(GaitError, match=f"'{architecture}' is not supported.*vgg19"):
        build_encoder()


def test_preset_of_another_backbone_raises(tmp_path):
    timm_presets.write_preset(tmp_path, "vgg16")
    with pytest.raises(GaitError, match="parameters, and the backbone has 23,600,000"):
        backbones.load(BUILT_IN.backbones["resnet50"], PRESET, (64, 64))


@pytest.mark.parametrize("family", ["efficientnet", "resnet", "vgg"])
def test_load_trunk_opens_keras_hub_model_without_modifying_it(tmp_path, family):
    path = Path(shutil.copy(FIXTURES / f"{family}.keras", tmp_path))
    content = path.read_bytes()
    encoder = backbones.load_trunk(path, PRESET)
    assert_matches_recording(encoder, family)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
    encoder.save(tmp_path / "copy.keras")
    assert_matches_recording(keras.saving.load_model(tmp_path / "copy.keras"), family)


def test_fine_tuning_copies_keras_hub_weights_into_frozen_batch_norms():
    image = keras.Input(IMAGES.shape[1:], dtype="uint8")
    backbone = timm_models.build_resnet(8, [64, 4], [1, 2], bottleneck=True)
    features = backbone(backbones.scale(image, ANY_BACKBONE, PRESET))
    encoder = keras.Model(image, keras.layers.GlobalAveragePooling2D()(features))
    for layer in graphs.batch_norms(encoder):
        layer.trainable = False
    training._take_weights(encoder, FIXTURES / "resnet.keras", PRESET)
    assert_matches_recording(encoder, "resnet")
    assert {weights.name for weights in encoder.trainable_weights} == {"kernel"}


def test_load_trunk_names_unsupported_keras_hub_class(tmp_path):
    path = tmp_path / "model.keras"
    with zipfile.ZipFile(FIXTURES / "vgg.keras") as source, zipfile.ZipFile(path, "w") as target:
        config = source.read("config.json").replace(b"VGGBackbone", b"DenseNetBackbone")
        target.writestr("config.json", config)
        target.writestr("model.weights.h5", source.read("model.weights.h5"))
    with pytest.raises(GaitError, match="DenseNetBackbone of keras-hub"):
        backbones.load_trunk(path, PRESET)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_load_trunk_keeps_mixed_precision_only_on_a_gpu_with_it(tmp_path, monkeypatch, dtype):
    timm_presets.write_preset(tmp_path, "vgg16")
    keras.config.set_dtype_policy(f"mixed_{dtype}")
    encoder = build_encoder()
    assert list_compute_dtypes(encoder) == {dtype}
    path = tmp_path / "model.keras"
    encoder.save(path)
    keras.config.set_dtype_policy("float32")
    assert_matches_recording(backbones.load_trunk(path, PRESET), "vgg16-32")
    monkeypatch.setattr(devices, "gpus", lambda: ["GPU"])
    for capability, expected in [((6, 0), "float32"), ((8, 0), dtype)]:
        monkeypatch.setattr(devices, "get_compute_capability", lambda value=capability: value)
        assert list_compute_dtypes(backbones.load_trunk(path, PRESET)) == {expected}
