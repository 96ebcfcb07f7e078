from unittest.mock import Mock

import numpy as np
import pytest
from conftest import training_notebook

from gaitlib import GaitError, files
from gaitlib.config import profiles
from gaitlib.config.catalog import BUILT_IN
from gaitlib.networks import augmentation, backbones, cost, feeding, session
from gaitlib.networks.backend import keras
from gaitlib.processes import progress
from gaitlib.runs import planning
from gaitlib.runs.branches import Branch

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
# Multiply-adds at 224 px from each architecture's paper, and the feature length.
PUBLISHED = {
    "mobilenet": (569e6, 1024),
    "efficientnet": (0.39e9, 1280),
    "convnext": (15.4e9, 1024),
    "vgg16": (15.35e9, 512),
    "resnet50": (3.8e9, 2048),
}


@pytest.mark.parametrize("backbone", PUBLISHED)
def test_a_training_step_reaches_the_first_layer(backbone, tmp_path):
    chosen = profiles.load("smoke", ["learning_rate=0.1"])
    recipe = {"backbone": backbone, "seed": 0, "classes": 4}
    network = training_notebook(chosen, backbone).network_for(
        Branch(("gei",), recipe, tmp_path, [], [], "", 4, samples=((32, 32, 3),))
    )
    first = network.trunks[0].trainable_weights[0]
    before = first.numpy().copy()
    assert np.isfinite(network.model.train_on_batch((IMAGES,), np.arange(4))).all()
    assert not np.array_equal(before, first.numpy())


@pytest.mark.parametrize("backbone", PUBLISHED)
def test_cost_agrees_with_the_architectures_paper(backbone):
    notebook = training_notebook(profiles.load("paper", ["weights=none"]), backbone)
    trunk = notebook.build_trunk(backbone, (224, 224, 3))
    assert (cost.multiply_adds(trunk), trunk.output_shape[1]) == pytest.approx(
        PUBLISHED[backbone], rel=0.02
    )
    assert trunk.count_params() == pytest.approx(BUILT_IN.backbones[backbone].parameters, rel=0.01)


@pytest.mark.parametrize("backbone", PUBLISHED)
def test_scaling_is_keras_own(backbone):
    reference = getattr(keras.applications, backbone).preprocess_input(IMAGES.astype(np.float32))
    assert np.allclose(
        backbones.scale(IMAGES, BUILT_IN.backbones[backbone], "imagenet"), reference, atol=1e-4
    )


def test_presets_get_the_imagenet_mean_and_deviation():
    reference = keras.applications.densenet.preprocess_input(IMAGES.astype(np.float32))  # as Torch
    assert np.allclose(
        backbones.scale(
            IMAGES, BUILT_IN.backbones["efficientnet"], "hf://timm/efficientnet_b0.ra_in1k"
        ),
        reference,
        atol=1e-4,
    )


def test_local_weights_and_a_saved_trunk_give_the_same_features(tmp_path):
    original = keras.applications.VGG16(include_top=False, weights=None, pooling="avg")
    original.save_weights(tmp_path / "vgg.weights.h5")
    expected = original.predict_on_batch(
        keras.applications.vgg16.preprocess_input(IMAGES.astype(np.float32))
    )
    backbones.trunk("vgg16", str(tmp_path / "vgg.weights.h5"), 32).save(tmp_path / "trunk.keras")
    assert np.allclose(
        feeding.predict(keras.saving.load_model(tmp_path / "trunk.keras"), list(IMAGES)),
        expected,
        atol=1e-5,
    )


def test_a_local_copy_of_efficientnets_imagenet_weights_is_scaled_in_full(tmp_path):
    model = keras.applications.EfficientNetB0(include_top=False, weights=None)
    model.layers[2].set_weights(
        [backbones.IMAGENET_MEAN, backbones.IMAGENET_DEVIATION, np.array(0)]
    )
    model.save_weights(tmp_path / "b0.weights.h5")
    _, rescale, normalise, *_ = backbones.load(
        BUILT_IN.backbones["efficientnet"], str(tmp_path / "b0.weights.h5"), (32, 32)
    ).layers
    reference = keras.applications.densenet.preprocess_input(IMAGES.astype(np.float32))
    assert np.allclose(normalise(rescale(IMAGES)), reference, atol=1e-4)


