"""The contour modality, against naive references and through a saved model."""

import nbformat
import numpy as np
import onnxruntime
import pytest
from conftest import ROOT, film, gaitlib_run, training_notebook
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gaitlib
from gaitlib import GaitError
from gaitlib.config import profiles
from gaitlib.config.keys import Key
from gaitlib.core import contours
from gaitlib.data import store
from gaitlib.data.silhouettes import align, find_body
from gaitlib.modalities import building
from gaitlib.networks import cost, sets
from gaitlib.runs import planning, portable
from gaitlib.scoring.matching import unit
from gaitlib.synthetic import cameras

TINY = "combinations=gei+contour width=4 strip_units=4 batch_size=8 max_steps=2"
TINY += " walkers.subjects=4 walkers.train_subjects=2 walkers.frames=20 walkers.views=54,90"
TINY += " walkers.videos=false"


@pytest.fixture(scope="module")
def silhouettes():
    masks = cameras.true_masks(film(frames=28)[1])
    return np.array([align(find_body(mask).pixels, 64) for mask in masks])


def describe_row(row):
    columns = np.flatnonzero(row)
    if not len(columns):
        return [0] * 5
    left = columns[0] - 32
    right = columns[-1] + 1 - 32
    holes = [column - 32 for column in range(columns[0], columns[-1]) if not row[column]]
    gap = [holes[0], holes[-1] + 1] if holes else [(left + right) / 2] * 2
    return [left, right, *gap, len(columns)]


@given(arrays(bool, (2, 64, 64)))
def test_edges_of_binary_rows_match_a_loop(masks):
    expected = np.array([[describe_row(row) for row in mask] for mask in masks])
    actual = contours.extract_edges(255 * masks.astype(np.uint8))
    assert actual == pytest.approx(expected.swapaxes(0, 1))


@given(st.floats(2, 20), st.floats(24, 30), st.floats(34, 40), st.floats(44, 62))
def test_gray_pixels_give_subpixel_edges(left, gap_left, gap_right, right):
    def compute_coverage(start, end):
        return np.clip(np.minimum(np.arange(64) + 1, end) - np.maximum(np.arange(64), start), 0, 1)

    row = np.rint(255 * (compute_coverage(left, gap_left) + compute_coverage(gap_right, right)))
    edges = contours.extract_edges(np.tile(row.astype(np.uint8), (1, 64, 1)))[0, 0]
    area = gap_left - left + right - gap_right
    expected = [left - 32, right - 32, gap_left - 32, gap_right - 32, area]
    assert edges == pytest.approx(expected, abs=0.01)
    assert contours.decode_edges(contours.encode_edges(edges)) == pytest.approx(edges, abs=0.126)


def test_larger_silhouettes_give_the_same_edges(silhouettes):
    doubled = silhouettes.repeat(2, axis=1).repeat(2, axis=2)
    assert np.array_equal(contours.extract_edges(doubled), contours.extract_edges(silhouettes))


@pytest.mark.parametrize(
    ("frame_count", "position", "expected"),
    [
        (10, 0, [0, 1, 2, 3, 4, 5]),
        (10, 1, [4, 5, 6, 7, 8, 9]),
        (4, 0.5, [0, 1, 2, 3, 1, 2]),
        (2, 1, [0, 1, 0, 1, 0, 1]),
    ],
)
def test_a_clip_steps_back_one_cycle_at_the_end(frame_count, position, expected):
    indices = contours.select_clip_frames(frame_count, np.array([position]), 6, cycle_length=3)
    assert indices.tolist() == [expected]


def test_warping_edges_matches_warping_the_image(silhouettes):
    rows = np.arange(64)[::-1]
    warped = contours.apply_shape_warp(
        contours.extract_edges(silhouettes), rows, np.ones(64), np.full(64, 3)
    )
    expected = contours.extract_edges(np.roll(silhouettes[:, ::-1], 3, axis=2))
    has_body = (silhouettes[:, ::-1] > 127).any(axis=2).T
    assert warped[has_body] == pytest.approx(expected[has_body], abs=1e-4)


def test_channels_do_not_depend_on_the_horizontal_position(silhouettes):
    edges = contours.extract_edges(silhouettes)[None]
    shifted = edges + np.float32([3, 3, 3, 3, 0])
    difference = contours.compute_channels(shifted).astype(int) - contours.compute_channels(edges)
    assert np.abs(difference).max() <= 1


