"""What a finished training job hands on to the later notebooks."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gaitlib.files import read_json


def job_name(backbone: str, seed: int) -> str:
    return f"train-{backbone}-seed{seed}"


class TrainedBranch(BaseModel):
    modalities: tuple[str, ...]
    folder: str  # in the run's branches/
    embeddings: list[str]  # a file in that folder for each modality
    occlusion: str
    steps: int
    precision: str = "float32"
    recipe: dict[str, Any]  # all that is in its hash

    @property
    def name(self) -> str:
        return "+".join(self.modalities)

    def model_path(self, branches: Path, modality: str) -> Path:
        return branches / self.folder / f"{modality}.keras"

    def read_facts(self, branches: Path) -> dict[str, Any]:
        """Return the content of its `branch.json`."""
        return read_json(branches / self.folder / "branch.json")

    def is_capped(self, branches: Path) -> bool:
        """Return whether `max_steps` shortened its epochs, or left some of them out."""
        epoch_count = len(self.read_facts(branches)["history"])
        return self.steps == self.recipe["max_steps"] or epoch_count < self.recipe["epochs"]


class TrainingJob(BaseModel):
    backbone: str
    seed: int
    changes: dict[str, Any]  # settings that were given to this job alone
    skipped: dict[str, str]  # combinations, and why
    branches: list[TrainedBranch]

    def branch_with(self, modality: str) -> TrainedBranch:
        """The one that was trained on it alone, if there is such a one."""
        return next(branch for branch in self.branches if modality in branch.modalities)
