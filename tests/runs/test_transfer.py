"""One run's model is scored and fine-tuned on other people, and never tested on its own."""

import shutil
import tarfile

import numpy as np
import pytest
from conftest import film, gaitlib_run, write_frames

from gaitlib import GaitError, files
from gaitlib.config import profiles, protocols, sweeps
from gaitlib.config.keys import Key
from gaitlib.data import direction, store
from gaitlib.data.silhouettes import align
from gaitlib.networks.backend import keras
from gaitlib.runs import embeddings, lineage, transfer
from gaitlib.runs.reading import Reading
from gaitlib.runs.run import Run
from gaitlib.synthetic import cameras

TINY = "combinations=gei+sh width=4 strip_units=4 test_sets=2 batch_size=8 max_steps=2"
TINY += " walkers.subjects=7 walkers.train_subjects=3 walkers.frames=12 walkers.views=54,90"
TINY += " walkers.videos=false"


def run(*arguments, until="evaluate"):
    finished = gaitlib_run(*arguments, "--until", until)
    assert finished.returncode == 0, finished.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    out = tmp_path_factory.mktemp("source") / "run"
    run("--profile", "improved", "--out", out, *(f"--set={change}" for change in TINY.split()))
    shutil.copytree(out / "cache/synthetic", out.with_name("synthetic"))
    shutil.rmtree(out / "cache")  # nothing but speed may depend on it
    return out


@pytest.fixture(scope="module")
def lab(source, tmp_path_factory):
    """The source's walkers under other names. P1 to P3 are those whom it was trained on."""
    data = tmp_path_factory.mktemp("lab")
    for archive in source.parent.glob("synthetic/**/*.tar.gz"):
        shutil.unpack_archive(archive, data, filter="data")
        (data / archive.name[:3]).rename(data / f"P{int(archive.name[:3])}")
    return data


def test_a_scored_model_is_not_trained_and_meets_nobody_it_has_seen(source, lab, tmp_path):
    run("--model", source, "--dataset", "folders", "--data", lab, "--out", tmp_path)
    record = files.read_json(tmp_path / "run.json")
    assert record["account"]["tested"] == ["P4", "P5", "P6", "P7"]
    left_out = record["account"]["neither"]
    assert left_out == {"the source model was trained on them": ["P1", "P2", "P3"]}
    assert record["settings"]["trained_on"][0]["subjects"] == ["001", "002", "003"]
    assert "improved-transferred" in set(files.read_csv(tmp_path / "summary.csv").recipe)
    for modality in ("gei", "sh"):
        ours, theirs = (
            next(out.glob(f"branches/*/{modality}.keras")) for out in (tmp_path, source)
        )
        assert ours.read_bytes() == theirs.read_bytes()
    (keys, here), (their_keys, there) = (
        embeddings.load(next(out.glob("branches/*/sh-*.npz"))) for out in (tmp_path, source)
    )
    new, old = (
        found["one"][listed.index(Key(name, "nm", 1, 90))]
        for found, listed, name in [(here, keys, "P4"), (there, their_keys, "004")]
    )
    assert new @ old / np.linalg.norm(new) / np.linalg.norm(old) > 0.95

    named = Run(
        Run(tmp_path / "settings.json").settings.changed(test_subjects="P3-P7"), out=tmp_path
    )
    with pytest.raises(GaitError, match="trained on P3, so they cannot be tested"):
        transfer.split(named)


def test_fine_tuning_starts_from_the_sources_weights(source, lab, tmp_path, tmp_path_factory):
    changes = [
        f"weights={source}",
        "train_subjects=P4-P5",
        "combinations=gei",
        "learning_rate=1e-5",
    ]
    options = ["--dataset", "folders", "--data", lab, "--out", tmp_path, "--set=seeds=5"]
    run(*options, *(f"--set={change}" for change in changes))
    ours, theirs = (
        keras.saving.load_model(next(out.glob("branches/*/gei.keras"))).get_weights()[0]
        for out in (tmp_path, source)
    )
    assert 0 < np.abs(ours - theirs).max() < 1e-3
    keys, _ = embeddings.load(next(tmp_path.glob("branches/*/gei-*.npz")))
    assert protocols.subjects_of(keys) == ["P6", "P7"]

    # The next run of the chain gets everyone under new names, as 64 x 44 arrays.
    arrays = tmp_path_factory.mktemp("arrays")
    index = store.read_index(tmp_path / "cache/silhouettes")
    for key, frames in index.items():
        bodies = store.read(tmp_path / "cache/silhouettes", frames)
        path = arrays / f"Q{key.subject[1:]}/{key.condition}-{key.take}/{key.view}/masks.npy"
        path.parent.mkdir(parents=True)
        np.save(path, [align(body, 64)[:, 10:-10] for body in bodies])
    shutil.rmtree(tmp_path / "cache")
    overrides = [f"model={tmp_path}"]
    chained = Run("demo", arrays, "folders", tmp_path_factory.mktemp("chained"), overrides)
    Reading(chained)
    assert protocols.subjects_of(transfer.split(chained).test) == ["Q6", "Q7"]


