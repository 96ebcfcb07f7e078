"""Open the saved scores of runs, sweeps and exports, and merge those that are one study."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from gaitlib import GaitError, files
from gaitlib.config.settings import AFFECTS, Settings
from gaitlib.report.study import NAMING, Study
from gaitlib.runs import redaction
from gaitlib.runs.record import RunRecord
from gaitlib.runs.run import Run
from gaitlib.scoring.scores import BASELINE_METRIC, CELL, CLEANED, CONDITIONS, SYSTEM

# Each saved table, and the columns that name one of its rows.
TABLES = {
    "rank1": [*SYSTEM, "seed", *CELL],
    "subjects": [*SYSTEM, "seed", *CONDITIONS, "subject"],
    "cmc": [*SYSTEM, "seed", *CONDITIONS],
    "verification": [*SYSTEM, "seed", *CONDITIONS],
    "det": [*SYSTEM, "seed", *CONDITIONS, "far"],
    "history": ["backbone", "seed", "branch", "epoch"],
    "occlusion": ["backbone", "seed", "row", "column"],
}
COST = "recipe backbone combination parameters flops dimension seconds device".split()  # noqa: SIM905
# Runs are one study only if they agree in these. The other settings span the grid, or are compared
# by what they led to: the data, the split, the protocols and each branch's hash.
METHOD = {name for name, affects in AFFECTS.items() if affects.noted or affects.hashed}
METHOD |= {"metric", "validation_subjects", "trained_on"}
SAME_IN_FOLDS = ["data_fingerprint", "flow_source", "protocols"]
SAME_IN_A_STUDY = ["train_subjects", "test_subjects", "test_sequences"]


class Scores(NamedTuple):
    """Tidy tables with the columns of the CSV files of these names, and `study`.

    Those that have the system columns also have its `system` name and its `method` label.
    """

    summary: pd.DataFrame
    rank1: pd.DataFrame
    subjects: pd.DataFrame
    cmc: pd.DataFrame
    verification: pd.DataFrame  # these two are empty for runs of version 0.1
    det: pd.DataFrame
    history: pd.DataFrame
    occlusion: pd.DataFrame


def load_scores(*runs: str | Path) -> Scores:
    """The scores of runs, sweeps or exported folders, combined as `gaitlib report` does it."""
    studies = load_checked(runs)

    def named(study: Study, name: str) -> pd.DataFrame:
        table = getattr(study, name).assign(study=study.name)
        names = study.systems[[*NAMING, "system", "method"]]
        return table.merge(names, on=NAMING) if "combination" in table else table

    return Scores(
        *(
            pd.concat([named(s, name) for s in studies], ignore_index=True)
            for name in Scores._fields
        )
    )


def load_checked(runs: Sequence[str | Path], with_names: bool = True) -> list[Study]:
    """Folders as a user gives them: a sweep stands for its variants, and none may be stale."""
    if not runs:
        raise GaitError("Give the folder of at least one run.")
    folders = [
        part for run in map(files.resolve_input_path, runs) for part in variants_in(run) or [run]
    ]
    for folder in folders:
        refuse_stale(folder)
    return load(folders, with_names)


def load(folders: Sequence[Path], with_names: bool = True) -> list[Study]:
    """Runs that differ only in seeds, backbones or combinations are merged into one study.

    Any other run stands beside them, under a name of its own. Unless `with_names` is true, the
    studies show no name, image or path of custom data.
    """
    studies: list[Study] = []
    runs = [_open(folder) for folder in folders]
    exported = {run.record.data_fingerprint for run in runs}
    for run in runs:
        run.with_names = with_names
        if redaction.redact_fingerprint(run.record.data_fingerprint) in exported:
            _pseudonymize(run)
        elif not with_names:
            _rename_recipe(run, redaction.redact_recipe(run.record))
    for run in runs:
        namesakes = [study for study in studies if _identity(study) == _identity(run)]
        differences = [_differences(study, run) for study in namesakes]
        if [] in differences:
            _merge(namesakes[differences.index([])], run)
            continue
        if namesakes:
            stem = f"{run.record.recipe}.other-{differences[0][0]}"
            taken = {study.name for study in runs}
            for number in count(1):
                run.record.recipe = stem if number == 1 else f"{stem}-{number}"
                if run.name not in taken:
                    break
            source = "another run" if run.hides_data else f"the folder {run.folders[0].name}"
            run.remark = (
                f"From {source}, which differs from {namesakes[0].name} in"
                f" {', '.join(differences[0])}."
            )
        studies.append(run)
    return studies


def load_cost(folders: Sequence[Path], with_names: bool = True) -> pd.DataFrame | None:
    """From the run that measured most backbones first, so that latencies share a machine.

    A row without a recipe is the paper's model at 224 px. The others are models that were scored.
    """
    measured = [f for f in folders if (f / "cost.csv").exists() and is_current(f, "cost")]
    tables = [files.read_csv(folder / "cost.csv") for folder in measured]
    for folder, table in zip(measured, tables, strict=True):
        if not with_names and "recipe" in table:
            table["recipe"] = table["recipe"].replace(get_redacted_recipes(folder))
    if not any(map(len, tables)):
        return None
    rows = pd.concat(sorted(tables, key=len, reverse=True)).reindex(columns=COST)
    return rows.fillna({"recipe": "", "combination": ""}).drop_duplicates(["recipe", "backbone"])


def method_differences(first: Study, second: Study) -> list[str]:
    """What the two differ in, other than their subjects and their grid."""
    ours, theirs = (study.record.settings.model_dump() for study in (first, second))
    later = (ours.keys() | theirs.keys()) - AFFECTS.keys()  # of a newer gaitlib
    found = [key for key in sorted(METHOD | later) if ours.get(key) != theirs.get(key)]
    return found + _differing(first.record, second.record, SAME_IN_FOLDS)


# What a folder holds


def variants_in(folder: Path) -> list[Path]:
    """The runs of the sweep that `gaitlib run` last made there, if it was one."""
    if not files.read_record(folder / "settings.json").get("sweep"):
        return []
    return [run.out for run in _as_given(folder).variants]


def get_redacted_recipes(folder: Path) -> dict[str, str]:
    """Return the redacted name of each recipe in a run or sweep whose name is private."""
    directories = [path for path in variants_in(folder) or [folder] if (path / "run.json").exists()]
    records = map(RunRecord.read, directories)
    recipes = {record.settings.recipe: redaction.redact_recipe(record) for record in records}
    return {recipe: redacted for recipe, redacted in recipes.items() if redacted != recipe}


def refuse_stale(folder: Path) -> None:
    """A run's scores must be whole, and be those of the settings that it was last given."""
    if not (folder / "stages").exists() or not (folder / "run.json").exists():
        return  # an export, or no scores at all
    if problem := _as_scored(folder).problem("evaluate"):
        raise GaitError(f"The scores in {folder} are stale. {problem}")


