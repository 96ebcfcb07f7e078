"""A study is the scores of one recipe on one data set. Its systems get their names here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from gaitlib import GaitError
from gaitlib.config.catalog import FAVOURITE
from gaitlib.config.datasets import Dataset, Protocol
from gaitlib.config.keys import view_labels
from gaitlib.runs import redaction
from gaitlib.runs.record import RunRecord
from gaitlib.scoring import uncertainty
from gaitlib.scoring.scores import BASELINE_METRIC, CLEANED, NONE

NAMING = ["backbone", "combination", "training", "test_frames"]  # these tell its systems apart
BASELINES = {"raw": "Raw GEI", "pca": "GEI+PCA", "whitened": "Whitened GEI"}
BASELINES |= {name + CLEANED: f"{label}, cleaned" for name, label in BASELINES.items()}
VARIANTS = {"joint", "all-frames"}  # a name means such a system only if it says so


@dataclass(eq=False)
class Study:
    record: RunRecord
    folders: list[Path]
    rank1: pd.DataFrame
    subjects: pd.DataFrame
    cmc: pd.DataFrame
    verification: pd.DataFrame
    det: pd.DataFrame
    history: pd.DataFrame
    occlusion: pd.DataFrame
    remark: str = ""  # why it stands apart from a run of the same name
    chosen: dict[str, str] | None = None  # the systems that the user wants shown, and their labels
    with_names: bool = True  # whether to show the names and images of custom data

    @property
    def name(self) -> str:
        fold = self.record.settings.validation_fold
        return f"{self.record.recipe} on {self.record.dataset}" + (f", fold {fold}" if fold else "")

    @property
    def slug(self) -> str:
        """Ends the names of its files, and starts those of its systems."""
        return self.name.replace(" on ", "-").replace(", fold ", "-fold")

    @cached_property
    def shown_record(self) -> RunRecord:
        """The record that tables and notes quote: redacted, unless `with_names` is true."""
        return self.record if self.with_names else redaction.redact_record(self.record)

    @property
    def hides_data(self) -> bool:
        """Whether the study is of custom data, whose names and images are not to be shown."""
        return not self.with_names and redaction.is_custom(self.record.dataset)

    @property
    def origin(self) -> str:
        sentences = [self.shown_record.sentence(), self.remark]
        baseline_metrics = self.subjects["metric"][self.subjects["recipe"] == "baseline"]
        if (baseline_metrics != BASELINE_METRIC).any():
            sentences.append(
                "An earlier gaitlib matched these classical baselines by Euclidean distance, which"
                " understates them. Rerun notebook 04 to match them by cosine."
            )
        return " ".join(filter(None, sentences))

    @cached_property
    def dataset(self) -> Dataset:
        return self.record.settings.parts.datasets[self.record.settings.dataset]

    @property
    def protocol(self) -> str:
        """The default one."""
        return self.subjects["protocol"].iloc[0]

    def rules(self, protocol: str = "") -> Protocol:
        return self.record.protocols[(protocol or self.protocol).removesuffix("-validation")]

    @property
    def crosses_views(self) -> bool:
        return self.rules().scorer == "grid" and len(self.record.views) > 1

    @cached_property
    def galleries(self) -> dict[str, str]:
        """Each probe condition, and the first gallery condition that it meets."""
        rows = self.subjects[self.subjects["protocol"] == self.protocol]
        first = rows.drop_duplicates("probe_condition")
        return dict(zip(first["probe_condition"], first["gallery_condition"], strict=True))

    def condition(self, role: str) -> str:
        """What this data set calls the paper's nm, bg or cl. Empty if it has no such one."""
        names = self.dataset.roles.get(role, [])
        if role == "nm" and not self.rules().paired:  # whatever the one gallery is called
            names = [*names, *self.galleries.values()]
        return next((n for n in names if n in [*self.galleries, *self.galleries.values()]), "")

    @property
    def views(self) -> dict[int | str, str]:
        """In their order, each with its label."""
        return view_labels(self.record.views)

    @property
    def loss(self) -> str:
        settings = self.record.settings
        return settings.parts.losses[settings.loss].label or settings.loss

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The pictures in a file of its run. An export has none."""
        if self.hides_data:
            return {}
        for path in (folder / name for folder in self.folders):
            if path.exists():
                with np.load(path) as saved:
                    return dict(saved)
        return {}

    @cached_property
    def summary(self) -> pd.DataFrame:
        return uncertainty.summarise(self.subjects)

    @cached_property
    def overall(self) -> pd.DataFrame:
        """Like `summary`, but with one row for each system: its mean over the conditions."""
        return uncertainty.summarise(uncertainty.pool_conditions(self.subjects))

    # Systems

    def label(self, name: str) -> str:
        """Of a backbone or a baseline."""
        return BASELINES.get(name) or self.record.settings.parts.label(name)

    def takes_sets(self, backbone: str) -> bool:
        return self.record.settings.parts.backbones[backbone].sets

    def spelt(self, combination: str) -> str:
        """A modality of the user's own has its label."""
        own = self.record.settings.catalog.modalities
        return "+".join(m in own and own[m].label or m for m in combination.split("+"))

    @cached_property
    def systems(self) -> pd.DataFrame:
        """Every one, with the `system` that a user types and the `method` that a reader sees."""
        rows = self.subjects.drop_duplicates(NAMING, ignore_index=True)
        names = [self._names(*row) for row in rows[[*NAMING, "flow_source"]].to_numpy()]
        named = rows[NAMING].join(pd.DataFrame(names, columns=["system", "method"]))
        return named.assign(baseline=rows["recipe"] == "baseline")

    def _names(
        self, backbone: str, combination: str, training: str, frames: str, flow: str
    ) -> tuple[str, str]:
        if backbone in BASELINES:
            system, method = backbone, self.label(backbone)
        else:
            system = f"{backbone}/{combination}"
            method = f"{self.label(backbone)} {self.spelt(combination)}"
        remarks = []
        for remark, applies in [("joint", training == "joint"), ("all frames", frames == "all")]:
            if applies:
                system += "/" + remark.replace(" ", "-")
                remarks.append(remark)
        if flow == "silhouettes":
            remarks.append("flow from silhouettes")
        if remarks:
            method += f" ({', '.join(remarks)})"
        return system, (self.chosen or {}).get(system) or method

    @cached_property
    def as_in_the_paper(self) -> pd.DataFrame:
        """The run's combinations as the paper tests them, and then the baselines."""
        systems, order = self.systems, self.record.settings.combinations
        networks = systems[~systems["baseline"] & (systems["test_frames"] != "all")]
        # Joint training stands in where it is the only one.
        networks = networks.sort_values("training", ascending=False).drop_duplicates(NAMING[:2])
        grid = pd.MultiIndex.from_product([self.record.backbones, order], names=NAMING[:2])
        networks = grid.to_frame(index=False).merge(networks)
        return pd.concat([networks, systems[systems["baseline"]]], ignore_index=True)

    @cached_property
    def methods(self) -> pd.DataFrame:
        """The systems that tables and figures show, in their order."""
        if self.chosen is None:
            return self.as_in_the_paper
        return self.systems.set_index("system").loc[list(self.chosen)].reset_index()

    def featured(self, *backbones: str) -> pd.DataFrame:
        """The paper's favourite combination with these backbones, or else the first that ran.

        They are never picked by their scores.
        """
        rows = self.methods[~self.methods["baseline"]]
        for column, wanted in [("combination", [FAVOURITE]), ("backbone", backbones)]:
            fits = rows[column].isin(wanted)
            rows = rows[fits if fits.any() else rows[column].isin(rows[column][:1])]
        return rows

    @cached_property
    def strongest_baseline(self) -> str:
        """The classical system that a network has to beat."""
        rows = self.rows(self.overall, self.systems[self.systems["baseline"]])
        return next(iter(rows.nlargest(1, "rank1")["system"]), "")

    def find_best_branch(self, system: str) -> pd.Series | None:
        """Return the row of `overall` for the best branch of the fusion `system`, scored alone.

        The result is None if `system` is no fusion, or if none of its branches was scored alone.
        """
        systems = self.systems
        fusion = systems[systems["system"] == system].iloc[0]
        modalities = fusion["combination"].split("+")
        if len(modalities) < 2:
            return None
        is_branch = systems["combination"].isin(modalities)
        is_branch &= systems["backbone"] == fusion["backbone"]
        is_branch &= systems["test_frames"].isin([fusion["test_frames"], NONE])
        branches = self.rows(self.overall, systems[is_branch])
        return None if branches.empty else branches.loc[branches["rank1"].idxmax()]

    def rows(self, table: pd.DataFrame, systems: pd.DataFrame, protocol: str = "") -> pd.DataFrame:
        """Those of some systems, in their order and with their names, under one protocol."""
        return systems.merge(table[table["protocol"] == (protocol or self.protocol)], on=NAMING)

    def tidy(self, table: pd.DataFrame, systems: pd.DataFrame | None = None) -> pd.DataFrame:
        """The rows that a figure shows."""
        return self.labelled(self.rows(table, self.methods if systems is None else systems))

    def labelled(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each `probe` condition against its first gallery, with views as a reader sees them."""
        rows = rows[rows["gallery_condition"] == rows["probe_condition"].map(self.galleries)]
        in_order = pd.CategoricalDtype(list(self.views.values()), ordered=True)
        # Beside retrieval's `all`, the views of a grid are read as text.
        labels = {str(view): label for view, label in self.views.items()}
        views = {
            side: rows[side].astype(str).map(labels).astype(in_order)
            for side in rows.columns.intersection(["gallery_view", "probe_view"])
        }
        return rows.assign(probe=rows["probe_condition"].str.upper(), **views)

    def find(self, name: str) -> list[str]:
        """The systems that have all the words of a name such as improved/gei+sh."""
        typed, record = _words(name), self.record
        folders = [folder.name for folder in self.folders]
        known = _words("/".join([self.slug, record.recipe, record.dataset, *folders]))
        found = {s: _words(s) for s in self.systems["system"] if typed <= known | _words(s)}
        if usual := [system for system in self.as_in_the_paper["system"] if system in found]:
            return usual  # a backbone alone means its combinations, and not all their controls
        fewest = min((len(words & VARIANTS) for words in found.values()), default=0)
        return [system for system, words in found.items() if len(words & VARIANTS) == fewest]


def choose(studies: Sequence[Study], methods: Mapping[str, str]) -> None:
    """Show only these, in this order. An empty label keeps the usual one."""
    if not methods:
        return
    for name in methods:
        if not any(study.find(name) for study in studies):
            raise unknown_system(name, studies)
    for study in studies:
        chosen = {system: label for name, label in methods.items() for system in study.find(name)}
        labels = [label for label in chosen.values() if label]
        if twice := [label for label in labels if labels.count(label) > 1]:
            fitting = ", ".join(system for system in chosen if chosen[system] == twice[0])
            raise GaitError(f"In {study.name}, {twice[0]!r} would be the name of {fitting}.")
        study.chosen = chosen
        del study.systems, study.as_in_the_paper  # their labels have changed


def unknown_system(name: str, studies: Sequence[Study]) -> GaitError:
    lines = [f"  {study.slug}/ {' '.join(study.systems['system'])}" for study in studies]
    return GaitError(
        f"No system is called {name!r}. Join as many of these words with / as tell it from the"
        " others:\n" + "\n".join(lines)
    )


def _words(name: str) -> set[str]:
    """Case, and the order of a combination's modalities, make no difference."""
    words = re.findall(r"[^/:\s]+", re.sub(r"\s*\+\s*", "+", name.lower()))
    return {"+".join(sorted(word.split("+"))) for word in words}
