"""Notebook 07's statistics on made-up vectors, and who is enrolled from a gallery's folders."""

import json
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, film, write_frames
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom

from gaitlib import GaitError
from gaitlib.extras import clips, held, identifying
from gaitlib.synthetic import cameras, walkers


@pytest.fixture(scope="module")
def notebook():
    cells = json.loads((ROOT / "notebooks/07_identify.ipynb").read_text("utf-8"))["cells"]
    names = {}
    for cell in cells:
        if "method" in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), names)
    return SimpleNamespace(**names)


def table(people, vectors):
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return pd.DataFrame({"person": people, "vector": list(vectors), "content": vectors[:, 0]})


def crowd(rng, people, each, noise):
    who = np.repeat(np.arange(people), each)
    return table(who, rng.normal(size=(people, 16))[who] + rng.normal(0, noise, (len(who), 16)))


def at_angles(people, degrees):
    return table(list(people), np.column_stack([f(np.radians(degrees)) for f in (np.cos, np.sin)]))


def test_people_are_ranked_by_their_nearest_clip_but_never_by_a_copy(notebook):
    best = notebook.ranked(at_angles("?", [10]), at_angles("aabc", [10, 40, 20, 90]), top=2)
    assert best[["rank", "person", "nearest"]].to_numpy().tolist() == [[1, "b", 2], [2, "a", 1]]
    assert np.allclose(best["cosine"], np.cos(np.radians([10, 30])))


def test_the_threshold_lies_midway_between_own_clips_and_strangers(notebook):
    known = at_angles("aabb", [0, 10, 50, 60])
    curves = notebook.error_curves(notebook.rehearse(known, known), np.array([2, 2]))
    assert notebook.balanced(curves) == pytest.approx(np.cos(np.radians([10, 40])).mean(), abs=1e-3)


@given(st.lists(st.floats(0, 1), min_size=3, max_size=6), st.floats(0, 1), st.integers(1, 3))
def test_a_miss_is_averaged_over_every_way_to_enrol_so_many_clips(notebook, own, bar, size):
    trials = pd.DataFrame({"person": ["a"], "own": [np.sort(own)]})
    expected = np.mean([max(some) < bar for some in combinations(own, size)])
    assert notebook.missed(trials, np.array([size]), [[bar]])[0] == pytest.approx(expected)


@pytest.mark.parametrize("wrong", [0, 3, 25])
def test_the_interval_holds_what_fishers_test_would_not_tell_apart(notebook, wrong):
    later = np.arange(26)
    same = hypergeom(50, wrong + later, 25)
    alike = later[(same.cdf(later) > 0.025) & (same.sf(later - 1) > 0.025)]
    _, *limits = notebook.with_interval(wrong / 25, pd.DataFrame({"person": range(25)}))
    assert limits == pytest.approx([alike.min() / 25, alike.max() / 25])


@pytest.mark.parametrize("validated", [False, True])
def test_the_rates_are_those_of_new_clips(notebook, validated):
    """The validation people have more clips each than the gallery's, and are fewer."""
    rng, said, seen = np.random.default_rng(0), [], []
    for _ in range(20):
        everyone = crowd(rng, 62, 5, noise=0.55)
        take, person = everyone.index % 5, everyone["person"]
        known = everyone[(person < 25) & (take < (1 if validated else 3))]
        asked = everyone[(person < 50) & (take >= 3)]
        trials = notebook.rehearse(everyone[person >= 50] if validated else known, known)
        sizes = known["person"].value_counts().to_numpy()
        threshold = notebook.balanced(notebook.error_curves(trials, sizes))
        said.append(notebook.error_rates(trials, sizes, threshold).to_numpy() / 100)
        best = notebook.ranked(asked, known, 1).set_index("asked")
        passed, stranger = best["cosine"] >= threshold, asked["person"] >= 25
        right = passed & (best["person"] == asked["person"])
        seen.append([passed[stranger].mean(), 1 - right[~stranger].mean()])
    rate, low, high = np.moveaxis(said, -1, 0)
    assert np.mean((low <= seen) & (seen <= high)) >= 0.9
    assert rate.mean(axis=0) == pytest.approx(np.mean(seen, axis=0), abs=0.07)
    assert np.mean(seen) > 0.05


class PixelModel:
    """Stands in for a trained one: the vector is the GEI."""

    name, manifest = "pixels", SimpleNamespace(heading=-1, flow_source="none")

    frame_heights = set()
    training_signatures = []

    def read_training_signatures(self):
        return self.training_signatures

    def embed_passages(self, passages):
        return held.hold(passages[0], 32).aligned().mean(axis=0).ravel()


