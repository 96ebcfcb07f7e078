"""The notebooks as users run them: through `gaitlib run`, and by hand with papermill."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, gaitlib_run
from filelock import FileLock

import gaitlib
from gaitlib import GaitError, cli, files
from gaitlib.config import protocols
from gaitlib.config.catalog import PAPER_COMBINATIONS
from gaitlib.report import results
from gaitlib.runs import embeddings, method, outputs, planning, workers
from gaitlib.runs.evaluation import Evaluation
from gaitlib.runs.job import Job
from gaitlib.runs.run import NOTEBOOKS, Run
from gaitlib.scoring import scores, systems
from gaitlib.workflow import jobs
from gaitlib.workflow.execute import execute


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """So that a run and a notebook by hand round alike."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in workers.THREAD_VARIABLES:
            patch.setenv(variable, "1")
        patch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
        patch.setattr(method, "of_notebook", cache(method.of_notebook))
        yield


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "it's {a} café $HOME"
    finished = gaitlib_run("--profile", "smoke", "--out", folder)
    assert finished.returncode == 0, finished.stderr
    assert "Training on" in finished.stdout and " left" in finished.stderr
    return folder


@pytest.fixture
def copy(out, tmp_path):
    """The finished run, moved."""
    return shutil.copytree(out, tmp_path / "moved")


def stale(out, *overrides):
    run = Run("smoke", out=out, overrides=overrides)
    return [key.removeprefix("stages/") for key in jobs.stale(jobs.plan(run))]


def trained(out):
    """The folder and the first embeddings of each branch, by its name."""
    (job,) = Run("smoke", out=out).finished_training()
    folders = {branch.name: out / "branches" / branch.folder for branch in job.branches}
    return folders, {b.name: folders[b.name] / b.embeddings[0] for b in job.branches}


def papermill(notebook, folder, **parameters):
    command = [sys.executable, "-m", "papermill", notebook, folder / "executed.ipynb"]
    command += ["--log-output", "--no-request-save-on-cell-execute"]
    command += [word for name, value in parameters.items() for word in ("-p", name, str(value))]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_files_that_users_rely_on(out):
    conditions = ["gallery_condition", "probe_condition"]
    system = ["dataset", "protocol", "recipe", "backbone", "combination", "training"]
    system += ["test_frames", "flow_source", "metric"]
    key = ["subject", "condition", "take", "view", "scene"]
    promised = {
        "sequences": [*key, "path", "frames", "has_video", "status", "reason"],
        "rank1": [*system, "seed", *conditions, "gallery_view", "probe_view", "rank1", "probes"],
        "summary": [*system, *conditions, "rank1", "ci_low", "ci_high"],
        "claims": ["claim", "verdict", "effect", "ci_low", "ci_high"],
    }
    for name, columns in promised.items():
        assert set(columns) <= set(pd.read_csv(out / f"{name}.csv"))
    summary = files.read_csv(out / "summary.csv")
    assert set(summary.dataset) == {"synthetic-casia-b"}
    assert set(summary[summary.training == "joint"].combination) == set(PAPER_COMBINATIONS)
    assert summary[summary.training == "separate"].combination.nunique() == 6 + 15 + 1
    assert set(summary[summary.recipe == "baseline"].backbone) == {
        name + masks for name in ("raw", "pca", "whitened") for masks in ("", "-cleaned")
    }
    assert summary.probes.nunique() == 1
    assert set(files.read_csv(out / "sequences.csv").status) == {"ok"}
    assert len(list(out.glob("branches/*"))) == 6 + 4
    assert len(list(out.glob("notebooks/*.ipynb"))) == 6
    assert "not real data" in (out / "report.html").read_text("utf-8")


def test_the_summary_is_the_mean_of_the_cells_across_views(out):
    cells, by = files.read_csv(out / "rank1.csv"), [*scores.SYSTEM, *scores.CONDITIONS]
    means = cells[cells.gallery_view != cells.probe_view].groupby(by).rank1.mean()
    assert np.allclose(means, files.read_csv(out / "summary.csv").set_index(by).rank1[means.index])


