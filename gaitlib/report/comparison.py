"""Paired comparisons: of any two systems, of recipes side by side, and of the controls."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import pandas as pd

from gaitlib import GaitError
from gaitlib.report import tables
from gaitlib.report.results import method_differences
from gaitlib.report.study import Study, unknown_system
from gaitlib.runs import redaction
from gaitlib.scoring import uncertainty
from gaitlib.scoring.scores import CONDITIONS, SYSTEM

Row = dict[str, object]


class System(NamedTuple):
    study: Study
    name: str

    def __str__(self) -> str:
        return f"{self.study.slug}/{self.name}"

    @property
    def pooled(self) -> pd.DataFrame:
        """The rows of `subjects` that make its mean."""
        return _in_mean(self.subjects)

    @property
    def subjects(self) -> pd.DataFrame:
        systems = self.study.systems
        return self.study.rows(self.study.subjects, systems[systems["system"] == self.name])

    @property
    def people(self) -> frozenset:
        """Only systems that were tested on the same people in the same way can be paired."""
        columns = ["dataset", "protocol", *CONDITIONS, "subject"]
        return frozenset(self.subjects[columns].itertuples(index=False))


def paired(
    studies: Sequence[Study], names: Sequence[Sequence[str]]
) -> tuple[pd.DataFrame, list[str]]:
    """A table of the first system's lead over the second, for each pair of names, and its notes."""
    if any(isinstance(both, str) or len(both) != 2 for both in names):
        raise GaitError('compare takes pairs of names, as in [["gei+hconl", "whitened"]].')
    pairs = [_pair(studies, *both) for both in names]
    notes = ["Each interval and p-value stands alone.", *(_unlike(*both) for both in pairs)]
    notes += [f"{side.study.name}: {side.study.origin}" for both in pairs for side in both]
    rows = pd.concat([_compare(*both) for both in pairs] or [pd.DataFrame()], ignore_index=True)
    return rows, list(dict.fromkeys(filter(None, notes)))


def _pair(studies: Sequence[Study], first: str, second: str) -> tuple[System, System]:
    """A name may leave its study open, where the other name decides it."""
    sides = []
    for name in (first, second):
        sides.append([System(study, system) for study in studies for system in study.find(name)])
        if not sides[-1]:
            raise unknown_system(name, studies)
    people = {system: system.people for side in sides for system in side}
    pairs = [(a, b) for a, b in product(*sides) if a != b and people[a] == people[b]]
    pairs = [(a, b) for a, b in pairs if a.study is b.study] or pairs
    if len(pairs) > 1:
        choices = "".join(f"\n  {a} {b}" for a, b in pairs[:30])
        raise GaitError(f"{first} and {second} fit {len(pairs)} pairs. Name one, as in:{choices}")
    if sides[0] == sides[1] and not pairs:
        raise GaitError(f"{first} and {second} are the same system.")
    if not pairs:
        has_pseudonyms = any(redaction.is_redacted(side[0].study.record) for side in sides)
        hint = " An export of custom data pairs only with scores of the same stored frames."
        raise GaitError(
            f"{sides[0][0]} and {sides[1][0]} cannot be paired: they were not tested on the same"
            " subjects of one data set, under one protocol." + (hint if has_pseudonyms else "")
        )
    return pairs[0]


def _compare(first: System, second: System) -> pd.DataFrame:
    """A row for each pair of conditions, and one for their mean."""
    ours, theirs = first.subjects, second.subjects
    names = [side["method"].iloc[0] for side in (ours, theirs)]
    if first.study is not second.study:
        names = [f"{names[0]}, {first.study.name}", f"{names[1]}, {second.study.name}"]
    others = dict(list(theirs.groupby(CONDITIONS)))
    parts = {key: (own, others[key]) for key, own in ours.groupby(CONDITIONS, sort=False)}
    if len(parts) > 1:
        parts["all", "mean"] = first.pooled, second.pooled
    rows = []
    for (gallery, probe), sides in parts.items():
        gap = uncertainty.difference(*sides)
        scores = [side["rank1"] @ side["weight"] / side["weight"].sum() for side in sides]
        interval = tables.interval(*gap.interval())
        rows.append((*names, gallery, probe, *scores, gap.effect, interval, f"{gap.p_value:.2g}"))
    labels = ["First", "Second", "Gallery", "Probe"]
    numbers = ["First's rank-1", "Second's rank-1", "Points", "95% CI", "p"]
    table = pd.DataFrame(rows, columns=labels + numbers)
    return table.assign(Gallery=table["Gallery"].str.upper(), Probe=table["Probe"].str.upper())


