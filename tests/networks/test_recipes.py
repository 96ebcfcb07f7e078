"""The steps of `improved`, the GPU's path, and sweeps, each against an independent answer."""

import importlib.util
from itertools import product

import cv2
import numpy as np
import pandas as pd
import pytest
from conftest import film, gaitlib_run, training_notebook
from hypothesis import given
from hypothesis import strategies as st

from gaitlib import GaitError, files
from gaitlib.config import profiles, protocols, sweeps
from gaitlib.config.catalog import BUILT_IN
from gaitlib.config.keys import Key
from gaitlib.data.silhouettes import clean, find_body, median_column
from gaitlib.networks import augmentation, backbones, cost, graphs
from gaitlib.networks.backend import keras
from gaitlib.scoring import baselines, matching
from gaitlib.synthetic import cameras

seeds = st.integers(0, 2**32 - 1)
NOTEBOOK = training_notebook(profiles.load("improved"), "plain")


@given(seeds)
def test_the_triplet_loss_is_the_mean_of_the_failing_triplets(seed):
    rng = np.random.default_rng(seed)
    people, strips = rng.integers(3, size=7), rng.normal(size=(7, 2, 4)).astype(np.float32)
    unit, expected = matching.unit(strips), []
    for strip in range(2):
        apart = np.linalg.norm(unit[:, None, strip] - unit[None, :, strip], axis=-1)
        excess = [
            0.2 + apart[a, p] - apart[a, n]
            for a, p, n in product(range(7), repeat=3)
            if a != p and people[a] == people[p] != people[n]
        ]
        expected.append(np.mean([e for e in excess if e > 0] or [0]))
    assert float(NOTEBOOK.triplet_loss(people, strips)) == pytest.approx(
        np.mean(expected), abs=1e-4
    )
    centred = matching.unit(strips - strips.mean(axis=0))
    cosine = np.einsum("asu,bsu->ab", centred, centred) - 99 * np.eye(7)
    assert np.array_equal(
        NOTEBOOK.accuracy(people, strips), people[cosine.argmax(axis=1)] == people
    )


@given(seeds, st.sampled_from([(40, 40), (48, 32)]))
def test_the_device_moves_images_as_opencv_does(seed, shape):
    rng = np.random.default_rng(seed)
    images = np.array(
        [cv2.resize(rng.integers(0, 256, (6, 6, 3), np.uint8), shape[::-1]) for _ in range(2)]
    )
    moves = [augmentation.draw_move(rng, shape, 20, 0.2) for _ in images]
    moved = augmentation.Move(shape)(
        images, np.float32(list(map(cv2.invertAffineTransform, moves)))
    )
    assert (
        np.abs(np.int16(moved) - list(map(augmentation.move, images, moves, strict=True))).max()
        <= 2
    )


def test_the_device_enlarges_images_as_opencv_does():
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    enlarged = augmentation.Move((80, 80))(image[None], augmentation.STILL[None])[0]
    assert np.abs(np.int16(enlarged) - cv2.resize(image, (80, 80))).max() <= 1


@given(seeds)
def test_a_new_build_keeps_the_height_and_the_middle(seed):
    body = np.zeros((64, 45), np.uint8)
    body[:, 15:30] = 255
    rebuilt = augmentation.rebuild(
        body, augmentation.draw_build(np.random.default_rng(seed), body.shape, 0.06)
    )
    assert (rebuilt[:, 22] == 255).all() and not np.array_equal(rebuilt, body)
    assert np.abs(np.int16(rebuilt) - rebuilt[:, ::-1]).max() <= 8


def test_cleaning_undoes_a_speck_and_a_pinhole():
    mask = cameras.true_masks(film()[1])[30]
    spoilt, (body, top, left) = mask.copy(), find_body(mask)
    spoilt[top - 9, left] = 255
    spoilt[top + len(body) // 3, left + median_column(body)] = 0
    assert np.array_equal(clean(find_body(spoilt).pixels), clean(body))
    assert clean(body).shape == body.shape and np.mean(clean(body) != body) < 0.02


def test_whitening_evens_out_how_one_person_varies():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(20), 50)
    own = rng.normal(size=(1000, 5)) @ rng.normal(size=(5, 5))
    own -= pd.DataFrame(own).groupby(people).transform("mean").to_numpy()
    matrix = baselines.fit_whitening(
        own + 9 * rng.normal(size=(20, 5))[people], people, shrinkage=0
    )
    assert np.allclose(np.cov((own @ matrix).T, bias=True), np.eye(5))


def test_whitening_can_add_a_share_of_how_people_differ():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(20), 50)
    features = 7 + rng.normal(size=(1000, 5)) + 9 * rng.normal(size=(20, 5))[people]
    means = pd.DataFrame(features).groupby(people).transform("mean").to_numpy()
    covariance = np.cov((features - means).T, bias=True) + 0.03 * np.cov(means.T, bias=True)
    matrix = baselines.fit_whitening(features, people, shrinkage=0, between=0.03)
    assert np.allclose(matrix.T @ covariance @ matrix, np.eye(5))


def test_fusion_weights_are_the_lengths_of_the_branches():
    features = np.array([[3.0, 4.0]])
    assert matching.weigh(features, "gei", {}) is features
    assert np.allclose(matching.weigh(features, "gei", {"leg": 0.5}), [0.6, 0.8])
    assert np.allclose(matching.weigh(features, "leg", {"leg": 0.5}), [0.3, 0.4])


