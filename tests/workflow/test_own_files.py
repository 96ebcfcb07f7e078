"""No command deletes or overwrites a file that it did not make."""

import shutil

import pandas as pd
import pytest
from conftest import ROOT

from gaitlib import GaitError, cli, files
from gaitlib.report.page import Report
from gaitlib.runs import outputs
from gaitlib.runs.run import Run

SCORES = str(ROOT / "results/reference/demo")
OTHER_SCORES = str(ROOT / "results/reference/paper-casia-c")


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("command", [["run", "--profile", "smoke"], ["report", SCORES]])
def test_a_projects_own_notebooks_stay(command, marked, tmp_path, monkeypatch):
    cli.main(["init", str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    if marked:
        outputs.claim(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit, match=r"\.ipynb was not made by gaitlib"):
        cli.main([*command, "--out", "."])
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    "name", ["summary.csv", "report.html", "figures/x.pdf", "cache/gei/x", "settings.json"]
)
@pytest.mark.parametrize("command", [["run", "--profile", "smoke"], ["report", SCORES]])
def test_a_folder_with_files_under_our_names_is_refused(command, name, tmp_path):
    files.write_json(tmp_path / name, "mine")
    with pytest.raises(SystemExit, match="was not made by gaitlib"):
        cli.main([*command, "--out", str(tmp_path)])
    with pytest.raises(GaitError, match="was not made by gaitlib"):
        Run("smoke", out=tmp_path).begin("preprocess")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]


def test_score_and_identify_leave_the_users_tables(tmp_path):
    table = tmp_path / "identify/matches.csv"
    files.write_json(table, "mine")
    for command in (
        ["score", "features.npz", "--dataset", "casia-b", "--csv", table],
        ["identify", tmp_path, tmp_path, "--gallery", tmp_path, "--out", tmp_path],
    ):
        with pytest.raises(SystemExit, match="matches.csv was not made by gaitlib"):
            cli.main(list(map(str, command)))


def test_only_what_a_job_wrote_before_is_cleared_away(tmp_path):
    old, new, mine = (tmp_path / name for name in ("old.csv", "new.csv", "mine.csv"))
    for path in (old, new, mine):
        path.touch()
    outputs.remove_outdated(tmp_path, "report", [old, new])
    outputs.remove_outdated(tmp_path, "report", [new])
    assert set(tmp_path.glob("*.csv")) == {new, mine}


def test_data_may_grow_or_be_copied_but_not_be_swapped(tmp_path):
    def begin(data):
        run = Run("smoke", data=tmp_path / data, out=tmp_path / "out")
        run.begin("preprocess")
        run.finish("preprocess", [])

    files.write_json(tmp_path / "first/a.png", 1)
    files.write_json(tmp_path / "other/b.png", 1)
    begin("first")
    (tmp_path / "out/branches").mkdir()
    files.write_json(tmp_path / "first/c.png", 1)
    begin("first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    begin("copy")
    with pytest.raises(GaitError, match="holds results of other data"):
        begin("other")


def test_export_keeps_the_export_of_another_run(tmp_path):
    for _ in range(2):
        cli.main(["export", SCORES, str(tmp_path)])
    assert not (tmp_path / "earlier").exists()
    expected = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    cli.main(["export", OTHER_SCORES, str(tmp_path)])
    (archive,) = (tmp_path / "earlier").iterdir()
    assert {path.name: path.read_bytes() for path in archive.iterdir()} == expected
    assert not (tmp_path / "det.csv").exists()
    with pytest.raises(SystemExit, match="belongs to the results in"):
        cli.main(["export", SCORES, str(archive)])


def test_report_rejects_the_directory_of_another_run(tmp_path):
    outputs.claim(tmp_path)
    files.write_json(tmp_path / "settings.json", {})
    with pytest.raises(SystemExit, match="holds another run"):
        cli.main(["report", SCORES, "--out", str(tmp_path)])


def test_report_keeps_an_earlier_report_that_differs(tmp_path):
    def write_report(run):
        report = Report(Run("demo", out=tmp_path), [run], {})
        report.table("scores", "Scores", report.studies[0].overall, show=False)
        report.finish(pd.DataFrame(columns=["study", "verdict"]), pd.DataFrame())
        return (tmp_path / "report.html").read_bytes()

    expected = write_report(SCORES)
    write_report(SCORES)
    assert not (tmp_path / "earlier").exists()
    write_report(OTHER_SCORES)
    (archived,) = tmp_path.glob("earlier/*/report.html")
    assert archived.read_bytes() == expected