def _unlike(first: System, second: System) -> str:
    """Says what else the two differ in, and so may explain their gap."""
    words = {
        "data_fingerprint": "their stored frames",
        "protocols": "their galleries or probes",
        "train_subjects": "their training subjects",
    }
    ours, theirs = first.study.record, second.study.record
    found = [text for key, text in words.items() if getattr(ours, key) != getattr(theirs, key)]
    return f"{first} and {second} also differ in {' and in '.join(found)}." if found else ""


def describe_fusion_gain(study: Study, system: str) -> str:
    """Return a sentence that compares the fusion `system` with its best single branch, if any."""
    branch = study.find_best_branch(system)
    if branch is None:
        return ""
    gap = uncertainty.difference(
        System(study, system).pooled, System(study, branch["system"]).pooled
    )
    return (
        f"Its best single branch, {branch['method']}, has {branch['rank1']:.1f}%. The fusion"
        f" differs from it by {gap.effect:+.1f} points {tables.interval(*gap.interval())}."
    )


def controls(study: Study) -> pd.DataFrame:
    """Each network against what would explain it away, over all conditions."""
    systems = dict(list(_in_mean(study.rows(study.subjects, study.systems)).groupby("system")))
    classical, rows = study.strongest_baseline, []
    for ours in study.methods[~study.methods["baseline"]].itertuples():
        backbone, combination = ours.backbone, ours.combination
        pairs = {
            f"fusion - {study.spelt(modality)} alone": (ours.system, f"{backbone}/{modality}")
            for modality in combination.split("+")
        }
        pairs |= {
            "fusion - gei+gei ensemble": (ours.system, f"{backbone}/gei+gei"),
            f"fusion - {classical} GEI": (ours.system, classical),
            "joint - separate": (f"{backbone}/{combination}/joint", f"{backbone}/{combination}"),
            "all frames - one frame": (f"{ours.system}/all-frames", ours.system),
        }
        for question, (first, second) in pairs.items():
            run = first != second and first in systems and second in systems
            if run and not study.record.backbones[backbone].capped:
                gap = uncertainty.difference(systems[first], systems[second])
                interval = tables.interval(*gap.interval())
                rows.append((ours.method, question, gap.effect, interval, gap.p_value))
    table = pd.DataFrame(rows, columns=["Method", "Comparison", "Points", "95% CI", "p"])
    corrected = uncertainty.holm(table.pop("p").to_numpy(float))
    return table.assign(**{"p (Holm)": [f"{p:.2g}" for p in corrected]})


class Recipe(NamedTuple):
    """The folds of one recipe are pooled. Each scores other subjects with the same systems."""

    label: str
    folds: list[Study]
    pooled: Study

    @property
    def note(self) -> str:
        people = self.pooled.subjects["subject"].nunique()
        pooling = f"Pooled over {len(self.folds)} folds, {people} subjects in all. The first: "
        start = f"{self.label} on {self.pooled.record.dataset}: "
        return start + (pooling if self.folds[1:] else "") + self.pooled.origin


def recipes(studies: Sequence[Study]) -> list[Recipe]:
    groups: list[list[Study]] = []
    for study in studies:
        if fitting := [folds for folds in groups if all(_pool(fold, study) for fold in folds)]:
            fitting[0].append(study)
        else:
            groups.append([study])
    names, found = [(folds[0].record.dataset, folds[0].record.recipe) for folds in groups], []
    for name, folds in zip(names, groups, strict=True):
        label, pooled = name[1], folds[0]
        if names.count(name) > 1 and pooled.record.settings.validation_subjects:
            numbers = [str(fold.record.settings.validation_fold or 1) for fold in folds]
            label += f", fold {'+'.join(numbers)}"
        if folds[1:]:
            pooled = replace(pooled, subjects=pd.concat(fold.subjects for fold in folds))
        found.append(Recipe(label, folds, pooled))
    return found


def sweep(recipes: list[Recipe]) -> pd.DataFrame:
    """The rows of `summary.csv` for every recipe."""
    return pd.concat(recipe.pooled.summary.assign(variant=recipe.label) for recipe in recipes)


