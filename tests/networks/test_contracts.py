"""Custom parts work as the manual describes them, or fail before the first training step."""

import numpy as np
import pytest
from conftest import training_notebook

from gaitlib import GaitError, files, processes
from gaitlib.config import profiles
from gaitlib.networks import contracts, cost, feeding, graphs, sets
from gaitlib.networks.backend import keras
from gaitlib.processes import progress
from gaitlib.runs import planning
from gaitlib.runs.branches import HALF

CUSTOM_SETS = "catalog.backbones.own.sets=true backbones=own combinations=sh strip_units=4"
CUSTOM_SETS += " set_size=3 snippet=1 batch_size=8 max_steps=2 whiten=0.3 classifier_weight=0"
NETWORK = """
def own(frames):
    x = layers.Rescaling(1 / 255)(frames)
    x = layers.Conv3D(2, 3, (1, 8, 8), activation={activation})(x)
    x = layers.Flatten()(ops.mean(x, axis=1))
    return {output}
networks = {{"own": own, """
VECTOR = "layers.Dense(8)(x)"


class PlannedJob:
    """The attributes of a `Job` that training reads."""

    def __init__(self, walker_images, directory, profile, overrides, edit=("", "")):
        self.settings = profiles.load(profile, overrides.split())
        self.backbone = self.settings.backbones[0]
        self.images, split = walker_images(self.settings)
        self.notebook = training_notebook(self.settings, self.backbone, self.images, edit)
        code = self.notebook.fit, self.notebook.embed
        self.branches = planning.plan(
            self.settings, self.backbone, 0, self.images, split, directory, *code
        )

    def check_contracts(self):
        contracts.check_branches(self, self.notebook.network_for, self.notebook.feed)

    def train_first_branch(self):
        return self.notebook.fit(self.branches[0], progress("", 1, disable=True))[0]


@pytest.fixture
def plan_job(walker_images, tmp_path_factory):
    return lambda *arguments: PlannedJob(walker_images, tmp_path_factory.mktemp("job"), *arguments)


def define_network(activation='"relu"', output=VECTOR):
    return "networks = {", NETWORK.format(activation=activation, output=output)


@pytest.mark.parametrize("test_sets", [0, 2])
def test_a_set_backbone_needs_no_particular_layer(plan_job, test_sets):
    job = plan_job("demo", f"{CUSTOM_SETS} test_sets={test_sets}", define_network())
    job.check_contracts()
    trunk = job.train_first_branch()
    (branch,) = job.branches
    job.notebook.embed(branch, "sh", trunk)
    assert np.load(branch.embeddings_path("sh"))["features"].shape == (len(branch.test), 8)
    convolution = 27 * 2 * (1 * 8 * 6)  # kernel values, and output positions
    per_set = convolution + 96 * 8 + 8 * 8
    set_count = test_sets or 27  # 80 frames in sets of 3
    assert files.read_json(branch.folder / "branch.json")["flops"] == set_count * per_set
    batch = sets.Batches(job.images, branch, job.settings)[0][0][0]
    assert graphs.first_maps(trunk, batch).ndim == 3


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (define_network(activation="lambda v: v * v"), "could not be loaded again.*custom"),
        (define_network(output="layers.Lambda(ops.abs)(x)"), "could not be loaded again.*Lambda"),
        (define_network(output="layers.Reshape((-1, 4))(x)"), "own (cannot be|gives no usable)"),
        (define_network(output="layers.Dense(7)(x)"), "own cannot be built"),
        (define_network(output="layers.Dense(20000)(x)"), "20,000 values exceed"),
        (define_network(output="ops.log(layers.Dense(8)(x) - 99)"), "vectors are not finite"),
    ],
)
def test_a_broken_backbone_fails_before_training(plan_job, edit, cause):
    job = plan_job("demo", CUSTOM_SETS, edit)
    with pytest.raises(GaitError, match=f"(?s){cause}.*Nothing was trained"):
        job.check_contracts()


def test_a_loss_that_is_not_finite_fails_before_training(plan_job):
    edit = ("TEMPERATURE = 0.2", "TEMPERATURE = 0.0")
    job = plan_job("demo", "combinations=gei width=4 strip_units=4 batch_size=8", edit)
    with pytest.raises(GaitError, match="no usable value of the loss contrastive"):
        job.check_contracts()


