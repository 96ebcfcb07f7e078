"""The networks that take a set of frames, against published counts and naive references."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from conftest import training_notebook
from hypothesis import given
from hypothesis import strategies as st

from gaitlib import GaitError
from gaitlib.config import profiles
from gaitlib.networks import cost, devices, sets, training
from gaitlib.networks.backend import keras
from gaitlib.runs import planning
from gaitlib.runs.branches import FULL, HALF, Branch
from gaitlib.scoring import matching

seeds = st.integers(0, 2**32 - 1)
IMPROVED = profiles.load("improved")


def network_of(chosen, modality="sh"):
    backbone = chosen.backbones[0]
    recipe = {"backbone": backbone, "seed": 0, "classes": 74}
    samples = (planning.sample_shape(chosen, backbone, modality),)
    return training_notebook(chosen, backbone).network_for(
        Branch((modality,), recipe, None, [], [], "", 1, samples=samples)
    )


def trainable(model):
    return sum(np.prod(weight.shape) for weight in model.trainable_weights)


@pytest.mark.parametrize(
    ("profile", "at_test", "in_training", "dimension", "for_80_frames"),
    [
        ("gaitset", 2_594_592, 2_594_592, 15_872, 8.6e9),
        ("gaitbase", 6_994_112, 7_305_408, 4096, 80 * 1.178e9),
    ],
)
def test_the_baselines_have_their_published_sizes(
    profile, at_test, in_training, dimension, for_80_frames
):
    network = network_of(profiles.load(profile))
    (trunk,) = network.trunks
    assert (trainable(trunk), trainable(network.model)) == (at_test, in_training)
    assert trunk.output_shape == (None, dimension)
    assert cost.of_a_sequence(trunk, True, 0) == pytest.approx(for_80_frames, rel=0.01)


def test_improved_costs_under_half_of_gaitset():
    gei, sh = (network_of(IMPROVED, modality).trunks[0] for modality in ("gei", "sh"))
    one_image = cost.of_a_sequence(gei, False, IMPROVED.test_sets)
    a_walk = cost.of_a_sequence(sh, True, IMPROVED.test_sets)
    assert one_image == cost.multiply_adds(gei)
    assert a_walk == IMPROVED.test_sets * cost.multiply_adds(sh)
    assert one_image + a_walk < 3.26e9 / 2


@pytest.mark.parametrize("profile", ["gaitset", "gaitbase"])
def test_the_baselines_take_a_step_and_describe_a_whole_walk(profile, walker_images, tmp_path):
    chosen = profiles.load(profile, ["set_size=1", "batch_size=4", "walks_a_person=2"])
    images, split = walker_images(chosen)
    (branch,) = planning.plan(chosen, profile, 0, images, split, tmp_path)
    network = training_notebook(chosen, profile, images).network_for(branch)
    first = network.trunks[0].trainable_weights[0]
    before = first.numpy().copy()
    assert np.isfinite(network.model.train_on_batch(*sets.Batches(images, branch, chosen)[0])).all()
    assert not np.array_equal(before, first.numpy())

    walk = images.walk(split.test[0], (64, 44))[:10]
    images.walk = lambda *_: walk
    at_once = training_notebook(chosen, profile).build_trunk(profile, (10, 64, 44, 1))
    at_once.set_weights(network.trunks[0].get_weights())
    network.trunks[0].save(tmp_path / "sh.keras")
    in_pieces = sets.embed(
        keras.saving.load_model(tmp_path / "sh.keras"), images, "sh", split.test[:1], 0
    )[0]
    assert np.allclose(in_pieces, at_once.predict_on_batch(walk[None, ::-1, ..., None]), atol=1e-4)


def test_the_baselines_follow_their_schedules(walker_images, tmp_path):
    for profile, steps, drops in [("gaitset", 40, [10, 20, 30]), ("gaitbase", 60, [20, 40, 50])]:
        chosen = profiles.load(profile)
        (branch,) = planning.plan(chosen, profile, 0, *walker_images(chosen), tmp_path)
        assert branch.epochs * branch.steps == 1000 * steps
        rates = [training.learning_rate(branch, 1000 * at + by) for at in drops for by in (-5, 5)]
        assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001, 0.001, 0.0001])


def test_a_few_people_get_enough_steps(walker_images, tmp_path):
    plan = planning.plan(IMPROVED, "plain", 0, *walker_images(IMPROVED), tmp_path)
    assert [2400 <= branch.epochs * branch.steps < 2600 for branch in plan] == [True, True]


@given(seeds)
def test_the_losses_are_those_of_their_formulas(seed):
    rng = np.random.default_rng(seed)
    people, strips = rng.permutation([0, 0, 0, 1, 1, 2]), rng.normal(size=(6, 2, 4)).astype("f")
    contrastive, euclidean = [], []
    for strip in strips.swapaxes(0, 1):
        weight = np.exp(matching.unit(strip) @ matching.unit(strip).T / 0.2)
        contrastive += [
            -0.2 * np.log(weight[a, p] / (weight[a, p] + weight[a, people != people[a]].sum()))
            for a, p in product(range(6), repeat=2)
            if a != p and people[a] == people[p]
        ]
        apart = np.linalg.norm(strip[:, None] - strip, axis=-1)
        excess = [
            0.2 + apart[a, p] - apart[a, n]
            for a, p, n in product(range(6), repeat=3)
            if people[a] == people[p] != people[n]
        ]
        euclidean.append(np.mean([each for each in excess if each > 0] or [0]))
    notebook = training_notebook(IMPROVED, "plain")
    assert float(notebook.contrastive_loss(people, strips)) == pytest.approx(
        np.mean(contrastive), abs=1e-4
    )
    assert float(notebook.euclidean_triplet_loss(people, strips)) == pytest.approx(
        np.mean(euclidean), abs=1e-3
    )


def test_what_all_walks_share_does_not_drown_their_distances():
    people, loss = (
        np.array([0, 0, 1, 1]),
        training_notebook(IMPROVED, "plain").euclidean_triplet_loss,
    )
    strips = np.random.default_rng(0).normal(size=(4, 2, 8)).astype("f")
    assert float(loss(people, strips + 1e4)) == pytest.approx(float(loss(people, strips)), abs=0.01)


def test_what_all_walks_share_does_not_drown_their_accuracy():
    people, accuracy = np.array([0, 0, 1, 1]), training_notebook(IMPROVED, "plain").accuracy
    strips = np.float32([[1, 0], [1, 0.1], [0, 1], [0.1, 1]])[:, None]
    assert np.array(accuracy(people, strips + 1e4)).all()
    assert not np.array(accuracy(people[[0, 2, 1, 3]], strips + 1e4)).any()


def test_muon_steps_along_the_gradients_singular_vectors():
    gradient = np.random.default_rng(0).normal(size=(27, 8)) * np.geomspace(1, 30, 8)
    kernel = keras.Variable(np.zeros((3, 3, 3, 8), np.float32))
    muon = training_notebook(IMPROVED, "plain").Muon(1 / 7, weight_decay=0)
    muon.apply([keras.ops.cast(gradient.reshape(kernel.shape), "float32")], [kernel])
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    step = -left.T @ kernel.numpy().reshape(27, 8) @ right.T
    assert np.allclose(step, np.diag(np.diag(step)), atol=1e-3)
    assert np.diag(step).min() > 0.65 and np.diag(step).max() < 1.25


@given(seeds, st.integers(1, 200), st.integers(1, 12), st.floats(0, 1))
def test_a_set_has_a_frame_from_each_part_of_a_cycle(seed, length, count, start):
    chance = np.random.default_rng(seed).random((1, count))
    (chosen,) = sets.over_a_cycle(length, np.array([start]), chance)
    window = min(length, 26)
    assert chosen.min() >= 0 and chosen.max() < length and np.ptp(chosen) <= window
    assert (np.diff(chosen) <= 2 * window / count + 1).all()


def test_a_snippet_holds_the_neighbours_in_order():
    walk = np.arange(9).reshape(9, 1, 1)
    found = sets.snippets(walk, np.array([1, 4]), IMPROVED.changed(snippet=3, snippet_gap=2))
    assert found[:, 0, 0].tolist() == [[0, 1, 3], [2, 4, 6]]


def test_a_batch_holds_whole_people_and_repeats_with_its_seed(walker_images, tmp_path):
    images, split = walker_images(IMPROVED)
    branch = planning.plan(IMPROVED, "plain", 0, images, split, tmp_path)[1]
    batches, asked = sets.Batches(images, branch, IMPROVED), []
    (first,), _ = batches[3]
    assert np.array_equal(first, sets.Batches(images, branch, IMPROVED)[3][0][0])
    planes = np.moveaxis(first[:1], -1, 2).repeat(len(first), axis=0)
    batches._planes = lambda _, modality, keys, count: asked.extend(keys) or planes
    (alike,), (people, _, gates) = batches[3]
    assert (alike == alike[0]).all(), "a build of their own would give people away"
    by_view = sorted(zip((int(key.view) for key in asked), gates, strict=True))
    assert np.diff([gate for _, gate in by_view]).min() >= 0
    assert len(set(by_view)) == len(set(gates)) > 1 and max(gates) < IMPROVED.view_gates
    assert [int(key.subject) - 1 for key in asked] == people.tolist()
    assert set(asked) <= set(split.train)


@pytest.mark.parametrize("modality", ["gei", "hconl", "sh"])
def test_a_gpu_shows_its_trunk_the_batch_that_a_cpu_does(modality, walker_images, tmp_path):
    chosen = IMPROVED.changed(combinations=modality, set_size=2, batch_size=8, augment=True)
    images, split = walker_images(chosen)
    (branch,) = planning.plan(chosen, "plain", 0, images, split, tmp_path)
    trunk = keras.Sequential([keras.Input(branch.samples[0]), keras.layers.Identity()])
    on_the_device = keras.Model(*sets.model_inputs(trunk, chosen, on_device=True))
    cpu, gpu = (sets.Batches(images, replace(branch, precision=p), chosen) for p in (FULL, HALF))
    for step in range(3):
        assert np.array_equal(on_the_device.predict_on_batch(gpu[step][0]), cpu[step][0][0])


@given(seeds)
def test_another_build_keeps_the_top_the_ground_and_left_and_right(seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.divmod(sets.another_build(rng, (64, 44), IMPROVED.reshape), 44)
    assert (rows == rows[:, :1]).all() and (rows[0, 0], rows[-1, 0]) == (0, 63)
    assert (np.diff(columns) >= 0).all()
    frames = rng.integers(0, 256, (2, 1, 64, 44, 3), np.uint8)
    assert np.array_equal(sets.rebuilt(frames, rows * 44 + columns), frames[:, :, rows, columns])
    assert np.array_equal(sets.rebuilt(frames, sets.another_build(rng, (64, 44), 0)), frames)


def test_a_set_backbone_without_strips_is_refused_up_front():
    with pytest.raises(GaitError, match="plain needs strip_units"):
        profiles.load("improved", ["strip_units=0"])


def test_the_gate_learns_from_the_views_alone():
    model = network_of(IMPROVED.changed(width=4, strip_units=4), "gei").model
    frames = np.random.default_rng(0).integers(0, 256, (4, 1, 64, 44, 1), np.uint8)
    people, views = np.array([0, 0, 1, 1]), np.array([2, 9, 2, 9])
    (gate,) = [weights for weights in model.trainable_weights if "gate/bias" in weights.path]
    only_people = (np.ones(4), np.ones(4), np.zeros(4))
    model.train_on_batch((frames,), (people, people, views), sample_weight=only_people)
    assert not gate.numpy().any()
    model.train_on_batch((frames,), (people, people, views))
    assert set(np.argsort(gate.numpy())[-2:]) == {2, 9}


def test_bfloat16_is_recorded_where_it_took_effect():
    assert "bfloat16" not in devices.describe(IMPROVED.changed(bfloat16=False))

    def third():
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, use_bias=False)])
        model.set_weights([np.eye(64) / 3])
        return model.predict_on_batch(np.ones((64, 64), np.float32))[0, 0]

    with devices.quick_arithmetic(IMPROVED):
        value = third()
    assert value in (171 / 512, np.float32(1 / 3))  # a third in bfloat16, and in float32
    assert ("bfloat16" in devices.describe(IMPROVED)) == (value == 171 / 512)
    assert third() == np.float32(1 / 3)
