"""The parts that a study is made of: backbones, modalities, losses and data sets."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from gaitlib.config.datasets import DATASETS, Dataset, Strict
from gaitlib.files import packaged_table

Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")]  # it becomes part of file names
Label = Annotated[str, Field(max_length=80)]  # in tables and figures; empty is the name
# Baselines, columns and cache folders have these names.
RESERVED = {"raw", "pca", "whitened", "none", "geis", "silhouettes", "flow", "synthetic"}
RESERVED |= {f"{name}-cleaned" for name in ("raw", "pca", "whitened")} | {"baseline-gei"}
REPLACEABLE = {"contour"}  # stored runs may have a part of the user's own under this name


class Backbone(Strict):
    label: Label = ""
    application: str = ""  # its name in keras.applications; without one, notebook 03 defines it
    scaling: Literal["bytes", "signed", "caffe", "torch"] = "bytes"  # what its weights expect
    parameters: float = 0  # without the top, to tell whether a preset really is this backbone
    schedule: Literal["mobilenet", "efficientnet", "convnext"] = "mobilenet"  # whose epochs
    sets: bool = False  # whether it takes a set of frames at once
    size_multiple: PositiveInt = 1  # of image_size, for its strips


class Modality(Strict):
    label: Label = ""
    many: bool = False  # images a sequence, as against one
    colour: bool = False
    schedule: Literal["gei", "head", "leg", "hconl", "sh", "of"] = "gei"  # whose epochs and batch
    store: Literal["", "gei", "silhouettes", "flow", "contour"] = ""  # empty is the user's own
    settings: list[str] = []  # those that change its images after they are stored

    @property
    def is_contour(self) -> bool:
        """Whether it is stored as the edges of all frames, and not as images."""
        return self.store == "contour"


class Loss(Strict):
    label: Label = ""


class Catalog(Strict):
    backbones: dict[Name, Backbone] = {}
    modalities: dict[Name, Modality] = {}
    losses: dict[Name, Loss] = {}
    datasets: dict[Name, Dataset] = {}

    def joined(self, own: Catalog) -> Catalog:
        """With a user's additions. They may not pass for something that exists."""
        for kind, entries in own:
            if taken := entries.keys() & {*getattr(self, kind), *RESERVED} - REPLACEABLE:
                raise ValueError(f"catalog.{kind}.{min(taken)}: that name is taken. Choose another")
        for name, modality in own.modalities.items():
            if modality.store or modality.settings:
                raise ValueError(f"catalog.modalities.{name}: store and settings are gaitlib's")
        return Catalog.model_construct(**{kind: rows | getattr(own, kind) for kind, rows in self})

    def check(self, kind: str, names: Iterable[str]) -> None:
        known = list(getattr(self, kind))
        for name in names:
            if name not in known:
                raise ValueError(
                    f"{name!r:.60} is none of the {kind}: {', '.join(known)}. Did you mean"
                    f" {difflib.get_close_matches(name, known, 1, 0)[0]}? One of your own needs"
                    f" [catalog.{kind}.NAME] in the profile"
                )

    def label(self, name: str) -> str:
        """Of a backbone or a modality. A name that has none is shown as it is."""
        entries: Mapping[str, Any] = self.modalities | self.backbones
        return entries[name].label or name if name in entries else name

    def has_frames(self, modalities: Iterable[str]) -> bool:
        return any(self.modalities[name].many for name in modalities)

    def store_of(self, modality: str) -> str:
        """Its folder in a run's cache."""
        return self.modalities[modality].store or modality


BUILT_IN = Catalog(**packaged_table("catalog.toml"), datasets=DATASETS)
MODALITIES: tuple[str, ...] = ("gei", "head", "leg", "hconl", "sh", "of")  # the paper's
PAPER_BACKBONES = tuple(name for name, entry in BUILT_IN.backbones.items() if entry.application)
PAPER_COMBINATIONS = ["gei+sh", "gei+of", "head+leg", "gei+hconl"]
FAVOURITE = "gei+hconl"  # the paper's; it stands for a run wherever one combination has to


def in_order(modalities: Iterable[str]) -> tuple[str, ...]:
    """The paper's as it lists them, then the others."""
    given = set(modalities)
    return (*(name for name in MODALITIES if name in given), *sorted(given - set(MODALITIES)))
