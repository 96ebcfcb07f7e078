"""Runs side by side, pooled folds, and the rivals of a network."""

import json
import os

import pandas as pd
import pytest
from conftest import ROOT
from scipy import stats

from gaitlib import GaitError, cli, files
from gaitlib.config.settings import Settings
from gaitlib.report import claims, comparison, results, tables, typeset
from gaitlib.report.study import Study, choose
from gaitlib.runs.run import Run
from gaitlib.scoring import scores

REFERENCE = ROOT / "results/reference"
SCORES = ["rank1", "subjects", "cmc"]


@pytest.fixture(scope="module")
def improved():
    return results.load([ROOT / "tests/data/first-improved-casia-c"])[0]


@pytest.fixture
def save(improved, tmp_path):
    """A copy of a stored run with other settings, whose tables of scores go through `change`."""

    def variant(name, change=lambda table: table, record=(), **settings):
        described = improved.record.model_dump(mode="json") | dict(record)
        described["settings"] |= settings
        files.write_json(tmp_path / name / "run.json", described)
        for table in results.TABLES:
            rows = getattr(improved, table)
            rows = change(rows) if table in SCORES else rows
            files.write_csv(tmp_path / name / f"{table}.csv", rows)
        return tmp_path / name

    return variant


def side_by_side(studies):
    return comparison.side_by_side(comparison.recipes(studies))


def sweep(folders):
    return comparison.sweep(comparison.recipes(results.load(folders)))


def halved(table):
    return table.assign(rank1=table.rank1.where(table.recipe == "baseline", table.rank1 / 2))


@pytest.mark.parametrize(
    "settings",
    [{"fusion_weights": {"hconl": 1.0}}, {"metric": "euclidean"}, {"a_later_setting": 1}, {}],
)
def test_runs_that_differ_stand_side_by_side(save, settings):
    first, second = save("a"), save("b", halved, **settings)
    studies = results.load([first, second, first, second])
    rows = side_by_side(studies)
    assert rows.Recipe.tolist() == ["improved", f"improved.other-{next(iter(settings), 'scores')}"]
    assert rows.Mean.tolist() == pytest.approx([100, 50])
    assert rows["Over the first"][1] == pytest.approx(-50)
    assert len({study.slug for study in studies}) == 2


def test_three_runs_get_three_names(save):
    runs = [save(str(weight), fusion_weights={"hconl": weight}) for weight in (1, 2, 3)]
    assert len({study.slug for study in results.load(runs)}) == 3


@pytest.fixture
def fold(save):
    def held_out(number, first, last, seeds=(0, 1, 2), size=8):
        def change(table):
            table = table[table.seed.isin(seeds)].assign(protocol="standard-validation")
            if "subject" in table:
                return table[table.subject.astype(int).between(first, last)]
            return table

        record = {"test_subjects": f"{first}-{last}", "test_count": last - first + 1}
        name = f"{number}-{first}-{last}"
        return save(name, change, record, validation_subjects=size, validation_fold=number)

    return held_out


def pooled(*folders):
    rows, variants = (
        side_by_side(results.load(folders)),
        sweep(folders).groupby("variant", sort=False),
    )
    assert variants.subjects.max().tolist() == rows.Subjects.tolist()
    return dict(zip(rows.Recipe, rows.Subjects, strict=True))


def test_fold_0_is_fold_1_and_counts_once(fold):
    folds = [fold(0, 43, 50), fold(1, 43, 50), fold(2, 35, 42)]
    assert pooled(*folds) == {"improved": 16}
    pd.testing.assert_frame_equal(sweep(folds), sweep(folds[1:]))


def test_folds_that_overlap_or_differ_are_not_pooled(fold):
    apart = {"improved, fold 1": 8, "improved, fold 2": 8}
    assert pooled(fold(1, 43, 50), fold(2, 39, 46)) == apart
    assert pooled(fold(1, 43, 50), fold(2, 35, 42, seeds=[0, 1])) == apart
    assert list(pooled(fold(1, 43, 50), fold(2, 41, 45, size=5)).values()) == [8, 5]


