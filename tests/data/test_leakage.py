"""One recording is recognized in any form, and two recordings never are."""

import pickle
import shutil
import zipfile

import cv2
import numpy as np
import pytest
from conftest import film, write_frames
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gaitlib
from gaitlib import GaitError
from gaitlib.config.settings import Settings
from gaitlib.data import leakage, signatures
from gaitlib.data.silhouettes import align, find_body
from gaitlib.synthetic import cameras, walkers

SUBJECT_COUNT = 6
TAKE_COUNT = 3


@pytest.fixture(scope="module")
def recordings():
    """Masks by (subject, take)."""
    masks = {}
    for subject in range(1, SUBJECT_COUNT + 1):
        rng = np.random.default_rng(subject)
        person = walkers.person(rng)
        for take in range(1, TAKE_COUNT + 1):
            walk = walkers.walk(person, "nm", 32, rng, rng.random(4))
            masks[subject, take] = cameras.true_masks(cameras.shoot(walk, 90))
    return masks


def crop_bodies(masks):
    return [find_body(np.ascontiguousarray(mask)).pixels for mask in masks]


def align_masks(masks):
    return np.array([align(body, 64)[:, 10:-10] for body in crop_bodies(masks)])


def resize_masks(masks, scale):
    return [cv2.resize(mask, None, fx=scale, fy=scale) for mask in masks]


def compute_raw_signature(masks):
    return signatures.compute_signature(crop_bodies(masks), is_aligned=False)


FORMS = {
    "identical": compute_raw_signature,
    "aligned pickle": lambda masks: signatures.compute_signature(align_masks(masks), True),
    "aligned images": lambda masks: compute_raw_signature(align_masks(masks)),
    "smaller": lambda masks: compute_raw_signature(resize_masks(masks, 0.7)),
    "larger": lambda masks: compute_raw_signature(resize_masks(masks, 1.5)),
    "mirrored": lambda masks: compute_raw_signature(masks[:, :, ::-1]),
    "trimmed": lambda masks: compute_raw_signature(masks[9:]),
    "half the frame rate": lambda masks: compute_raw_signature(masks[::2]),
    "a frame missing": lambda masks: compute_raw_signature(np.delete(masks, 15, axis=0)),
    "gei": lambda masks: signatures.compute_signature([gaitlib.energy_image(masks, 128)], True),
}


@pytest.mark.parametrize("form", FORMS)
def test_training_subjects_are_found_in_any_form(recordings, form, tmp_path):
    training = [compute_raw_signature(recordings[key]) for key in recordings if key[0] <= 3]
    signatures.save_signatures(tmp_path / "training.npz", training, "digest")
    leaked = leakage.find_leaked_subjects(
        [f"renamed-{subject}" for subject, _ in recordings],
        [FORMS[form](masks) for masks in recordings.values()],
        signatures.load_signatures(tmp_path / "training.npz"),
    )
    assert leaked == ["renamed-1", "renamed-2", "renamed-3"]


def test_a_truncated_signature_file_is_an_error(recordings, tmp_path):
    path = tmp_path / "training.npz"
    signatures.save_signatures(path, [compute_raw_signature(recordings[1, 1])], "digest")
    assert signatures.read_digest(path) == "digest"
    path.write_bytes(path.read_bytes()[:-40])
    assert signatures.read_digest(path) == ""
    with pytest.raises(GaitError, match="training.npz cannot be read"):
        signatures.load_signatures(path)


motions = arrays(np.int8, st.tuples(st.integers(10, 24), st.just(3)), elements=st.integers(1, 99))


@given(motions, motions)
def test_motion_correlation_is_the_best_cosine_over_offsets(first, second):
    cosines = []
    for offset in range(-len(second), len(first)):
        head = first[max(offset, 0) :].astype(float)
        tail = second[max(-offset, 0) :].astype(float)
        overlap = min(len(head), len(tail))
        if overlap >= max(10, 0.7 * min(len(first), len(second))):
            head = head[:overlap].ravel()
            tail = tail[:overlap].ravel()
            cosines.append(head @ tail / np.linalg.norm(head) / np.linalg.norm(tail))
    assert leakage.correlate_motion(first, second) == pytest.approx(max(cosines), abs=1e-5)


