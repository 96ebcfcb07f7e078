"""Every setting, read from a profile and checked once. The defaults are the paper's."""

import difflib
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from gaitlib import GaitError
from gaitlib.config import partitions, patterns
from gaitlib.config.catalog import (
    BUILT_IN,
    PAPER_BACKBONES,
    PAPER_COMBINATIONS,
    Backbone,
    Catalog,
    Loss,
    Modality,
    in_order,
)
from gaitlib.config.datasets import Dataset, Strict, Takes
from gaitlib.config.merging import Values, merge
from gaitlib.config.partitions import Partition
from gaitlib.files import from_project

SYNTHETIC_MARKER = "SYNTHETIC.txt"  # keeps the walkers labelled when they are given as data

Share = Annotated[float, Field(ge=0, le=1)]
Pixels = Annotated[int, Field(ge=32, le=1024)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Box = tuple[Share, Share, Share, Share]


class Walkers(Strict):
    subjects: int = Field(default=40, ge=2, le=9999)
    train_subjects: PositiveInt = 24
    frames: int = Field(default=40, ge=10, le=100)
    views: list[Annotated[int, Field(ge=0, lt=360)]] = Field(
        default=list(range(0, 181, 18)), min_length=1
    )
    videos: bool = True
    gaitnet_layout: bool = False  # Outdoor-Gait as GaitNet keeps it, not as it is released
    seed: NonNegativeInt = 0


class Training(Strict):
    """People on whom an inherited model was trained."""

    dataset: str
    data: str
    subjects: list[str]  # names or ranges
    count: int


@dataclass(frozen=True)
class Affects:
    """What depends on a setting. Every list of settings is derived from these."""

    stage: Literal["preprocess", "modalities", "train", "evaluate", "report", "nothing"]  # and on
    # Whether it is in every branch's hash. Others get there through the pixels, or for one branch.
    # "when changed" keeps the hashes of branches that were trained before the setting existed.
    hashed: Literal["always", "when changed", ""] = ""
    noted: bool = False  # under each table, where it is not the paper's
    saved: bool = False  # with a model, which needs it to read new clips
    inherited: bool = True  # by a run that takes this one's model
    fixed: bool = False  # and that run may not change it
    only_trains: bool = False  # once a model is trained, it has no effect


DATA, SPLIT = Affects("preprocess", inherited=False), Affects("train", inherited=False)
GRID, SCORING = Affects("train"), Affects("evaluate")
LOCAL = Affects("nothing", inherited=False)
CROP = Affects("modalities", noted=True, saved=True, fixed=True)
SCHEDULE = Affects("train", only_trains=True)
TRAINING = Affects("train", "always", noted=True, only_trains=True)
BEYOND = Affects("train", "when changed", noted=True, only_trains=True)
SHAPE = Affects("train", "when changed", noted=True, fixed=True)
FEEDING = Affects("train", "when changed", noted=True, saved=True)


class Settings(Strict):
    """Each is explained in docs/settings.md."""

    # Data
    dataset: Annotated[str, DATA] = "casia-b"
    data: Annotated[str, DATA] = ""
    videos: Annotated[str, DATA] = ""
    pattern: Annotated[str, AfterValidator(patterns.checked), DATA] = ""
    synthetic: Annotated[bool, LOCAL] = False  # a run finds it out from the data
    train_subjects: Annotated[list[str], SPLIT] = []
    test_subjects: Annotated[list[str], SPLIT] = []
    partition: Annotated[str, SPLIT] = ""
    partition_lists: Annotated[Partition, SPLIT] = Partition()  # filled in from that file
    validation_subjects: Annotated[NonNegativeInt, SPLIT] = 0
    validation_fold: Annotated[NonNegativeInt, SPLIT] = 0
    gallery: Annotated[Takes, SPLIT] = {}
    probes: Annotated[Takes, SPLIT] = {}
    walkers: Annotated[Walkers, DATA] = Walkers()
    # The user's own parts and settings
    catalog: Annotated[Catalog, Affects("preprocess", saved=True)] = Catalog()
    extra: Annotated[dict[str, JsonValue], replace(FEEDING, stage="modalities")] = {}
    # An earlier run's model. Own data is turned to walk as that run's did.
    model: Annotated[str, DATA] = ""
    fine_tune: Annotated[str, DATA] = ""
    trained_on: Annotated[list[Training], SPLIT] = []  # filled in from that run
    # Modalities
    aligned_size: Annotated[Pixels, replace(CROP, hashed="always")] = 224
    clean_masks: Annotated[bool, replace(FEEDING, stage="modalities")] = False
    frames: Annotated[int, Field(ge=1, le=1000), replace(CROP, fixed=False)] = 30
    head_box: Annotated[Box, CROP] = (0.0, 0.19, 0.33, 0.63)  # estimates: the paper gives neither
    leg_box: Annotated[Box, CROP] = (0.60, 1.0, 0.22, 0.78)
    # The grid
    recipe: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]{0,100}$"), SCORING] = "paper"
    backbones: Annotated[list[str], Field(min_length=1), SCORING] = list(PAPER_BACKBONES)
    combinations: Annotated[list[str], Field(min_length=1), Affects("modalities")] = (
        PAPER_COMBINATIONS
    )
    trainings: Annotated[list[Literal["separate", "joint"]], Field(min_length=1), GRID] = [
        "separate"
    ]
    seeds: Annotated[list[Seed], Field(min_length=1), SCORING] = [0]
    # axis: choice: the settings that it changes
    sweep: Annotated[dict[str, dict[str, Values]], Affects("report", inherited=False)] = {}
    # Training. Whatever a table leaves out takes the paper's value.
    weights: Annotated[dict[str, str], Affects("train", fixed=True)] = {}
    image_size: Annotated[Pixels, replace(SHAPE, hashed="always")] = 224
    image_width: Annotated[Pixels | Literal[0], SHAPE] = 0
    epochs: Annotated[dict[str, PositiveInt], SCHEDULE] = {}
    batch_size: Annotated[dict[str, PositiveInt], SCHEDULE] = {}
    augment: Annotated[dict[str, bool], SCHEDULE] = {}
    rotation: Annotated[float, Field(ge=0, le=180), replace(SCHEDULE, noted=True)] = 20
    shift: Annotated[Share, replace(SCHEDULE, noted=True)] = 0.2
    reshape: Annotated[float, Field(ge=0, le=0.5), BEYOND] = 0
    optimizer: Annotated[Literal["sgd", "adamw", "muon"], TRAINING] = "sgd"
    learning_rate: Annotated[float, Field(gt=0), TRAINING] = 1e-4
    momentum: Annotated[Share, TRAINING] = 0.9
    weight_decay: Annotated[float, Field(ge=0), TRAINING] = 0
    schedule: Annotated[Literal["constant", "cosine"], TRAINING] = "constant"
    decay_at: Annotated[list[Share], BEYOND] = []
    stride: Annotated[Literal[4, 8, 16, 32], SHAPE] = 32
    strip_units: Annotated[int, Field(ge=0, le=1024), SHAPE] = 0
    loss: Annotated[str, BEYOND] = "softmax"
    classifier_weight: Annotated[float, Field(ge=0), BEYOND] = 0
    walks_a_person: Annotated[int, Field(ge=2), BEYOND] = 4
    balance: Annotated[Share, BEYOND] = 0
    view_gates: Annotated[int, Field(ge=0, le=100), SHAPE] = 0
    width: Annotated[int, Field(ge=4, le=512), SHAPE] = 32
    set_size: Annotated[int, Field(ge=1, le=200), SHAPE] = 30
    snippet: Annotated[int, Field(ge=1, le=15), replace(SHAPE, saved=True)] = 1
    snippet_gap: Annotated[int, Field(ge=1, le=15), replace(SHAPE, saved=True)] = 1
    clip_length: Annotated[int, Field(ge=8, le=100), SHAPE] = 28
    mask_noise: Annotated[Share, BEYOND] = 0
    test_sets: Annotated[int, Field(ge=0, le=200), FEEDING] = 0
    min_steps: Annotated[NonNegativeInt, BEYOND] = 0
    whiten: Annotated[float, Field(ge=0, lt=1), BEYOND] = 0
    whiten_between: Annotated[Share, BEYOND] = 0
    whiten_sequences: Annotated[NonNegativeInt, BEYOND] = 0
    hidden_units: Annotated[NonNegativeInt, TRAINING] = 4096
    batch_norm_momentum: Annotated[Share, TRAINING] = 0.99
    freeze_batch_norm: Annotated[bool, BEYOND] = False
    bfloat16: Annotated[bool, BEYOND] = False
    max_steps: Annotated[NonNegativeInt, TRAINING] = 0
    method_version: Annotated[int, Affects("train", "always")] = 1
    allow_cpu: Annotated[bool, Affects("nothing")] = False
    gpu_path: Annotated[Literal["auto"] | bool, Affects("train", inherited=False)] = "auto"
    # Evaluation
    fusion_weights: Annotated[
        dict[str, PositiveFloat], Affects("evaluate", noted=True, saved=True)
    ] = {}
    metric: Annotated[Literal["cosine", "euclidean"], SCORING] = "cosine"
    subsets: Annotated[Literal["pairs", "all"], SCORING] = "pairs"
    published: Annotated[str, Affects("report", inherited=False)] = ""
    with_names: Annotated[bool, Affects("report", inherited=False)] = False

    @model_validator(mode="before")
    @classmethod
    def _read_partition(cls, values: Values) -> Values:
        if not values.get("partition"):
            return values | {"partition_lists": Partition()}
        path = from_project(values["partition"])
        if dict(values.get("partition_lists", {})).get("file") == str(path) and not path.exists():
            return values
        return values | {"partition_lists": partitions.read(path)}

    @field_validator(
        "dataset", "optimizer", "schedule", "loss", "metric", "subsets", "gpu_path", mode="before"
    )
    @classmethod
    def _any_case(cls, name: Any) -> Any:
        return name.strip().lower() if isinstance(name, str) else name

    @field_validator("recipe", mode="before")
    @classmethod
    def _free_recipe_name(cls, name: Any) -> str:
        if name in ("baseline", "external"):
            raise ValueError("that name is reserved")
        return str(name)

    @field_validator("backbones", "trainings", "combinations", mode="before")
    @classmethod
    def _lower_case(cls, names: list) -> list[str]:
        return [str(name).lower().replace(" ", "") for name in names]

    @field_validator("train_subjects", "test_subjects", mode="before")
    @classmethod
    def _subjects_are_text(cls, names: list) -> list[str]:
        return [str(name).strip() for name in names]

    @field_validator("combinations")
    @classmethod
    def _one_spelling(cls, combinations: list[str]) -> list[str]:
        parts = [combination.split("+") for combination in combinations]
        if any(len(set(names)) < len(names) for names in parts):
            raise ValueError("join different modalities with +")
        return list(dict.fromkeys("+".join(in_order(names)) for names in parts))

    @field_validator("backbones", "trainings", "seeds")
    @classmethod
    def _once_each(cls, values: list) -> list:
        return list(dict.fromkeys(values))

    @field_validator("head_box", "leg_box")
    @classmethod
    def _box_has_area(cls, box: Box) -> Box:
        if not (box[0] < box[1] < 1.001 and box[2] < box[3] and max(box[0], box[2]) < 0.98):
            raise ValueError("give [top, bottom, left, right] with top < bottom and left < right")
        return box

    @model_validator(mode="after")
    def _known_names(self) -> Self:
        parts = self.parts
        parts.check("datasets", [self.dataset])
        parts.check("backbones", [*self.backbones, *self.weights])
        parts.check("losses", [self.loss])
        tables = [*self.epochs, *self.batch_size, *self.augment, *self.fusion_weights]
        parts.check("modalities", [*self.modalities, *tables])
        return self

    @model_validator(mode="after")
    def _consistent_data(self) -> Self:
        if bool(self.gallery) != bool(self.probes):
            known = self.parts.datasets[self.dataset].conditions
            for name in [*self.gallery, *self.probes]:
                if known and name.lower() not in known:
                    nearest = difflib.get_close_matches(name.lower(), known, 1, 0)[0]
                    raise ValueError(
                        f"{self.dataset} has no condition {name}. Did you mean {nearest}?"
                    )
            raise ValueError("give both gallery and probes, or neither")
        if self.videos and not self.data:
            raise ValueError("videos need the silhouettes that go with them: give data too")
        if self.validation_fold and not self.validation_subjects:
            raise ValueError("validation_fold needs validation_subjects, the size of a fold")
        if self.model and self.fine_tune:
            raise ValueError("a model is either scored as it is or fine-tuned: give one run")
        self.entry()  # checks a custom protocol
        return self

    @model_validator(mode="after")
    def _consistent_training(self) -> Self:
        if self.image_width > self.image_size:
            raise ValueError("image_width may not exceed image_size")
        if self.stride < 32 and self.image_size % self.stride:
            raise ValueError("image_size must be a multiple of stride")
        smallest = min(self.for_modality("batch_size", m) or 0 for m in self.modalities)
        if self.loss != "softmax" and smallest < 2 * self.walks_a_person:
            raise ValueError(
                f"the {self.loss} loss needs a batch_size of {2 * self.walks_a_person} or more"
            )
        if self.classifier_weight and self.loss == "softmax":
            raise ValueError("classifier_weight adds a classifier to another loss than softmax")
        for name in self.backbones:
            backbone = self.parts.backbones[name]
            if backbone.sets and not self.strip_units:
                raise ValueError(f"{name} needs strip_units. Start from its profile")
            has_contour = any(self.parts.modalities[m].is_contour for m in self.modalities)
            if backbone.sets and has_contour and not self.test_sets:
                raise ValueError("contour needs test_sets, the number of clips that are averaged")
            if self.view_gates and name != "plain":
                raise ValueError(f"view_gates are for plain. Set them to 0 for {name}")
            if self.image_size % backbone.size_multiple:
                raise ValueError(
                    f"the strips of {name} need an image_size of {backbone.size_multiple} or a"
                    " multiple"
                )
        return self

    @property
    def parts(self) -> Catalog:
        """Those of gaitlib and those of the user."""
        return BUILT_IN.joined(self.catalog)

    @property
    def modalities(self) -> tuple[str, ...]:
        """Those that the combinations use."""
        return in_order(part for name in self.combinations for part in name.split("+"))

    def for_modality(self, table: Literal["epochs", "batch_size", "augment"], name: str) -> Any:
        """The user's value for it, or for the modality that it follows. None is the paper's."""
        values = getattr(self, table)
        return values.get(name, values.get(self.parts.modalities[name].schedule))

    def entry(self) -> Dataset:
        """The data set's table entry, with the user's pattern, split and protocol put in."""
        dataset, lists = self.parts.datasets[self.dataset], self.partition_lists
        fields = dataset.model_dump()
        if self.pattern:
            fields["layouts"] = patterns.with_pattern(fields["layouts"], self.pattern)
            fields["opengait_names"] = f"{self.pattern} | {dataset.opengait_names}"
        if self.train_subjects or self.test_subjects:
            fields |= {"train_subjects": self.train_subjects, "test_subjects": self.test_subjects}
        elif self.partition or not self.data:
            fields |= {"train_subjects": lists.train, "test_subjects": lists.test}
        for name, protocol in dataset.protocols.items():
            if protocol.needs_list and not self.validation_subjects:
                fields["protocols"][name]["listed"] = lists.probe_keys(dataset)
        if self.gallery:
            fields["protocols"] = {"custom": {"gallery": self.gallery, "probes": self.probes}}
        return Dataset(**fields)

    @property
    def dataset_label(self) -> str:
        """The data set's name in every output."""
        return f"synthetic-{self.dataset}" if self.synthetic or not self.data else self.dataset

    @property
    def data_name(self) -> str:
        return self.data or f"walkers of seed {self.walkers.seed}"

    @property
    def image_shape(self) -> tuple[int, int]:
        return self.image_size, self.image_width or self.image_size

    def weights_of(self, backbone: str) -> str:
        if not self.parts.backbones[backbone].application:
            return "none"
        for_all = {self.weights.get(name, "imagenet") for name in PAPER_BACKBONES}
        return self.weights.get(backbone, for_all.pop() if len(for_all) == 1 else "imagenet")

    def check_unchanged(self, used: Settings) -> None:
        """Raise `GaitError` if a notebook replaced or edited these settings to make `used`."""
        names = [name for name in AFFECTS if getattr(used, name) != getattr(self, name)]
        if names:
            raise GaitError(
                f"The notebook changed settings.{names[0]} from {getattr(self, names[0])!r:.80} to"
                f" {getattr(used, names[0])!r:.80}, which the run's records would not show. Set it"
                " in the profile, with --set, or in the notebook's overrides parameter."
            )

    def changed(self, *tables: Values, **changes: Any) -> Settings:
        return validate(reduce(merge, [*tables, changes], self.model_dump()), "The parameters")