def test_weights_that_cannot_be_had_are_an_error(tmp_path):
    (tmp_path / "bad.weights.h5").write_text("no")
    for name in ("bad.weights.h5", "absent.weights.h5"):
        with pytest.raises(GaitError, match=f"(?s){name}.*--set weights.BACKBONE"):
            backbones.load(BUILT_IN.backbones["vgg16"], str(tmp_path / name), (32, 32))


def test_augmentation_stays_in_its_range():
    image, rng = np.zeros((101, 101), np.uint8), np.random.default_rng(0)
    image[49:52, 49:52] = 255
    shifts = np.array(
        [
            np.argwhere(
                augmentation.move(image, augmentation.draw_move(rng, image.shape, 20, 0.2))
            ).mean(axis=0)
            - 50
            for _ in range(200)
        ]
    )
    assert 18 < np.abs(shifts).max() < 21


def test_occlusion_finds_the_region_that_a_model_uses():
    image = keras.Input((36, 36, 3), dtype="uint8")
    corner = keras.layers.Cropping2D(((0, 30), (30, 0)))(keras.layers.Rescaling(1, -100)(image))
    turned = training_notebook(profiles.load("smoke"), "mobilenet").occlusion_map(
        keras.Model(image, keras.layers.Flatten()(corner)), [np.full((36, 36), 255, np.uint8)]
    )
    assert np.argwhere(turned > 1e-6).tolist() == [[0, 5]]


@pytest.fixture
def tiny(walker_images, tmp_path):
    """The notebook's own functions, and a branch of four epochs in a folder of this name."""

    def opened(name):
        changes = "stride=4 max_steps=0 epochs=4 optimizer=adamw schedule=cosine combinations=gei"
        chosen = profiles.load("smoke", changes.split())
        images, split = walker_images(chosen)
        (branch,) = planning.plan(chosen, "mobilenet", 0, images, split, tmp_path / name)
        return training_notebook(chosen, "mobilenet", images), branch

    return opened


def losses(notebook, branch, bar=None):
    notebook.fit(branch, bar or progress("", 1, disable=True))
    return [epoch["loss"] for epoch in files.read_json(branch.folder / "branch.json")["history"]]


def test_a_resumed_or_reused_network_trains_like_a_fresh_one(tiny):
    notebook, branch = tiny("whole")
    whole, cut = losses(notebook, branch), tiny("cut")[1]
    stopping = Mock(**{"set_postfix_str.side_effect": [None, None, KeyboardInterrupt]})
    with pytest.raises(KeyboardInterrupt):
        losses(notebook, cut, stopping)
    assert [epoch["loss"] for epoch in cut.checkpoint_history()] == whole[:2]
    assert losses(*tiny("cut")) == whole


def test_a_loss_that_is_not_finite_stops_the_run(tiny):
    notebook, branch = tiny("out")
    with pytest.raises(GaitError, match="is nan in epoch 1"):
        notebook.network_for(branch).end_epoch(branch, {"loss": [np.nan], "accuracy": [0]})


@pytest.mark.parametrize("steps_a_call", [1, 4])
def test_the_time_estimate_leaves_out_the_start_of_fit(tiny, steps_a_call, monkeypatch):
    notebook, branch = tiny("out")
    network = notebook.network_for(branch)
    network.model.steps_per_execution = steps_a_call

    def read_clock():
        """Each real step takes 2 ms, and the first takes 5 s more."""
        step_count = int(network.model.optimizer.iterations)
        return 0.002 * step_count + 5 * (step_count > 0)

    monkeypatch.setattr(session, "time", Mock(perf_counter=read_clock))
    batches = feeding.Batches(notebook.images, branch, notebook.settings)
    assert session.seconds_a_step(network, batches) == pytest.approx(0.002)
