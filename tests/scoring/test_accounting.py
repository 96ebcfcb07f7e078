"""Splits, and the account of who made a score."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gaitlib import GaitError, cli, files
from gaitlib.config import profiles, protocols
from gaitlib.config.keys import Key
from gaitlib.config.records import TrainedBranch
from gaitlib.runs import provenance
from gaitlib.scoring import accounting, matching, scores, uncertainty

SYSTEM = pd.DataFrame([dict.fromkeys(scores.SYSTEM, "x") | {"seed": 0}])
PEOPLE = [f"P{number:02}" for number in range(1, 13)]
OWN_PROTOCOL = ["gallery.nm=[1,2]", "probes.nm=[3]"]


def walks(subjects, views=(90,)):
    takes = [("nm", 1), ("nm", 2), ("nm", 3), ("nm", 5), ("cl", 1)]
    return [Key(subject, *take, view) for subject, take, view in product(subjects, takes, views)]


def chosen(*overrides, dataset="folders"):
    return profiles.load("paper", overrides, data="x", dataset=dataset)


@pytest.fixture
def score(tmp_path, capsys):
    """`gaitlib score` on a file, or on random features of keys. Gives its table and its words."""

    def command(source, *overrides, dataset="folders", options=()):
        if isinstance(source, list):
            arrays = {name: np.array(own.tolist()) for name, own in pd.DataFrame(source).items()}
            features = np.random.default_rng(0).normal(size=(len(source), 4))
            np.savez(source := tmp_path / "f.npz", features=features, **arrays)
        words = [source, "--dataset", dataset, "--csv", tmp_path / "s.csv", *options]
        (tmp_path / "s.csv").unlink(missing_ok=True)
        cli.main(["score", *map(str, words), *(f"--set={each}" for each in overrides)])
        return pd.read_csv(tmp_path / "s.csv"), capsys.readouterr().out

    return command


@pytest.mark.parametrize("text", ["P01-P08", "1-8", "p1 – p8", "P01-08", "P1-P7,8", "001-007,p8"])
def test_a_range_of_names_leaves_out_the_training_subjects(score, text):
    table, words = score(walks(PEOPLE), f"train_subjects={text}")
    assert set(table.subjects) == {4} and "Tested: 4 subjects (P09, P10, P11, P12)" in words
    split = protocols.split(walks(PEOPLE), chosen(f"train_subjects={text}"))
    assert protocols.subjects_of(split.train) == PEOPLE[:8]


@pytest.mark.parametrize(
    ("subjects", "name", "meant"),
    [
        (["sub-01", "sub-02", "sub-10"], "sub-01-sub-02", ["sub-01", "sub-02"]),
        (["1a", "2a", "2b"], "1a-2a", ["1a", "2a"]),
        (["g1_01", "g1_02", "g2_01"], "g1_01-g1_09", ["g1_01", "g1_02"]),
        (["1", "2", "1-2"], "1-2", ["1-2"]),
        (["001", "guest2"], "1-2", ["001"]),
        (["F01", "M01"], "1-2", []),
        (["F01", "M01"], "F01-M01", []),
        (["Zoe\u0301", "Zoe"], "ZO\u00c9", ["Zoe\u0301"]),
    ],
)
def test_what_a_name_means(subjects, name, meant):
    assert protocols.select(subjects, [name]) == meant


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train_subjects=Q01-Q08"], "names Q01-Q08"),
        (["train_subjects=Q1", "test_subjects=9-12"], "names Q1"),
        (["test_subjects=P11,P12,P21"], "names P21"),
        (["train_subjects=1-8", "test_subjects=P08-P12"], "overlap: P08"),
        (["train_subjects=1-11"], "only one test subject"),
        ([*OWN_PROTOCOL, "probes.lc=[1]"], "probes.lc: .* only cl, nm"),
        ([*OWN_PROTOCOL, "probes.cll=[1]"], "Did you mean cl"),
        ([*OWN_PROTOCOL, "gallery.nmm=[1]"], "gallery.nmm: .* Did you mean nm"),
        ([*OWN_PROTOCOL, "probes.cl=[6]"], "nobody has take 6"),
        ([*OWN_PROTOCOL, "gallery.nm=[1,22]"], "nobody has take 22"),
        ([*OWN_PROTOCOL, "probes.bg=[1]", "train_subjects=1-8"], "no test subject has"),
    ],
)
def test_score_and_run_refuse_alike(score, overrides, cause):
    keys = walks(PEOPLE) + ([Key("P01", "bg")] if "probes.bg=[1]" in overrides else [])
    with pytest.raises(SystemExit, match=cause):
        score(keys, *overrides)
    with pytest.raises(GaitError, match=cause):
        protocols.split(keys, chosen(*overrides))


def test_a_file_of_test_subjects_needs_no_training_subjects(score):
    table, _ = score(walks(PEOPLE[8:]), "train_subjects=1-8", "test_subjects=9-12")
    assert set(table.subjects) == {4}


def test_a_gallery_of_one_person_is_refused(score):
    with pytest.raises(SystemExit, match="needs two or more test subjects"):
        score([key for key in walks(PEOPLE) if key.take > 2 or key.subject == "P01"])


def test_a_fold_past_the_training_subjects_is_refused():
    with pytest.raises(GaitError, match="requires at least 16 training subjects, got 6"):
        protocols.split(walks(PEOPLE), chosen("validation_subjects=8", "validation_fold=2"))


def test_spellings_in_a_features_file_are_one_person(score):
    other = {"7": "007", "P01": "p01", "Zo\u00e9": "Zoe\u0301"}
    keys = [k._replace(subject=other[k.subject]) if k.take > 2 else k for k in walks(other)]
    table, _ = score(keys)
    assert set(table.subjects) == {3} and set(table.no_gallery) == {0}
    assert score([k._replace(subject=k.subject.encode()) for k in keys])[0].equals(table)
    with pytest.raises(SystemExit, match="007 and 7 are one person"):
        score(walks(["7", "007", "8"]))


def test_the_metric_setting_counts(score, real_data, tmp_path):
    path = real_data / "gaitnet-casia-b-features.npz"
    (tmp_path / "mine.toml").write_text('metric = "euclidean"')
    for options, rank1 in [
        (["--set", "metric=euclidean"], 90.91),
        (["--profile", tmp_path / "mine.toml"], 90.91),
        (["--profile", tmp_path / "mine.toml", "--metric", "cosine"], 91.31),
    ]:
        assert score(path, dataset="casia-b", options=options)[0].rank1.round(2).item() == rank1


def test_people_without_a_gallery_are_counted_and_named(score):
    keys = [k for k in walks(PEOPLE) if k.subject > "P02" or (k.condition, k.take > 2) != ("nm", 0)]
    table, words = score(keys)
    assert table.no_gallery.tolist() == [2, 2]
    assert "No gallery, so their probes are misses: 2 subjects (P01, P02)" in words


def test_subjects_outside_the_published_split_are_named(score):
    keys = walks(["001", "002", "075", "076", "125", "126"])
    remark = "(on neither side of the split): 2 subjects (125-126)"
    words = score(keys, dataset="casia-b")[1]
    assert remark in words and "No probes of BG" in words
    casia = chosen(dataset="casia-b")
    assert remark in accounting.account(keys, protocols.split(keys, casia), casia).summary()


def test_each_branch_has_its_own_count():
    train = walks(PEOPLE[:5])
    assert provenance._trained_on(train, [set(train), set(walks(PEOPLE[3:]))]).model_dump() == {
        "subjects": 2,
        "sequences": 10,
        "without": PEOPLE[:3],
    }


@pytest.mark.parametrize(
    ("max_steps", "steps", "epochs_run", "capped"),
    [(0, 72, 24, False), (1000, 72, 24, False), (71, 69, 23, True), (2, 2, 1, True)],
)
def test_only_a_cap_that_was_reached_counts(max_steps, steps, epochs_run, capped, tmp_path):
    branch = TrainedBranch.model_construct(
        folder="branch", steps=steps, recipe={"max_steps": max_steps, "epochs": 24}
    )
    files.write_json(tmp_path / branch.folder / "branch.json", {"history": [{}] * epochs_run})
    assert branch.is_capped(tmp_path) == capped


def matched(keys, protocol, features, lost=()):
    rows = np.array([features[key] for key in keys])
    return matching.match({0: rows}, [[0]], pd.DataFrame(keys), protocol, lost=lost)


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1))
def test_a_missing_video_never_makes_a_miss(seed):
    rng, keys = np.random.default_rng(seed), walks(PEOPLE[:6], (0, 90))
    features = {key: rng.normal(size=3) + int(key.subject[1:]) % 3 for key in keys}
    lost = [key for key in keys if key.subject < "P05" and rng.random() < 0.5]
    kept = [key for key in keys if key not in lost]
    protocol = chosen(*OWN_PROTOCOL).entry().protocols["custom"]

    def ranks(keys, lost):
        found = matched(keys, protocol, features, lost)
        trials = zip(found.trials.probe, found.trials.gallery_view, found.rank[0], strict=True)
        return {(keys[probe], view): rank for probe, view, rank in trials}

    whole, without = ranks(keys, []), ranks(kept, lost)
    assert all(rank <= whole[trial] for trial, rank in without.items())
    assert {trial for trial in whole if trial[0].subject >= "P05"} <= without.keys()


def test_a_take_that_nobody_filmed_leaves_the_rest_of_the_gallery():
    keys, protocol = walks(PEOPLE[:3]), chosen(*OWN_PROTOCOL).entry().protocols["custom"]
    lost = [key for key in keys if key.take == 1 or key == Key("P01", "nm", 2)]
    features = {key: np.eye(4)[int(key.subject[1:])] for key in keys}
    found = matched([key for key in keys if key not in lost], protocol, features, lost)
    assert found.trials.subject.tolist() == ["P02", "P03"] and (found.rank == 1).all()


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32 - 1),
    views=st.sampled_from([(90,), (0, 90, 180)]),
    sides=st.sampled_from(
        [[], ["train_subjects=1-3", "test_subjects=5-11"], ["validation_subjects=3"]]
    ),
    protocol=st.sampled_from([[], OWN_PROTOCOL]),
    unfilmed=st.sampled_from([0, 0.2]),
)
def test_everyone_is_accounted_for_and_the_counts_made_the_score(
    seed, views, sides, protocol, unfilmed
):
    rng, given_settings = np.random.default_rng(seed), chosen(*sides, *protocol)
    share = dict(zip(PEOPLE, rng.choice([0, 0.2, 0.6, 1, 1], len(PEOPLE)), strict=True))
    usable = [key for key in walks(PEOPLE, views) if rng.random() < share[key.subject]]
    features = {key: rng.normal(size=3) for key in usable}
    try:
        split = protocols.split(usable, given_settings)
        lost = [key for key in split.test if rng.random() < unfilmed]
        scored = [key for key in split.test if key not in lost]
        (used,) = protocols.protocols_for(given_settings.entry(), pd.DataFrame(split.test)).values()
        matches = matched(scored, used, features, lost)
    except GaitError:
        assume(False)
    account = accounting.account(usable, split, given_settings, PEOPLE, lost)
    rows = scores.tabulate(matches, SYSTEM).subjects
    summary = uncertainty.summarise(rows).set_index("probe_condition")

    others = [name for names in account.neither.values() for name in names]
    assert sorted(account.trained + account.tested + others) == PEOPLE
    assert all(name in account.summary() for name in PEOPLE)
    assert set(account.trained) == {key.subject for key in split.train}
    assert set(account.tested) == set(rows.subject)
    assert set(account.neither.get("no usable sequence", [])) == set(PEOPLE) - {
        key.subject for key in usable
    }
    trials = matches.trials.assign(absent=matches.rank[0] == matching.MISS)
    if (across := trials.gallery_view != trials.probe_view).any():
        trials = trials[across]
    assert {*account.no_gallery, *account.partial_gallery} == set(trials.subject[trials.absent])
    never = trials.groupby(["probe_condition", "subject"]).absent.all()
    assert set(account.no_gallery) == {subject for _, subject in never[never].index}
    for condition, own in trials.groupby("probe_condition"):
        counts = [own.subject.nunique(), own.probe.nunique(), never[condition].sum()]
        assert summary.loc[condition, ["subjects", "probes", "no_gallery"]].tolist() == counts
