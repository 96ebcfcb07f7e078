"""What a data set is: its folder layouts, its split and its protocols."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from gaitlib.config import patterns
from gaitlib.config.keys import Key, person
from gaitlib.config.patterns import Kind, Layouts, Match
from gaitlib.files import packaged_table

NumberOrName = Annotated[int | str, AfterValidator(lambda v: int(v) if str(v).isdecimal() else v)]
Takes = dict[str, list[NumberOrName]]  # condition: takes
Pattern = Annotated[str, AfterValidator(patterns.checked)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Selection(Strict):
    """The sequences that fit every field given. In a name, * stands for any text."""

    condition: list[str] = []
    take: list[NumberOrName] = []
    view: list[NumberOrName] = []
    scene: list[int] = []
    first: bool = False  # only each subject's first of those
    listed: bool = False  # only the partition file's probes
    rest: bool = False  # only what the other side of the match does not take

    def __str__(self) -> str:
        return "; ".join(
            name if value is True else f"{name} {', '.join(map(str, value))}"
            for name, value in self
            if value
        )


# Each group has a name, and is the takes of the condition of that name, or else a selection.
Groups = dict[str, list[NumberOrName] | Selection]


class Protocol(Strict):
    """Every gallery group is matched with every probe group, unless they are `paired` by name."""

    gallery: Groups
    probes: Groups
    cross_condition_takes: list[int] = []  # if given, both sides use these where conditions differ
    paired: bool = False
    scorer: Literal["grid", "retrieval"] = "grid"  # a gallery for each view, or one for all
    absent: Literal["miss", "left out"] = "miss"  # a probe whose subject is not in the gallery
    other_cameras: bool = False  # a probe does not meet its own subject at its own view
    skip_views: list[NumberOrName] = []
    overall: str = ""  # the probe group that stands for all, in place of their mean
    listed: list[Key] = []  # filled in from the partition file

    @field_validator("gallery", "probes")
    @classmethod
    def _lower_case(cls, groups: Groups) -> Groups:
        return {name.lower(): group for name, group in groups.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, takes in self.gallery.items():
            probed = self.probes.get(name, [])
            if isinstance(takes, list) and isinstance(probed, list):
                forms = {person(str(take)) for take in probed}
                if shared := [take for take in takes if person(str(take)) in forms]:
                    raise ValueError(f"{name} takes {shared} are both gallery and probe")
        if self.paired and self.gallery.keys() != self.probes.keys():
            raise ValueError("paired needs the same names in gallery and in probes")
        if self.other_cameras and self.scorer == "grid":
            raise ValueError("other_cameras is for retrieval: the grid never counts a view's own")
        if self.overall and self.overall not in self.probes:
            raise ValueError(f"overall must be one of the probes: {', '.join(self.probes)}")
        return self

    @property
    def needs_list(self) -> bool:
        groups = [*self.gallery.values(), *self.probes.values()]
        return any(isinstance(group, Selection) and group.listed for group in groups)


class Dataset(Strict):
    """Each field is explained in docs/benchmarks.md."""

    layouts: dict[Kind, list[Pattern]]
    opengait_names: Pattern = "{subject}/{condition}-{take}/{view}"  # label/type/view
    schedule: Literal["casia-b", "outdoor-gait"] = "casia-b"  # whose epochs and batch sizes
    claims: Literal["", "casia-b", "outdoor-gait"] = ""  # which of the paper's claims and tables
    train_subjects: list[str] = []
    test_subjects: list[str] = []
    partition_file: str = ""  # OpenGait's, where the split follows no rule
    unlabelled: str = ""  # the subject under which probes without labels are filed
    sequences: int = 0  # in a whole copy; only one compares with published scores
    same_subjects_as: str = ""  # another data set, in which the same names are the same people
    standard_preprocessing: bool = False  # masks are used as published, so that scores compare
    aligned_images: bool = False  # its folders of masks come aligned, and are used as they are
    numbered_subjects: bool = False
    conditions: list[str] = []
    # The paper's nm, bg and cl: what each may be called here.
    roles: dict[str, list[str]] = {
        "nm": ["nm", "normal", "fn"],
        "bg": ["bg", "bag", "fb"],
        "cl": ["cl", "coat"],
    }
    protocols: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]{0,39}$")], Protocol] = {}

    def subject_name(self, name: str) -> str:
        return self._layouts.subject_name(name)

    def recognise(self, path: str, *kinds: Kind) -> Match | None:
        return self._layouts.recognise(path, *kinds)

    def opengait_key(self, label: str, kind: str, view: str) -> Key | None:
        """The key of what OpenGait calls a sequence's label, type and view."""
        match = self._opengait.recognise(f"{label}/{kind}/{view}", "pickle")
        return match.key if match and not match.start else None

    @cached_property
    def _layouts(self) -> Layouts:
        return Layouts(self.layouts, self.conditions, self.numbered_subjects)

    @cached_property
    def _opengait(self) -> Layouts:
        names = patterns.alternatives(self.opengait_names)
        return Layouts({"pickle": names}, self.conditions, self.numbered_subjects)


DATASETS = {name: Dataset(**entry) for name, entry in packaged_table("datasets.toml").items()}