def test_a_second_run_does_nothing(out, capsys):
    cli.main(["run", "--profile=smoke", f"--out={out}"])
    assert "Nothing to do" in capsys.readouterr().out


def test_a_run_with_nothing_to_do_leaves_the_scores_valid(copy):
    cli.main(["run", "--profile=smoke", f"--out={copy}", "--until=modalities", "--set=epochs=9"])
    assert files.read_json(copy / "settings.json")["epochs"] == {}


def test_a_change_reruns_only_what_depends_on_it(copy):
    assert stale(copy) == []
    assert stale(copy, "metric=euclidean") == ["evaluate", "cost", "report"]
    assert stale(copy, "seeds=0,1") == ["train-mobilenet-seed1", "evaluate", "cost", "report"]
    assert stale(copy, "walkers.seed=1")[0] == "preprocess"
    assert stale(copy, "combinations=gei+sh")[0] == "modalities"  # it decides whether flow is made
    assert stale(copy, "head_box=[0, 0.2, 0.3, 0.7]")[0] == "modalities"


def test_a_branch_depends_on_its_own_crop_and_on_no_test_subject(out):
    def planned(*overrides):
        job = Job(Run("smoke", out=out), "", None)
        settings = Run("smoke", out=out, overrides=overrides).settings
        split = protocols.split(job.images.keys("gei"), settings)
        return planning.plan(settings, "mobilenet", 0, job.images, split, job.run.branches)

    before = planned()
    cropped = zip(before, planned("head_box=[0, 0.2, 0.3, 0.7]"), strict=True)
    changed = [old.name for old, new in cropped if old.folder != new.folder]
    assert changed == ["head", "hconl", "head+leg", "gei+hconl"]
    for old, new in zip(before, planned("train_subjects=1-3", "test_subjects=4-5"), strict=True):
        assert old.folder == new.folder and old.results != new.results
        assert protocols.subjects_of(new.train) == ["001", "002", "003"]


def test_an_edit_reruns_only_the_notebooks_that_use_the_file(tmp_path, monkeypatch):
    before = jobs.plan(Run("smoke", out=tmp_path))
    monkeypatch.setattr(method, "of_notebook", method.of_notebook.__wrapped__)
    monkeypatch.setattr(method, "PACKAGE", shutil.copytree(ROOT / "gaitlib", tmp_path / "gaitlib"))
    for edited in ("report/claims.toml", "networks/session.py"):
        with (method.PACKAGE / edited).open("a") as file:
            file.write("\nedited = 1")
    after = jobs.plan(Run("smoke", out=tmp_path))
    changed = [job.stage for key, job in after.items() if job.code != before[key].code]
    assert changed == ["train", "report"]


def test_only_the_notebooks_with_networks_import_keras(tmp_path):
    planned = jobs.plan(Run("smoke", out=tmp_path)).values()
    with_keras = [job.stage for job in planned if "gaitlib.networks.backend" in job.code]
    assert with_keras == ["train", "cost"]


def test_a_replaced_weights_file_reruns_training(tmp_path):
    (tmp_path / "w.h5").touch()
    run, codes = Run("smoke", out=tmp_path / "out", overrides=[f"weights={tmp_path}/w.h5"]), []
    for contents in ("old", "newer"):
        (tmp_path / "w.h5").write_text(contents)
        codes.append({job.name: job.code for job in jobs.plan(run).values()})
    assert [job for job in codes[0] if codes[0][job] != codes[1][job]] == list(run.training_jobs)


def score_raw_gei(train, subjects, test):
    return {"raw": test}


