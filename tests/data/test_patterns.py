"""One pattern reads every kind of input, as people really keep it."""

import pickle
import re
import shlex
import shutil
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import write_frames
from hypothesis import given
from hypothesis import strategies as st
from joblib import parallel_config
from natsort import natsorted
from PIL import Image
from stick_figures import bodies, cut_out, figure, write_clip

from gaitlib import GaitError, files
from gaitlib.config.keys import Key, in_order, typed_keys
from gaitlib.config.patterns import Layouts
from gaitlib.config.settings import Settings
from gaitlib.data import store
from gaitlib.data.scanning import frame_numbers
from gaitlib.modalities import building

WALKS = {pair: figure(seed, 0.8, speed=150) for seed, pair in enumerate(product((1, 2), (1, 2)))}
KEYS = [Key(str(who), take=take) for who, take in WALKS]


@pytest.fixture(autouse=True)
def no_workers():
    with parallel_config("sequential"):
        yield


def entry(pattern, dataset="folders"):
    return Settings(dataset=dataset, pattern=pattern).changed().entry()


def energy(seed):
    return figure(seed, 1.04, height=110, speed=0)[..., 185:].mean(axis=0).astype(np.uint8)


def pages(path, masks):
    first, *rest = map(Image.fromarray, masks)
    first.save(path, save_all=True, append_images=rest)


def dump(convert):
    return lambda path, masks: path.write_bytes(pickle.dumps(convert(masks)))


FILES = {
    "a mask video": (".avi", write_clip),
    "a pickle": (".pkl", dump(np.asfortranarray)),
    "pickled floats": (".pickle", dump(lambda masks: (masks[:, None] / 255).astype(">f4"))),
    "a pickled list": (".pkl", dump(list)),
    "a pickled dict": (".pkl", dump(lambda masks: {"id": 3, "x": masks, "t": np.arange(20)})),
    "booleans": (".npy", lambda path, masks: np.save(path, masks[..., None] > 0)),
    "an npz": (".npz", lambda path, masks: np.savez(path, depth=masks[::-1], masks=masks // 255)),
    "a TIFF": (".tif", pages),
    "an animation": (".GIF", pages),
}


@pytest.mark.parametrize("place", ["p{}_walk{}", "p{}_walk{}/data"])
@pytest.mark.parametrize("form", FILES)
def test_a_file_of_masks_is_read_by_its_name_or_its_folder(read, tmp_path, form, place):
    extension, save = FILES[form]
    for pair, masks in WALKS.items():
        path = tmp_path / (place.format(*pair) + extension)
        path.parent.mkdir(exist_ok=True)
        save(path, masks)
    _, index, cache = read(tmp_path, entry("p{subject}_walk{take}"))
    assert list(index) == KEYS
    assert [bodies(cache, rows) for rows in index.values()] == list(map(cut_out, WALKS.values()))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{}/{}/{:03}.png", "{subject}/{take}"),
        ("{}/{}/{:03}.gif", "{subject}/{take}/*.gif"),
        ("{}/{}/{:03}.npy", "{subject}/{take}"),
        ("all_frames/{}_{}_{:03}.png", "{subject}_{take}"),
        ("{}/walk{}-frame{}.png", "{subject}/walk{take}"),
        ("{2}_of_{0}_{1}.png", "{frame}_of_{subject}_{take}"),
        ("s{}_t{}_{}_mask.png", r".\s{subject}_t{take}_{any}.png"),
        ("{}/day{}/{}.png", "{subject}/{any}"),
    ],
)
def test_frames_in_folders_or_named_by_file(read, tmp_path, name, pattern):
    for pair, masks in WALKS.items():
        for number, mask in enumerate(masks, 1):
            path = tmp_path / name.format(*pair, number)
            path.parent.mkdir(exist_ok=True, parents=True)
            np.save(path, mask) if path.suffix == ".npy" else Image.fromarray(mask).save(path)
    _, index, cache = read(tmp_path, entry(pattern))
    assert list(index) == KEYS
    assert [bodies(cache, rows) for rows in index.values()] == list(map(cut_out, WALKS.values()))


