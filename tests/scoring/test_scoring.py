from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from gaitlib import GaitError, cli
from gaitlib.config import pairings, profiles, protocols
from gaitlib.config.datasets import DATASETS
from gaitlib.config.keys import Key
from gaitlib.scoring import closeness, external, matching, scores, systems, uncertainty

CASIA_B = DATASETS["casia-b"]
SYSTEM = pd.DataFrame([dict.fromkeys(scores.SYSTEM, "x") | {"seed": 0}])


def keys_of(subjects, views=(0, 90, 180)):
    takes = [("nm", n) for n in range(1, 7)] + [("cl", 1)]
    return [
        Key(f"{subject:03}", *take, view) for subject, take, view in product(subjects, takes, views)
    ]


def naive_scores(features, table, condition, metric):
    """Rank-1, rank-5 and mAP of the CASIA-B protocol, in loops."""
    rows = []
    is_probe = (table.condition == condition) & ((table["take"] > 4) | (condition != "nm"))
    for probe_view in table[is_probe].view.unique():
        cells = []
        for gallery_view in set(table.view) - {probe_view}:
            gallery = table[
                (table.condition == "nm") & (table["take"] <= 4) & (table.view == gallery_view)
            ]
            results = []
            for index, probe in table[is_probe & (table.view == probe_view)].iterrows():
                distance = cdist(features[[index]], features[gallery.index], metric)[0]
                right = (gallery.subject == probe.subject).to_numpy()
                ordered = right[distance.argsort()]
                results.append(
                    [
                        ordered[0],
                        ordered[:5].any(),
                        average_precision_score(right, -distance) if right.any() else 0,
                    ]
                )
            cells.append(np.mean(results, axis=0))
        rows.append(np.mean(cells, axis=0))
    return 100 * np.mean(rows, axis=0)


@pytest.mark.parametrize(("seed", "metric"), list(product(range(4), ["cosine", "euclidean"])))
def test_scores_match_a_naive_reference_with_missing_sequences(seed, metric):
    rng = np.random.default_rng(seed)
    table = (
        pd.DataFrame(keys_of(range(5))).sample(frac=0.55, random_state=seed).reset_index(drop=True)
    )
    parts = {
        name: rng.normal(size=(len(table), 4)) + table.subject.astype(int).to_numpy()[:, None] / 2
        for name in "ab"
    }
    combinations = [["a"], ["a", "b"]] if seed % 2 else [["a", "b"]]  # products are then shared
    labels = pd.concat([SYSTEM.assign(combination="+".join(each)) for each in combinations])
    matches = matching.match(parts, combinations, table, CASIA_B.protocols["standard"], metric)
    summary = uncertainty.summarise(scores.tabulate(matches, labels).subjects)
    summary = summary[summary.combination == "a+b"].set_index("probe_condition")
    for condition in ("nm", "cl"):
        naive = naive_scores(np.hstack([parts["a"], parts["b"]]), table, condition, metric)
        assert summary.loc[condition, ["rank1", "rank5", "map"]].tolist() == pytest.approx(
            naive, abs=1e-4
        )


def test_ties_and_absent_subjects_are_misses():
    table = pd.DataFrame([Key("a"), Key("b"), Key("a", take=5), Key("c", take=5)])
    matches = matching.match({0: np.ones((4, 2))}, [[0]], table, CASIA_B.protocols["standard"])
    assert matches.rank.tolist() == [[2, matching.MISS]]


@pytest.mark.parametrize(
    ("metric", "rank1", "same_view"), [("cosine", 91.31, 99.36), ("euclidean", 90.91, 99.45)]
)
def test_gaitnets_features(real_data, tmp_path, metric, rank1, same_view):
    path = real_data / "gaitnet-casia-b-features.npz"
    cli.main(
        [
            "score",
            str(path),
            "--dataset",
            "casia-b",
            "--metric",
            metric,
            "--csv",
            str(tmp_path / "s.csv"),
        ]
    )
    assert pd.read_csv(tmp_path / "s.csv").rank1.round(2).tolist() == [rank1]
    features, table, _ = external.read_features(path, CASIA_B)
    cells = scores.tabulate(
        matching.match({0: features}, [[0]], table, CASIA_B.protocols["standard"], metric), SYSTEM
    ).rank1
    assert round(cells[cells.gallery_view == cells.probe_view].rank1.mean(), 2) == same_view


def save_features(path, keys, **changes):
    arrays = {name: np.array(column.tolist()) for name, column in pd.DataFrame(keys).items()}
    arrays["features"] = np.eye(200)[arrays["subject"].astype(int)]
    arrays |= {name: change(arrays[name]) for name, change in changes.items()}
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