def test_seeds_from_two_runs_combine(save, improved):
    def only(*seeds):
        return lambda table: table[table.seed.isin(seeds) | (table.recipe == "baseline")]

    first, second = save("a", only(0)), save("b", only(1, 2))
    (merged,) = results.load([second, first, first])
    by = [*scores.SYSTEM, *scores.CONDITIONS]
    pd.testing.assert_frame_equal(
        *(s.summary.set_index(by).sort_index() for s in (merged, improved))
    )

    studies = results.load([first, save("c", only(1), {"data_fingerprint": "other"})])
    assert f"differs from {studies[0].name} in data_fingerprint" in studies[1].origin
    assert side_by_side(studies)["Over the first"].isna().all()


def test_a_short_schedule_has_its_controls(improved):
    assert improved.record.backbones["efficientnet"].fewest_steps < claims.FEW_STEPS
    found = set(comparison.controls(improved).Comparison)
    assert {"fusion - gei alone", "fusion - hconl alone"} < found


def test_a_network_is_compared_with_the_strongest_baseline_on_its_probes(improved):
    """`paper` met the same probes, so its baselines are those of `improved` on plain masks."""
    other, paper = results.load([REFERENCE / "improved-casia-b", REFERENCE / "paper-casia-c"])
    rows = side_by_side([other, paper, improved])
    assert rows["Over the first"].isna().tolist() == [True, True, True, False]
    assert rows["Over the first"].iloc[-1] == pytest.approx(rows.Mean.diff().iloc[-1], abs=0.06)
    cells = typeset.Table("", "", rows).cells().iloc[-1]
    assert cells[["Over the best classical", "Over the best classical CI"]].tolist() == [
        "1.5",
        "[-0.7, 3.7]",
    ]

    subjects = pd.concat([improved.subjects, paper.subjects[paper.subjects.recipe == "baseline"]])
    saved = {name: getattr(improved, name) for name in results.TABLES}
    study = Study(improved.record, improved.folders, **saved | {"subjects": subjects})
    effects = comparison.controls(study).set_index("Comparison").Points
    assert effects["fusion - whitened GEI"] == pytest.approx(1.5, abs=0.05)
    means = tables.by_condition(study, study.methods).set_index("Method").Mean
    assert means[["Whitened GEI", "Whitened GEI, cleaned"]].round(1).tolist() == [98.5, 96.6]


@pytest.fixture(scope="module")
def several():
    return results.load(
        [REFERENCE / name for name in ("paper-casia-c", "improved-casia-c", "improved-casia-b")]
    )


def test_any_two_systems_are_paired_as_a_t_test_pairs_them(several):
    rows, _ = comparison.paired(several, [["Paper/HConL+GEI", "improved-casia-c:raw"]])
    ours, theirs = (
        files.read_csv(REFERENCE / folder / "subjects.csv").query(
            f"probe_condition == 'fb' and {system}"
        )
        for folder, system in [
            ("paper-casia-c", "combination == 'gei+hconl'"),
            ("improved-casia-c", "backbone == 'raw'"),
        ]
    )
    expected = stats.ttest_rel(ours.rank1, theirs.rank1).confidence_interval()
    row = rows.set_index("Probe").loc["FB"]
    assert row.First == "EfficientNet gei+hconl, paper on casia-c"
    assert row.Points == pytest.approx(ours.rank1.mean() - theirs.rank1.mean())
    assert json.loads(row["95% CI"]) == pytest.approx(list(expected), abs=0.6)


def test_a_baseline_is_taken_from_the_other_systems_study(several):
    rows, _ = comparison.paired(several, [["gei+hconl", "whitened"]])
    assert set(rows.Second) == {"Whitened GEI"} and len(rows) == 4 + 1


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("gei+hcon", "raw", "(?s)No system is called 'gei.hcon'.*efficientnet/gei.hconl"),
        ("gei+sh", "raw", "fit 2 pairs(?s:.*)improved-casia-b/plain/gei.sh improved-casia-b/raw"),
        ("gei+hconl", "casia-b/gei+sh", "cannot be paired"),
        ("gei+hconl", "paper/gei+hconl", "the same system"),
    ],
)
def test_names_that_make_no_pair_are_refused(several, first, second, cause):
    with pytest.raises(GaitError, match=cause):
        comparison.paired(several, [[first, second]])


