"""The systems that can be made of a run's trained branches."""

from collections.abc import Hashable
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from gaitlib.config.records import TrainingJob
from gaitlib.config.settings import Settings
from gaitlib.scoring.scores import BASELINE_METRIC, NONE


class Part(NamedTuple):
    """One vector a sequence, out of one trunk."""

    seed: int
    branch: str  # the modality, or the combination that it was trained in
    modality: str
    test_frames: str


class System(NamedTuple):
    backbone: str
    combination: str
    training: str
    test_frames: str
    seed: int
    parts: list[Hashable]  # concatenated in this order


def list_systems(jobs: list[TrainingJob], settings: Settings) -> list[System]:
    """For one backbone: the paper's combinations, and the controls that cost no training."""
    systems, backbone, has_frames = [], jobs[0].backbone, settings.parts.has_frames
    for job in jobs:
        groups = [branch.modalities for branch in job.branches]
        alone = [group[0] for group in groups if len(group) == 1]
        subsets = [
            subset for size in range(1, len(alone) + 1) for subset in combinations(alone, size)
        ]
        if settings.subsets == "pairs":
            subsets = [
                s
                for s in subsets
                if len(s) in (1, 2, len(alone)) or "+".join(s) in settings.combinations
            ]
        for training, group in [("separate", s) for s in subsets] + [
            ("joint", g) for g in groups if g[1:]
        ]:
            name = "+".join(group)
            tested_on = ("set",) if settings.parts.backbones[backbone].sets else ("one", "all")
            for frames in tested_on if has_frames(group) else (NONE,):
                parts: list[Hashable] = [
                    Part(
                        job.seed,
                        name if training == "joint" else m,
                        m,
                        "all" if frames == "all" and has_frames([m]) else "one",
                    )
                    for m in group
                ]
                systems.append(System(backbone, name, training, frames, job.seed, parts))
    # Two GEI networks from different seeds: what a plain ensemble gains, with no second modality.
    seeds = sorted(system.seed for system in systems if system.combination == "gei")
    for pair in zip(seeds[::2], seeds[1::2], strict=False):
        systems.append(
            System(
                backbone,
                "gei+gei",
                "separate",
                NONE,
                pair[0],
                [Part(seed, "gei", "gei", "one") for seed in pair],
            )
        )
    return systems


def strip_size(settings: Settings) -> int:
    """The values in a part, where vectors are matched part by part as they were trained; else 0.

    That is GaitSet's and GaitBase's way. Whitening mixes the strips.
    """
    trained_so = settings.loss == "euclidean-triplet" and not settings.whiten
    return settings.strip_units if trained_so else 0


def get_metric(system: System, settings: Settings) -> str:
    """Return the metric of `system`. The `metric` setting applies only to the networks."""
    return BASELINE_METRIC if system.training == NONE else settings.metric


def describe(
    systems: list[System], settings: Settings, protocol: str, flow_source: str
) -> pd.DataFrame:
    """The system columns and the seed of each. Systems that are not trained are the baselines."""
    rows = [
        {
            "dataset": settings.dataset_label,
            "protocol": f"{protocol}-validation" if settings.validation_subjects else protocol,
            "recipe": "baseline" if system.training == NONE else settings.recipe,
            "backbone": system.backbone,
            "combination": system.combination,
            "training": system.training,
            "test_frames": system.test_frames,
            "flow_source": flow_source if "of" in system.combination.split("+") else NONE,
            "metric": get_metric(system, settings),
            "seed": system.seed,
        }
        for system in systems
    ]
    return pd.DataFrame(rows)