def score(path, *overrides, dataset="casia-b"):
    return external.score(
        path, profiles.load("paper", overrides, data="x", dataset=dataset)
    ).summary


def test_score_takes_other_spellings_and_leaves_out_training_subjects(tmp_path):
    path = save_features(
        tmp_path / "f.npz",
        keys_of([1, 75, 76]),
        subject=lambda s: s.astype(int),
        condition=np.char.upper,
        view=lambda v: np.char.zfill(v.astype(str), 3),
        take=lambda t: t.astype(float),
    )
    summary = score(path)
    assert summary[["probe_condition", "rank1", "subjects"]].round(9).to_numpy().tolist() == [
        ["nm", 100, 2],
        ["cl", 100, 2],
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"view": lambda v: None}, "lacks view"),
        ({"take": lambda t: t[1:]}, "take has 41 values for 42"),
        ({"take": lambda t: t * 0}, "two rows"),
        ({"take": lambda t: t + 0.5}, "whole numbers"),
        ({"features": lambda f: f * np.nan}, "finite"),
        ({"features": lambda f: f * 0 + 3}, "collapsed"),
        ({"subject": lambda s: s.astype(object)}, "plain arrays"),
    ],
)
def test_score_refusals(tmp_path, change, cause):
    with pytest.raises(GaitError, match=cause):
        score(save_features(tmp_path / "f.npz", keys_of([75, 76]), **change))


def test_outdoor_gait_protocols():
    table = pd.DataFrame(
        [
            Key("070", c, t, 90, s)
            for c, t, s in product(["nm", "cl", "bg"], range(1, 5), range(1, 4))
        ]
    )
    sizes = {
        name: [(len(p.gallery), len(p.probes)) for p in pairings.pairings(protocol, table)]
        for name, protocol in DATASETS["outdoor-gait"].protocols.items()
    }
    assert sizes["standard"] == [(6, 6)] * 9
    assert sizes["all-takes"] == [(6, 6) if cell % 4 == 0 else (12, 12) for cell in range(9)]


def split(keys, *overrides, dataset="casia-b"):
    sides = protocols.split(keys, profiles.load("paper", overrides, data="x", dataset=dataset))
    return [protocols.as_ranges(protocols.subjects_of(side)) for side in sides]


def test_splits():
    keys = keys_of(range(1, 125), [90])
    assert split(keys) == ["001-074", "075-124"]
    assert split(keys, "validation_subjects=4") == ["001-070", "071-074"]
    assert split(keys, dataset="folders") == ["001-062", "063-124"]
    assert split(keys, "test_subjects=1-3,9") == ["004-008, 010-124", "001-003, 009"]
    (default,) = protocols.protocols_for(DATASETS["folders"], pd.DataFrame(keys)).values()
    assert (default.gallery, default.probes) == ({"nm": [1, 2, 3]}, {"nm": [4, 5, 6], "cl": [1]})


@pytest.mark.parametrize(
    ("subjects", "overrides", "cause"),
    [
        ([80, 81], [], "no training subjects"),
        ([1, 2], [], "no test subjects"),
        ([1, 2, 3], ["train_subjects=1-2", "test_subjects=2-3"], "overlap: 002"),
        ([1, 2, 80, 81], ["test_subjects=80,18"], "names 18"),
        ([1, 2, 80, 81], ["gallery.bg=[1]", "probes.nm=[1]"], "gallery.bg: the data has no such"),
    ],
)
def test_bad_splits(subjects, overrides, cause):
    with pytest.raises(GaitError, match=cause):
        split(keys_of(subjects), *overrides)


