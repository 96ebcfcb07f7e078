"""Frames that come aligned are used as they are, and own ones are turned to walk left."""

import os
import pickle
from functools import cache

import numpy as np
import pytest
from conftest import film, write_frames
from hypothesis import given
from hypothesis import strategies as st
from joblib import parallel_config
from stick_figures import figure

from gaitlib import GaitError, energy_image, files
from gaitlib.config.datasets import DATASETS
from gaitlib.config.keys import Key
from gaitlib.config.settings import Settings
from gaitlib.data import direction, inventory, screening, store
from gaitlib.data.silhouettes import align, find_body
from gaitlib.extras import clips
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.modalities.walks import walks_in
from gaitlib.synthetic import cameras


@pytest.fixture(autouse=True)
def no_workers():
    with parallel_config("sequential"):
        yield


def squares(masks):
    return np.array([align(find_body(mask).pixels, 64) for mask in masks])


@cache
def walk(seed=0, view=90):
    """With the grey edges that resizing leaves. The walker goes left."""
    return squares(cameras.true_masks(film(seed, view, frames=48)[1]))


def save(root, place, frames):
    (root / place).mkdir(parents=True)
    (root / place / "090.pkl").write_bytes(pickle.dumps(frames))


def served(cache, **settings):
    (cache.parent / "gei").mkdir()
    building.build(cache.parent / "gei", cache, Settings(**settings))
    return Modalities(cache.parent, Settings(**settings))