@pytest.mark.parametrize("dataset", ["folders", "casia-b"])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{}/90_{}.png", "{subject}/{view}_{take}"),
        ("{}/{}.png", "{subject}/{take}"),
        ("gait/geis/{}/{}.png", "{subject}/{take}"),
        ("{}/{}/gei.bmp", "{subject}/{take}"),
        ("{}/nm-0{}/090/090.png", ""),
        ("gei_{}_{}.npy", "gei_{subject}_{take}"),
        ("{}/IMG_77{}.png", "{subject}"),
    ],
)
@pytest.mark.usefixtures("keep_copies")
def test_ready_made_geis(read, tmp_path, name, pattern, dataset):
    geis = {(who, take): energy(who + take) for who, take in product((1, 2), range(1, 7))}
    for pair, image in geis.items():
        path = tmp_path / name.format(*pair)
        path.parent.mkdir(exist_ok=True, parents=True)
        np.save(path, image / 255) if path.suffix == ".npy" else cv2.imwrite(str(path), image)
    _, index, cache = read(tmp_path, entry(pattern, dataset))
    assert [(int(key.subject), key.take) for key in index] == list(geis)
    assert np.array_equal([*(bodies(cache, rows)[0] for rows in index.values())], [*geis.values()])


def test_a_copied_file_is_no_second_take(read, tmp_path):
    for name, seed in {"ann/a": 0, "ann/a copy": 0, "ann/b": 1, "bo/a": 2}.items():
        write_frames((tmp_path / name).parent, [energy(seed)], f"{(tmp_path / name).name}.png")
    table, index, _ = read(tmp_path, entry("{subject}"))
    assert list(index) == [Key("ann"), Key("ann", take=2), Key("bo")]
    assert table.reason.str.startswith("a copy of").sum() == 1


def test_soft_masks_are_no_geis(read, tmp_path):
    for (who, take), masks in WALKS.items():
        write_frames(tmp_path / f"{who}/{take}", [cv2.blur(mask, (3, 3)) for mask in masks])
    assert read(tmp_path, entry("{subject}/{take}"))[0].frames.tolist() == [20] * 4


