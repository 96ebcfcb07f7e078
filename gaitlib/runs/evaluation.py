"""The bookkeeping of notebook 04: which systems a run has, their vectors, and their scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from gaitlib import GaitError, files
from gaitlib.config import pairings, protocols
from gaitlib.config.catalog import FAVOURITE
from gaitlib.config.keys import KEY, Key
from gaitlib.config.records import TrainingJob
from gaitlib.data import store
from gaitlib.modalities import building, gei
from gaitlib.modalities.images import Modalities
from gaitlib.runs import embeddings, outputs, provenance, redaction, transfer
from gaitlib.runs.run import Run
from gaitlib.scoring import matching, scores, submission, systems, uncertainty
from gaitlib.scoring.closeness import Features
from gaitlib.scoring.scores import CLEANED, NONE
from gaitlib.scoring.systems import System
from gaitlib.scoring.trials import Trials

# From the training GEIs, their subjects and the test GEIs to each baseline's test vectors.
Baselines = Callable[[np.ndarray, list[str], np.ndarray], dict[str, np.ndarray]]

GEI_SIZE = 64  # pixels, for the baselines
MAX_FITTED = 20_000  # training sequences that the baselines are fitted on
SHOWN = 96  # pixels


class Evaluation:
    """The notebook follows one `system` under the default protocol, in one cell of its table."""

    def __init__(self, run: Run, jobs: Sequence[str] = ()) -> None:
        self.run, self.settings, self.jobs = run, run.settings, run.finished_training(jobs)
        preprocessed = run.require("preprocess")
        self.flow_source = preprocessed["flow_source"]
        self._data_fingerprint = preprocessed["content"]
        run.require("modalities")
        run.begin("evaluate")
        self.images, self.split = Modalities(run.cache, self.settings), transfer.split(run)
        self.dataset = self.settings.entry()
        self.embedded = embeddings.shared_keys(run.branches, self.jobs, self.split.test)
        self.keys = protocols.labelled(self.embedded, self.dataset)
        test, kept = protocols.labelled(self.split.test, self.dataset), set(self.keys)
        self.sequences, self.lost = pd.DataFrame(self.keys), [k for k in test if k not in kept]
        self.protocols = protocols.protocols_for(self.dataset, pd.DataFrame(test))
        self.protocol = next(iter(self.protocols.values()))
        self._trials = Trials(self.protocol, self.sequences, self.lost)
        wanted = [FAVOURITE, *self.settings.combinations]
        listed = systems.list_systems(self.jobs[:1], self.settings)
        self.system = min(
            (each for each in listed if each.combination in wanted),
            key=lambda each: wanted.index(each.combination),
        )
        self._written: list[Path] = []

    def __repr__(self) -> str:
        system = self.system
        return f"{self.run!r}: we follow {system.backbone} {system.combination}, seed {system.seed}"

    def groups(self) -> pd.DataFrame:
        """Each protocol's galleries and probes, and how many sequences they have."""
        rows = [
            (name, protocol.scorer, *each[:2], len(each.gallery), len(each.probes))
            for name, protocol in self.protocols.items()
            for each in pairings.pairings(protocol, self.sequences)
        ]
        return pd.DataFrame(
            rows, columns=["protocol", "scorer", *scores.CONDITIONS, "gallery", "probes"]
        )

    def branch_vectors(self) -> list[np.ndarray]:
        """Those of each branch of the system: (sequences, values)."""
        features = embeddings.load_parts(self.run, self.jobs[:1], self.keys)
        return [features[part] for part in self.system.parts]

    def example(self) -> tuple[dict[str, int | str], pd.DataFrame, pd.DataFrame]:
        """A cell's labels as in `rank1.csv`, its gallery and its probes."""
        counted = self._trials.table.query("weight > 0")
        first = counted[_fits(counted, counted.iloc[0][scores.CONDITIONS].to_dict())]
        cell = first.iloc[3 * len(first) // 7][scores.CELL].to_dict()
        return cell, self._gallery(cell), self.sequences.iloc[first["probe"][_fits(first, cell)]]

    def find(self, **fields: int | str) -> int:
        """The row of the first test sequence that has this subject, condition, take or view."""
        fits = [pairings.among(self.sequences[name], [value]) for name, value in fields.items()]
        if not len(rows := np.flatnonzero(np.all(fits, axis=0))):
            raise GaitError(f"No test sequence has {fields}. One is {self.keys[0]}.")
        return int(rows[0])

    def geis(self, rows: Sequence[int]) -> list[np.ndarray]:
        return [self.images.example("gei", self.keys[row], SHOWN) for row in rows]

    def a_few_people(self, people: int = 8, walks: int = 30) -> pd.DataFrame:
        """Some of the sequences of the first test subjects."""
        chosen = self.sequences["subject"].isin(self.sequences["subject"].unique()[:people])
        shuffled = self.sequences[chosen].sample(frac=1, random_state=0)
        return shuffled.groupby("subject").head(walks).sort_index()

    def score(self, baselines: Baselines) -> None:
        """Score every system and every baseline, and save the tables."""
        self._written, tables = [], []
        for backbone in dict.fromkeys(job.backbone for job in self.jobs):
            seeds = [job for job in self.jobs if job.backbone == backbone]
            listed = systems.list_systems(seeds, self.settings)
            tables += self._score(backbone, self._features(seeds, self.keys), listed)
        for masks, folder in self._standard_geis().items():
            tables += self._score_baselines(baselines, masks, folder)
        joined = scores.join(tables)
        if redaction.is_custom(self.settings.dataset_label):
            pseudonyms = {
                name: redaction.compute_pseudonym(name, self._data_fingerprint)
                for name in joined.subjects["subject"].unique()
            }
            joined.subjects[uncertainty.PSEUDONYM] = joined.subjects["subject"].map(pseudonyms)
        self.tables = joined._asdict() | {
            "summary": uncertainty.summarise(joined.subjects),
            "history": provenance.training_history(self.run.branches, self.jobs),
            "occlusion": embeddings.occlusion(self.run.branches, self.jobs),
        }
        for name, table in self.tables.items():
            self._write_csv(name, table)
        if len(self.embedded) > len(self.keys):
            self._write_submission()

    def saved(self, name: str, **where: int | str) -> pd.DataFrame:
        """The system's rows of a saved table, under the default protocol."""
        table = self.tables[name]
        (own,) = self._describe([self.system], next(iter(self.protocols))).to_dict("records")
        return table[_fits(table, {name: own[name] for name in own if name in table} | where)]

    def overview(self, name: str, measure: str) -> pd.DataFrame:
        """Of the run's combinations and the baselines, as the mean over seeds."""
        table = self.tables[name]
        own = table["combination"].isin(self.settings.combinations) & (
            table["test_frames"] != "all"
        )
        names = ["protocol", "backbone", "combination", "training"]
        shown = table[own | (table["recipe"] == "baseline")]
        return shown.pivot_table(measure, names, scores.CONDITIONS, sort=False).round(1)

    def worst_probes(self, count: int = 4) -> list[list[int]]:
        """The rows of a probe, of its own person in the gallery, and of the one preferred."""
        trials = self._trials.table.assign(rank=self._rank, rival=self._rival)
        wrong = trials[trials["rank"].between(2, matching.MISS - 1) & (trials["weight"] > 0)]
        worst = wrong.sort_values("rank", ascending=False, kind="stable").drop_duplicates("subject")
        return [
            [row["probe"], self._gallery(row)["subject"].eq(row["subject"]).idxmax(), row["rival"]]
            for row in worst.head(count).to_dict("records")
        ]

    def finish(self) -> None:
        out, worst = self.run.out, self.worst_probes()
        with files.replacing(out / "failures.npz") as scratch:
            np.savez_compressed(
                scratch,
                images=np.array([self.geis(rows) for rows in worst]),
                labels=[[self.keys[row].label for row in rows] for rows in worst],
                system=f"{self.system.backbone} {self.system.combination}",
            )
        given = self.run, self.jobs, self.split, self.embedded, self.protocols
        record = provenance.describe_run(*given)
        record.write(out)
        if record.account:
            print(record.account.summary())
        outputs.remove_outdated(out, "evaluate", self._written)
        self.run.finish("evaluate", [*self._written, out / "run.json", out / "failures.npz"])

    def _gallery(self, cell: Mapping) -> pd.DataFrame:
        by_name = {(*each[:2], each.gallery_view): each.gallery for each in self._trials.galleries}
        return self.sequences.iloc[by_name[tuple(cell[name] for name in scores.CELL[:3])]]

    def _features(self, jobs: list[TrainingJob], keys: list[Key]) -> Features:
        size = systems.strip_size(self.settings)
        return {
            part: vectors.reshape(len(keys), -1, size or vectors.shape[1])
            for part, vectors in embeddings.load_parts(self.run, jobs, keys).items()
        }

    def _describe(self, listed: list[System], protocol: str) -> pd.DataFrame:
        return systems.describe(listed, self.settings, protocol, self.flow_source)

    def _score(self, name: str, features: Features, listed: list[System]) -> list[scores.Scores]:
        tables, combinations = [], [system.parts for system in listed]
        metric = systems.get_metric(listed[0], self.settings)
        for title, protocol in self.protocols.items():
            matches = matching.match(
                features, combinations, self.sequences, protocol, metric, self.lost
            )
            labels = self._describe(listed, title)
            self._written.append(self.run.out / "matches" / f"{name}-{title}.npz")
            matching.save(self._written[-1], matches, labels, self.sequences)
            tables.append(scores.tabulate(matches, labels))
            if self.system in listed and protocol is self.protocol:
                own = listed.index(self.system)
                self._rank, self._rival = matches.rank[own], matches.rival[own]
        return tables

    def _score_baselines(
        self, baselines: Baselines, masks: str, folder: Path
    ) -> list[scores.Scores]:
        train, index = self.split.train, store.read_index(folder)
        people = set(protocols.subjects_of(train)[:: math.ceil(len(train) / MAX_FITTED) or 1])
        train = [key for key in train if key.subject in people]
        fitted, tested = (
            _flat(folder, [index[key] for key in side]) for side in (train, self.keys)
        )
        features = baselines(fitted, [key.subject for key in train], tested)
        listed = [System(name + masks, "gei", NONE, NONE, 0, [name]) for name in features]
        return self._score(f"baselines{masks}", dict(features.items()), listed)

    def _standard_geis(self) -> dict[str, Path]:
        """Of plain and of cleaned masks, and by equation 1 whatever notebook 02 now has."""
        run, folders = self.run, {}
        if self.images.ready_made:
            return {"": run.cache / "gei"}
        for masks, cleaned in {"": False, CLEANED: True}.items():
            settings = self.settings.changed(clean_masks=cleaned)
            build = partial(
                building.build, silhouettes=run.cache / "silhouettes", settings=settings
            )
            if cleaned != self.settings.clean_masks:
                folders[masks] = run.cached("baseline-gei", build)
            elif self.images.function("gei"):
                folders[masks] = run.cached("baseline-gei.unedited", build)
            else:
                folders[masks] = run.cache / "gei"
        return folders

    def _write_csv(self, name: str, table: pd.DataFrame) -> None:
        self._written.append(self.run.out / f"{name}.csv")
        files.write_csv(self._written[-1], table)

    def _write_submission(self) -> None:
        features = self._features(self.jobs[:1], self.embedded)
        own = {part: features[part] for part in self.system.parts}
        everyone = pd.DataFrame(self.embedded, columns=KEY)
        ranks = submission.table(own, everyone, self.dataset.unlabelled, self.settings.metric)
        found = files.read_csv(self.run.out / "sequences.csv")
        probes = found["take"][found["subject"] == self.dataset.unlabelled]
        whole = submission.completed(ranks, probes.convert_dtypes().tolist())
        self._write_csv("submission", whole)
        print(f"submission.csv is of {self.system.backbone} {self.system.combination}.")
        if skipped := len(whole) - len(ranks):
            print(f"{skipped:,} of its probes were skipped, and their rows name nobody.")


def _fits(table: pd.DataFrame, values: Mapping) -> np.ndarray:
    return np.all([table[name] == value for name, value in values.items()], axis=0)


def _flat(folder: Path, sequences: list[np.ndarray]) -> np.ndarray:
    """(sequences, pixels), 0 to 1."""
    pixels = np.zeros((len(sequences), GEI_SIZE**2), np.float32)
    for row, frames in zip(pixels, sequences, strict=True):
        row[:] = gei.resize(next(store.read(folder, frames)), GEI_SIZE, GEI_SIZE).ravel()
    pixels /= 255
    return pixels