@pytest.mark.parametrize("dataset", ["casia-b", "folders"])
@pytest.mark.parametrize("margin", [0, 10])
def test_grey_frames_reach_the_network_unchanged(read, tmp_path, dataset, margin):
    frames = np.roll(walk(), 3, axis=2)[..., margin : 64 - margin]  # a second alignment would show
    assert len(np.unique(frames)) > 100
    save(tmp_path, "001/nm-01/090", frames)
    _, _, cache = read(tmp_path, dataset)
    images, key, whole = served(cache), Key("001"), np.pad(frames, ((0,), (0,), (margin,)))
    assert np.array_equal(images.walk(key, (64, 44)), whole[..., 10:54])
    for row in images.frames("sh", key):
        assert np.array_equal(images.image("sh", row, 64), whole[row["number"] - 1])
    used = files.read_csv(cache.parent / "gei/cycles.csv").gei_frames[0]
    mean = whole[(48 - used) // 2 :][:used].mean(axis=0)
    assert used < 48 and np.abs(images.example("gei", key, 64) - mean).max() <= 0.501
    assert images.walk(key, (32, 32)).shape == (48, 32, 32)


@pytest.mark.parametrize("view", [36, 90, 126])
def test_the_cycle_of_aligned_frames_is_the_walkers_own(read, tmp_path, view):
    save(tmp_path, "001/nm-01/090", walk(1, view))
    (found,) = walks_in(read(tmp_path)[2], 64).values()
    assert found.cycle == pytest.approx(25 * film(1, frames=10)[0]["cycle_seconds"], rel=0.12)


def test_blank_frames_are_dropped_and_named(read, tmp_path):
    save(tmp_path, "001/nm-01/090", walk() * (np.arange(48) != 2)[:, None, None].astype(np.uint8))
    save(tmp_path, "002/nm-01/090", walk() * 0)
    save(tmp_path, "003/nm-01/090", 255 - walk())
    table, index, _ = read(tmp_path)
    assert table.reason[0] == "1 blank (frame 3)" and list(index) == [Key("001")]
    assert table.reason.str.contains("inverted").sum() == 1 and len(table) == 3


def test_cleaning_is_still_done_when_it_is_asked_for(read, tmp_path):
    frames = walk().copy()
    frames[:, 5, 3] = 255
    save(tmp_path, "001/nm-01/090", frames)
    images = served(read(tmp_path)[2], clean_masks=True)
    assert images.example("gei", Key("001"), 64)[5, 3] == 0
    assert not images.walk(Key("001"), (64, 64))[:, 5, 3].any()


@pytest.mark.parametrize("mirrored", [(), (1,), (0, 1, 2)])
@pytest.mark.parametrize("figures", ["jointed", "stick"])
def test_own_pickles_end_up_walking_left(read, tmp_path, mirrored, figures):
    walks = [walk(n) if figures == "jointed" else squares(figure(n)) for n in range(3)]
    for who, frames in enumerate(walks):
        save(tmp_path, f"{who}/nm-1/90", frames[..., ::-1] if who in mirrored else frames)
    table, index, cache = read(tmp_path, "folders")
    assert np.flatnonzero(table.turned).tolist() == list(mirrored)
    assert np.array_equal([store.read_aligned(cache, rows) for rows in index.values()], walks)


def test_own_masks_follow_a_models_heading(read, tmp_path):
    write_frames(tmp_path / "data/a/nm-1/90", walk()[..., ::-1])
    _, index, cache = read(tmp_path / "data", "folders")
    assert screening.usual_heading(cache, [*index.values()]) == direction.RIGHT
    inventory.build(tmp_path, tmp_path / "data", None, DATASETS["folders"], direction.LEFT)
    turned = [*store.read_index(tmp_path).values()]
    assert screening.usual_heading(tmp_path, turned) == direction.LEFT


def test_own_pickles_without_a_trunk_are_skipped(read, tmp_path):
    save(tmp_path, "a/nm-1/90", walk())
    save(tmp_path, "b/nm-1/90", walk() * (abs(np.arange(64) - 22) > 5)[:, None].astype(np.uint8))
    assert read(tmp_path, "folders")[0].reason.tolist() == ["", "much of the trunk is missing"]


@given(st.integers(1, 20), st.integers(1, 20), st.booleans(), st.integers(1, 3), st.data())
def test_the_store_returns_a_walk_or_notices_damage(
    tmp_path_factory, height, width, grey, step, data
):
    folder, rng = tmp_path_factory.mktemp("store"), np.random.default_rng(0)
    frames = rng.integers(0, 256, (7, height, width), np.uint8)
    frames = frames if grey else (frames > 127) * np.uint8(255)
    with store.Shard(folder, 0) as shard:
        rows = shard.add_aligned(frames, np.arange(7))
    assert np.array_equal(store.read_aligned(folder, rows[1::step]), frames[1::step])
    stored = bytearray((folder / "0.bin").read_bytes())
    stored[data.draw(st.integers(0, len(stored) - 1))] ^= data.draw(st.integers(1, 255))
    (folder / "0.bin").write_bytes(stored)
    with pytest.raises(GaitError, match="damaged"):
        store.read_aligned(folder, rows)
    os.truncate(folder / "0.bin", len(stored) // 2)
    with pytest.raises(GaitError, match="damaged"):
        store.read_aligned(folder, rows[-1:])


def test_real_walks_are_told_by_their_feet(real_data):
    with np.load(real_data / "casia-b-64px.npz") as packed:
        rows = packed["index"][packed["index"]["subject"] == "020"]
        walks = np.split(255 * np.unpackbits(packed["020"], axis=-1), rows["frames"].cumsum())
    aside = [w for w, view in zip(walks, rows["view"], strict=False) if 54 <= int(view) <= 144]
    assert {direction.by_the_feet(frames) for frames in aside} == {direction.LEFT}


def test_one_array_that_needs_aligning_does_not_displace_the_others(read, tmp_path):
    save(tmp_path, "a/nm-1/90", walk())
    save(tmp_path, "b/nm-1/90", figure())
    _, index, cache = read(tmp_path, "folders")
    images = served(cache, aligned_size=64)
    assert np.array_equal(images.walk(Key("a"), (64, 64)), walk())
    assert np.array_equal(images.walk(Key("b"), (64, 64)), squares(figure()))


# Paths as each benchmark's publisher or OpenGait writes them; a folder holds frames.
BENCHMARKS = [
    ("ou-mvlp", "Silhouette_015-01/00007", ("00007", "nm", 1, 15)),
    ("ou-mvlp", "00007/01/015", ("00007", "nm", 1, 15)),
    ("ou-mvlp", "00007/01/015/015.pkl", ("00007", "nm", 1, 15)),
    ("ou-mvlp", "015-01/00007.png", ("00007", "nm", 1, 15)),
    ("ccpg", "CCPG_G_SIL/006/U0_D0_BG/07_0", ("006", "u0_d0_bg", 0, 7)),
    ("ccpg", "006/U0_D0_BG/07_0/07_0-aligned-sils.pkl", ("006", "u0_d0_bg", 0, 7)),
    ("sustech1k", "0000/01-cr/270-far/Sils_aligned", ("0000", "cr", 1, "270-far")),
    ("sustech1k", "0000/00-nm/000/06-000-Camera-Sils_aligned.pkl", ("0000", "nm", 0, 0)),
    ("gait3d", "2D_Silhouettes/0000/camid9_videoid2/seq1", ("0000", "nm", 1, "camid9")),
    ("gait3d", "0000/camid9_videoid2/seq1/sils-seq1.pkl", ("0000", "nm", 1, "camid9")),
    ("grew", "train/00001/4XPn5Z28", ("00001train", "00", "4XPn5Z28", 90)),
    ("grew", "test/gallery/00001/79XJefi8_gei.png", ("00001", "01", "79XJefi8", 90)),
    ("grew", "test/probe/01DdvEHX", ("probe", "03", "01DdvEHX", 90)),
    ("grew", "probe/03/01DdvEHX/01DdvEHX.pkl", ("probe", "03", "01DdvEHX", 90)),
    ("casia-e", "forTrain/001/H/scene3_s/bg/000/1", ("001", "bg", "H-scene3_s-1", 0)),
    ("casia-e", "1014/H-scene1-bg-1/000/000.pkl", ("1014", "bg", "H-scene1-1", 0)),
    ("casia-a", "silhouettes/fyc/45_2", ("fyc", "nm", 2, 45)),
    ("casia-c", "001/fn00/090/090.pkl", ("001", "fn", 0, 90)),
    ("casia-c", "001/fq01/walk.pkl", ("001", "fq", 1, 90)),
    ("casia-c", "001/fb01.pkl", ("001", "fb", 1, 90)),
    ("casia-b-star", "001/bg-01/018/018-aligned-sils.pkl", ("001", "bg", 1, 18)),
]


@pytest.mark.parametrize(("dataset", "place", "key"), BENCHMARKS)
def test_each_benchmarks_layouts(read, tmp_path, dataset, place, key):
    path, frames = tmp_path / place, walk()[:6]
    path.parent.mkdir(parents=True)
    if path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(frames))
        others = ("14-sync-000-Camera-Sils_aligned", "0-sils", "smpls-seq1")
        for other in others if "sils" in path.name.lower() else ():
            path.with_stem(other).write_bytes(pickle.dumps(frames[:5]))
    elif path.suffix:
        write_frames(path.parent, [frames.mean(axis=0).astype(np.uint8)], path.name)
    else:
        write_frames(path, frames)
    _, index, cache = read(tmp_path, dataset)
    ((found, rows),) = index.items()
    assert found[:4] == key and len(rows) == (1 if path.suffix == ".png" else 6)
    if path.suffix == ".pkl" or (DATASETS[dataset].aligned_images and not path.suffix):
        assert np.array_equal(store.read_aligned(cache, rows), frames)


@pytest.mark.parametrize("reach", [8, 16])
def test_masks_that_fill_the_height_but_move_sideways_are_aligned(read, tmp_path, reach):
    shifts = np.linspace(reach, -reach, 48).astype(int)
    masks = np.array([np.roll(f > 127, n, axis=1) for f, n in zip(walk(), shifts, strict=True)])
    assert np.array_equal(energy_image(masks), energy_image(np.pad(masks, [(0,), (9,), (9,)])))
    save(tmp_path, "a/nm-1/90", masks)
    assert not read(tmp_path, "folders")[1][Key("a")]["aligned"].any()


def test_aligned_frames_in_three_channels_are_read_as_a_run_reads_them(tmp_path):
    write_frames(tmp_path, colour := walk()[..., None].repeat(3, axis=3))
    for source in (tmp_path, colour):
        assert np.array_equal(clips.read(source, False, keeps_images=True)[0].given, walk())


def test_a_folder_of_arrays_is_a_walk_and_one_of_geis_is_not(tmp_path):
    geis = [figure(n, 1.04, height=110, speed=0)[..., 185:].mean(0).astype("u1") for n in range(6)]
    write_frames(tmp_path / "geis", geis)
    write_frames(tmp_path / "walk", geis[:1], "gei.png")
    for number, mask in enumerate(figure()):
        np.save(tmp_path / f"walk/{number}.npy", mask)
    *singles, folder = clips.find(tmp_path)
    assert np.array_equal([clips.read(path, True)[0].seen[0][1].pixels for path in singles], geis)
    assert np.array_equal(energy_image(folder), energy_image(figure()))
