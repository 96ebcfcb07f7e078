"""`import gaitlib`: on one real run of own data, and on tiny trunks for every other model."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
from conftest import ROOT, film, gaitlib_run, training_notebook, write_frames
from hypothesis import given
from hypothesis import strategies as st

import gaitlib
from gaitlib import GaitError, cli, files
from gaitlib.config import profiles
from gaitlib.config.datasets import DATASETS
from gaitlib.config.keys import Key
from gaitlib.config.settings import SAVED, Settings, Walkers
from gaitlib.data import cycles, footage, inventory
from gaitlib.data.scanning import frame_numbers
from gaitlib.data.silhouettes import align, find_body
from gaitlib.extras import onnx_graph
from gaitlib.modalities import building
from gaitlib.modalities.images import Modalities
from gaitlib.networks import feeding, sets
from gaitlib.networks.backend import keras
from gaitlib.runs import portable
from gaitlib.synthetic import cameras, layouts, walkers

TINY = "width=4 strip_units=8 batch_size=8 max_steps=2 min_steps=0 test_sets=4 combinations=gei+sh"
WALKER, RIGHTWARD, FILMED = "p3/nm-1/90", "p3/nm-2/90", "p4/nm-2/90"


def cosine(one, other):
    return np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)


def masks_of(seed, frames=45):
    return cameras.true_masks(film(seed, frames=frames)[1])


def record_masks(person, take):
    """Return the masks of one of a synthetic subject's separate recordings."""
    rng = np.random.default_rng([person, take])
    walk = walkers.walk(film(person, frames=10)[0], "nm", 42, rng, rng.random(4))
    return cameras.true_masks(cameras.shoot(walk, 90))


def frames_in(folder):
    return np.stack([cv2.imread(str(path), 0) for path in sorted(folder.iterdir())])