def side_by_side(recipes: list[Recipe]) -> pd.DataFrame:
    """Each network of each recipe, with its leads and its cost."""
    # A setting such as aligned_size changes the baselines too, so the other recipes' also count.
    classical = [(r, System(r.pooled, r.pooled.strongest_baseline).pooled) for r in recipes]
    classical.sort(key=lambda entry: entry[1]["rank1"] @ entry[1]["weight"])
    strongest = {_task(recipe, subjects): subjects for recipe, subjects in classical}
    rows, firsts = [], dict[Hashable, pd.DataFrame]()
    for recipe in recipes:
        study = recipe.pooled
        networks = study.methods[~study.methods["baseline"]]
        scores, means = study.tidy(study.summary, networks), study.rows(study.overall, networks)
        for mean in means.itertuples():
            own, each = System(study, mean.system).pooled, scores[scores["system"] == mean.system]
            first = firsts.setdefault((_probes(study, own), mean.backbone, mean.combination), own)
            rows.append(
                {"Study": study.record.dataset, "Recipe": recipe.label, "Method": mean.method}
                | dict(zip(each["probe"], each["rank1"], strict=True))
                | {"Mean": mean.rank1, "Mean CI": tables.interval(mean.ci_low, mean.ci_high)}
                | tables.describe_best_branch(study, mean.system)
                | {"Subjects": mean.subjects}
                | _lead("Over the first", own, first)
                | _lead("Over the best classical", own, strongest.get(_task(recipe, own), own))
                | _cost(recipe, mean.backbone, mean.combination, mean.training)
            )
    table = pd.DataFrame(rows)
    probes = {name.upper(): None for recipe in recipes for name in recipe.pooled.galleries}
    front = [name for name in ["Study", "Recipe", "Method", *probes] if name in table]
    return table[[*front, *table.columns.drop(front)]]


def _in_mean(subjects: pd.DataFrame) -> pd.DataFrame:
    """A protocol may have one group of probes that stands for all."""
    return subjects[subjects["in_mean"].ne(False)] if "in_mean" in subjects else subjects


def _pool(first: Study, second: Study) -> bool:
    if not first.record.settings.validation_subjects:
        return False
    both = (first, second)
    ours, theirs = (set(s.subjects[[*SYSTEM, "seed"]].itertuples(index=False)) for s in both)
    trained = [{b: (t.weights, t.departures) for b, t in s.record.backbones.items()} for s in both]
    return (
        ours == theirs
        and trained[0] == trained[1]
        and not method_differences(first, second)
        and not first.subjects["subject"].isin(second.subjects["subject"]).any()
    )


def _probes(study: Study, subjects: pd.DataFrame) -> Hashable:
    """Unasked, systems are paired only if they met the very same probes of the same frames."""
    rows = subjects[["dataset", "protocol", *CONDITIONS, "subject", "probes"]]
    takes = repr([protocol.probes for protocol in study.record.protocols.values()])
    return study.record.data_fingerprint, takes, frozenset(rows.itertuples(index=False))


def _task(recipe: Recipe, subjects: pd.DataFrame) -> Hashable:
    """A baseline is a fair rival only with the same gallery and training subjects as well."""
    training = frozenset(fold.record.train_subjects for fold in recipe.folds)
    return _probes(recipe.pooled, subjects), repr(recipe.pooled.record.protocols), training


def _lead(name: str, ours: pd.DataFrame, theirs: pd.DataFrame) -> Row:
    if ours is theirs:
        return {name: None, f"{name} CI": None}
    gap = uncertainty.difference(ours, theirs)
    return {name: gap.effect, f"{name} CI": tables.interval(*gap.interval())}


def _cost(recipe: Recipe, backbone: str, combination: str, training: str) -> Row:
    branches = [combination] if training == "joint" else combination.split("+")
    history = pd.concat(fold.history for fold in recipe.folds)
    own = history[(history["backbone"] == backbone) & history["branch"].isin(branches)]
    trainings = len(recipe.folds) * own["seed"].nunique()
    trained = recipe.pooled.record.backbones[backbone]
    flops = [trained.branch_flops.get(m, trained.flops) or 0 for m in combination.split("+")]
    return {
        "Training minutes": own["seconds"].sum() / 60 / trainings if trainings else None,
        "GFLOPs a sequence": f"{sum(flops) / 1e9:.3f}" if all(flops) else None,
    }