def test_cost_counts_every_frame_of_a_time_distributed_layer():
    frames = keras.Input((5, 8, 8, 1))
    maps = keras.layers.TimeDistributed(keras.layers.Conv2D(2, 3))(frames)
    vector = keras.layers.GRU(4)(keras.layers.Reshape((5, 72))(maps))
    expected = 5 * (9 * 2 * 36) + 5 * 3 * (72 * 4 + 4 * 4)
    assert cost.multiply_adds(keras.Model(frames, vector)) == expected


SMOKE_GEI = "combinations=gei trainings=separate"


def test_a_rate_changed_in_the_optimizer_function_takes_effect(plan_job):
    edit = ("SGD(rate,", "SGD(10 * rate,")
    edited = plan_job("smoke", f"{SMOKE_GEI} learning_rate=0.01", edit).train_first_branch()
    configured = plan_job("smoke", f"{SMOKE_GEI} learning_rate=0.1").train_first_branch()
    assert edited.get_weights()[0] == pytest.approx(configured.get_weights()[0], abs=1e-5)


def test_an_optimizers_own_schedule_is_kept(plan_job):
    schedule = "keras.optimizers.schedules.PiecewiseConstantDecay([9], [0.0, 1.0])"
    job = plan_job("smoke", SMOKE_GEI, ("SGD(rate,", f"SGD({schedule},"))
    initial = job.notebook.network_for(job.branches[0]).trunks[0].get_weights()[0]
    assert np.array_equal(job.train_first_branch().get_weights()[0], initial)


def test_unconverged_statistics_are_estimated_again(plan_job):
    job = plan_job("smoke", f"{SMOKE_GEI} batch_norm_momentum=0.99 augment=false")
    trunk = job.train_first_branch()
    batches = feeding.Batches(job.images, job.branches[0], job.settings).for_epoch(1, 2)
    images = np.concatenate([batches[0][0][0], batches[1][0][0]]) / 127.5 - 1
    kernel = trunk.get_weights()[0]
    outputs = np.array(keras.ops.conv(images.astype("float32"), kernel, 2, "same"))
    first = graphs.batch_norms(trunk)[0]
    assert first.moving_mean.numpy() == pytest.approx(outputs.mean(axis=(0, 1, 2)), abs=1e-4)
    assert first.moving_variance.numpy() == pytest.approx(outputs.var(axis=(0, 1, 2)), rel=0.05)
    assert first.momentum == 0.99


def test_an_image_batch_has_one_body_shape_warp(plan_job, monkeypatch):
    job = plan_job("smoke", f"{SMOKE_GEI} reshape=0.2 augment=false")
    image = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    monkeypatch.setattr(job.images, "image", lambda *_: image)
    (batch,), (labels,) = feeding.Batches(job.images, job.branches[0], job.settings)[0]
    assert len(set(labels)) == 2 and (batch == batch[0]).all()
    assert not np.array_equal(batch[0, ..., 0], image)


def test_the_frame_cache_fits_the_memory_limit(plan_job, monkeypatch):
    monkeypatch.setattr(processes, "memory", lambda: sets.RESERVED_BYTES + 2**20)
    job = plan_job("demo", "combinations=sh")
    batches = sets.Batches(job.images, job.branches[0], job.settings)
    sequence_bytes = np.mean([batches._walk(key, (64, 44)).nbytes for key in job.branches[0].train])
    assert 0 < batches._walk.cache_info().currsize * sequence_bytes <= 2**19


def test_a_float16_overflow_is_not_blamed_on_the_learning_rate(plan_job):
    job = plan_job("smoke", SMOKE_GEI)
    branch = job.branches[0]
    network = job.notebook.network_for(branch)
    object.__setattr__(branch, "precision", HALF)
    with pytest.raises(GaitError, match="exceeded float16's maximum.*gpu_path=false"):
        network.end_epoch(branch, {"loss": [np.nan]})
    kernel = network.model.trainable_variables[0]
    kernel.assign(np.full(kernel.shape, np.inf))
    with pytest.raises(GaitError, match="Lower learning_rate"):
        network.end_epoch(branch, {"loss": [np.nan]})


def test_a_cap_between_epochs_is_reported(plan_job):
    job = plan_job("smoke", f"{SMOKE_GEI} epochs=5 max_steps=3")
    job.train_first_branch()
    (branch,) = job.branches
    assert branch.record().steps == 2  # one epoch, which is fewer than `max_steps`
    assert branch.record().is_capped(branch.folder.parent)
