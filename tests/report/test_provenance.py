"""What run.json says of a run."""

import pickle

import numpy as np
import pytest
from conftest import ROOT

from gaitlib.config.datasets import DATASETS
from gaitlib.data import inventory
from gaitlib.runs import provenance
from gaitlib.runs.record import BranchTraining, RunRecord
from gaitlib.runs.run import Run

RECORD = RunRecord.read(ROOT / "results/reference/improved-casia-b")


@pytest.mark.parametrize(
    ("departure", "words"),
    [
        ("fusion_weights {'gei': 0.7, 'sh': 1.0}", "fusion_weights (0.7 for GEI, 1.0 for SH)"),
        ("augment gei True/sh False", "augment (on for GEI, off for SH)"),
        ("decay_at [0.5, 0.75]", "decay_at (0.5, 0.75)"),
        ("remark it's {so", "remark it's {so"),
    ],
)
def test_settings_are_put_in_words(departure, words):
    record = RECORD.model_copy(deep=True)
    record.backbones["plain"].departures = [departure]
    assert record.sentence().endswith(f"not the paper's recipe: it has {words}.")


@pytest.mark.parametrize("edge", [255, 128])
def test_pickles_are_described_as_they_are(tmp_path, edge):
    frames = np.zeros((12, 64, 44), np.uint8)
    for number, frame in enumerate(frames):
        frame[:, 16 - number % 5 : 28 + number % 5] = 255
        frame[:, 28 + number % 5] = edge
    (path := tmp_path / "data/001/nm-01/090/090.pkl").parent.mkdir(parents=True)
    path.write_bytes(pickle.dumps(frames))
    run = Run("smoke", out=tmp_path / "run")
    (run.cache / "silhouettes").mkdir(parents=True)
    inventory.build(run.cache / "silhouettes", tmp_path / "data", None, DATASETS["casia-b"])
    assert provenance._aligned_frames(run) == ((64, 44), edge == 128)


def test_branches_trained_in_different_environments_are_reported():
    def describe_training(seed, device, version):
        versions = {"keras": version} if version else {}
        return BranchTraining(
            branch="gei", seed=seed, device=device, precision="float32", versions=versions
        )

    record = RECORD.model_copy(deep=True)
    (backbone,) = record.backbones.values()
    backbone.trainings = [describe_training(seed, "CPU", "3.16.0") for seed in (0, 1)]
    assert "The branches were trained" not in record.sentence()
    backbone.trainings += [describe_training(2, "H100", "3.17.0"), describe_training(3, "CPU", "")]
    for expected in ("devices: CPU, H100", "keras: 3.16.0, 3.17.0", "recorded no library versions"):
        assert expected in record.sentence()
