"""Pickles, NumPy files and archives as Python 3.14 writes them, and the reasons for bad ones."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitlib import GaitError
from gaitlib.data import archives, decoding

FRAMES = np.random.default_rng(0).integers(0, 256, (17, 18, 19), np.uint8)


def read_content(content, extension=".pkl"):
    return decoding.read_array(archives.File(f"x{extension}", "x", extension, lambda: content))


@given(st.permutations(range(3)), st.integers(2, 5), st.sampled_from("CF"))
def test_a_transposed_array_is_read_in_any_protocol(axes, protocol, order):
    expected = np.array(FRAMES, order=order).transpose(axes)
    assert np.array_equal(read_content(pickle.dumps(expected, protocol)), expected)


def test_nested_lists_are_not_expanded():
    value = FRAMES[0]
    for _ in range(200):
        value = [value, value]
    with pytest.raises(decoding.ArrayError, match="not an array"):
        read_content(pickle.dumps(value))


def test_the_size_limit_counts_every_frame(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 2**20)
    large = np.zeros((512, 512), np.uint8)
    with pytest.raises(decoding.ArrayError, match="limit of 1 MB"):
        read_content(pickle.dumps([FRAMES[0], *[large] * 5]))
    archive = io.BytesIO()
    np.savez_compressed(archive, masks=[large] * 5)
    with pytest.raises(decoding.ArrayError, match="limit of 1 MB"):
        read_content(archive.getvalue(), ".npz")


@pytest.mark.parametrize(("length", "cause"), [(0, "an empty"), (300, "a truncated")])
def test_an_incomplete_pickle_has_its_true_reason(length, cause):
    with pytest.raises(decoding.ArrayError, match=cause):
        read_content(pickle.dumps(FRAMES)[:length])


def test_a_corrupt_zstandard_member_names_its_archive(read, tmp_path):
    path = tmp_path / "data.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("001/nm-01/090/090.pkl", pickle.dumps(FRAMES))
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"\0\0\0\0"))
    with pytest.raises(GaitError, match="data.zip is truncated or damaged"):
        read(path)