@pytest.mark.parametrize(
    ("name", "pattern", "dataset"),
    [
        ("p{}_walk{}.avi", "p{subject}_walk{take}", "folders"),
        ("videos/{}/{}.MTS", "{subject}/{take}", "folders"),
        ("{}/IMG_{}.avi", "{subject}", "folders"),
        ("00{}-nm-0{}-090.avi", "", "casia-b"),
    ],
)
def test_videos_without_masks(read, tmp_path, name, pattern, dataset):
    for pair, masks in WALKS.items():
        write_clip(clip := tmp_path / "clip.avi", 40 + masks // 2)
        (path := tmp_path / name.format(*pair)).parent.mkdir(exist_ok=True, parents=True)
        clip.rename(path)
    table, index, _ = read(tmp_path, entry(pattern, dataset))
    assert [(int(key.subject), key.take) for key in index] == list(WALKS)
    assert table.has_video.all()


def test_of_several_pickles_the_aligned_one_is_read(read, tmp_path):
    frames = figure(height=114, speed=0)[..., 205:]
    kinds = {"aligned-sils": frames, "ratios": np.ones(45), "sils": frames.repeat(3, axis=2)}
    (folder := tmp_path / "001/nm-01/090").mkdir(parents=True)
    for kind, array in kinds.items():
        (folder / f"090-{kind}.pkl").write_bytes(pickle.dumps(array))
    for dataset in ("casia-b", "folders"):
        table, index, cache = read(tmp_path, dataset)
        assert bodies(cache, index[Key("001")]) == frames.tolist() and len(table) == 3


@pytest.mark.usefixtures("keep_copies")
def test_names_survive_the_index_and_the_tables(read, tmp_path):
    for who, take, view in product("ab", ("first", "1e3"), ("000", "000-far", "Side")):
        write_frames(tmp_path / f"{who}/nm-{take}/{view}", WALKS[1, 1][:5])
    table, index, cache = read(tmp_path, "folders")
    (cache.parent / "gei").mkdir()
    building.build(cache.parent / "gei", cache, Settings(aligned_size=32))
    keys = [
        Key(*key) for key in product("ab", ["nm"], ("1e3", "first"), ("000", "000-far", "Side"))
    ]
    assert list(index) == list(store.read_index(cache.parent / "gei")) == keys
    for rows in (table, files.read_csv(cache.parent / "gei/cycles.csv")):
        assert [Key(*row[:5]) for row in rows.itertuples(index=False)] == keys


@pytest.mark.usefixtures("keep_copies")
def test_a_stray_name_leaves_numbers_as_they_are(read, tmp_path):
    for place in ("a/nm-1/090", "b/nm-1/090", "b/nm-1/090 copy", "b/nm-1 (old)/090", "c/nm-1/0"):
        write_frames(tmp_path / place, WALKS[1, 1][:5])
    table, index, _ = read(tmp_path, "folders")
    assert list(index) == [Key("a"), Key("b"), Key("c", view=0)] and len(table) == 5


FIELDS = st.text("ab19-", min_size=1, max_size=3)


@given(st.sets(st.builds(Key, st.sampled_from(["p2", "p10"]), st.just("nm"), FIELDS, FIELDS)))
def test_keys_have_one_type_and_a_natural_order(keys):
    keys = typed_keys(sorted(keys))
    assert len({(type(key.take), type(key.view)) for key in keys}) <= 1
    assert natsorted(in_order(keys)) == in_order(keys) and sorted(in_order(keys)) == sorted(keys)


@pytest.mark.parametrize(
    ("pattern", "path", "key"),
    [
        ("{subject}_{view}_{take}", "ann_lee_side_2", ("ann_lee", "nm", "2", "side")),
        ("{subject}/{condition}{take}", "7/Bag02", ("7", "bag", "02", 90)),
        ("{subject}_{any}", "p1_walking_d1", ("p1", "nm", 1, 90)),
        ("{subject}/{view:d}", "7/notes", None),
        ("{any:a|b}/{subject}/x*", "b/7/x", ("7", "nm", 1, 90)),
        ("{subject}/{view}/{view}", "7/0/1", None),
        ("probe/{take} => subject=x, condition={take}y", "probe/Ab", ("x", "aby", "Ab", 90)),
    ],
)
def test_the_pattern_language(pattern, path, key):
    match = Layouts({"masks": [pattern]}, [], False).recognise(f"/data/{path}", "masks")
    assert (match and match.key[:4]) == key


@pytest.mark.parametrize("pattern", ["{person}", "{subject}/{takes}", "{subject}/{take", "a | b"])
def test_a_faulty_pattern_is_refused(pattern):
    with pytest.raises(GaitError, match="it needs {subject}"):
        Settings().changed(pattern=pattern)


@pytest.mark.parametrize(
    "name",
    [
        "person0{0}_walking_d{1}_uncomp.pkl",
        "data set/walk{1}/id{0}.npy",
        "{2}/{3}/seq{1}/x.npz",
        "{2} {1}.npy",
        "{5}/{0}/{1}.npy",
        "{0}/{1}/{4}.png",
        "flat/s{0}_t{1}_f{4}.png",
    ],
)
def test_the_error_offers_a_pattern_that_reads_the_data(read, tmp_path, name):
    for (who, take), masks in WALKS.items():
        person, half = [("Ann", "train"), ("Bo Li", "test")][who - 1]
        for number, mask in enumerate(masks[:6]):
            path = tmp_path / name.format(who, take, person, "side", number, half)
            path.parent.mkdir(exist_ok=True, parents=True)
            if path.suffix == ".png":
                cv2.imwrite(str(path), mask)
            else:
                {".pkl": dump(list), ".npy": np.save, ".npz": np.savez}[path.suffix](path, masks)
    with pytest.raises(GaitError) as refusal:
        read(tmp_path, "folders")
    shown, setting = re.search(r"\. (/.*) does not fit.*--set (.*)", str(refusal.value)).groups()
    assert (tmp_path / shown).is_file()
    index = read(tmp_path, entry(shlex.split(setting)[0].removeprefix("pattern=")))[1]
    assert [key.take for key in index] == [1, 2, 1, 2] and len({k.subject for k in index}) == 2


def place_walks(root, names):
    for seed, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        masks = figure(seed, 0.32, speed=150)
        if path.suffix == ".png":
            write_frames(path.parent, masks, path.name)
        else:
            {".pkl": dump(list), ".npy": np.save, ".avi": write_clip}[path.suffix](path, masks)


@pytest.mark.parametrize(
    ("pattern", "name", "takes"),
    [
        ("{subject}/{view}", "{who}/{side}/walk{take}.npy", 2),
        ("{subject}/{view}", "{who}/{side}/walk{take}.avi", 2),
        ("{subject}/{view}", "{who}/{side}/{number}_{{:03}}.png", 1),
        ("{subject}/{condition}/{view}", "{who}/nm/{side}/1.avi", 1),
        ("{subject}/{take}", "{who}/{side}/0.pkl", 1),
        ("", "{who}/nm-01/{side}/2024-01-05-10{number}.avi", 1),
        ("{subject}/{take}", "group/{who}/{side}.avi", 1),
        ("{subject}/{take}", "group{number}/{who}/{side}.npy", 1),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_named_views_and_takes_never_become_people(read, tmp_path, pattern, name, takes, packed):
    walks = list(product(enumerate(["ann", "bob"]), ["front", "side"], range(takes)))
    root = tmp_path / "data"
    place_walks(root, [name.format(number=n, who=w, side=s, take=t) for (n, w), s, t in walks])
    if packed and not name.endswith(".avi"):
        root = Path(shutil.make_archive(str(root), "gztar", root))
    _, index, cache = read(root, entry(pattern))
    found = [(key.subject, *{key.take, key.view} & {"front", "side"}) for key in index]
    assert sorted(found) == [(who, side) for (_, who), side, _ in walks]
    assert {len(bodies(cache, rows)) for rows in index.values()} == {8}


def test_people_who_come_again_on_another_day_stay_people(read, tmp_path):
    place_walks(tmp_path, [f"day{day}/{who}/{day}.npy" for day, who in product((1, 2), "abc")])
    index = read(tmp_path, entry("{subject}/{take}"))[1]
    assert list(index) == [Key(who, take=day) for who, day in product("abc", (1, 2))]


@pytest.mark.parametrize("dataset", ["casia-b", "casia-b-star"])
def test_a_copied_folder_is_no_view_of_a_benchmark(read, tmp_path, dataset):
    place_walks(tmp_path, [f"07{n}/nm-01/090{end}/{{}}.png" for n in "56" for end in ("", " copy")])
    assert list(read(tmp_path, dataset)[1]) == [Key("075"), Key("076")]


@pytest.mark.parametrize("foreign", ["01-072-040", "01-072-043", "01-108-002", "02-090-043"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_foreign_frame_renumbers_nothing(foreign, step):
    own = {f"001-nm-01-090-{number:03}.png": number for number in range(40, 52, step)}
    assert frame_numbers([*own, f"001-nm-{foreign}.png"]) == own


@pytest.mark.parametrize(("start", "count"), [(24, 20), (7, 19), (0, 26)])
@pytest.mark.parametrize("name", ["10-15-{}_{:02}.png", "{0}.{2:03}.png"])
def test_a_clock_that_ticks_once_loses_no_frame(start, count, name):
    names = [name.format(20 + n // 25, n % 25, n % 25 * 40) for n in range(start, start + count)]
    assert frame_numbers(names) == {name: number for number, name in enumerate(names, 1)}
