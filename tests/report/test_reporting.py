"""Notebook 05 from end to end, and the files that it writes."""

import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gaitlib import cli, files
from gaitlib.report import comparison, results, tables, typeset
from gaitlib.report.page import findings
from gaitlib.workflow import jobs
from gaitlib.workflow.execute import execute

REFERENCE = ROOT / "results/reference"
HOSTILE = r"=1+1 <script>&_% $x$ \input{y} #~^|[a](b) * 张伟 Łęcka"
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")


def quoted(page, name):
    """The header and the rows of the Markdown table under a mark in the manual."""
    section = (ROOT / page).read_text("utf-8").split(f"<!-- {name} -->\n")[1].split("\n\n")[0]
    header, _, *rows = (
        [cell.strip(" `") for cell in line.strip("|").split("|")] for line in section.splitlines()
    )
    return header, rows


@pytest.mark.parametrize("name", ["demo", "casia-c"])
def test_the_manual_shows_the_reference_scores(name):
    summary = results.load_scores(REFERENCE / name).summary
    header, rows = quoted("docs/results.md", name)
    assert len(rows) == 7
    for method, *cells in rows:
        saved = summary[summary.method == method].set_index("probe_condition")
        assert cells == [
            "{rank1:.1f} [{ci_low:.1f}, {ci_high:.1f}]".format(**saved.loc[c.lower()])
            for c in header[1:]
        ]


@pytest.mark.parametrize("data", ["casia-b", "casia-c"])
def test_the_readme_shows_the_recipes_scores(data):
    header, rows = quoted("README.md", data)
    folders = sorted(REFERENCE.glob(f"*-{data}"), reverse=True)
    studies = [study for study in results.load(folders) if not study.record.synthetic]
    table = typeset.Table("", "", comparison.side_by_side(comparison.recipes(studies)))
    saved = table.cells()[header].to_numpy().tolist()
    assert len(rows) >= 2 and all(row in saved for row in rows)
    assert {"Best branch", "Branch mean"} <= set(header)


def test_headlines_and_findings_set_the_best_branch_beside_a_fusion():
    (study,) = results.load([REFERENCE / "improved-casia-b"])
    rows = tables.by_condition(study, study.methods).set_index("Method")
    means = study.summary.groupby("combination")["rank1"].mean()
    assert rows.loc["Plain CNN gei+sh", "Best branch"] == "sh"
    assert rows.loc["Plain CNN gei+sh", "Branch mean"] == pytest.approx(means["sh"])
    assert pd.isna(rows.loc["Whitened GEI", "Best branch"])
    lines = findings(study, pd.DataFrame(columns=["study", "verdict"]))
    assert lines[1].startswith("Its best single branch, Plain CNN sh, has 84.9%.")


def test_the_manual_shows_the_ablations_scores():
    header, rows = quoted("docs/improved.md", "ablation")
    saved = pd.read_csv(ROOT / "docs/ablation.csv")
    saved["Without"] = saved["Recipe"].str.removeprefix("ablation.without-")
    cells = saved[header].round(1).astype(object).fillna("–").astype(str)
    assert sorted(rows) == sorted(cells.to_numpy().tolist())