def test_the_command_lists_the_names_before_it_writes(tmp_path):
    run = str(REFERENCE / "paper-casia-c")
    with pytest.raises(SystemExit, match="paper-casia-c/ efficientnet/gei "):
        cli.main(["report", run, "--compare", "ours", "raw", "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_a_backbone_stands_for_the_runs_own_combinations():
    (study,) = results.load([REFERENCE / "paper-casia-c"])
    choose([study], {"raw": "", "efficientnet": "Ours", "hconl": ""})
    assert study.methods.method.tolist() == ["Raw GEI", "Ours", "EfficientNet hconl"]


def test_two_methods_cannot_share_a_name():
    with pytest.raises(GaitError, match="'Ours' would be the name of"):
        choose(results.load([REFERENCE / "improved-casia-c"]), {"plain": "Ours"})


def test_scores_load_as_tidy_tables():
    loaded = results.load_scores(str(REFERENCE / "paper-casia-c"), REFERENCE / "improved-casia-c")
    assert set(loaded.history.study) == {"paper on casia-c", "improved on casia-c"}
    saved = files.read_csv(REFERENCE / "paper-casia-c/summary.csv")
    pd.testing.assert_frame_equal(loaded.summary[list(saved)][: len(saved)], saved)


@pytest.mark.parametrize(
    ("text", "cause"), [("[]", "not written by gaitlib"), ('{"format": 1}', "damaged at dataset")]
)
def test_a_broken_record_is_named(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(GaitError, match=f"run.json.*{cause}"):
        results.load_scores(tmp_path)


@pytest.mark.parametrize("newer", ["settings.json", "run.json"])
def test_staleness_does_not_depend_on_file_dates(save, improved, newer):
    folder = save("a")
    settings = Settings(**improved.record.settings.model_dump())
    run = Run(settings, out=folder)
    files.write_json(
        folder / "run.json",
        files.read_json(folder / "run.json") | {"settings": run.settings.model_dump(mode="json")},
    )
    run.finish("evaluate", [folder / "rank1.csv"])
    files.write_json(
        folder / "settings.json", run.settings.changed(metric="euclidean").model_dump(mode="json")
    )
    os.utime(folder / newer, (4e9, 4e9))
    assert (
        len(results.load_checked([folder])) == 1
    )  # scored by hand, whatever an earlier command was given

    stage = run.record_path("evaluate")
    files.write_json(stage, files.read_json(stage) | {"code": {}})
    with pytest.raises(GaitError, match="stale.*metric changed"):
        results.load_checked([folder])


def test_an_export_has_no_path_and_the_same_scores(save, improved, tmp_path):
    earlier = {"dataset": "casia-b", "data": "/secret/b", "subjects": ["001-074"], "count": 74}
    run = save("a", data="/secret/c", fine_tune="/secret/run", trained_on=[earlier])
    cli.main(["export", str(run), str(tmp_path / "exported")])
    assert "secret" not in (tmp_path / "exported/run.json").read_text("utf-8")
    pd.testing.assert_frame_equal(
        results.load([tmp_path / "exported"])[0].summary, improved.summary
    )


def test_cosine_baselines_supersede_stored_euclidean_ones(save, improved):
    def use_euclidean(table):
        return table.assign(metric="euclidean", rank1=table.rank1 / 2)

    def use_euclidean_for_networks(table):
        return table.where(table.recipe == "baseline", use_euclidean(table))

    stored = save("stored", use_euclidean, metric="euclidean")
    current = save("current", use_euclidean_for_networks, metric="euclidean")
    assert "understates them" in results.load([stored])[0].origin
    (expected,) = results.load([current])
    (merged,) = results.load([stored, current])
    assert "understates them" not in merged.origin
    rows = side_by_side([merged])
    assert rows.equals(side_by_side([expected]))
    best_baseline = improved.overall.query("recipe == 'baseline'")["rank1"].max()
    assert rows["Over the best classical"].item() == pytest.approx(50 - best_baseline)