def is_current(folder: Path, job: str) -> bool:
    """Whether a job's results come from the latest ones that it builds on. An export's do."""
    return not (folder / "stages").exists() or not _as_scored(folder).problem(job, False)


def _as_given(folder: Path) -> Run:
    return Run(Settings(**files.read_json(folder / "settings.json")), out=folder)


def _as_scored(folder: Path) -> Run:
    """`gaitlib run` keeps settings.json and signs its stages. A run by hand does neither."""
    by_command = "code" in files.read_record(folder / "stages/evaluate.json")
    if (by_command and (folder / "settings.json").exists()) or variants_in(folder):
        return _as_given(folder)
    return Run(RunRecord.read(folder).settings, out=folder)


def _open(folder: Path) -> Study:
    record = RunRecord.read(folder)
    tables = {name: _read(folder, name) for name in TABLES}
    both_ways = tables["subjects"]["backbone"].str.endswith(CLEANED).any()
    if record.settings.clean_masks and record.source != "gei" and not both_ways:
        # Version 0.1 gave the baselines only the run's own GEIs, and did not say so.
        for table in (tables[name] for name in ("rank1", "subjects", "cmc")):
            table.loc[table["recipe"] == "baseline", "backbone"] += CLEANED
    return Study(record, [folder], **tables)  # type: ignore[arg-type]