@pytest.mark.parametrize(
    ("subjects", "probes", "mean"), [(50, 22, 0.6), (16, 22, 0.6), (26, 2, 0.85), (26, 2, 0.98)]
)
def test_intervals_cover_the_known_answer(subjects, probes, mean):
    """Subjects differ a lot here, so an interval over probes would cover far too rarely."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        rank1 = 100 * rng.binomial(probes, rng.beta(4 * mean, 4 * (1 - mean), subjects)) / probes
        low, high = uncertainty.interval(rank1, np.ones(subjects), subjects * probes)
        covered.append(low <= 100 * mean <= high)
    print(f"coverage {np.mean(covered):.3f}")
    assert 0.925 <= np.mean(covered) <= (0.985 if mean < 0.95 else 1)  # cautious at the ceiling


def test_a_paired_difference_agrees_with_the_t_test():
    rng = np.random.default_rng(0)
    first = pd.DataFrame(
        {
            "subject": range(30),
            "rank1": rng.uniform(20, 90, 30),
            "weight": 1.0,
            "probes": 22,
            "seed": 0,
            "backbone": "a",
            "combination": "gei",
            "gallery_condition": "nm",
            "probe_condition": "nm",
        }
    )
    second = first.assign(rank1=first.rank1 - rng.normal(2, 5, 30))
    ours, reference = (
        uncertainty.difference(first, second),
        stats.ttest_rel(first.rank1, second.rank1),
    )
    assert ours.interval() == pytest.approx(tuple(reference.confidence_interval()), abs=0.1)
    assert ours.p_value == pytest.approx(reference.pvalue, rel=0.3)


def test_holm_by_hand():
    assert uncertainty.holm(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30))
def test_an_interval_holds_its_estimate(hits):
    low, high = uncertainty.interval(25.0 * np.array(hits), np.ones(len(hits)), 4 * len(hits))
    assert -1e-9 <= low <= 25 * np.mean(hits) <= high <= 100 + 1e-9 and high > low


def test_more_seeds_do_not_give_a_system_more_weight():
    def side(lead, seeds):
        return pd.DataFrame(
            {
                "backbone": backbone,
                "seed": seed,
                "subject": subject,
                "rank1": level + lead,
                "weight": 1.0,
                "probes": 22,
            }
            | dict.fromkeys(["combination", *scores.CONDITIONS], "x")
            for backbone, level, count in [("strong", 80, seeds), ("weak", 40, 1)]
            for seed, subject in product(range(count), range(30))
        )

    gap = uncertainty.difference(side(5, seeds=3), side(0, seeds=1))
    assert gap.effect == pytest.approx(5) and gap.error < 0.2


def test_score_leaves_out_the_users_own_training_subjects(tmp_path):
    path = save_features(tmp_path / "f.npz", keys_of(range(1, 8)))
    summary = score(path, "train_subjects=1-4", dataset="folders")
    assert set(summary.subjects) == {3}


@pytest.mark.parametrize("take", [1, 5])
def test_one_stray_view_does_not_become_the_headline(take):
    with pytest.raises(GaitError, match="stray"):
        split([*keys_of(range(60, 90), [90]), Key("080", "nm", take, 0)])


@pytest.mark.parametrize("hits", [0, 26, 52])
def test_an_interval_is_never_narrower_than_wilsons(hits):
    wilson = stats.binomtest(hits, 52).proportion_ci(method="wilson")
    ours = uncertainty.interval(np.full(26, hits / 0.52), np.ones(26), 52)
    assert ours == pytest.approx((100 * wilson.low, 100 * wilson.high), abs=1e-9)


def test_views_and_takes_may_be_names(tmp_path):
    names = product(["001", "002", "003"], ["Monday", "02", "friday"], ["side", "090"])
    path = save_features(tmp_path / "f.npz", [Key(s, "nm", take, view) for s, take, view in names])
    chosen = profiles.load(
        "paper", ["gallery.nm=monday,2", "probes.nm=Friday"], data="x", dataset="folders"
    )
    cells = external.score(path, chosen).scores.rank1
    assert set(zip(cells.gallery_view, cells.probe_view, strict=True)) == {
        *product(["side", "090"], repeat=2)
    }
    assert set(cells.probes) == {3} and cells.rank1.tolist() == pytest.approx([100] * 4)


def test_a_probe_is_never_matched_with_itself():
    with pytest.raises(GaitError, match="001 nm-1 at 90 is both gallery and probe"):
        split(keys_of(range(1, 5), [90, 180]), "gallery.nm=1", "probes.nm=*", "test_subjects=1-2")


def test_only_the_published_networks_are_matched_strip_by_strip():
    sizes = {name: systems.strip_size(profiles.load(name)) for name in profiles.BUILT_IN}
    published = dict.fromkeys(["gaitset", "gaitset-cpu", "gaitbase", "gaitbase-cpu"], 256)
    assert {name: size for name, size in sizes.items() if size} == published


@given(st.sets(st.integers(0, 60)), st.sampled_from([0, 2]))
def test_ranges_name_the_same_subjects_again(numbers, stride):
    numbers |= set(range(70, 110, stride or 1))
    everyone, chosen = [f"{n:03}" for n in range(120)], [f"{n:03}" for n in sorted(numbers)]
    assert protocols.select(everyone, protocols.as_ranges(chosen).split(", ")) == chosen


def test_vectors_that_barely_differ_are_not_rounded_to_float32(monkeypatch):
    monkeypatch.setattr(closeness, "MANY_PAIRS", 0)
    table = pd.DataFrame(keys_of(range(5)))
    features = 1 + 1e-4 * np.eye(8)[table.subject.astype(int)]
    assert (
        matching.match({0: features}, [[0]], table, CASIA_B.protocols["standard"]).rank == 1
    ).all()
