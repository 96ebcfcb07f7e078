"""Own data gets safe defaults, benchmarks keep their masks, and every file is accounted for."""

import shutil
import struct
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import film, write_frames
from hypothesis import given
from hypothesis import strategies as st
from joblib import parallel_config
from PIL import Image
from stick_figures import CYCLE, ROWS, bodies, cut_out, figure, write_clip

from gaitlib import GaitError, files
from gaitlib.config import settings
from gaitlib.config.datasets import DATASETS
from gaitlib.config.keys import Key, person
from gaitlib.config.settings import Settings
from gaitlib.data import decoding, footage, inventory, store
from gaitlib.modalities import building
from gaitlib.synthetic import cameras, layouts


@pytest.fixture(autouse=True)
def no_workers():
    with parallel_config("sequential"):  # starting them costs more than these inputs
        yield


def geis(cache):
    (folder := cache.parent / "gei").mkdir()
    building.build(folder, cache, Settings(aligned_size=64))
    images = [next(store.read(folder, rows)).ravel() for rows in store.read_index(folder).values()]
    return images, files.read_csv(folder / "cycles.csv")


def specked(masks):
    """A few specks in each frame, and six frames of specks after the walker has left."""
    rng, masks = np.random.default_rng(0), np.concatenate([masks, 0 * masks[:6]])
    for number, mask in enumerate(masks):
        for y, x in rng.integers(0, [ROWS - 2, 278], (4 if number < len(masks) - 6 else 20, 2)):
            mask[y : y + 2, x : x + 2] = 255
    return masks


@pytest.mark.usefixtures("keep_copies")
def test_spellings_of_a_name_are_one_person(read, tmp_path):
    names = ["7", "007", "P01", "p01", "Zoé", unicodedata.normalize("NFD", "Zoé"), "70", "Zoe"]
    for take, name in enumerate(names):
        write_frames(tmp_path / name / f"nm-{take}/90", figure(seconds=0.2))
    table, index, _ = read(tmp_path, "folders")
    people = {key.take: key.subject for key in index}
    assert [people[n] for n in range(8)] == ["007", "007", "P01", "P01", "Zoé", "Zoé", "70", "Zoe"]
    assert "3 subjects are spelt in several ways" in inventory.summary(table)
    write_frames(tmp_path / "07/nm-0/90", figure(seconds=0.2))
    with pytest.raises(GaitError, match="Two usable sequences.*07/nm-0/90"):
        read(tmp_path, "folders")


@given(st.text("abéÅß", max_size=4), st.integers(0, 2000), st.integers(0, 2000))
def test_only_the_number_tells_these_names_apart(letters, first, second):
    other = unicodedata.normalize("NFD", f"{letters.upper()}{second:06}")
    assert (person(f"{letters}{first}") == person(other)) == (first == second)


@pytest.mark.parametrize("speed", [100, 0], ids=["travelling", "centred"])
@pytest.mark.usefixtures("keep_copies")
def test_walks_there_and_back_are_turned_one_way(read, tmp_path, speed):
    for who in range(4):
        masks = figure(who, 1, speed=speed)
        write_frames(tmp_path / f"{who}/nm-1/90", masks)
        write_frames(tmp_path / f"{who}/nm-2/90", masks[..., ::-1])
    table, index, cache = read(tmp_path, "folders")
    for who in "0123":
        assert bodies(cache, index[Key(who)]) == bodies(cache, index[Key(who, take=2)])
    assert "4 sequences were mirrored" in inventory.summary(table)


@pytest.mark.usefixtures("keep_copies")
def test_sound_masks_stay_as_they_are_whichever_way_a_view_goes(read, tmp_path):
    walks = {90: figure(seconds=1), 270: figure(seconds=1)[..., ::-1]}
    for view, masks in walks.items():
        write_frames(tmp_path / f"a/nm-1/{view}", masks)
    _, index, cache = read(tmp_path, "folders")
    for view, masks in walks.items():
        assert bodies(cache, index[Key("a", view=view)]) == cut_out(masks)


