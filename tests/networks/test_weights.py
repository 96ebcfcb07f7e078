"""Pretrained weights, from caches and downloads that are pretended. Nothing needs a network."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import httpx2
import huggingface_hub
import numpy as np
import pytest
import timm_presets
from huggingface_hub.utils import _http
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group
from keras.src.utils import file_utils
from safetensors.numpy import load_file, save

from gaitlib import GaitError
from gaitlib.config.catalog import BUILT_IN
from gaitlib.networks import backbones
from gaitlib.networks.backend import keras
from gaitlib.runs import presets

pytestmark = pytest.mark.filterwarnings("ignore:`input_shape` is undefined", "ignore:__array__")
RA, RA4 = "hf://timm/efficientnet_b0.ra_in1k", "hf://timm/efficientnet_b0.ra4_e3600_r224_in1k"
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
REVISION = "0123456789" * 4
IMAGE = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, offline. Gives a function that puts a preset's config there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def put(preset, statistics):
        repository = tmp_path / preset.replace("hf://timm/", "models--timm--")
        for folder in (repository / "refs", snapshot := repository / "snapshots" / REVISION):
            folder.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(REVISION)
        (snapshot / "config.json").write_text(json.dumps({"pretrained_cfg": statistics}))
        return snapshot

    return put


channels = st.lists(st.floats(0.1, 1), min_size=3, max_size=3)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(channels, channels)
def test_a_preset_is_scaled_by_its_own_statistics(cache, mean, std):
    cache(RA4, {"mean": mean, "std": std})
    scaled = backbones.scale(IMAGE, BUILT_IN.backbones["efficientnet"], RA4)
    assert np.allclose(scaled, (IMAGE / 255 - mean) / std, atol=1e-4)


def test_only_other_statistics_than_imagenets_make_another_branch(cache):
    cache(RA, IMAGENET)
    cache(RA4, HALVES)
    recorded = {"weights_revision": REVISION}
    assert presets.provenance(RA) == ({}, recorded)
    assert presets.provenance(RA4) == ({"input_statistics": HALVES}, recorded)
    assert presets.provenance("imagenet") == presets.provenance("own.weights.h5") == ({}, {})


def test_with_no_cache_and_no_network_statistics_are_known_or_refused(cache):
    assert presets.provenance(RA) == ({}, {})
    with pytest.raises(GaitError, match="ra4_e3600_r224_in1k cannot be fetched"):
        presets.provenance(RA4)


@pytest.mark.parametrize("name", ["hf://", "hf://timm/", "hf://google/vit", "hf://timm/a/b"])
def test_a_name_that_is_not_timms_is_refused(cache, name):
    with pytest.raises(GaitError, match="not hf://timm/NAME"):
        presets.provenance(name)


def test_a_preset_without_statistics_is_refused(cache):
    cache(RA4, {})
    with pytest.raises(GaitError, match="no mean and std"):
        presets.statistics(RA4)


def test_provenance_needs_no_keras():
    script = "import sys, gaitlib.runs.presets; sys.exit('keras' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_truncated_preset_is_fetched_again_at_the_same_revision(cache, monkeypatch):
    path, whole, asked = cache(RA4, HALVES) / "model.safetensors", save({"w": np.ones(99)}), []
    path.write_bytes(whole[:-9])
    with pytest.raises(GaitError, match="model.safetensors is damaged"):
        presets.folder(RA4)

    def download(repository, name, **options):
        asked.append((name, options))
        path.write_bytes(whole)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for _ in range(2):
        assert load_file(presets.folder(RA4) / path.name)["w"].sum() == 99
    assert asked == [(path.name, {"revision": REVISION, "force_download": True})]


def test_load_builds_a_cached_preset(cache):
    snapshot = cache(RA, IMAGENET)
    timm_presets.write_preset(snapshot, "efficientnet_b0")
    model = backbones.load(BUILT_IN.backbones["efficientnet"], RA, (64, 64))
    kernel = load_file(snapshot / "model.safetensors")["conv_stem.weight"]
    assert model.count_params() == 4_049_564
    assert np.array_equal(model.get_weights()[0], kernel.transpose(2, 3, 1, 0))


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(403, "Access is denied"), (404, "name"), (429, "rate limit"), (503, "Retry later")],
)
def test_load_reports_http_status_and_remedy(cache, monkeypatch, status, remedy):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(status))
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", httpx2.Client(transport=transport))
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the client's retries
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(GaitError, match=f"HTTP {status}.*{remedy}") as caught:
        backbones.load(BUILT_IN.backbones["efficientnet"], RA, (64, 64))
    assert "connection" not in str(caught.value)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The addresses that Keras fetches. Each gives a MobileNet whose first kernel is all sevens."""
    model, asked = keras.applications.MobileNet((128, 128, 3), include_top=False, weights=None), []
    model.weights[0].assign(np.full(model.weights[0].shape, 7))

    def retrieve(address, target, _):
        asked.append(address)
        with h5py.File(target, "w") as file:
            save_weights_to_hdf5_group(file, model)

    monkeypatch.setattr(file_utils, "urlretrieve", retrieve)
    monkeypatch.setattr(file_utils.config, "keras_home", lambda: str(tmp_path))
    return asked


@pytest.mark.parametrize("shape", [(128, 128), (160, 128)])
def test_mobilenet_takes_the_file_that_keras_takes(downloads, shape):
    keras.applications.MobileNet((*shape, 3), include_top=False)
    (path,) = Path(file_utils.config.keras_home()).glob("models/*")
    path.unlink()
    backbones.load(BUILT_IN.backbones["mobilenet"], "imagenet", shape)
    assert downloads[0] == downloads[1]


def test_a_truncated_mobilenet_is_fetched_again(downloads, tmp_path):
    backbones.load(BUILT_IN.backbones["mobilenet"], "imagenet", (128, 128))
    (path,) = tmp_path.glob("models/*")
    path.write_bytes(path.read_bytes()[:99999])
    model = backbones.load(BUILT_IN.backbones["mobilenet"], "imagenet", (128, 128))
    assert (model.get_weights()[0] == 7).all() and len(downloads) == 2