def in_onnx(path, given):
    return onnxruntime.InferenceSession(path).run(["embedding"], given)[0]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The `improved` recipe on masks that go both ways and a video. Then data and cache go away."""
    home = tmp_path_factory.mktemp("home")
    for person in range(1, 5):
        first, second = (record_masks(person, take) for take in (1, 2))
        first[::7, :3, :3] = second[::7, :3, :3] = 255  # specks, which own data loses
        write_frames(home / f"data/p{person}/nm-1/90", first)
        if person < 4:
            write_frames(home / f"data/p{person}/nm-2/90", second[:, :, ::-1])
    video = cameras.video(film(4)[1], np.random.default_rng(0))
    layouts.write_video(home / "data" / FILMED / "clip.avi", video[:, :, ::-1].copy())
    options = ["--profile", "improved", "--dataset", "folders", "--until", "train"]
    options += ["--data", home / "data", "--out", home / "results/mine"]
    done = gaitlib_run(*options, *(f"--set={change}" for change in TINY.split()))
    assert done.returncode == 0, done.stderr
    (home / "data").rename(home / "moved")
    shutil.rmtree(home / "results/mine/cache")
    return home


@pytest.fixture(scope="module")
def model(home):
    return gaitlib.load_model(str(home / "results/mine"))


def stored(home, person, take):
    parts = []
    for modality, weight in (("gei", 0.7), ("sh", 1)):
        with np.load(next(home.glob(f"results/mine/branches/*/{modality}-*.npz"))) as saved:
            (row,) = saved["features"][(saved["subject"] == person) & (saved["take"] == take)]
        parts.append(weight * row / np.linalg.norm(row))
    return np.concatenate(parts)


def test_importing_gaitlib_loads_nothing_heavy():
    script = "import sys, gaitlib; print(*{'numpy', 'cv2', 'pandas', 'keras'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
    assert all(callable(getattr(gaitlib, name)) for name in gaitlib.__all__)


@given(
    st.sampled_from([bool, np.uint8, np.int64, np.float32]), st.sampled_from([1, 255]), st.data()
)
def test_the_energy_image_of_a_block_fills_the_height_wherever_it_stands(kind, white, data):
    masks = np.zeros((3, 120, 160), kind)
    for mask in masks:
        top, left = data.draw(st.integers(0, 55)), data.draw(st.integers(0, 140))
        mask[top : top + 64, left : left + 16] = white
    expected = np.zeros((32, 32))
    expected[:, 12:20] = 255
    assert np.array_equal(gaitlib.energy_image(masks, 32), expected)


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        (np.ones((64, 44)), r"\(frames, height, width\)"),
        (np.zeros((9, 64, 44)), "no frame shows a body"),
        (np.full((9, 64, 44), np.nan), "finite"),
        (255 - masks_of(0, 12), "inverted"),
        (np.random.default_rng(0).integers(0, 255, (9, 64, 44, 3)), "photograph"),
        ("no/such/folder", "does not exist"),
        (None, "a path or an array of frames, not None"),
        (np.moveaxis(masks_of(0, 30), 0, -1), r"is \(height, width, frames\)"),
    ],
)
def test_what_is_no_walk_is_named(masks, cause):
    with pytest.raises(GaitError, match=cause):
        gaitlib.energy_image(masks, 64)


@pytest.mark.parametrize(
    ("path", "person", "take"), [(WALKER, "p3", 1), (RIGHTWARD, "p3", 2), (FILMED, "p4", 2)]
)
def test_a_folder_or_a_video_gives_the_runs_embedding(home, model, path, person, take):
    assert np.allclose(model.embed(home / "moved" / path), stored(home, person, take), atol=2e-3)


def test_so_do_arrays_pickles_and_a_saved_copy(home, model, tmp_path):
    masks = frames_in(home / "moved" / RIGHTWARD)
    (tmp_path / "walk.pkl").write_bytes(pickle.dumps(masks))
    copy = gaitlib.load_model(model.save(tmp_path / "model").rename(tmp_path / "elsewhere"))
    for source in (masks, masks > 0, list(masks / 255), str(tmp_path / "walk.pkl")):
        assert np.allclose(copy.embed(source), stored(home, "p3", 2), atol=2e-3)
    assert cosine(copy.embed(masks, own_footage=False), stored(home, "p3", 2)) < 0.99
    with pytest.raises(GaitError, match="holds something else"):
        model.save(tmp_path)


def test_loading_writes_nothing_and_names_what_is_wrong(home):
    run = home / "results/mine"
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert list(gaitlib.load_model(run, "GEI").trunks) == ["gei"]
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before
    with pytest.raises(GaitError, match=r"plain gei \(seed 0\), plain sh"):
        gaitlib.load_model(run, "gei+of")
    with pytest.raises(GaitError, match="neither a run's folder"):
        gaitlib.load_model(home)
    with pytest.raises(GaitError, match="holds 2 clips"):
        gaitlib.energy_image(home / "moved/p3")


def test_the_manuals_examples_run(home, monkeypatch):
    monkeypatch.chdir(home)
    shutil.copytree(ROOT / "results/reference/casia-c", "results/reference/casia-c")
    shutil.copytree(home / "moved" / WALKER, "walks/ann")
    shutil.copy(home / "moved" / FILMED / "clip.avi", "walks/new.avi")
    names = {}
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S
    ):
        exec(example, names)
    assert cosine(names["vector"], stored(home, "p3", 1)) > 0.9999
    assert cosine(names["exported"], names["vector"]) > 0.9999
    assert names["gei"].any(axis=1).all() and len(names["scores"].summary)

    silhouettes = names["given"]["silhouettes"]
    for length in (20, 27, 40):
        for frames in (silhouettes[:length], silhouettes[:length, :, 10:-10]):
            alone = in_onnx("gait.onnx", {"silhouettes": frames})
            assert cosine(alone, names["model"].embed(frames)) > 0.9999


def test_export_leaves_a_file_that_is_not_its_own(home, tmp_path):
    (tmp_path / "mine.onnx").write_text("mine")
    with pytest.raises(SystemExit, match="not made by gaitlib"):
        cli.main(["export", str(home / "results/mine"), str(tmp_path / "mine.onnx")])


def test_identify_ranks_people_and_accounts_for_every_clip(home, tmp_path, capfd):
    gallery = Path(shutil.copytree(home / "moved", tmp_path / "gallery"))
    (gallery / "Zoë").mkdir()
    write_frames(tmp_path / "new/walk", record_masks(3, take=3))
    (tmp_path / "new/broken.avi").write_text("no")
    command = ["identify", home / "results/mine", tmp_path / "new", "--gallery", gallery]
    cli.main([*map(str, command), "--out", str(tmp_path / "out")])
    matches, given, rates = (
        files.read_csv(tmp_path / f"out/identify/{name}.csv")
        for name in ("matches", "gallery", "rates")
    )
    assert matches.person[0] == "p3" and matches.answer[3] == "skipped"
    assert set(given.person[given.in_training]) == {"p1", "p2"}
    assert rates.warning.str.contains("trained on 2 of the enrolled").all()
    assert given[given.status == "skipped"].person.tolist() == ["Zoë"]
    assert len(rates) == 2 and (rates.ci_high > 50).all()  # four people prove little
    assert re.search("NOT ENROLLED.*Zoë", capfd.readouterr().out)
    assert any(home.glob("results/mine/models/plain-gei+sh-*/model.json"))


# A benchmark's masks, with every modality


def every_other(walk):
    return walk.aligned()[::2] // settings.extra["dimmer"]


settings = Settings(
    aligned_size=64, frames=5, catalog={"modalities": {"own": {"many": True}}}, extra={"dimmer": 2}
)
EVERY = ["gei", "head", "leg", "hconl", "sh", "of", "own"]
KEY, PLACE = Key("002", "nm", 3, 90), "002/nm-03/090"


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    cache = tmp_path_factory.mktemp("benchmark")
    for name in ("data", "silhouettes", "gei", "own", "flow"):
        (cache / name).mkdir()
    layouts.write(cache / "data", "casia-b", Walkers(subjects=2, train_subjects=1, views=[90]))
    silhouettes, videos = cache / "silhouettes", cache / "data/videos"
    inventory.build(silhouettes, cache / "data", videos, DATASETS["casia-b"])
    building.build(cache / "gei", silhouettes, settings)
    building.build(cache / "own", silhouettes, settings, "own", every_other)
    films = {KEY: footage.load(silhouettes, videos)[KEY]}
    building.build_flow(cache / "flow", silhouettes, films, 5, 64)
    shutil.unpack_archive(cache / "data/002.tar.gz", cache / "unpacked", filter="data")
    return cache, next(cache.glob(f"unpacked/**/{PLACE}")), films[KEY].path


def saved(folder, trunks, chosen):
    """A model folder as format 1 has it."""
    folder.mkdir()
    for modality, trunk in trunks.items():
        trunk.save(folder / f"{modality}.keras")
    manifest = {"format": 1, "modalities": list(trunks), "weights": "none", "heading": -1}
    manifest |= {"origin": "A test.", "threshold": None, "flow_source": "video"}
    manifest["preprocessing"] = chosen.model_dump(mode="json", include=SAVED)
    if "own" in trunks:
        portable.save(folder / "own.ipynb", portable.source_of(every_other))
        manifest["functions"] = ["own"]
    files.write_json(folder / "model.json", manifest)
    return folder


@pytest.mark.parametrize("size", [40, 96])
def test_the_papers_modalities_match_the_cache_and_their_graph(
    benchmark, size, tmp_path, monkeypatch
):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    keras.utils.set_random_seed(0)
    image = keras.Input((size, size, 3), dtype="uint8")
    # EfficientNet's scaling and ConvNeXt's activation, which tf2onnx cannot convert alone.
    scaled = keras.layers.Normalization(mean=[60, 70, 80], variance=[9e3, 8e3, 7e3])
    maps = keras.layers.Conv2D(2, 8, 8, activation="gelu")(scaled(keras.layers.Rescaling(1)(image)))
    trunk = keras.Model(image, keras.layers.Flatten()(maps))
    folder = saved(tmp_path / "model", dict.fromkeys(EVERY, trunk), settings)
    (cache, masks, video), model = benchmark, gaitlib.load_model(folder)
    images = Modalities(cache, settings)
    expected = np.hstack([feeding.embed(trunk, images, m, [KEY], 0)[1][0] for m in EVERY])
    assert np.allclose(model.embed(masks, key=KEY, video=video), expected, atol=1e-4)
    before = min(frame_numbers(os.listdir(masks)).values()) - 1  # an array starts with its video
    array = np.pad(frames_in(masks), [(before, 0), (0, 0), (0, 0)])
    assert np.allclose(model.embed(array, key=KEY, video=video), expected, atol=1e-4)
    with pytest.raises(GaitError, match="needs flow from video"):
        model.embed(masks)

    model.export_onnx(tmp_path / "model.onnx")
    given = model.onnx_inputs(masks, key=KEY, video=video)
    assert given.keys() == {"silhouettes", "timing", "of", "own"}
    made = in_onnx(tmp_path / "model.onnx", given).reshape(len(EVERY), -1)
    wanted = model.embed(masks, video=video, own_footage=False).reshape(len(EVERY), -1)
    assert (
        min(map(cosine, made[:5], wanted[:5], strict=True)) > 0.9999
    )  # without a key, SH is spread evenly
    assert np.allclose(made[5:], expected.reshape(len(EVERY), -1)[5:], atol=1e-3)

    (folder / "own.ipynb").unlink()
    with pytest.raises(GaitError, match="lacks own.ipynb"):
        gaitlib.load_model(folder)


def test_a_network_that_takes_whole_walks_matches_the_cache_and_its_graph(benchmark, tmp_path):
    small = ["width=4", "strip_units=4", "snippet=5"]
    chosen = profiles.load("improved", [*small, "test_sets=0", "frames=5"])
    build = training_notebook(chosen, "plain").build_trunk
    trunks = {"sh": build("plain", (3, 64, 44, 5)), "of": build("plain", (3, 64, 44, 3))}
    (cache, masks, video), model = (
        benchmark,
        gaitlib.load_model(saved(tmp_path / "m", trunks, chosen)),
    )
    parts = [sets.embed(t, Modalities(cache, chosen), m, [KEY], 0)[1][0] for m, t in trunks.items()]
    expected = np.hstack([part / np.linalg.norm(part) for part in parts])
    assert np.allclose(model.embed(masks, key=KEY, video=video), expected, atol=1e-4)
    model.export_onnx(tmp_path / "model.onnx")
    made = in_onnx(tmp_path / "model.onnx", model.onnx_inputs(masks, key=KEY, video=video))
    assert cosine(made, expected) > 0.9999


@given(st.integers(5, 200), st.floats(4, 70), st.floats(0, 0.04), st.booleans())
def test_the_graph_finds_the_cycle_that_gaitlib_finds(length, step, overtone, any_rate):
    turns = 2 * np.pi * np.arange(length) / step
    noise = np.random.default_rng(length).normal(0, 0.004, length)
    spreads = 0.1 + 0.04 * np.sin(turns) + overtone * np.sin(2 * turns) + noise
    expected = np.nan_to_num(cycles.cycle_length(spreads, np.arange(length), any_rate))
    found = onnx_graph._cycle(onnx_graph.tf.constant(spreads, "float32"), any_rate)
    assert float(found) == pytest.approx(expected, abs=0.01)


def test_a_model_of_geis_takes_a_ready_made_one(home, model, read, tmp_path):
    gei = gaitlib.energy_image(home / "moved" / WALKER, 88)[:, 12:-12]
    write_frames(tmp_path, [gei], "001-nm-01-090.png")
    cache, alone = read(tmp_path)[2], gaitlib.load_model(home / "results/mine", "gei")
    (cache.parent / "gei").mkdir()
    building.build(cache.parent / "gei", cache, alone.settings)
    images = Modalities(cache.parent, alone.settings)
    (expected,) = sets.embed(alone.trunks["gei"], images, "gei", [Key("001")], 0)[1]
    for source in (gei, tmp_path / "001-nm-01-090.png"):
        assert cosine(alone.embed(source), expected) > 0.99999
    with pytest.raises(GaitError, match="needs the frames"):
        model.embed(gei)


def test_a_walk_has_the_key_and_the_turn_that_its_run_listed(home, tmp_path):
    """As if takes were numbered and views named, which the path does not tell."""
    run = Path(shutil.copytree(home / "results/mine", tmp_path / "run"))
    table = files.read_csv(run / "sequences.csv").assign(view="000")
    table.loc[table.path == WALKER, ["take", "view", "turned"]] = 7, "far", True
    table = table.reindex(range(len(table) + 1)).fillna({"status": "skipped", "turned": False})
    files.write_csv(run / "sequences.csv", table)
    model = gaitlib.load_model(run, "gei")
    (listed,), (named,) = (
        model._read(home / "moved" / WALKER, k) for k in (None, Key("P3", take=2, view=0))
    )
    assert list(map(str, listed.key)) == ["p3", "nm", "7", "far", "1"] and listed.mirrored
    assert named.key == Key("p3", take=2, view="000")


def align_masks(masks):
    return np.array([align(find_body(mask).pixels, 64)[:, 10:-10] for mask in masks])


@pytest.mark.parametrize("as_images", [False, True])
def test_frames_of_the_models_size_are_not_aligned_again(model, as_images, tmp_path):
    frames = align_masks(masks_of(7))
    frames[:, 44:] = 0  # the legs
    write_frames(tmp_path, frames)
    source = tmp_path if as_images else frames
    assert np.array_equal(model.onnx_inputs(source)["silhouettes"][:, :, 10:-10], frames)
    with_key = model.onnx_inputs(source, key=("new", "nm", 1, 90), own_footage=False)
    assert np.array_equal(with_key["silhouettes"][:, :, 10:-10], frames)
    stretched = model.onnx_inputs(source, aligned=False, own_footage=False)["silhouettes"]
    assert stretched[:, -1].any(axis=1).all()
    with pytest.raises(GaitError, match="pass aligned=False"):
        model.embed(masks_of(7), aligned=True)


def test_a_traveling_body_in_frames_of_the_models_size_is_aligned(model):
    masks = np.array([cv2.resize(mask[:, 40:280], (64, 64)) for mask in masks_of(7)])
    silhouettes = model.onnx_inputs(masks, own_footage=False)["silhouettes"]
    assert silhouettes[:, 0].any(axis=1).all() and silhouettes[:, -1].any(axis=1).all()


def read_side_file(walk):
    return np.load(f"side/{walk.key.subject}.npy")


def test_a_benchmarks_model_mirrors_other_masks_and_guesses_no_key(home, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.chdir(tmp_path)
    trunk = gaitlib.load_model(home / "results/mine", "gei").trunks["gei"]
    directory = saved(tmp_path / "model", {"gei": trunk}, Settings(aligned_size=64))
    model = gaitlib.load_model(directory)
    masks = masks_of(7)
    assert cosine(model.embed(masks[:, :, ::-1]), model.embed(masks)) > 0.9999

    write_frames(tmp_path / "013/nm-05/090", masks)
    (tmp_path / "side").mkdir()
    np.save("side/013.npy", gaitlib.energy_image(masks))
    model.functions["gei"] = read_side_file
    assert np.isfinite(model.embed("013/nm-05/090", key=("013", "nm", 5, 90))).all()
    with pytest.raises(GaitError, match="pass key="):
        model.embed("013/nm-05/090")


def test_a_relative_path_is_saved_and_loaded_alike_in_a_notebook(model, tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    model.save("my-model")
    model.save(tmp_path / "in-the-project")
    for name in ("my-model", "in-the-project"):
        assert gaitlib.load_model(name).name == model.name
    assert len(gaitlib.load_model("my-model").read_training_signatures()) == 4


def test_invalid_arguments_are_reported(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(GaitError, match="missing.avi does not exist"):
        model.embed(masks_of(7), video=tmp_path / "missing.avi")
    with pytest.raises(GaitError, match="key is .subject, condition"):
        model.embed(masks_of(7), key=("a", "nm", 1, 90, 1, 1))
    with pytest.raises(GaitError, match="holds something else"):
        model.save(tmp_path / "file")