def test_a_sequence_without_flow_is_left_out_of_every_system(copy, monkeypatch):
    before = files.read_csv(copy / "subjects.csv")
    flow = trained(copy)[1]["of"]
    keys, features = embeddings.load(flow)
    index = next(i for i, key in enumerate(keys) if key.condition == "bg")
    columns = dict(np.load(flow))
    np.savez(flow, **{name: np.delete(columns[name], index, axis=0)[::-1] for name in columns})
    monkeypatch.setattr(outputs, "damage", lambda *_: "")  # the edit is intended
    evaluation = Evaluation(Run("smoke", out=copy))
    evaluation.score(score_raw_gei)
    evaluation.run.release("evaluate")
    rows = evaluation.tables["subjects"].merge(before, on=results.TABLES["subjects"])
    assert {"gei", "gei+of", "head+leg"} <= set(rows["combination"])
    assert "baseline" in set(rows["recipe"])
    is_affected = (rows["subject"] == keys[index].subject) & (rows["probe_condition"] == "bg")
    assert (rows["probes_y"] - rows["probes_x"]).tolist() == is_affected.astype(int).tolist()
    parts = embeddings.load_parts(evaluation.run, evaluation.jobs, evaluation.keys)
    expected = np.delete(features["one"], index, axis=0)
    assert np.array_equal(parts[systems.Part(0, "of", "of", "one")], expected)


def test_baselines_do_not_depend_on_the_metric_setting(copy):
    before = files.read_csv(copy / "summary.csv").query("backbone == 'raw'")
    evaluation = Evaluation(Run("smoke", out=copy, overrides=["metric=euclidean"]))
    evaluation.score(score_raw_gei)
    evaluation.run.release("evaluate")
    summary = files.read_csv(copy / "summary.csv")
    assert set(summary.query("recipe != 'baseline'")["metric"]) == {"euclidean"}
    assert summary.query("backbone == 'raw'").equals(before)


def test_a_notebook_opened_too_early_says_what_to_run(tmp_path):
    with pytest.raises(GaitError, match="Run 01_preprocess.ipynb, then 02_modalities.ipynb first"):
        execute(jobs.notebook("train"), tmp_path / "x.ipynb", {"out": str(tmp_path / "out")})


def test_results_of_other_settings_are_refused(out):
    with pytest.raises(GaitError, match="03_train.ipynb again: learning_rate changed"):
        Run("smoke", out=out, overrides=["learning_rate=0.5"]).require("evaluate")


def test_collapsed_embeddings_fail_loudly(copy):
    path = trained(copy)[1]["gei"]
    saved = dict(np.load(path))
    np.savez(path, **saved | {"features": np.ones_like(saved["features"])})
    (copy / "stages/train-mobilenet-seed0.json").touch()  # or the file would count as damaged
    (copy / "stages/evaluate.json").unlink()
    with pytest.raises(SystemExit, match=r"04_evaluate.ipynb failed in cell .*\n.*collapsed"):
        cli.main(["run", "--profile=smoke", f"--out={copy}"])


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("dry", [["--dry-run"], ["--", "-n"], ["--", "-pn"], ["--", "--dry-run"]])
def test_a_dry_run_changes_nothing(out, dry, capsys):
    before = everything_in(out)
    cli.main(["run", "--profile", "smoke", "--out", str(out), "--set", "aligned_size=96", *dry])
    assert "(aligned_size changed)" in capsys.readouterr().out
    assert everything_in(out) == before


def test_asking_snakemake_for_its_graph_loses_nothing(copy, capfd):
    settings = (copy / "settings.json").read_bytes()
    cli.main(["run", "--profile=smoke", f"--out={copy}", "--set=metric=euclidean", "--", "--dag"])
    said = capfd.readouterr().out
    assert "digraph" in said and "Done" not in said
    assert (copy / "settings.json").read_bytes() == settings and stale(copy) == []


@pytest.mark.parametrize("other", [["--dataset", "casia-c"], ["--data", str(ROOT / "docs")]])
def test_other_data_is_refused(out, other):
    with pytest.raises(SystemExit, match="holds results of other data: casia-b"):
        cli.main(["run", "--profile", "smoke", "--out", str(out), *other])