@pytest.mark.usefixtures("keep_copies")
def test_a_turned_walks_video_is_turned_with_it(read, tmp_path):
    masks = figure(seconds=1)
    for take, walk in enumerate([masks, masks[..., ::-1]]):
        write_frames(tmp_path / f"Ann/nm-{take}/90", walk)
        write_clip(tmp_path / f"videos/ann-nm-{take}-90.avi", walk)
    _, _, cache = read(tmp_path, "folders", tmp_path / "videos")
    films = footage.load(cache, tmp_path / "videos").values()
    assert [np.array_equal(f.frames({3})[3] > 127, masks[2] > 0) for f in films] == [True, True]


def test_masks_that_turn_round_keep_one_way(read, tmp_path):
    masks = figure()
    write_frames(tmp_path / "a/nm-1/90", [*masks, *masks[::-1][1:25]])
    table, index, cache = read(tmp_path, "folders")
    assert bodies(cache, index[Key("a")]) == cut_out(masks)
    assert table.reason[0].startswith("24 on the way back")


@pytest.mark.usefixtures("keep_copies")
def test_specks_leave_own_masks(read, tmp_path):
    write_frames(tmp_path / "clean/nm-1/90", figure(seconds=1.2))
    write_frames(tmp_path / "specked/nm-1/90", specked(figure(seconds=1.2)))
    table, _, cache = read(tmp_path, "folders")
    assert table.frames.tolist() == [30, 30] and np.corrcoef(geis(cache)[0])[0, 1] > 0.99


def test_a_benchmark_keeps_its_specks_and_direction_and_names_the_odd(read, tmp_path):
    walks = [figure(seconds=1.2), specked(figure(seconds=1.2))[..., ::-1]]
    for take, masks in enumerate(walks):
        write_frames(tmp_path / f"001/nm-{take}/90", masks)
    table, index, cache = read(tmp_path)
    assert [bodies(cache, frames) for frames in index.values()] == list(map(cut_out, walks))
    assert table.reason.str.contains("specks").tolist() == [False, True]


def test_the_walkers_are_read_alike_in_every_layout(read, tmp_path):
    walkers = settings.Walkers(subjects=2, frames=12, views=[90], videos=False)
    layouts.write(tmp_path, "folders", walkers)
    (table, own, _), (_, standard, _) = read(tmp_path, "folders"), read(tmp_path)
    assert store.content_digest(own.values()) == store.content_digest(standard.values())
    assert len(table) == 20


