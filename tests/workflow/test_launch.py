"""Snakemake's ambient configuration, and its error messages."""

import pytest

from gaitlib import cli
from gaitlib.files import read_json
from gaitlib.runs import outputs
from gaitlib.workflow import launch


@pytest.fixture
def snakefile(tmp_path, monkeypatch):
    """The path of a stub for the Snakefile, so that no notebook runs."""
    path = tmp_path / "package/workflow/Snakefile"
    path.parent.mkdir(parents=True)
    path.write_text("rule study:\n    input: 'stages/preprocess.json'\n")
    monkeypatch.setattr(launch, "PACKAGE", tmp_path / "package")
    return path


def run_preprocessing(output_directory, *options):
    cli.main(
        ["run", "--profile=smoke", "--until=preprocess", f"--out={output_directory}", *options]
    )


@pytest.mark.parametrize("options", [[], ["--", "--printshellcmds"]])
def test_run_ignores_ambient_snakemake_profiles(snakefile, tmp_path, monkeypatch, options):
    with snakefile.open("a") as file:
        file.write("rule stage:\n    output: touch('stages/preprocess.json')\n")
    output_directory = tmp_path / "out"
    outputs.claim(output_directory)
    for directory in (tmp_path / "site", output_directory / "profiles/default"):
        directory.mkdir(parents=True)
        (directory / "config.yaml").write_text("executor: not-installed\n")
    monkeypatch.setenv("SNAKEMAKE_PROFILE", str(tmp_path / "site"))
    run_preprocessing(output_directory, *options)
    assert (output_directory / "stages/preprocess.json").exists()
    assert read_json(output_directory / "plan.json")["machine"]["cores"] > 0  # not a cluster


def test_run_shows_snakemake_error(snakefile, tmp_path):
    with pytest.raises(SystemExit, match="(?s)Snakemake reported.*stages/preprocess.json"):
        run_preprocessing(tmp_path / "out")
