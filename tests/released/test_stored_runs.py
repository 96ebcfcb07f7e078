"""What 536e1f3 and 59bf576 stored opens whole, and resumes with nothing trained again."""

import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from conftest import gaitlib_run, training_notebook
from nbformat.sign import NotebookNotary

import gaitlib
from gaitlib import cli, files
from gaitlib.config import protocols
from gaitlib.data import inventory, leakage, signatures, store
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.runs import planning
from gaitlib.runs.run import Run
from gaitlib.synthetic import layouts

RUNS = ["536e1f3-smoke", "536e1f3-improved", "59bf576-smoke", "59bf576-improved", "59bf576-init"]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpack a fixture into the working directory, and trust its functions as their author does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))

    def unpack_archive(name):
        shutil.unpack_archive(Path(__file__).with_name(f"{name}.tar.xz"), tmp_path, filter="data")
        with NotebookNotary() as notary:
            for path in tmp_path.glob("**/ge*.ipynb"):
                notary.sign(nbformat.read(path, 4))
        return tmp_path / "run"

    return unpack_archive


def read_branch_files(run_directory):
    paths = [path for path in run_directory.glob("branches/*/*") if path.suffix != ".lock"]
    return {path: path.read_bytes() for path in paths}


def write_cache(run):
    """Make the images of notebooks 01 and 02, without their kernels."""
    silhouettes = run.cache / "silhouettes"
    for name in ("silhouettes", "gei"):
        (run.cache / name).mkdir(parents=True)
    layouts.write(run.data, run.settings.dataset, run.settings.walkers)
    inventory.build(silhouettes, run.data, None, run.settings.entry())
    building.build(run.cache / "gei", silhouettes, run.settings)


@pytest.mark.parametrize("name", [*RUNS, "59bf576-sweep"])
def test_stored_scores_open(unpack, name):
    run_directory = unpack(name)
    stored_count = sum(len(files.read_csv(path)) for path in run_directory.rglob("rank1.csv"))
    assert len(gaitlib.load_scores(run_directory).rank1) == stored_count > 0


@pytest.mark.parametrize("name", RUNS)
def test_stored_runs_export_and_give_their_model(unpack, name):
    run_directory = unpack(name)
    cli.main(["export", str(run_directory), "exported"])
    assert files.read_csv(Path("exported/summary.csv")).equals(
        files.read_csv(run_directory / "summary.csv")
    )
    model = gaitlib.load_model(run_directory)
    assert "+".join(model.trunks) == Run(run_directory / "settings.json").settings.combinations[0]


@pytest.mark.parametrize("name", ["536e1f3-smoke", "536e1f3-improved", "59bf576-improved"])
@pytest.mark.usefixtures("require_released_rounding")
def test_planned_branches_are_the_stored_ones(unpack, name):
    run = Run(unpack(name) / "settings.json")
    write_cache(run)
    images = Modalities(run.cache, run.settings)
    split = protocols.split(images.keys("gei"), run.settings)
    backbone = run.settings.backbones[0]
    notebook = training_notebook(run.settings, backbone, images)
    code = notebook.fit, notebook.embed
    branches = planning.plan(run.settings, backbone, 0, images, split, run.branches, *code)
    assert {branch.folder for branch in branches} == set(run.branches.iterdir())
    assert all(branch.trained and branch.embedded for branch in branches)
    has_subject_warps = any("one body-shape warp" in text for text in branches[0].prepare())
    assert has_subject_warps == (name == "536e1f3-improved")
    is_unconverged = any("had not converged" in text for text in branches[0].prepare())
    assert is_unconverged == name.endswith("improved")


@pytest.mark.parametrize("name", ["59bf576-improved", "59bf576-init"])
@pytest.mark.usefixtures("require_released_rounding")
def test_a_stored_run_resumes_with_nothing_trained(unpack, name):
    """The second runs the released notebooks, with the manual's cells and an edited GEI."""
    run_directory = unpack(name)
    branch_files = read_branch_files(run_directory)
    scores = files.read_csv(run_directory / "rank1.csv")
    resumed = gaitlib_run("--profile", run_directory / "settings.json", "--until", "evaluate")
    assert resumed.returncode == 0, resumed.stderr
    assert read_branch_files(run_directory) == branch_files
    assert len(scores.merge(files.read_csv(run_directory / "rank1.csv"))) == len(scores)


@pytest.mark.parametrize("name", ["custom-modality", "edited-gei"])
def test_a_saved_model_gives_its_released_vector(unpack, name):
    unpack("59bf576-init")
    vector = gaitlib.load_model(name).embed(np.load("masks.npz")["masks"], own_footage=False)
    expected = np.load("vectors.npz")[name]
    assert np.linalg.norm(vector - expected) < 0.02 * np.linalg.norm(expected)


def test_training_subjects_of_a_stored_run_are_recognized_without_its_cache(unpack):
    run = Run(unpack("59bf576-improved") / "settings.json")
    training = gaitlib.load_model(run.out).read_training_signatures()
    write_cache(run)
    index = store.read_index(run.cache / "silhouettes")
    own = signatures.compute_stored_signatures(run.cache / "silhouettes", list(index.values()))
    subjects = [key.subject for key in index]
    assert leakage.find_leaked_subjects(subjects, own, training) == ["001", "002"]