def test_convnext_gives_the_same_outputs_with_depthwise_convolutions():
    keras.utils.set_random_seed(0)
    stock = keras.applications.ConvNeXtTiny(
        include_top=False, weights=None, input_shape=(64, 64, 3)
    )
    for (
        weight
    ) in stock.weights:  # a new model scales each block to a millionth, which would hide it
        if weight.path.endswith("gamma") or weight.path.endswith("depthwise_conv/bias"):
            weight.assign(np.full(weight.shape, 0.5))
    ours = graphs.with_depthwise_convolutions(stock)
    images = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3)).astype(np.float32)
    assert sum(isinstance(layer, keras.layers.DepthwiseConv2D) for layer in ours.layers) == 18
    assert np.allclose(ours(images), stock(images), atol=1e-4)


@pytest.mark.parametrize(
    ("backbone", "channels"),
    [
        ("mobilenet", 256),
        ("efficientnet", 240),
        ("convnext", 256),
        ("vgg16", 512),
        ("resnet50", 512),
    ],
)
def test_every_backbone_can_be_cut_early(backbone, channels):
    image = keras.Input((64, 48, 3), dtype="uint8")
    cut = keras.Model(
        image, backbones.feature_map(image, BUILT_IN.backbones[backbone], "none", stride=8)
    )
    assert cut.output_shape == (None, 8, 6, channels)
    assert cut.count_params() < 0.6 * BUILT_IN.backbones[backbone].parameters


def test_the_cost_of_strips():
    image = keras.Input((8, 6, 5))
    strips = keras.layers.EinsumDense("bswc,swcu->bsu", (8, 3))(image)
    assert cost.multiply_adds(keras.Model(image, strips)) == 8 * 6 * 5 * 3


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_the_gpu_path_learns_on_a_cpu(backend, tmp_path, monkeypatch):
    """Mixed precision, compiled steps, several a call, and augmentation inside the model."""
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    monkeypatch.setenv("KERAS_BACKEND", backend)
    changes = (
        "gpu_path=true max_steps=0 epochs=3 stride=4 batch_size=4 combinations=gei"
        " trainings=separate"
    )
    changes += " rotation=2 shift=0.02 optimizer=adamw learning_rate=0.003 walkers.videos=false"
    finished = gaitlib_run(
        "--profile",
        "smoke",
        "--out",
        tmp_path,
        "--until",
        "train",
        *(f"--set={change}" for change in changes.split()),
    )
    assert finished.returncode == 0, finished.stderr
    (saved,) = map(files.read_json, tmp_path.glob("branches/*/branch.json"))
    assert backend in saved["device"] and saved["history"][-1]["loss"] < saved["history"][0]["loss"]
    assert np.load(next(tmp_path.glob("branches/*/gei-*.npz")))["features"].dtype == np.float32


def test_the_folds_hold_out_each_training_subject_once():
    keys = [Key(f"{s:03}", "nm", take) for s in range(1, 41) for take in (1, 5)]
    held_out = []
    folds = profiles.load("demo", ["validation_subjects=12", "sweep.validation_fold=1,2"])
    for variant in sweeps.variants(folds):
        train, test = map(protocols.subjects_of, protocols.split(keys, variant.settings))
        assert sorted(train + test) == [f"{s:03}" for s in range(1, 25)]
        held_out += test
    assert sorted(held_out) == [f"{s:03}" for s in range(1, 25)]
    with pytest.raises(GaitError, match="requires at least 36 training subjects"):
        protocols.split(keys, variant.settings.changed(validation_fold=3))


@pytest.mark.parametrize("text", ["0.1,0.2", "[0.1, 0.2]", " 1e-1 , 2e-1", ".1,.2"])
def test_a_sweep_takes_values_as_they_are_typed(text):
    found = sweeps.variants(
        profiles.load("demo", [f"sweep.learning_rate={text}", "sweep.epochs.gei=1,2"])
    )
    assert [(v.settings.learning_rate, v.settings.epochs["gei"]) for v in found] == list(
        product([0.1, 0.2], [1, 2])
    )
    assert {v.settings.epochs["head"] for v in found} == {8}


@given(st.lists(st.text(min_size=1, max_size=200), min_size=2, max_size=4, unique=True))
def test_variants_get_safe_folders_of_their_own(labels):
    found = sweeps.variants(profiles.load("demo").changed(sweep={"x": dict.fromkeys(labels, {})}))
    assert len({variant.folder.lower() for variant in found}) == len(labels)
    assert all(set(v.folder) <= set("abcdefghijklmnopqrstuvwxyz0123456789_.-") for v in found)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sweep.learning_rat=1,2"], "Did you mean learning_rate"),
        (["sweep.image_size=64,2"], "image_size = 2"),
        (["sweep.epochs="], "needs a list"),
        (
            [f"sweep.{key}={list(range(32, 72))}" for key in ("frames", "image_size")],
            "limit is 1,000",
        ),
        (["loss=triplet", "batch_size=4"], "batch_size of 8"),
    ],
)
def test_a_bad_sweep_or_recipe_is_refused_up_front(overrides, message):
    with pytest.raises(GaitError, match=message):
        sweeps.variants(profiles.load("demo", overrides))
