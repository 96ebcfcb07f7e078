"""`run.json`: what a result came from, as a record and in the words that stand under its tables."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gaitlib import GaitError, files
from gaitlib.config.datasets import Protocol
from gaitlib.config.merging import Values
from gaitlib.config.settings import Settings
from gaitlib.scoring.accounting import Account, listing

WEIGHTS = {"none": "random initial weights", "imagenet": "Keras's ImageNet weights"}
MISSING_EVIDENCE = (
    "A source run of version 0.1 is gone or has neither its cache nor its raw data, so its training"
    " subjects were recognized only by name"
)


class StoredSettings(Settings):
    """Scores stay readable where a later gaitlib had more settings."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _read_partition(cls, values: Values) -> Values:
        """The lists that were scored stay, whatever has become of their file."""
        return values


class BranchTraining(BaseModel):
    """Where and with what one branch of one seed was trained."""

    branch: str
    seed: int
    device: str
    precision: str
    versions: dict[str, str]  # version 0.1 recorded none
    weights_revision: str | None = None


class TrainedBackbone(BaseModel):
    weights: str
    departures: list[str]  # from the paper, each a setting's name and then its value
    fewest_steps: int
    capped: bool  # by max_steps
    skipped: dict[str, str]  # combinations, and why
    device: str
    precision: str = "float32"
    trainings: list[BranchTraining] = []  # `device` and `precision` join those of all these
    weights_revision: str | None = None
    flops: int | None = None  # of a sequence through one trunk
    branch_flops: dict[str, int | None] = {}
    branches: dict[str, str]  # hashes without the seed; seeds are pooled only where these agree


class TrainingShare(BaseModel):
    """How much of the training side had all the modalities of a branch."""

    subjects: int
    sequences: int
    without: list[str]