@pytest.fixture
def lab(recordings, tmp_path):
    for (subject, take), masks in recordings.items():
        if subject <= 3:
            write_frames(tmp_path / f"P{subject}/nm-{take}/90", masks)
    return tmp_path


def list_skipped(table):
    skipped = table[table.status == "skipped"]
    return dict(zip(skipped.path, skipped.reason, strict=True))


def test_separate_recordings_are_all_used(lab, read):
    assert list_skipped(read(lab, "folders")[0]) == {}


@pytest.mark.parametrize("name", ["P2 - Copy", "Copy of P2", "P9"])
def test_a_copied_subject_is_skipped(lab, read, name):
    shutil.copytree(lab / "P2", lab / name)
    expected = {f"{name}/nm-{take}/90": "a copy of another subject: P2" for take in (1, 2, 3)}
    assert list_skipped(read(lab, "folders")[0]) == expected


@pytest.mark.parametrize(
    "convert",
    [
        np.copy,
        lambda masks: masks[::2],
        lambda masks: masks[6:, :, ::-1],
        lambda masks: resize_masks(masks, 2),
    ],
    ids=["identical", "thinned", "mirrored and trimmed", "resized"],
)
def test_a_copied_take_is_skipped(lab, read, recordings, convert):
    write_frames(lab / "P3/nm-4/90", convert(recordings[3, 1]))
    expected = {"P3/nm-4/90": "a copy of another recording: P3 nm-1 at 90"}
    assert list_skipped(read(lab, "folders")[0]) == expected


def test_a_recording_under_two_subjects_is_skipped_for_both(lab, read):
    shutil.copytree(lab / "P3/nm-1", lab / "P1/nm-4")
    assert list_skipped(read(lab, "folders")[0]).keys() == {"P1/nm-4/90", "P3/nm-1/90"}


def test_a_benchmark_skips_a_probe_that_is_a_copy_of_its_gallery(recordings, read, tmp_path):
    for take in (1, 2):
        write_frames(tmp_path / f"001/nm-0{take}/090", recordings[1, take])
    for take in (3, 5):
        shutil.copytree(tmp_path / "001/nm-01", tmp_path / f"001/nm-0{take}")
    table = read(tmp_path)[0]
    assert list(list_skipped(table)) == ["001/nm-05/090"]
    assert "though a copy of 001 nm-1" in table.reason[table["take"] == 3].item()


def test_one_number_in_two_directories_is_not_one_subject(recordings, read, tmp_path):
    for path, key in {"men/01/IMG_1.npy": (1, 1), "women/01/IMG_5.npy": (2, 1)}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        np.save(tmp_path / path, recordings[key])

    def list_subjects(pattern):
        return list(read(tmp_path, Settings(dataset="folders", pattern=pattern).entry())[0].subject)

    with pytest.raises(GaitError, match="men/01/IMG_1.npy and .*women/01/IMG_5.npy both name"):
        list_subjects("{subject}/IMG_{take}")
    assert list_subjects("{any}/{subject}/IMG_{take}") == ["01", "01"]
    separate = "{group}/{number}/IMG_{take} => subject={group}-{number}"
    assert list_subjects(separate) == ["men-01", "women-01"]


def test_one_number_in_two_archives_is_not_one_subject(recordings, read, tmp_path):
    for subject, group in enumerate(["men", "women"], start=1):
        with zipfile.ZipFile(tmp_path / f"{group}.zip", "w") as archive:
            archive.writestr(f"01/IMG_{subject}.pkl", pickle.dumps(recordings[subject, 1]))
    with pytest.raises(GaitError, match="men.zip/01/IMG_1.pkl and .*women.zip/01/IMG_2.pkl"):
        read(tmp_path, Settings(dataset="folders", pattern="{subject}/IMG_{take}").entry())


def test_the_end_of_a_long_recording_is_found_in_a_saved_file(tmp_path):
    masks = cameras.true_masks(film(frames=80)[1])
    signatures.save_signatures(tmp_path / "training.npz", [compute_raw_signature(masks)], "")
    training = signatures.load_signatures(tmp_path / "training.npz")
    ending = compute_raw_signature(masks[50:, :, ::-1])
    assert leakage.find_leaked_subjects(["new"], [ending], training) == ["new"]