def test_the_model_decides_its_own_settings_and_the_user_the_rest(source, tmp_path):
    (tmp_path / "own.toml").write_text('extends = "demo"\nimage_size = 128\nlearning_rate = 0.1')
    tuned = profiles.load(str(tmp_path / "own.toml"), [f"weights={source}", "min_steps=77"])
    assert (tuned.image_size, tuned.width, tuned.min_steps) == (64, 4, 77)
    assert tuned.learning_rate < profiles.load("improved").learning_rate
    assert (tuned.fine_tune, tuned.recipe) == (str(source), "improved-fine-tuned")
    with pytest.raises(GaitError, match="has image_size 64, which cannot change"):
        profiles.load("demo", [f"model={source}", "image_size=128"])
    with pytest.raises(GaitError, match="not the folder of a finished run"):
        profiles.load("demo", [f"model={tmp_path}"])
    with pytest.raises(GaitError, match="typo, which is neither a file nor a run"):
        profiles.load("improved", [f"weights={tmp_path}/typo"])
    with pytest.raises(GaitError, match="cannot choose between earlier runs"):
        sweeps.variants(profiles.load("improved", [f"sweep.weights=none,{source}"]))
    with pytest.raises(GaitError, match="learning_rate cannot be swept"):
        sweeps.variants(profiles.load("demo", [f"model={source}", "sweep.learning_rate=1,2"]))
    with pytest.raises(GaitError, match="has no plain leg of seed 0"):
        transfer.origin_of(tuned, "plain", 0, ("leg",))


def test_on_a_published_data_set_names_alone_keep_training_subjects_out():
    keys = [Key(f"{s:03}", "nm", take) for s in range(70, 80) for take in (1, 5)]
    settings = profiles.load("paper", data="elsewhere")
    test = protocols.split(keys, settings, trains=False, seen=["001-076"]).test
    assert protocols.subjects_of(test) == ["077", "078", "079"]


def read_data(data, out, *overrides):
    run = Run("demo", data, "folders", out, overrides)
    run.begin("preprocess")
    reading = Reading(run)
    reading.finish()
    return reading


def test_equal_names_with_other_recordings_are_reported(source, tmp_path):
    for subject in (1, 2, 9):
        for take in (1, 2):
            masks = cameras.true_masks(film(10 * subject + take, frames=15)[1])
            write_frames(tmp_path / f"data/00{subject}/nm-{take}/90", masks)
    reading = read_data(tmp_path / "data", tmp_path / "out", f"model={source}")
    assert "001-002 have the names of training subjects" in reading.split()


def test_the_direction_outlives_the_cache(tmp_path):
    for subject in range(5):
        masks = cameras.true_masks(film(subject, frames=30)[1])
        write_frames(tmp_path / f"data/P{subject}/nm-1/90", masks[..., ::-1] if subject else masks)
    run = read_data(tmp_path / "data", tmp_path / "out").run
    shutil.rmtree(run.cache)
    assert lineage.read_direction(run) == direction.RIGHT
    record = files.read_json(run.record_path("preprocess"))
    del record["direction"]  # as version 0.1 wrote it
    files.write_json(run.record_path("preprocess"), record)
    assert lineage.read_direction(run) == direction.RIGHT
    assert lineage.has_complete_evidence(run)
    shutil.rmtree(tmp_path / "data")
    assert not lineage.has_complete_evidence(Run(run.settings, out=run.out))


def test_casia_b_star_shows_the_subjects_of_casia_b():
    training = {"dataset": "casia-b", "data": "first", "subjects": ["001-080"], "count": 80}
    settings = profiles.load("paper", dataset="casia-b-star", data="second")
    seen = transfer._list_subjects_seen_by_name(settings.changed(trained_on=[training]))
    assert seen == ["001-080"]


@pytest.mark.parametrize("is_listed", [True, False])
def test_synthetic_data_in_a_tar_keeps_its_label(source, tmp_path, monkeypatch, is_listed):
    monkeypatch.setattr("gaitlib.runs.origins.MAX_LISTED_TAR_BYTES", 2**25 * is_listed)
    with tarfile.open(tmp_path / "data.tar.gz", "w:gz") as archive:
        archive.add(source.with_name("synthetic"), "data")
    arguments = "demo", tmp_path / "data.tar.gz", "casia-b", tmp_path / "out"
    run = Run(*arguments)
    assert run.settings.synthetic == is_listed
    run.begin("preprocess")
    Reading(run).finish()
    assert Run(*arguments).settings.dataset_label == "synthetic-casia-b"


def test_a_scored_model_has_the_validation_subjects_of_a_fine_tuned_one():
    keys = [Key(f"P{subject}", "nm", take) for subject in range(1, 13) for take in (1, 2)]
    settings = profiles.load("demo", ["validation_subjects=3"], data="lab", dataset="folders")
    test = protocols.split(keys, settings, trains=False).test
    assert protocols.subjects_of(test) == ["P4", "P5", "P6"]


def test_a_marker_beside_real_data_does_not_label_it_synthetic(tmp_path):
    for index, name in enumerate(["Ann", "Bob", "demo/001"]):
        masks = cameras.true_masks(film(index, frames=15)[1])
        write_frames(tmp_path / f"data/{name}/nm-1/90", masks)
    (tmp_path / "data/demo/SYNTHETIC.txt").touch()
    read_data(tmp_path / "data", tmp_path / "out")
    run = Run("demo", tmp_path / "data", "folders", tmp_path / "out")
    assert run.settings.dataset_label == "folders"