def _read(folder: Path, name: str) -> pd.DataFrame:
    for path in (folder / f"{name}.csv", folder / f"{name}.csv.gz"):
        if path.exists():
            table = files.read_csv(path)
            if lost := [column for column in TABLES[name] if column not in table]:
                raise GaitError(f"{path} has no column {lost[0]}. Was it saved by a spreadsheet?")
            return table
    if name in ("verification", "det"):  # version 0.1 had none
        return pd.DataFrame(columns=TABLES[name])
    raise GaitError(f"{folder / name}.csv is missing.")


# Merging


def _pseudonymize(run: Study) -> None:
    """Give `run` the pseudonyms of its data's exports, so that it merges and pairs with them."""
    record = redaction.redact_record(run.record)
    run.subjects = redaction.redact_subjects(run.subjects, run.record)
    _rename_recipe(run, record.recipe)
    run.record = record


def _rename_recipe(run: Study, recipe: str) -> None:
    previous = run.record.settings.recipe
    if recipe == previous:
        return
    for table in (getattr(run, name) for name in TABLES):
        if "recipe" in table:
            table["recipe"] = table["recipe"].replace(previous, recipe)
    run.record.recipe = recipe
    run.record.settings = run.record.settings.model_copy(update={"recipe": recipe})


def _drop_superseded_baselines(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the baselines that an earlier gaitlib matched by another metric, if new ones exist."""
    if "metric" not in rows:
        return rows
    is_baseline = rows["recipe"] == "baseline"
    is_current = is_baseline & (rows["metric"] == BASELINE_METRIC)
    is_superseded = is_baseline & ~is_current & rows["backbone"].isin(rows["backbone"][is_current])
    return rows[~is_superseded]


def _identity(study: Study) -> tuple[str, str, int]:
    settings = study.record.settings
    return study.record.dataset, settings.recipe, settings.validation_fold or 1  # 0 is the first


def _differing(first: RunRecord, second: RunRecord, fields: list[str]) -> list[str]:
    return [field for field in fields if getattr(first, field) != getattr(second, field)]


def _differences(study: Study, run: Study) -> list[str]:
    """Why the two cannot be merged, most telling first."""
    found = method_differences(study, run) + _differing(study.record, run.record, SAME_IN_A_STUDY)
    for backbone, trained in run.record.backbones.items():
        known = study.record.backbones.get(backbone, trained)
        if known.weights != trained.weights:
            found.append("weights")
        if known.branches | trained.branches != trained.branches | known.branches:
            found.append("training")
    # One seed can score otherwise on another machine. A gei+gei row names only its first seed.
    twice = study.subjects.merge(run.subjects, on=TABLES["subjects"])
    twice = twice[(twice["recipe"] != "baseline") & (twice["combination"] != "gei+gei")]
    if not found and not np.allclose(twice["rank1_x"], twice["rank1_y"]):
        found.append("scores")
    return list(dict.fromkeys(found))


def _merge(study: Study, run: Study) -> None:
    study.folders += run.folders
    for name, key in TABLES.items():
        both = pd.concat([getattr(study, name), getattr(run, name)], ignore_index=True)
        both = _drop_superseded_baselines(both)
        setattr(study, name, both.drop_duplicates(key, ignore_index=True))
    record, ours, theirs = study.record, study.record.settings, run.record.settings
    parts = {kind: getattr(theirs.catalog, kind) | rows for kind, rows in ours.catalog}
    record.settings = ours.model_copy(
        update={
            "combinations": list(dict.fromkeys(ours.combinations + theirs.combinations)),
            "catalog": ours.catalog.model_copy(update=parts),
        }
    )
    record.trained_on = run.record.trained_on | record.trained_on
    for backbone, trained in run.record.backbones.items():
        known = record.backbones.setdefault(backbone, trained)
        known.branches |= trained.branches
        known.branch_flops |= trained.branch_flops
        known.departures = list(dict.fromkeys(known.departures + trained.departures))
        known.fewest_steps = min(known.fewest_steps, trained.fewest_steps)
        known.capped |= trained.capped
        known.trainings += [each for each in trained.trainings if each not in known.trainings]