@given(st.integers(0, 2**32 - 1))
def test_noisy_edges_stay_ordered_and_near(silhouettes, seed):
    edges = contours.extract_edges(silhouettes)
    noisy = contours.add_mask_noise(np.random.default_rng(seed), edges)
    left, right, gap_left, gap_right, area = np.moveaxis(noisy, -1, 0)
    assert (left <= right).all() and (gap_left <= gap_right).all()
    assert (area >= 0).all() and (area <= right - left + 1e-4).all()
    assert 0.05 < np.abs(noisy - edges)[..., :2].mean() < 1.5


def test_the_notebooks_function_is_the_one_that_a_saved_model_gets():
    cells = nbformat.read(ROOT / "notebooks/02_modalities.ipynb", 4).cells
    (shown,) = [cell.source for cell in cells if cell.source.startswith("def contour_edges")]
    shown = f"import gaitlib.core.contours as contours\n{shown}"
    assert portable.alike(shown, portable.source_of(building.contour_edges))


def test_quick_costs_under_a_hundredth_of_gaitgl():
    settings = profiles.load("quick")
    sample = planning.sample_shape(settings, "plain", "contour")
    trunk = training_notebook(settings, "plain").build_trunk("plain", sample)
    convolutions = 32 * 14 * 15 * 16 * 48 + 32 * 7 * 3 * 48 * 48
    convolutions += 16 * 7 * (3 * 48 * 96 + 3 * 96 * 96 + 96 * 192)
    head = 16 * 192 * (11 + 4 * 64) + 11 * 4
    multiply_adds = cost.of_a_sequence(trunk, True, settings.test_sets)
    assert multiply_adds == settings.test_sets * (convolutions + head) < 12.6e9 / 100


def test_a_set_backbone_needs_a_clip_count():
    with pytest.raises(GaitError, match="contour needs test_sets"):
        profiles.load("quick", ["test_sets=0"])


def test_a_custom_modality_may_still_be_called_contour():
    settings = profiles.load("demo", ["catalog.modalities.contour.label=Mine"])
    assert planning.sample_shape(settings, "plain", "contour") == (1, 64, 44, 1)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("contour")
    options = [f"--set={override}" for override in TINY.split()]
    finished = gaitlib_run("--profile", "quick", "--out", out, "--until", "evaluate", *options)
    assert finished.returncode == 0, finished.stderr
    return out


def test_embed_and_onnx_give_the_runs_vector(run_directory, tmp_path):
    key = Key("004", "nm", 1, 90)
    directory = run_directory / "cache/silhouettes"
    bodies = store.read(directory, store.read_index(directory)[key])
    frames = np.array([align(body, 64) for body in bodies])
    with np.load(next(run_directory.glob("branches/*/contour-*.npz"))) as saved:
        keys = list(map(Key, *(saved[name].tolist() for name in Key._fields), strict=True))
        expected = unit(saved["features"][keys.index(key)])
    model = gaitlib.load_model(gaitlib.load_model(run_directory, "contour").save(tmp_path / "m"))
    assert unit(model.embed(frames, own_footage=False)) @ expected > 0.9999
    model.export_onnx(tmp_path / "model.onnx")
    inputs = model.onnx_inputs(frames, own_footage=False)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert unit(exported) @ expected > 0.9999


@pytest.mark.parametrize(
    ("profile", "overrides"),
    [("smoke", "batch_size=4"), ("quick", "width=4 strip_units=4 batch_size=8 gpu_path=true")],
)
def test_it_trains_jointly_with_other_backbones_and_on_the_gpu_path(
    run_directory, profile, overrides, tmp_path
):
    changes = [*overrides.split(), "combinations=sh+contour", "trainings=joint"]
    settings = profiles.load(profile, changes)
    images = sets.Modalities(run_directory / "cache", settings)
    keys = sorted(images.keys("contour"))
    backbone = settings.backbones[0]
    precision = "mixed_float16" if settings.gpu_path is True else "float32"
    split = planning.Split(keys[:40], keys[40:])
    (branch,) = planning.plan(settings, backbone, 0, images, split, tmp_path, precision=precision)
    notebook = training_notebook(settings, backbone, images)
    model = notebook.network_for(branch).model
    inputs, _ = notebook.feed.Batches(images, branch, settings)[0]
    assert np.isfinite(model.predict_on_batch(inputs)[0]).all()