PARTS = 1 + np.arange(ROWS)[:, None] // 13 % 6
PALETTE = np.array([[0, 0, 0], [0, 0, 128], [0, 64, 0], [192, 0, 0], [0, 85, 255], *[[64] * 3] * 2])
LABELLINGS = {
    "numbers": lambda mask: (mask > 0) * PARTS,
    "greys": lambda mask: (mask > 0) * PARTS * 40,
    "colours": lambda mask: PALETTE[(mask > 0) * PARTS],
    "a marked shadow": lambda mask: np.maximum(mask, np.roll(mask, 25, axis=1) // 2),
    "a soft halo": lambda mask: np.maximum(mask, cv2.blur(mask, (5, 5)) // 3),
    "a grey background": lambda mask: np.maximum(mask, 30),
}


@pytest.mark.parametrize("labelling", LABELLINGS)
def test_part_labels_are_body_and_other_greys_are_not(read, tmp_path, labelling):
    masks = figure(seconds=0.3)
    write_frames(tmp_path / "a/nm-1/90", [np.uint8(LABELLINGS[labelling](m)) for m in masks])
    _, index, cache = read(tmp_path, "folders")
    assert bodies(cache, index[Key("a")]) == cut_out(masks)


def test_clothes_like_the_background_are_skipped_for_their_contrast(read, tmp_path):
    masks, row = figure(), np.arange(ROWS)[:, None]
    noise = np.random.default_rng(0).normal(0, 2, masks.shape)
    unseen = {"bright": row < 0, "legs": row > 63, "shirt": abs(row - 47) < 8, "all": row >= 0}
    for name, dark in unseen.items():
        frames = np.where(masks, np.where(dark, 48, 160), 40) + noise
        write_clip(tmp_path / name / "nm-1/90/clip.avi", frames)
    table, index, _ = read(tmp_path, "folders")
    assert list(index) == [Key("bright")]
    assert table[table.status == "skipped"].reason.str.contains("contrast").tolist() == [True] * 3


def test_a_dim_scene_that_hides_the_head_is_skipped(read, tmp_path):
    masks, row = figure(), np.arange(ROWS)[:, None]
    write_clip(tmp_path / "a/nm-1/90/clip.avi", np.where(masks, np.where(row < 34, 48, 57), 40))
    with pytest.raises(GaitError, match="too little contrast"):
        read(tmp_path, "folders")


def test_given_masks_meet_the_same_judgement(read, tmp_path):
    masks, row = figure(), np.arange(ROWS)[:, None]
    walks = {
        "": masks,
        "legs are missing": masks * (row < 63),
        "trunk is missing": masks * (abs(row - 47) > 8),
        "much of the trunk": masks * (row > 62),
        "more than one person": masks | np.roll(figure(1), 70, axis=2),
        "passer-by": [*masks, *figure(1, height=104)[..., ::-1]],
    }
    for take, walk in enumerate(walks.values()):
        write_frames(tmp_path / f"a/nm-{take}/90", walk)
    table, index, _ = read(tmp_path, "folders")
    assert len(index) == 1
    assert all(cause in reason for cause, reason in zip(walks, table.reason, strict=True))


@pytest.mark.usefixtures("keep_copies")
def test_a_passer_by_is_no_pass_of_the_subject(read, tmp_path):
    own, pause = figure(height=70) // 2, np.zeros((10, ROWS, 280), np.uint8)
    taller, paler = figure(1, height=100)[..., ::-1] // 2, figure(height=70)[..., ::-1] // 4 * 3
    recordings = {
        "outvoted": [*own, *pause, *taller, *pause, *own],
        "paler": [*own, *pause, *paler],
        "together": np.maximum(own, taller),
    }
    for name, frames in recordings.items():
        write_clip(tmp_path / name / "nm-1/90/clip.avi", 40 + np.array(frames))
    table, index, _ = read(tmp_path, "folders")
    assert list(index) == [Key("outvoted"), Key("outvoted", scene=3)]
    skipped = table[table.status == "skipped"]
    assert set(skipped.subject) == set(recordings)
    assert skipped.reason.str.contains("passer-by|more than one").all()


@pytest.mark.parametrize("rate", [10, 25, 50, 60, 120])
@pytest.mark.usefixtures("keep_copies")
def test_one_cycle_at_any_frame_rate(read, tmp_path, rate):
    masks = figure(rate=rate)
    write_frames(tmp_path / "masks/nm-1/90", masks)
    write_clip(tmp_path / "video/nm-1/90/clip.avi", 40 + masks // 2, rate)
    cycles = geis(read(tmp_path, "folders")[2])[1]
    assert cycles.cycle_frames.tolist() == pytest.approx([CYCLE * rate] * 2, rel=0.05)
    assert cycles.gei_frames[0] == pytest.approx(CYCLE * rate, rel=0.05)


@pytest.mark.parametrize("view", [36, 90])
def test_one_cycle_of_a_jointed_body_with_every_frame_doubled(read, tmp_path, view):
    walker, shot = film(view=view, frames=56)
    write_frames(tmp_path / "a/nm-1/90", cameras.true_masks(shot).repeat(2, axis=0))
    cycles = geis(read(tmp_path, "folders")[2])[1]
    assert cycles.cycle_frames[0] == pytest.approx(50 * walker["cycle_seconds"], rel=0.12)


def test_variable_rate_video_gives_the_frame_that_was_asked(tmp_path, monkeypatch):
    frames = np.zeros((400, 32, 416), np.uint8)
    frames[np.arange(400), :, np.arange(400)] = 255  # a bar stands at its frame's number
    write_clip(path := tmp_path / "clip.mp4", frames, codec="mp4v")
    # The table of durations gets two entries: 200 slow frames, and 200 fast ones.
    data = bytearray(path.read_bytes())
    table = data.rindex(b"stts") + 8
    (duration,) = struct.unpack_from(">I", data, table + 8)
    data[table : table + 12] = struct.pack(">5I", 2, 200, duration * 3 // 2, 200, duration // 2)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stts"):
        size = data.rindex(box) - 4
        struct.pack_into(">I", data, size, struct.unpack_from(">I", data, size)[0] + 8)
    path.write_bytes(data)

    clip = footage.Film(path, 400)
    assert clip.frames({330})[330].sum(axis=0).argmax() == 329
    opened, open_video, reader = [], decoding.open_video, decoding.VideoReader()
    monkeypatch.setattr(decoding, "open_video", lambda p: opened.append(p) or open_video(p))
    for number in (310, 330, 390, 20):
        assert clip.frames({number}, reader)[number].sum(axis=0).argmax() == number - 1
    assert len(opened) == 2  # only going back starts again


@pytest.mark.usefixtures("keep_copies")
def test_what_is_left_over_has_its_true_reason(read, tmp_path):
    masks = figure(seconds=1)
    write_frames(tmp_path / "A/nm-1/90", masks)
    for name in ("A/nm-1/90/a.avi", "B/nm1/90/b.avi", "C.7z", "E/nm-1/90/e.npy", "G/nm-1/9/g.MTS"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name in ("D/nm-1/90", "F/nm-1/90", "H"):
        (tmp_path / name).mkdir(parents=True)
    cv2.imwritemulti(str(tmp_path / "D/nm-1/90/d.tif"), list(masks))
    for number, mask in enumerate(masks):
        Image.fromarray(mask).save(tmp_path / f"F/nm-1/90/{number}.gif")
    shutil.make_archive(str(tmp_path / "I"), "zip", tmp_path / "H")
    assert read(tmp_path, "folders")[0].set_index("path").reason.to_dict() == {
        "A/nm-1/90": "",
        "A/nm-1/90/a.avi": "the masks beside this video are used instead",
        "B/nm1/90/b.avi": "does not fit the layout {subject}/{condition}-{take}/{view}",
        "C.7z": "a .7z archive, which must be unpacked: 7z x",
        "D/nm-1/90/d.tif": "",
        "E/nm-1/90/e.npy": "an empty or unreadable file",
        "F/nm-1/90": "",
        "G/nm-1/9/g.MTS": "unreadable video",
        "H": "holds no data",
        "I.zip": "holds no data",
    }


FOLDERS = [".", "002", "002/nm-01/090", "002/nm1/090", "3/bg-01/018", "001/nm-01/090", "a/b"]
IMAGES = ["7.png", "8.png", "9.PNG", "cover.png", "002-nm-01-090.png"]
OTHERS = ["c.avi", "001-nm-01-090.avi", "090.pkl", "x.rar", "x.npy", "1.gif", "README"]


@given(
    st.sets(st.tuples(st.sampled_from(FOLDERS), st.sampled_from(IMAGES + OTHERS)), max_size=9),
    st.sampled_from(["casia-b", "folders"]),
    st.sampled_from(["", "zip", "tar"]),
)
def test_every_file_is_accounted_for(tmp_path_factory, strewn, dataset, archive):
    root, cache, masks = *map(tmp_path_factory.mktemp, ("data", "cache")), figure(seconds=0.2)
    write_frames(root / "001/nm-01/090", masks)
    for folder, name in strewn:
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / name).write_bytes(cv2.imencode(".png", masks[0])[1].tobytes())
    paths = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
    if archive:
        root = Path(shutil.make_archive(str(root), archive, root))
        paths = [root.name / path for path in paths]
    inventory.build(cache, root, None, DATASETS[dataset])
    table = files.read_csv(cache / "sequences.csv")
    rows = {Path(row.path): row for row in table.itertuples()}
    assert len(rows) == len(table) and all(table.reason[table.status == "skipped"])
    assert (table.status == "ok").sum() == len(store.read_index(cache))

    unnamed = [path for path in paths if path not in rows]
    assert all(path.suffix.lower() in (".png", ".gif") and path.parent in rows for path in unnamed)
    for place, row in rows.items():
        inside = sum(path.parent == place for path in unnamed)
        assert inside or place in paths  # and no row is invented
        if row.status == "ok":
            assert row.frames + row.dropped_frames == inside