class RunRecord(BaseModel):
    """Fields that have a default are missing from early runs."""

    format: int = files.FORMAT
    dataset: str  # starts with synthetic- for the walkers
    recipe: str
    synthetic: bool
    whole: bool  # whether the data is a whole copy of a published set
    source: str  # masks, gei, pickle, ...
    frame_size: tuple[int, int] | None = None  # of frames that came aligned: height, width
    grey_edges: bool = False  # whether those have any; version 0.1 cut them off
    flow_source: str
    data_fingerprint: str
    train_subjects: str
    test_subjects: str
    train_count: int
    test_count: int
    train_sequences: int
    test_sequences: int
    left_out: int  # test sequences without flow
    shared_name_count: int = 0  # test subjects named like an earlier model's training subjects
    has_source_evidence: bool = True  # whether all earlier training sequences could be compared
    views: list[int | str]
    account: Account | None = None
    trained_on: dict[str, TrainingShare] = {}
    protocols: dict[str, Protocol]
    backbones: dict[str, TrainedBackbone]
    settings: StoredSettings
    versions: dict[str, str]
    commit: str
    hardware: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / "run.json").is_file():
            raise GaitError(
                f"{folder} holds no scores (run.json is missing). Give the folder of a run that"
                " has been through 04_evaluate.ipynb, or an export of one."
            )
        try:
            return cls.model_validate(files.read_manifest(path))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise GaitError(f"{path} is damaged at {where}: {problem['msg']}.") from None
        except KeyError, TypeError:
            raise GaitError(f"{path} was not written by gaitlib.") from None

    def write(self, folder: Path) -> None:
        files.write_json(folder / "run.json", self.model_dump(mode="json"))

    @property
    def capped(self) -> bool:
        return any(trained.capped for trained in self.backbones.values())

    def sentence(self) -> str:
        """Which data, which people, which weights, and what was reduced."""
        parts = [*self.about_the_data(), *self._about_the_people(), *self._about_the_networks()]
        if self.capped:
            parts.insert(0, "A check that the tables fill, not a result: training was capped")
        return ". ".join(parts) + "."

    def about_the_data(self) -> Iterator[str]:
        settings, name = self.settings, self.settings.dataset
        if self.synthetic:
            data = f"Synthetic walkers in the {name} layout, not real data"
        elif self.whole or not settings.entry().sequences:
            data = f"Real data ({name})"
        else:
            data = f"Real data ({name}, a subset)"
        role = "validation" if settings.validation_subjects else "test"
        training = f"{self.train_count} training and " if self.train_count else ""
        yield f"{data}: {training}{self.test_count} {role} subjects"
        earlier = " and then on ".join(
            f"{training.count} subjects of {training.dataset}" for training in settings.trained_on
        )
        if settings.model:
            yield f"No network was trained in this run. The model was trained on {earlier}"
        elif earlier:
            yield f"Fine-tuned from a model that was trained on {earlier}"
        if self.source == "gei":
            yield "Read from ready-made GEIs"
        if self.source == "pickle":
            size = " of {} x {} px".format(*self.frame_size) if self.frame_size else ""
            edges = "with" if self.grey_edges else "without"
            yield f"Read from aligned pickles{size}, {edges} grey edges and without videos"
        branches = [branch for trained in self.backbones.values() for branch in trained.branches]
        if any("of" in branch.split("+") for branch in branches):
            yield f"Flow is computed from {self.flow_source}"

    def _about_the_people(self) -> Iterator[str]:
        for branch, had in self.trained_on.items():
            if had.sequences < self.train_sequences and not self.settings.model:
                without = f", without {listing(had.without)}" if had.without else ""
                yield (
                    f"The {self._branch_label(branch)} branch trained on {had.subjects} subjects"
                    f" and {had.sequences} of {self.train_sequences} sequences{without}"
                )
        if self.left_out:
            yield f"{self.left_out} test sequences have no flow and are left out of every system"
        if self.shared_name_count:
            yield (
                f"{self.shared_name_count} test subjects have the names of the source model's"
                " training subjects, and were not recognized by their recordings"
            )
        if not self.has_source_evidence:
            yield MISSING_EVIDENCE
        if self.account:
            yield from self.account.remarks()

    def _about_the_networks(self) -> Iterator[str]:
        alike = defaultdict(list)
        for name, trained in self.backbones.items():
            how = WEIGHTS.get(trained.weights, f"the weights {trained.weights}")
            if trained.precision != "float32":
                how += f", in {trained.precision} precision"
            if trained.departures:
                changes = ", ".join(map(self._in_words, trained.departures))
                how += f". This is not the paper's recipe: it has {changes}"
            else:
                how += ", with the paper's settings"
            alike[how].append(self.settings.parts.label(name))
        for how, labels in alike.items():
            yield f"{', '.join(labels)} started from {how}"
        yield from self._describe_mixed_trainings()
        yield from dict.fromkeys(
            f"Skipped {combination}: {why}"
            for trained in self.backbones.values()
            for combination, why in trained.skipped.items()
        )

    def _describe_mixed_trainings(self) -> Iterator[str]:
        trainings = [each for trained in self.backbones.values() for each in trained.trainings]
        recorded = [training.versions for training in trainings if training.versions]
        if 0 < len(recorded) < len(trainings):
            yield "Some branches were trained by gaitlib 0.1, which recorded no library versions"
        values = {"devices": {training.device for training in trainings}}
        for name in dict.fromkeys(name for versions in recorded for name in versions):
            values[f"versions of {name}"] = {each[name] for each in recorded if name in each}
        for name, trained in self.backbones.items():
            revisions = {each.weights_revision or "" for each in trained.trainings} - {""}
            values[f"revisions of the weights of {name}"] = revisions
        for label, distinct in values.items():
            if len(distinct) > 1:
                listed = ", ".join(sorted(distinct))
                yield f"The branches were trained with different {label}: {listed}"

    def _branch_label(self, branch: str) -> str:
        return "+".join(map(self.settings.parts.label, branch.split("+")))

    def _in_words(self, departure: str) -> str:
        name, _, text = departure.partition(" ")
        if name == "loss":
            return f"the {self.settings.parts.losses[text].label or text} loss"
        if re.fullmatch(r"[\w-]+ \w+(/[\w-]+ \w+)+", text):  # a value for each modality
            return f"{name} {self._value(dict(each.split() for each in text.split('/')))}"
        try:
            return f"{name} {self._value(ast.literal_eval(text))}"
        except ValueError, SyntaxError:  # a word
            return departure

    def _value(self, value: object) -> str:
        if isinstance(value, dict):
            label = self.settings.parts.label
            each = [f"{self._value(item)} for {label(key)}" for key, item in value.items()]
            return each[0] if len(each) == 1 else f"({', '.join(each)})"
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self._value, value))})"
        return {"True": "on", "False": "off"}.get(str(value), str(value))
