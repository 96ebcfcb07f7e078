"""Exports and reports hold no name, image or path of custom data unless it is requested."""

import gzip
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

from gaitlib import GaitError, cli, files
from gaitlib.config.protocols import as_ranges
from gaitlib.report import comparison, results, tables
from gaitlib.report.page import Report
from gaitlib.runs.redaction import compute_pseudonym
from gaitlib.runs.run import Run

REFERENCE = ROOT / "results/reference/improved-casia-c"
FINGERPRINT = "0123456789abcdef"
PRIVATE = re.compile(f"secret|{FINGERPRINT}", re.IGNORECASE)
SOURCE = {"dataset": "folders", "data": "/secret/old", "subjects": ["Secret Sam"], "count": 1}


def write_custom_scores(directory, recipe="improved", **settings):
    """Write a reference run's scores as custom data, with "secret" in every name and path."""
    shutil.copytree(REFERENCE, directory)
    record = files.read_json(directory / "run.json")
    account = record["account"]
    for side in ("trained", "tested"):
        account[side] = [f"Secret{name}" for name in account[side]]
    account["no_gallery"] = account["tested"][:1]
    account["neither"] = {"no usable sequence": ["Secret Sue"]}
    record |= {"dataset": "folders", "recipe": recipe, "data_fingerprint": FINGERPRINT}
    record["train_subjects"] = as_ranges(account["trained"])
    record["test_subjects"] = as_ranges(account["tested"])
    record["trained_on"]["gei"] |= {"sequences": 1, "without": account["trained"][:1]}
    record["backbones"]["plain"]["departures"].append("depth /secret/depth")
    for protocol in record["protocols"].values():
        protocol["gallery"]["fn"].append("secret030-walk")
        protocol["listed"] = [["Secret030", "fn", 1, 90, 1]]
    record["settings"] |= {
        "dataset": "folders",
        "recipe": recipe,
        "data": "/home/me/secret-lab",
        "pattern": "secret/{subject}/{take}",
        "test_subjects": account["tested"],
        "partition": "/home/me/secret.json",
        "partition_lists": {"file": "/home/me/secret.json", "test": account["tested"]},
        "fine_tune": "/home/me/secret-run",
        "trained_on": [SOURCE],
        "extra": {"depth": "/secret/depth"},
        "catalog": {
            "datasets": {
                "lab": {"layouts": {"masks": ["secret/{subject}"]}, "test_subjects": ["Secret1"]}
            }
        },
    }
    record["settings"] |= settings
    files.write_json(directory / "run.json", record)
    for path in directory.glob("*.csv"):
        table = files.read_csv(path).replace({"casia-c": "folders", "improved": recipe})
        if "subject" in table:
            table["subject"] = "Secret" + table["subject"]
        files.write_csv(path, table)
    np.savez(directory / "failures.npz", labels=["Secret030"])
    return directory


def export(run, directory, *options):
    cli.main(["export", str(run), str(directory), *options])
    return directory


def find_private_files(directory):
    """Return the files below `directory` whose name or content is private."""
    private_files = []
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if PRIVATE.search(path.name + content.decode(errors="replace")):
            private_files.append(path.name)
    return private_files


@pytest.fixture
def run(tmp_path):
    return write_custom_scores(tmp_path / "run")


@pytest.mark.parametrize("recipe", ["improved", "improved.test_subjects-secret030-1a2b3c"])
def test_export_holds_no_name_or_path(tmp_path, recipe):
    run = write_custom_scores(tmp_path / "run", recipe)
    exported = export(run, tmp_path / "export")
    assert find_private_files(exported) == []
    expected, actual = (results.load_scores(path).summary for path in (run, exported))
    assert actual["rank1"].tolist() == pytest.approx(expected["rank1"].tolist())
    assert actual["probe_condition"].tolist() == expected["probe_condition"].tolist()
    assert len(results.load([run, exported])) == 1


def test_export_does_not_reveal_the_order_of_names(run, tmp_path):
    exported = export(run, tmp_path / "export")
    rows = files.read_csv(exported / "subjects.csv")
    groups = rows.groupby(results.TABLES["subjects"][:-1])["subject"]
    assert groups.is_monotonic_increasing.all()
    tested = files.read_json(exported / "run.json")["account"]["tested"]
    assert tested == sorted(rows["subject"].unique())


