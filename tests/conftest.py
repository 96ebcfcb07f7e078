import os
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import settings

from gaitlib import files
from gaitlib.config import protocols
from gaitlib.config.datasets import DATASETS
from gaitlib.config.settings import Settings, Walkers
from gaitlib.data import inventory, leakage, store
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.runs import notebooks
from gaitlib.synthetic import cameras, layouts, walkers

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA)
RELEASED_ROUNDING = 3940428909


@pytest.fixture(scope="session")
def real_data():
    """Samples of real data sets, which may not be redistributed."""
    folder = Path(os.environ.get("GAITLIB_REAL_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no samples of real data: set GAITLIB_REAL_DATA to their folder")
    return folder


def gaitlib_run(*arguments):
    command = [sys.executable, "-m", "gaitlib", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def training_notebook(settings, backbone, images=None, edit=("", "")):
    """The functions of notebook 03 as a kernel has them, with one text replaced by another."""
    cells = notebooks.method_cells()
    assert any(edit[0] in cell for cell in cells)
    edited = [cell.replace(*edit) for cell in cells]
    return notebooks.training_notebook(settings, backbone, images, edited)


def film(seed=0, view=90, frames=60, condition="nm"):
    """A synthetic walker's identity, and the shot of one walk."""
    rng = np.random.default_rng(seed)
    person = walkers.person(rng)
    return person, cameras.shoot(walkers.walk(person, condition, frames, rng, rng.random(4)), view)


def write_frames(folder, masks, name="{:03}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, mask in enumerate(masks, start=1):
        path = folder / name.format(number)
        path.write_bytes(cv2.imencode(path.suffix.lower(), mask)[1].tobytes())


@pytest.fixture(scope="session")
def walker_images(tmp_path_factory):
    """Four walkers through notebooks 01 and 02. Gives their images and split for some settings."""
    cache = tmp_path_factory.mktemp("walkers")
    few = Walkers(subjects=4, train_subjects=2, frames=30, views=[54, 90], videos=False)
    for name in ("data", "silhouettes", "gei"):
        (cache / name).mkdir()
    layouts.write(cache / "data", "casia-b", few)
    inventory.build(cache / "silhouettes", cache / "data", None, DATASETS["casia-b"])
    building.build(cache / "gei", cache / "silhouettes", Settings(aligned_size=64))

    def served(chosen):
        images = Modalities(cache, chosen)
        return images, protocols.split(images.keys("gei"), chosen.changed(walkers=few.model_dump()))

    return served


@pytest.fixture
def keep_copies(monkeypatch):
    """For tests that write one recording several times, to compare what becomes of each form."""
    monkeypatch.setattr(leakage, "find_redundant_sequences", lambda subjects, matches: {})


@pytest.fixture
def read(tmp_path_factory):
    """Build an inventory. Returns its table, its frames by key, and its folder."""

    def build(root, dataset="casia-b", videos=None):
        cache = tmp_path_factory.mktemp("cache") / "silhouettes"
        cache.mkdir()
        inventory.build(
            cache, root, videos, DATASETS.get(dataset) if isinstance(dataset, str) else dataset
        )
        return files.read_csv(cache / "sequences.csv"), store.read_index(cache), cache

    return build


@pytest.fixture(scope="session")
def has_released_rounding():
    """Whether OpenCV and NumPy round as on the processor that wrote `tests/released/`.

    Their kernels differ between instruction sets, so another processor gives other checksums.
    """
    noise = np.random.default_rng(0).integers(0, 256, (2, 301, 257), np.uint8)
    rotation = cv2.getRotationMatrix2D((90, 70), 13, 1)
    angles = np.linspace(0, 9, 9999)
    arrays = [
        *(cv2.resize(noise[0], (97, 113), interpolation=kind) for kind in INTERPOLATIONS),
        cv2.warpAffine(noise[0], rotation, (257, 301)),
        cv2.calcOpticalFlowFarneback(*noise, None, 0.5, 3, 15, 3, 5, 1.2, 0),
        np.sin(angles) * np.exp(angles),
    ]
    return zlib.crc32(b"".join(array.tobytes() for array in arrays)) == RELEASED_ROUNDING


@pytest.fixture
def require_released_rounding(has_released_rounding):
    if not has_released_rounding:
        pytest.skip("OpenCV or NumPy rounds differently here, so the stored checksums do not apply")