def test_reports_need_neither_opencv_nor_keras():
    script = (
        "import importlib, pkgutil, sys, gaitlib.report as report\n"
        "for module in pkgutil.iter_modules(report.__path__, 'gaitlib.report.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*{'cv2', 'keras', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.fixture(scope="module")
def regenerated(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    runs = [str(REFERENCE / name) for name in ("improved-casia-b", "check-outdoor-gait")]
    cli.main(["report", *runs, "--out", str(out), "--compare", "improved/gei+sh", "whitened"])
    return out


def test_the_references_fill_every_table(regenerated):
    for number in range(2, 11):
        numbers = pd.read_csv(regenerated / f"tables/table{number:02}.csv").select_dtypes("number")
        assert len(numbers) and numbers.shape[1] >= 3 and numbers.notna().any(axis=1).all(), number
    figures = {path.name[:7] for path in regenerated.glob("figures/figure*.pdf")}
    assert figures == {"figure2", "figure3", "figure4"}
    page = (regenerated / "report.html").read_text("utf-8")
    assert page.count("src=") == page.count('src="data:') >= 7
    assert not re.search(r"\{&#39;|\b(True|False|None|nan)\b", re.sub('src=".*?"', "", page))


def test_the_tables_hold_the_saved_scores(regenerated):
    def table(name):
        return pd.read_csv(regenerated / f"tables/{name}.csv").set_index("Method")

    ours, saved = "Plain CNN gei+sh", REFERENCE / "improved-casia-b"
    cells = pd.read_csv(next(saved.glob("rank1.csv*"))).query("combination == 'gei+sh'")
    across = (
        cells.query("gallery_view != probe_view")
        .groupby(["probe_condition", "probe_view"])
        .rank1.mean()
    )
    assert table("table02").loc[ours, "54°"] == pytest.approx(across["nm", 54])
    assert table("table03").loc[ours, "0°"].tolist() == pytest.approx(
        across[:, 0][["bg", "cl"]].tolist()
    )
    assert table("table04").query("Gallery == '18°'").loc[ours, "90°"] == pytest.approx(
        cells.query(
            "probe_condition == 'nm' and gallery_view == 18 and probe_view == 90"
        ).rank1.mean()
    )
    assert table("table05").loc[ours, "CL"] == pytest.approx(across["cl"].mean())
    assert table("table05").loc["GaitSet (published)", ["NM", "BG", "CL"]].tolist() == [
        95,
        87.2,
        70.4,
    ]
    assert "model_zoo" in (regenerated / "tables/table05.md").read_text("utf-8")
    assert table("table06").loc[ours, "Mean"] == pytest.approx(across["nm"][[54, 90, 126]].mean())
    lead = pd.read_csv(regenerated / "tables/compare.csv").set_index("Probe")
    assert lead.Points["BG"] == pytest.approx(
        table("table05").BG[ours] - table("table05").BG["Whitened GEI"]
    )


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A report in an own style, of a run with own parts, named views and a Chinese name."""
    run = tmp_path_factory.mktemp("own")
    record = json.loads((REFERENCE / "improved-casia-b/run.json").read_text("utf-8"))
    views = {0: "door", 90: "hall-2", 180: "007"}
    trained = record["backbones"]["plain"] | {"departures": ["blur 0.5", "loss margin"]}
    record |= {"dataset": "ward", "views": list(views.values()), "backbones": {"tiny": trained}}
    record["account"] |= {"no_gallery": ["张伟"], "views": record["views"]}
    record["settings"] |= {
        "dataset": "ward",
        "backbones": ["tiny"],
        "combinations": ["gei+geni"],
        "weights": {},
        "loss": "margin",
        "view_gates": 0,
        "extra": {"blur": 0.5},
        "catalog": {
            "backbones": {"tiny": {"label": "Tiny & Co"}},
            "modalities": {"geni": {"label": "GEnI"}},
            "losses": {"margin": {"label": "wide margin"}},
            "datasets": {"ward": {"layouts": {}, "schedule": "casia-b", "roles": {"nm": ["nm"]}}},
        },
    }
    files.write_json(run / "run.json", record)
    names = {"casia-b": "ward", "plain": "tiny", "sh": "geni", "gei+sh": "gei+geni"}
    for path in (REFERENCE / "improved-casia-b").glob("*.csv*"):
        rows = files.read_csv(path).replace(names)
        for side in rows.columns.intersection(["gallery_view", "probe_view"]):
            rows = rows.assign(**{side: rows[side].map(views)}).dropna(subset=side)
        files.write_csv(run / path.name.removesuffix(".gz"), rows)
    out = tmp_path_factory.mktemp("own-report")
    style = {"width": 5, "font_size": 10, "bold_best": True, "intervals": False}
    style["methods"] = {"whitened": "Classical", "GEnI + gei": "", "tiny/geni": "Entropy alone"}
    execute(
        jobs.notebook("report"), out / "05.ipynb", {"runs": [str(run)], "out": str(out)} | style
    )
    return out


def test_own_parts_have_their_names(own):
    for path in own.glob("tables/*.md"):
        text = path.read_text("utf-8").replace("\\", "")
        assert "Tiny & Co" in text, path
        assert path.stem == "table10" or "blur 0.5, the wide margin loss" in text, path
    assert "Tiny & Co gei+GEnI, as scored in improved" in set(
        pd.read_csv(own / "tables/table10.csv").Method
    )
    assert list(pd.read_csv(own / "tables/table02.csv"))[3:] == [
        "007°",
        "door",
        "hall-2",
        "Mean",
        "Mean CI",
    ]


def test_the_style_is_set_once(own):
    for name in ("headlines-improved-ward", "table02"):
        methods = pd.read_csv(own / f"tables/{name}.csv").Method.tolist()
        assert methods == ["Classical", "Tiny & Co gei+GEnI", "Entropy alone"]
        latex = (own / f"tables/{name}.tex").read_text("utf-8")
        assert "textbf" in latex and " CI" not in latex and "intervals" not in latex
    assert {Image.open(path).width for path in own.glob("figures/*.png")} == {5 * 250}


def test_tables_that_do_not_apply_stay_out(own):
    written = {path.stem for path in own.glob("tables/*.tex")}
    assert not written & {
        "table03",
        "table06",
        "table07",
        "claims",
        "compare",
        "versus-paper-improved-ward",
    }
    assert "Table 7" not in (own / "report.html").read_text("utf-8")


def test_the_best_of_each_contest_is_bold():
    rows = pd.DataFrame(
        {
            "Probe": [*"aabb"],
            "NM": [90.04, 90.01, 1, 2],
            "EER": [3.0, 2, None, 5],
            "SD over seeds": 1.0,
        }
    )
    cells = typeset.Table("t", "", rows, bold_best=True).cells(bold="<%s>")
    assert cells.NM.tolist() == ["<90.0>", "<90.0>", "1.0", "<2.0>"]
    assert cells.EER.tolist() == ["3.0", "<2.0>", "–", "<5.0>"]
    assert set(cells["SD over seeds"]) == {"1.0"}


def hostile(folder):
    rows = pd.DataFrame({HOSTILE: [HOSTILE, "[x]", "*"], "n": [1.25, None, 1]})
    table = typeset.Table("t", HOSTILE, rows, [HOSTILE], bold_best=True)
    table.write(folder)
    typeset.write_document(folder / "all.tex", [table])
    return table


def test_users_text_stays_text(tmp_path):
    table = hostile(tmp_path)
    assert "<script>" not in table.to_html() and r"\<script>" in table.to_markdown()
    assert r"\input{y}" not in table.to_latex() and "张伟" in table.to_latex()
    lines = (tmp_path / "t.csv").read_text("utf-8").splitlines()
    assert lines[0].startswith("'=") and lines[1].startswith("'=")


@needs_latex
def test_the_latex_compiles(regenerated, own, tmp_path):
    hostile(tmp_path)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all"]
    for folder in (regenerated / "tables", own / "tables", tmp_path):
        log = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        assert log.returncode == 0, log.stdout[-1500:]


@given(st.lists(st.text("'=+-@a0, \"é", min_size=1), min_size=1))
def test_names_survive_a_csv(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    files.write_csv(path, pd.DataFrame({"subject": names, "take": 1}))
    assert files.read_csv(path).subject.tolist() == names


def test_own_condition_names_and_joint_only_training_fill_the_tables():
    (study,) = results.load([REFERENCE / "improved-casia-b"])
    study.record.settings = study.record.settings.model_copy(update={"dataset": "folders"})
    renamed = {"nm": "normal", "cl": "coat", "separate": "joint"}
    study.rank1, study.subjects = study.rank1.replace(renamed), study.subjects.replace(renamed)
    rows = tables.by_probe_view(study, study.methods, ["nm", "bg", "cl"])
    assert rows.groupby("Probe").size().to_dict() == {"NORMAL": 8, "BG": 8, "COAT": 8}
    assert rows.Method[0] == "Plain CNN gei+sh (joint)"
