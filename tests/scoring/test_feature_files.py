"""How `gaitlib score` reads a file's shape, chooses its metric, and writes its tables."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

from gaitlib import cli, files

KEYS = list(product(["075", "076", "077", "078", "079"], range(1, 7), ["000", "090"]))
SUBJECTS, TAKES, VIEWS = map(np.array, zip(*KEYS, strict=True))
LABELS = {
    "features": {"subject": SUBJECTS, "condition": ["nm"] * 60, "take": TAKES, "view": VIEWS},
    "embeddings": {"labels": SUBJECTS, "types": [f"nm-0{t}" for t in TAKES], "views": VIEWS},
}


@pytest.fixture
def vectors():
    rng = np.random.default_rng(0)
    return np.repeat(rng.normal(size=(5, 16)), 12, axis=0) + rng.normal(0, 1.5, (60, 16))


@pytest.fixture
def score(tmp_path, monkeypatch):
    """Return a function that scores an array in the format `title`, and returns the summary."""
    monkeypatch.chdir(tmp_path)

    def score_array(title, array, *options, csv="scores.csv"):
        np.savez("f.npz", **{title: array}, **LABELS[title])
        cli.main(["score", "f.npz", "--dataset=casia-b", f"--csv={csv}", *options])
        return pd.read_csv(csv)

    return score_array


@pytest.mark.parametrize(
    ("title", "options", "expected"),
    [
        ("embeddings", [], "euclidean"),
        ("embeddings", ["--profile=improved"], "euclidean"),
        ("embeddings", ["--metric=cosine"], "cosine"),
        ("embeddings", ["--set=metric=cosine"], "cosine"),
        ("embeddings", ["--profile=mine.toml"], "cosine"),
        ("features", [], "cosine"),
    ],
)
def test_score_defaults_to_the_formats_metric(score, vectors, tmp_path, title, options, expected):
    (tmp_path / "mine.toml").write_text('metric = "cosine"')
    array = vectors.reshape(60, 8, 2)
    summary = score(title, array, *options)
    assert summary["metric"].tolist() == [expected]
    assert summary.equals(score(title, array, f"--metric={expected}"))


@pytest.mark.parametrize("title", LABELS)
@pytest.mark.parametrize("shape", [(60, 1, 16), (60, 16, 1), (60, 16, 1, 1)])
def test_score_ignores_axes_of_length_one(score, vectors, title, shape):
    assert score(title, vectors.reshape(shape)).equals(score(title, vectors))


def test_score_rejects_features_with_parts_first(score, vectors):
    with pytest.raises(SystemExit, match="8 parts of 2 channels"):
        score("features", vectors.reshape(60, 2, 8))


def test_score_reports_zero_rows_of_test_subjects(score, vectors):
    vectors[[0, 1, 5]] = 0
    with pytest.raises(SystemExit, match="3 of the 60 rows to score are all zero.* 075 nm-1 at 0"):
        score("features", vectors)
    assert score("features", vectors, "--set=test_subjects=076-079")["subjects"].item() == 4


def test_score_keeps_an_earlier_table_that_differs(score, vectors, tmp_path):
    first = score("features", vectors)
    score("features", vectors)
    assert not (tmp_path / "earlier").exists()
    score("features", vectors, "--metric=euclidean")
    (archived,) = tmp_path.glob("earlier/*/scores.csv")
    assert pd.read_csv(archived).equals(first)


@pytest.mark.parametrize(
    "csv", ["export/summary.csv", "export/det.csv", "run/summary.csv", "run/tables/new.csv"]
)
def test_score_does_not_write_into_a_run_or_an_export(score, vectors, tmp_path, csv):
    cli.main(["export", str(ROOT / "results/reference/improved-casia-c"), "export"])
    files.write_json(tmp_path / "run" / files.RUN_MARKER, {"format": 1})
    with pytest.raises(SystemExit, match="belongs to the results in"):
        score("features", vectors, csv=csv)
    assert len(score("features", vectors, csv="run/mine.csv")) == 1