@pytest.mark.parametrize("harm", ["cut", "delete", "overwrite"])
@pytest.mark.parametrize(
    ("pattern", "job"),
    [
        ("cache/silhouettes/0.bin", "preprocess"),
        ("cache/gei/index.npz", "modalities"),
        ("cache/flow/key.json", "modalities"),
        ("branches/*-head-*/head.keras", "train-mobilenet-seed0"),
        ("branches/*-head-*/branch.json", "train-mobilenet-seed0"),
        ("branches/*-sh-*/sh-*.npz", "train-mobilenet-seed0"),
        ("subjects.csv", "evaluate"),
        ("stages/evaluate.json", "evaluate"),
        ("tables/table02.tex", "report"),
    ],
)
def test_a_damaged_file_is_named_and_its_stage_runs_again(out, pattern, job, harm):
    (path,) = out.glob(pattern)
    whole, dates = path.read_bytes(), (path.stat().st_atime_ns, path.stat().st_mtime_ns)
    try:
        path.write_bytes(whole[: len(whole) // 2] if harm == "cut" else whole[:-9] + b"?" * 9)
        if harm == "delete":
            path.unlink()
        key, why = next(iter(jobs.stale(jobs.plan(Run("smoke", out=out))).items()))
    finally:
        path.write_bytes(whole)
        os.utime(path, ns=dates)
    assert key == f"stages/{job}"
    assert path.name in why or (pattern, harm) == ("stages/evaluate.json", "delete")


HALVED = """
def halved(walk):
    return walk.aligned(walk.whole_cycles).mean(axis=0) / 2
imaging.build("gei", halved)
"""


def test_by_hand_edits_and_damage_are_made_again_and_the_earlier_work_stays(out, copy, tmp_path):
    """With fewer branches, so a branch cannot depend on those that were trained before it."""
    cli.main(["init", str(tmp_path)])
    second = tmp_path / "notebooks" / NOTEBOOKS["modalities"]
    edited = json.loads(second.read_text("utf-8"))
    [cell for cell in edited["cells"] if cell["cell_type"] == "code"][-1]["source"].insert(
        0, HALVED
    )
    files.write_json(second, edited)
    folders, vectors = trained(copy)
    for path in (folders["sh"] / "sh.keras", vectors["of"], copy / "cache/flow/0.bin"):
        path.write_bytes(path.read_bytes()[:99])
    (copy / "matches/mine.txt").write_text("mine")
    few = 'extends = "smoke"\nrecipe = "smoke"\ntrainings = "separate"\n'
    (tmp_path / "few.toml").write_text(few + 'combinations = ["gei+sh", "gei+of"]')
    said = ""
    for stage, own in {"modalities": {}, "train": {"seed": 0}, "evaluate": {}}.items():
        notebook = tmp_path / "notebooks" / NOTEBOOKS[stage]
        done = papermill(notebook, tmp_path, profile="few.toml", out=copy, **own)
        assert done.returncode == 0, done.stderr[-3000:]
        said += done.stderr
    for remark in (
        "Making cache/gei again",
        "0.bin is damaged",
        "Training gei again: training_data changed",
        "sh.keras is damaged",
        f"{vectors['of'].name} is damaged",
        "The earlier scores are kept in moved/earlier/",
    ):
        assert remark in said
    by_hand, before = (files.read_csv(folder / "rank1.csv") for folder in (copy, out))
    unedited = by_hand[by_hand.combination.isin(["sh", "of", "sh+of"])]
    assert len(unedited.merge(before)) == len(unedited) > 0
    for name in ("sh", "of"):
        again, first = np.load(vectors[name]), np.load(trained(out)[1][name])
        assert np.array_equal(again["features"], first["features"])
    assert len(list(copy.glob("branches/*"))) == 10 + 1 and (folders["gei"] / "gei.keras").exists()
    (earlier,) = copy.glob("earlier/*")
    assert (earlier / "summary.csv").read_bytes() == (out / "summary.csv").read_bytes()
    assert len(results.load([earlier])) == 1 and (copy / "matches/mine.txt").exists()
    assert Run(tmp_path / "few.toml", out=copy).problem("cost")  # it is of the earlier models


def test_scores_are_not_exported_once_they_are_stale(copy, tmp_path):
    given = files.read_json(copy / "settings.json")
    files.write_json(copy / "settings.json", given | {"metric": "euclidean"})  # as a rerun starts
    with pytest.raises(SystemExit, match="stale.*metric changed"):
        cli.main(["export", str(copy), str(tmp_path / "exported")])
    assert not (tmp_path / "exported").exists()


def test_an_export_replaces_an_earlier_one_and_nothing_else(out, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(SystemExit, match="summary.csv was not made by gaitlib"):
        cli.main(["export", str(out), str(tmp_path)])
    for _ in range(2):
        cli.main(["export", str(out), str(tmp_path / "scores")])
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_onnx_export_keeps_the_graph_of_another_model(out, tmp_path):
    pytest.importorskip("tf2onnx")
    path = tmp_path / "model.onnx"
    model = gaitlib.load_model(out, "gei")
    model.export_onnx(path)
    model.export_onnx(path)
    assert not (tmp_path / "earlier").exists()
    expected = path.read_bytes()
    gaitlib.load_model(out, "head").export_onnx(path)
    (archived,) = tmp_path.glob("earlier/*/model.onnx")
    assert archived.read_bytes() == expected


def test_table_10_has_the_cost_of_the_model_that_was_scored(out):
    costs = files.read_csv(out / "cost.csv").set_index("recipe")
    assert costs.flops[""] == pytest.approx(2 * 569e6, rel=0.02)  # MobileNet's paper
    # MobileNet's first three convolutions at 16 x 16, and its next four at 8 x 8.
    a_trunk = 16 * 16 * (27 * 32 + 9 * 32 + 32 * 64) + 8 * 8 * (
        9 * 64 + 64 * 128 + 9 * 128 + 128**2
    )
    assert costs.flops["smoke"] == 2 * a_trunk and costs.seconds["smoke"] > 0
    assert "as scored in smoke" in (out / "tables/table10.csv").read_text("utf-8")


def test_a_misspelt_parameter_stops_the_notebook(tmp_path):
    stopped = papermill(jobs.notebook("train"), tmp_path, profil="smoke")
    assert stopped.returncode and "no parameter profil. Did you mean profile?" in stopped.stderr
    assert not (tmp_path / "results").exists()


def test_one_folder_takes_one_run(out):
    with FileLock(out / "run.lock"), pytest.raises(SystemExit, match="Another run"):
        cli.main(["run", "--profile", "smoke", "--out", str(out)])


def test_an_export_holds_only_scores(out, tmp_path):
    cli.main(["export", str(out), str(tmp_path)])
    assert {path.suffixes[0] for path in tmp_path.iterdir()} == {".csv", ".json"}
    assert files.read_csv(tmp_path / "summary.csv").equals(files.read_csv(out / "summary.csv"))


def test_init_gives_notebooks_that_a_run_uses(tmp_path, monkeypatch):
    cli.main(["init", str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    assert jobs.notebook("train").parent == tmp_path / "notebooks"
    assert Run("study.toml").settings.recipe == "study"
    with pytest.raises(SystemExit, match="already exists"):
        cli.main(["init", str(tmp_path)])


@pytest.mark.parametrize("name", NOTEBOOKS.values())
def test_committed_notebooks_are_small_and_show_results(name):
    path = ROOT / "notebooks" / name
    assert path.stat().st_size < 1_000_000
    assert any(cell.get("outputs") for cell in json.loads(path.read_text("utf-8"))["cells"])
