"""Data as people keep it gives the clean copy's result, or a message that names the cause."""

import io
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import film, write_frames
from hypothesis import given
from hypothesis import strategies as st
from joblib import parallel_config
from PIL import Image

from gaitlib import GaitError
from gaitlib.config import profiles
from gaitlib.config.keys import Key
from gaitlib.config.settings import Settings, Walkers
from gaitlib.data import archives, decoding, footage, inventory, store
from gaitlib.data.scanning import frame_numbers
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.synthetic import cameras, layouts

PLACES = {"001/nm-01/090": 0, "001/bg-01/090": 1, "002/nm-01/090": 2}
MASKS = {place: cameras.true_masks(film(seed, frames=12)[1]) for place, seed in PLACES.items()}
FIRST = "001/nm-01/090"


def tree(root, convert=lambda mask: mask, name="{:03}.png"):
    for place, masks in MASKS.items():
        write_frames(root / place, map(convert, masks), name)
    return root


def contents(found):
    _, index, cache = found
    return {
        key: [body.tobytes() for body in store.read(cache, rows)] for key, rows in index.items()
    }


def expected():
    """The bodies, cut out by NumPy alone."""

    def cut(mask):
        rows, columns = np.nonzero(mask)
        return mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].tobytes()

    return {
        Key(place[:3], place[4:6]): [cut(mask) for mask in masks] for place, masks in MASKS.items()
    }


