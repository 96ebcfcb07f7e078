"""The bookkeeping of notebook 01: where the frames are kept, and which of them to show."""

import shutil
from heapq import nlargest

import numpy as np
import pandas as pd

from gaitlib import GaitError, files
from gaitlib.config.keys import Key
from gaitlib.config.protocols import as_ranges
from gaitlib.data import inventory, store
from gaitlib.runs import lineage, transfer
from gaitlib.runs.record import MISSING_EVIDENCE
from gaitlib.runs.run import Run, source_of

MOST_SHOWN = 60, 200  # takes and subjects, in the picture of what the data covers


class Reading:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._input_direction = heading = lineage.select_input_direction(run)
        self.folder = run.cached(
            "silhouettes",
            lambda to: inventory.build(to, run.data, run.videos, run.settings.entry(), heading),
        )
        self.sequences = files.read_csv(self.folder / "sequences.csv")
        self.source = files.read_json(self.folder / "source.json")
        self.index = store.read_index(self.folder)
        is_marked = self.source["is_marked_synthetic"]
        if run.settings.data and is_marked is not None:  # `Run` only looked for a marker
            run.settings = run.settings.changed(synthetic=is_marked)

    def __repr__(self) -> str:
        return inventory.summary(self.sequences)

    def coverage(self) -> pd.DataFrame:
        """Usable sequences by take and subject. Of a large data set, only the first of each."""
        keys = pd.DataFrame(list(self.index))
        keys["take"] = keys["condition"] + "-" + keys["take"].astype(str)
        for column, most in zip(("take", "subject"), MOST_SHOWN, strict=True):
            keys = keys[keys[column].isin(keys[column].unique()[:most])]
        return keys.groupby(["take", "subject"], sort=False).size().unstack(fill_value=0)

    def example(self, count: int) -> dict[str, np.ndarray]:
        """A few frames of one walk, each put back in its place in the picture."""
        subject = self.coverage().sum().idxmax()
        own = [key for key in self.index if key.subject == subject]
        key = min(own, key=lambda key: abs(key.view - 54) if isinstance(key.view, int) else 0)
        frames = self.index[key]
        frames = frames[np.unique(np.linspace(0, len(frames) - 1, count).astype(int))]
        pictures = {}
        for frame, body in zip(frames, store.read(self.folder, frames), strict=True):
            shape = np.maximum((frame["frame_height"], frame["frame_width"]), body.shape)
            picture = pictures[f"frame {frame['number']}"] = np.zeros(shape, np.uint8)
            picture[frame["top"] :, frame["left"] :][: len(body), : body.shape[1]] = body
        return pictures

    def oddest(self, count: int, frames: int) -> dict[str, list[np.ndarray]]:
        """The bodies around the largest jumps in height. Aligned frames and GEIs have none."""

        def jumps(key: Key) -> np.ndarray:
            return np.abs(np.diff(np.log(self.index[key]["height"])))

        keys = self.index if self.source["kind"] == "masks" else []
        rows = {}
        for key in nlargest(count, keys, key=lambda key: jumps(key).max()):
            around = self.index[key][max(jumps(key).argmax() + 1 - frames // 2, 0) :][:frames]
            rows[key.label] = list(store.read(self.folder, around))
        return rows

    def split(self) -> str:
        """A split that cannot work is only named here, since notebook 02 needs none."""
        try:
            train, test = transfer.split(self.run)
        except GaitError as error:
            return f"These data cannot be trained on or scored yet. {error}"
        people = [len({key.subject for key in side}) for side in (train, test)]
        summary = f"{people[0]:,} subjects are for training, and {people[1]:,} for testing."
        shared_names = transfer.find_shared_names(self.run.settings, test)
        if shared_names:
            summary += (
                f" The test subjects {as_ranges(shared_names):.200} have the names of training"
                " subjects of the source model, and were not recognized by their recordings. If"
                " they are the same people, leave them out of test_subjects."
            )
        source = source_of(self.run.settings)
        if source and not lineage.has_complete_evidence(source):
            summary += f" {MISSING_EVIDENCE}."
        return summary

    def finish(self) -> None:
        table = self.run.out / "sequences.csv"
        shutil.copyfile(self.folder / "sequences.csv", table)
        # A model that is only scored still expects the direction of its own training data.
        source = source_of(self.run.settings) if self.run.settings.model else None
        self.run.finish(
            "preprocess",
            [table, self.folder / files.CACHE_KEY],
            fingerprint=self.run.fingerprint,
            content=files.digest(list(self.index), store.content_digest(self.index.values())),
            input_direction=self._input_direction,
            direction=(
                lineage.read_direction(source) if source else lineage.measure_direction(self.folder)
            ),
            **self.source,
        )