def test_pseudonyms_depend_on_the_frames(run, tmp_path):
    first = files.read_csv(export(run, tmp_path / "first") / "subjects.csv")
    record = files.read_json(run / "run.json")
    files.write_json(run / "run.json", record | {"data_fingerprint": "f" * 16})
    second = files.read_csv(export(run, tmp_path / "second") / "subjects.csv")
    assert set(first["subject"]).isdisjoint(second["subject"])


def test_exports_pair_with_each_other_and_with_runs(run, tmp_path):
    other_run = write_custom_scores(tmp_path / "other", "second")
    exported = export(run, tmp_path / "a")
    other_exported = export(other_run, tmp_path / "b")
    exported_twice = export(exported, tmp_path / "c")
    differences = []
    for directories in [
        (run, other_run),
        (exported, other_exported),
        (exported_twice, other_run),
        (run, other_exported),
    ]:
        studies = results.load(directories, with_names=False)
        rows, notes = comparison.paired(studies, [["improved/gei+sh", "second/raw"]])
        differences.append(rows["Points"].tolist())
        assert not PRIVATE.search(" ".join(notes))
        assert "also differ" not in " ".join(notes)
    assert np.allclose(differences, differences[0])
    assert differences[0][-1] > 0


def test_export_has_the_intervals_of_its_run(run, tmp_path):
    subjects = files.read_csv(run / "subjects.csv")
    pseudonyms = [compute_pseudonym(name, FINGERPRINT) for name in subjects["subject"]]
    files.write_csv(run / "subjects.csv", subjects.assign(pseudonym=pseudonyms))
    (expected,) = results.load([run])
    (actual,) = results.load([export(run, tmp_path / "export")])
    pd.testing.assert_frame_equal(actual.summary, expected.summary)
    pd.testing.assert_frame_equal(actual.overall, expected.overall)
    pd.testing.assert_frame_equal(comparison.controls(actual), comparison.controls(expected))


def test_export_with_names_keeps_names_but_no_directory(run, tmp_path):
    exported = export(run, tmp_path / "export", "--with-names")
    assert "Secret030" in set(files.read_csv(exported / "subjects.csv")["subject"])
    assert "/home/me" not in (exported / "run.json").read_text("utf-8")
    with pytest.raises(SystemExit, match="holds an export with the subject names"):
        export(run, exported)


def test_benchmark_export_keeps_its_subjects_but_not_a_custom_sources(tmp_path):
    run = shutil.copytree(REFERENCE, tmp_path / "run")
    record = files.read_json(run / "run.json")
    record["settings"] |= {"model": "/home/me/secret-run", "trained_on": [SOURCE]}
    files.write_json(run / "run.json", record)
    exported = export(run, tmp_path / "export")
    assert find_private_files(exported) == []
    assert (exported / "subjects.csv").read_bytes() == (run / "subjects.csv").read_bytes()
    assert "trained on 1 subjects of folders" in results.load([exported])[0].origin


def test_export_of_other_frames_says_why_it_does_not_pair(run, tmp_path):
    exported = export(write_custom_scores(tmp_path / "other", "second"), tmp_path / "export")
    record = files.read_json(run / "run.json")
    files.write_json(run / "run.json", record | {"data_fingerprint": "f" * 16})
    with pytest.raises(GaitError, match="same stored frames"):
        comparison.paired(results.load([run, exported]), [["improved/gei+sh", "second/raw"]])


@pytest.mark.parametrize("overrides", [[], ["with_names=true"]])
def test_report_shows_names_and_images_only_on_request(run, tmp_path, overrides):
    report = Report(Run("demo", out=tmp_path / "report", overrides=overrides), [str(run)], {})
    (study,) = report.studies
    report.table_of(study, "table01", "Settings", tables.protocols(study), show=False)
    report.finish(pd.DataFrame(columns=["study", "verdict"]), pd.DataFrame())
    private_files = find_private_files(tmp_path / "report")
    assert ("report.html" in private_files) == bool(overrides)
    assert bool(private_files) == bool(overrides)
    assert bool(study.arrays("failures.npz")) == bool(overrides)