ENCODINGS = {
    "plain": (lambda m: m, "{:03}.png"),
    "0/1": (lambda m: m // 255, "{:03}.png"),
    "rgb": (lambda m: np.dstack([m] * 3), "{:03}.png"),
    "red": (lambda m: np.dstack([m * 0, m * 0, m // 2]), "{:03}.png"),
    "rgba": (lambda m: np.dstack([m, m, m, m | 255]), "{:03}.png"),
    "alpha only": (lambda m: np.dstack([m | 255] * 3 + [m]), "{:03}.png"),
    "16-bit": (lambda m: m.astype(np.uint16) * 257, "{:03}.png"),
    "16-bit 0/1": (lambda m: m.astype(np.uint16) // 255, "{:03}.png"),
    "bmp": (lambda m: m, "{:03}.bmp"),
    "jpeg": (lambda m: m, "{:03}.jpg"),
    "unpadded, upper case": (lambda m: m, "FRAME{}.PNG"),
    "constant number last": (lambda m: m, "{}_cam2.png"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mask_encodings(read, tmp_path, encoding):
    assert contents(read(tree(tmp_path, *ENCODINGS[encoding]))) == expected()


@pytest.mark.parametrize("mode", ["1", "P", "LA"])
def test_pillow_modes(read, tmp_path, mode):
    for path in list(tree(tmp_path).rglob("*.png")):
        Image.open(path).convert(mode).save(path)
    assert contents(read(tmp_path)) == expected()


def too_high(root):
    tree(root / "down loads/é {x}/silh")


def doubled(root):
    tree(root)
    (root / "001").rename(root / "inner")
    (root / "001").mkdir()
    (root / "inner").rename(root / "001/001")


def littered(root):
    tree(root)
    tree(root / "__MACOSX")
    for name in (".DS_Store", "._001.png", "Thumbs.db", "notes.txt"):
        (root / FIRST / name).write_text("junk")
    for name in ("preview.png", "003 - Copy.png"):
        shutil.copy(root / FIRST / "001.png", root / FIRST / name)


def upper_case(root):
    (tree(root) / "001/nm-01").rename(root / "001/NM-01")


def linked(root):
    root.mkdir()
    for subject in tree(root.parent / "elsewhere").iterdir():
        (root / subject.name).symlink_to(subject)
    (root / "loop").symlink_to(root)


def subject_archives(root):
    source = tree(root.parent / "source")
    for subject in ("001", "002"):
        shutil.make_archive(str(root / subject), "gztar", source, subject)


def official_zip(root):
    subject_archives(root.parent / "inner/GaitDatasetB-silh")
    shutil.make_archive(
        str(root / "GaitDatasetB-silh"), "zip", root.parent / "inner", "GaitDatasetB-silh"
    )


def zipped_tree(root):
    shutil.make_archive(str(root / "all"), "zip", tree(root.parent / "source"))


def shuffled_tar(root):
    root.mkdir()
    source = tree(root.parent / "source")
    with tarfile.open(root / "all.tar", "w") as archive:
        for path in sorted(source.rglob("*.png"), key=lambda path: path.name, reverse=True):
            archive.add(path, path.relative_to(source))


def unpacked_beside_archives(root):
    subject_archives(root)
    tree(root)


@pytest.mark.parametrize(
    "keep",
    [
        too_high,
        doubled,
        littered,
        upper_case,
        linked,
        subject_archives,
        official_zip,
        zipped_tree,
        shuffled_tar,
        unpacked_beside_archives,
    ],
)
def test_ways_of_keeping_data(read, tmp_path, keep):
    keep(tmp_path / "data")
    before = archives.fingerprint(tmp_path)
    assert contents(read(tmp_path / "data")) == expected()
    assert archives.fingerprint(tmp_path) == before


def test_odd_sequences_are_named_and_shift_nothing(read, tmp_path):
    tree(tmp_path)
    masks = MASKS[FIRST]
    (tmp_path / "003/nm-01/000").mkdir(parents=True)
    write_frames(tmp_path / "003/nm-01/018", masks[:4])
    write_frames(tmp_path / "001/001/cl-01/090", masks)
    write_frames(tmp_path / "003/normal", masks)
    damaged = tmp_path / "003/nm-01/036"
    write_frames(damaged, [masks[0] * 0, *masks[1:]])
    (damaged / "002.png").write_bytes(b"")
    (damaged / "003.png").write_bytes((damaged / "003.png").read_bytes()[:200])

    table, index, _ = found = read(tmp_path)
    reasons = dict(zip(table.path, table.reason, strict=True))
    assert reasons["003/nm-01/000"] == "empty folder"
    assert reasons["003/nm-01/018"] == "fewer than 5 usable frames"
    assert reasons["001/001/cl-01/090"].startswith("misplaced")
    assert reasons["003/normal"].startswith("does not fit the layout")
    assert reasons["003/nm-01/036"] == "1 blank (001.png); 2 unreadable (002.png, 003.png)"
    assert index[Key("003", view=36)]["number"].tolist() == list(range(4, 13))
    assert contents(found).items() >= expected().items()
    assert inventory.summary(table).startswith("4 usable sequences of 3 subjects, with 45 frames")


def photographs(root):
    for place in PLACES:
        write_frames(root / place, cameras.video(film(frames=6)[1], np.random.default_rng(0)))


def truncated(extension, kind):
    def keep(root):
        archive = Path(shutil.make_archive(str(root / "all"), kind, tree(root.parent / "source")))
        os.truncate(
            archive,
            archive.stat().st_size // 1024 * 512
            if extension == "tar"
            else archive.stat().st_size - 5,
        )

    return keep


def escaping(root):
    root.mkdir()
    with tarfile.open(root / "all.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("001/../../evil.png"), io.BytesIO())


def huge_image(root):
    path = tree(root) / FIRST / "001.png"
    path.write_bytes(
        path.read_bytes()[:16] + struct.pack(">II", 30000, 30000) + path.read_bytes()[24:]
    )


def deep_archives(root):
    tree(root.parent / "0")
    for level in range(4):
        shutil.make_archive(
            str((root if level == 3 else root.parent / str(level + 1)) / "a"),
            "zip",
            root.parent / str(level),
        )


@pytest.mark.parametrize(
    ("keep", "cause"),
    [
        (lambda root: None, "does not exist"),
        (
            lambda root: write_frames(root / "holiday", MASKS[FIRST]),
            "holiday/001.png does not fit the layout .subject",
        ),
        (
            lambda root: (root.mkdir(), (root / "a.pdf").touch()),
            r"no image, array or video; \.pdf files",
        ),
        (photographs, "001.png is a photograph"),
        (lambda root: tree(root, lambda mask: 255 - mask), "001.png is inverted"),
        (lambda root: tree(root, lambda mask: 1 - mask // 255), "001.png is inverted"),
        (
            lambda root: tree(root, lambda mask: mask * 0),
            "None of the 3 sequences is usable.*12 blank",
        ),
        (truncated("tar.gz", "gztar"), "all.tar.gz is truncated"),
        (truncated("tar", "tar"), "all.tar is truncated"),
        (truncated("zip", "zip"), "all.zip is truncated"),
        (escaping, "escapes its folder"),
        (huge_image, "001.png is over the limit"),
        (deep_archives, "limit of 3 archives"),
        (lambda root: (tree(root / "a"), tree(root / "b")), "Two usable sequences have the key"),
    ],
)
def test_refusals(read, tmp_path, keep, cause):
    keep(tmp_path / "data")
    with pytest.raises(GaitError, match=cause):
        read(tmp_path / "data")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_masks(read, tmp_path, protocol):
    for place, masks in MASKS.items():
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "090.pkl").write_bytes(pickle.dumps(masks, protocol))
    assert contents(read(tmp_path)) == expected()


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    traps = np.full((5, 16, 16), Trap())
    np.save(saved := io.BytesIO(), traps)
    assert decoding.array(archives.File("a.npy", "a.npy", ".npy", saved.getvalue)) is None
    for trap in (Trap(), traps, [Trap()], {"masks": Trap()}):
        data = io.BytesIO(pickle.dumps(trap))
        assert decoding.array(archives.File("a.pkl", "a.pkl", ".pkl", data.getvalue)) is None
    assert not (tmp_path / "ran").exists()


def test_ready_made_geis(read, tmp_path):
    energy = MASKS[FIRST].mean(axis=0).astype(np.uint8)[:, 40:280]
    write_frames(tmp_path / "001/nm-01", [energy], "001-nm-01-090.png")
    _, _, cache = read(tmp_path)
    (cache.parent / "gei").mkdir()
    building.build(cache.parent / "gei", cache, Settings(aligned_size=240))
    images = Modalities(cache.parent, Settings())
    assert np.array_equal(images.example("gei", Key("001"), 240), energy)
    assert not images.keys("sh") and not images.keys("of")


def test_missing_and_broken_videos(read, tmp_path):
    layouts.write(tmp_path, "casia-b", Walkers(subjects=2, frames=12, views=[90]))
    videos = tmp_path / "videos"
    (videos / "001-nm-01-090.avi").unlink()
    (videos / "001-nm-02-090.avi").write_bytes(b"not a video")
    shutil.copy(videos / "001-nm-03-090.avi", videos / "001-bkgrd-090.avi")
    table, _, cache = read(tmp_path, videos=videos)
    assert table[table.status != "ok"].path.tolist() == ["videos/001-bkgrd-090.avi"]
    assert table[~table.has_video].reason.tolist()[:-1] == [
        "no video",
        "unreadable or too short video (001-nm-02-090.avi)",
    ]
    for key, (path, *_) in footage.load(cache, videos).items():
        assert path.name == f"{key.subject}-{key.condition}-{key.take:02}-090.avi"


def test_both_outdoor_gait_layouts_give_the_same_sequences(read, tmp_path):
    found = []
    for gaitnet in (False, True):
        layouts.write(
            tmp_path / str(gaitnet),
            "outdoor-gait",
            Walkers(subjects=2, train_subjects=1, frames=10, gaitnet_layout=gaitnet),
        )
        found.append(read(tmp_path / str(gaitnet), "outdoor-gait"))
        assert len(found[-1][0]) == 2 * 3 * 3 * 4 and found[-1][0].has_video.all()
    assert contents(found[0]) == contents(found[1])


@pytest.mark.usefixtures("keep_copies")
def test_own_layout_and_names(read, tmp_path):
    for name in ("Zoë B", "=1+1", "NA"):
        write_frames(tmp_path / "Coat" / f"{name}_take2", MASKS[FIRST])
    entry = profiles.load(
        "smoke", ["pattern={condition}/{subject}_take{take}"], dataset="folders", data="x"
    ).entry()
    table, index, cache = read(tmp_path, entry)
    assert set(index) == {Key(name, "coat", 2) for name in ("Zoë B", "=1+1", "NA")}
    assert set(table.subject) == {"Zoë B", "=1+1", "NA"}
    assert "\n'=1+1," in (cache / "sequences.csv").read_text("utf-8")


@given(
    st.sets(st.integers(0, 99999), min_size=2),
    st.sampled_from(["{}.png", "001-nm-01-090-{:03}.png", "f{}_v2.JPG"]),
)
def test_frame_numbers(numbers, name):
    assert frame_numbers([name.format(n) for n in numbers]) == {name.format(n): n for n in numbers}


@given(
    st.integers(0, 600),
    st.integers(26, 80),
    st.sampled_from(["{t:3}", "{s:.3f}", "{s}", "10-15-{whole}_{part:02}", "c1_{whole:02}m{part}"]),
)
def test_frames_named_by_the_time_come_in_order(first, count, name):
    names = [
        name.format(t=t, s=t / 25, whole=t // 25, part=t % 25) + ".png"
        for t in range(first, first + count)
    ]
    numbers = frame_numbers(names)
    assert np.all(np.diff([numbers[name] for name in names]) > 0)


def locked(path):
    """Python writes no encrypted zip, so this only says that it is one."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("001/nm-01/090/001.png", "ciphertext")
        archive.infolist()[0].flag_bits |= 1


@pytest.mark.parametrize(
    ("name", "advice"), [("a.zip", "encrypted.*password"), ("a.7z", "unpacked: 7z x")]
)
def test_a_sealed_archive_is_named_with_what_to_do(read, tmp_path, name, advice):
    locked(tmp_path / name)
    for root in (tmp_path, tmp_path / name):
        with pytest.raises(GaitError, match=f"{name}: .*{advice}"):
            read(root)
    table = read(tree(tmp_path))[0]
    assert table[table.status != "ok"].reason.str.contains(advice).tolist() == [True]


@pytest.mark.parametrize("keep", [official_zip, subject_archives])
def test_archives_too_large_to_hold_are_streamed(read, tmp_path, monkeypatch, keep):
    keep(tmp_path / "data")
    monkeypatch.setattr(archives, "HELD_BYTES", 2000)
    with parallel_config("sequential"):
        assert contents(read(tmp_path / "data")) == expected()


def test_a_truncated_jpeg_is_unreadable():
    data = cv2.imencode(".jpg", MASKS[FIRST][0])[1].tobytes()
    assert decoding.image(data[: len(data) * 3 // 4], "x.jpg") is None


def test_real_casia_b(read, real_data):
    table, _, _ = read(real_data / "casia-b-3-subjects.zip")
    causes = table.reason.where(table.status == "skipped", "ok").str[:5].value_counts()
    assert causes.to_dict() == {"ok": 300, "empty": 21, "fewer": 9}
    assert (table.frames.sum(), table.dropped_frames.sum()) == (19499 - 101, 101)


def test_real_casia_c(read, real_data):
    table, _, _ = read(real_data / "casia-c-50-subjects.tar.gz", "casia-c")
    assert table.status.value_counts().to_dict() == {"ok": 475, "skipped": 2}
    assert table[table.status == "ok"].frames.sum() == 30351