AFFECTS = {
    name: next(note for note in field.metadata if isinstance(note, Affects))
    for name, field in Settings.model_fields.items()
}
BEYOND_THE_PAPER = {name for name, affects in AFFECTS.items() if affects.hashed == "when changed"}
SAVED = {name for name, affects in AFFECTS.items() if affects.saved}


def affecting(stage: str) -> set[str]:
    """The settings that a stage's results depend on, those of earlier stages included."""
    order = ["preprocess", "modalities", "train", "evaluate", "report"]
    return {name for name in AFFECTS if AFFECTS[name].stage in order[: order.index(stage) + 1]}


def is_named_weights(weights: str) -> bool:
    """Anything else is a local file."""
    return weights in ("imagenet", "none") or weights.startswith("hf://")


def validate(values: Values, origin: str) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        problems = {}
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                nearest = difflib.get_close_matches(key.lower(), _keys_beside(key), 1, 0)[0]
                problems[key] = f"unknown setting {key}. Did you mean {nearest}?"
            else:  # one bad value for all modalities is one mistake
                line = f"{key} = {problem['input']!r:.80}: {message}" if key else message
                problems.setdefault(key.split(".")[0] + message, line)
        raise GaitError(f"{origin}: " + "\n  ".join(problems.values())) from None


def _keys_beside(key: str) -> list[str]:
    rows: dict[str, type[Strict]] = {
        "backbones": Backbone,
        "modalities": Modality,
        "losses": Loss,
        "datasets": Dataset,
    }
    match key.split("."):
        case ["catalog", kind, name, *_] if kind in rows:
            return [f"catalog.{kind}.{name}.{field}" for field in rows[kind].model_fields]
        case ["catalog", *_]:
            return [f"catalog.{kind}" for kind in rows]
    return [*Settings.model_fields, *(f"walkers.{name}" for name in Walkers.model_fields)]