@pytest.fixture
def walk(tmp_path, monkeypatch):
    """Writes one recording of a subject under `tmp_path`, which is the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(identifying, "in_pieces", lambda items, _: [items])  # no pool

    def write(path, who=0, take=0):
        rng = np.random.default_rng([who, take])
        recording = walkers.walk(film(who, frames=10)[0], "nm", 28, rng, rng.random(4))
        masks = cameras.true_masks(cameras.shoot(recording, 90))
        write_frames(Path(path), masks)
        return masks

    write("new/x", 9)
    return write


def test_everyone_in_the_gallery_is_accounted_for(walk, capsys):
    walk("known/Ann/1", 1), write_frames(Path("known/ann/copy"), walk("known/ann/2", 1, 2)[4:])
    write_frames(Path("known/Bob/inverted"), 255 - walk("known/Cy", 2))
    Path("known/Di").mkdir()
    Path("known/notes.txt").touch()
    known, asked, _ = identifying.Case("known", ["new"], "").embed(PixelModel())
    assert known["person"].tolist() == ["Ann", "Cy", "Ann"] and len(asked) == 1
    said = capsys.readouterr().out
    assert "is usable: Bob, Di." in said and "copy: a copy of" in said and "notes.txt" in said


def test_one_recording_under_two_names_is_refused(walk):
    walk("known/Ann"), walk("known/Bob")
    with pytest.raises(GaitError, match="one recording under different names"):
        identifying.Case("known", ["new"], "").embed(PixelModel())


@pytest.mark.parametrize("gallery", ["above", "."])
def test_a_gallery_given_one_level_too_high_is_refused(walk, gallery):
    walk("top/Ann/1", 1), walk("top/Bob/1", 2), walk("above/known/Ann/1"), walk("above/known/Bob/1")
    with pytest.raises(GaitError, match="one level too high"):
        identifying.Case(gallery, ["new"], "")


def test_folders_of_several_people_are_noticed_by_their_clips(walk, capsys):
    for site in ("monday", "friday"):
        for who in range(3):
            walk(f"top/{site}/p{who}/1", who, take=2 * (site == "monday"))
    identifying.Case("top", ["new"], "").embed(PixelModel())
    assert "one level too high" in capsys.readouterr().out
    identifying.Case("top/monday", ["new"], "").embed(PixelModel())
    assert "one level too high" not in capsys.readouterr().out


def test_walks_are_cleaned_and_turned_one_way_even_without_travel():
    masks = cameras.true_masks(film(frames=30)[1])
    specked = masks.copy()
    specked[:, :3, :3] = 255
    centred = [np.pad(body.pixels, 9) for _, body in clips.read(masks, own=False)[0].seen]
    given = [masks, specked[..., ::-1], [mask[:, ::-1] for mask in centred]]
    passages = [clips.read(each, own=True)[0] for each in given]
    clips.turn_one_way(passages, passages[0].heading())
    assert np.corrcoef([PixelModel().embed_passages([p]) for p in passages]).min() > 0.99


RATES = pd.DataFrame(
    {"rate": [0.0, 0.4], "ci_low": [0.0, 0.0], "ci_high": [20.0, 20.0]},
    ["accepts strangers", "rejects or misnames enrolled people"],
)


@pytest.fixture
def identify(walk, notebook, monkeypatch):
    """Return a function that writes the results for some clips, as the released notebook does."""
    monkeypatch.setattr(identifying.Case, "_gei", lambda *_: np.zeros((8, 8)))
    walk("known/Ann/1", 1)
    walk("known/Ann/copy", 1)
    walk("known/Bob/1", 2)

    def write_results(new_clips, threshold=np.nan, rates=None):
        case = identifying.Case("known", new_clips, "")
        known, asked, _ = case.embed(PixelModel())
        matches = notebook.ranked(asked, known, 3).join(asked["clip"], on="asked")
        first = matches.groupby("asked")[["person", "cosine"]].transform("first")
        matches["answer"] = first["person"].mask(first["cosine"] < threshold, "unknown")
        case.write(Path("out"), matches, threshold, rates)
        return pd.read_csv("out/matches.csv")

    return write_results


def test_identify_names_nobody_without_a_threshold(identify):
    matches = identify(["new"])
    assert matches["answer"].tolist() == ["undecided"] * 2
    assert sorted(matches["person"]) == ["Ann", "Bob"]


def test_identify_writes_short_unique_paths(identify, walk, tmp_path):
    walk("other/x", 8)
    matches = identify(["new/x", "other/x"])
    assert set(map(Path, matches["clip"])) == {Path("new/x"), Path("other/x")}
    gallery = Path("out/gallery.csv").read_text("utf-8")
    assert f"a copy of {Path('known/Ann/1')}" in gallery
    assert tmp_path.name not in gallery


def test_identify_keeps_earlier_results_that_differ(identify):
    expected = identify(["new"])
    identify(["new"])
    assert not Path("out/earlier").exists()
    identify(["new"], 0.0, RATES)
    (archived,) = Path("out/earlier").glob("*/matches.csv")
    assert pd.read_csv(archived).equals(expected)


@pytest.mark.parametrize(("threshold", "is_contradicted"), [(0.0, False), (1.0, True)])
def test_rates_file_states_its_scope_and_a_contradiction(identify, threshold, is_contradicted):
    identify(["new"], threshold, RATES)
    rates = pd.read_csv("out/rates.csv")
    assert rates["holds_for"].str.contains("gallery").all()
    assert rates["warning"].notna().tolist() == [False, is_contradicted]


@pytest.mark.parametrize(("unknown_count", "is_contradicted"), [(10, False), (20, True)])
def test_rates_are_contradicted_beyond_their_interval(unknown_count, is_contradicted):
    answers = pd.Series(["unknown"] * unknown_count + ["Ann"] * (50 - unknown_count))
    rates = identifying.describe_rates(RATES, answers, is_validated=True)
    assert rates["warning"].astype(bool).tolist() == [False, is_contradicted]
