"""The bookkeeping of notebook 03: one backbone with one seed, and the branches that it needs."""

from collections.abc import Callable

import pandas as pd

from gaitlib.config.records import TrainingJob, job_name
from gaitlib.modalities.images import Modalities
from gaitlib.runs import lineage, onednn, planning, provenance, transfer
from gaitlib.runs.branches import FULL, Branch
from gaitlib.runs.run import Run


class Job:
    def __init__(self, run: Run, backbone: str, seed: int | None, **changes: int | None) -> None:
        """Whatever is empty or None is the profile's. Make it before Keras is imported."""
        run.require("modalities")
        run.require("preprocess")
        self.run = run
        self.changes = {name: value for name, value in changes.items() if value is not None}
        self.settings = run.settings.changed(
            self.changes,
            backbones=backbone or run.settings.backbones,
            seeds=run.settings.seeds if seed is None else seed,
        )
        self._stored_settings = self.settings.changed()  # a copy, since tables can be edited
        self.backbone, self.seed = self.settings.backbones[0], self.settings.seeds[0]
        self.name = job_name(self.backbone, self.seed)
        self.images, self.split = Modalities(run.cache, self.settings), transfer.split(run)
        self.skipped = planning.skipped_combinations(self.settings, self.backbone, self.images)
        for combination, reason in self.skipped.items():
            print(f"Skipping {combination}: {reason}.")
        self.branches = self.plan(self.backbone, self.seed)
        onednn.prefer(self.settings)

    def __repr__(self) -> str:
        return f"{self.run!r}: {self.backbone}, seed {self.seed}"

    def plan(
        self,
        backbone: str,
        seed: int,
        fit: Callable | None = None,
        embed: Callable | None = None,
        precision: str = FULL,
    ) -> list[Branch]:
        self._stored_settings.check_unchanged(self.settings)
        given = self.images, self.split, self.run.branches, fit, embed, precision
        return planning.plan(self.settings, backbone, seed, *given)

    def table(self) -> pd.DataFrame:
        columns = ["name", "images", "batch_size", "epochs", "steps"]
        rows = [[getattr(branch, column) for column in columns] for branch in self.branches]
        return pd.DataFrame(rows, columns=columns)

    def record(self) -> TrainingJob:
        return TrainingJob(
            backbone=self.backbone,
            seed=self.seed,
            changes=self.changes,
            skipped=self.skipped,
            branches=[branch.record() for branch in self.branches],
        )

    def history(self) -> pd.DataFrame:
        return provenance.training_history(self.run.branches, [self.record()])

    def finish(self) -> None:
        made = [path for branch in self.branches for path in branch.files]
        made.append(lineage.write_training_signatures(self.run, self.split.train))
        self.run.finish(self.name, made, **self.record().model_dump(mode="json"))
