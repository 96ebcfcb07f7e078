"""How training fills a CPU. Processes with one thread each do more than one with many threads.

A worker is a kernel that runs notebook 03. A job's first worker is the one that the user sees.
The others are helpers: each takes the longest branch that is free, until there is none.
"""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gaitlib.config.settings import Settings

if TYPE_CHECKING:
    from gaitlib.runs.branches import Branch

WORKERS, HELPER = "GAITLIB_WORKERS", "GAITLIB_HELPER"  # variables that tell a kernel its part
THREAD_VARIABLES = [
    "TF_NUM_INTRAOP_THREADS",
    "OMP_NUM_THREADS",  # PyTorch's too
    "PJRT_NPROC",  # JAX's
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTEROP_THREADS",
]
WORTH_A_HELPER = 2e7  # pixels, which the smallest network trains on while a helper starts


class Crew(NamedTuple):
    places: int  # workers at once, over all jobs
    a_job: int  # workers that one job can keep busy
    threads: int  # of each worker


def crew(work: Sequence[float], jobs: int, cores: int, room: int, own_threads: int = 0) -> Crew:
    """For `jobs` alike, whose branches take this `work`, with memory for `room` workers.

    A job lasts as long as its longest branch, so one that dwarfs the rest gets more threads.
    What is already trained is left out of account: the number of threads decides how sums are
    rounded, and a resumed run has to end like one that was never stopped.
    """
    rest = sum(work) - max(work)
    a_job = 1 + round(rest / max(work)) if rest > WORTH_A_HELPER else 1
    places = max(min(cores // (own_threads or 1), room, jobs * a_job), 1)
    return Crew(places, min(a_job, places), own_threads or cores // places)


def pixels(branch: Branch, steps: int) -> int:
    """The measure of work: so many steps take time in proportion to the pixels that they see."""
    return steps * branch.batch_size * sum(math.prod(shape[:-1]) for shape in branch.samples)


def memory_needed(branch: Branch, settings: Settings) -> float:
    """Bytes for one worker, roughly and rather too many."""
    backbone, keras_itself = settings.parts.backbones[branch.backbone], 1.5e9
    weights = 32 * backbone.parameters * len(branch.modalities)  # with the optimiser's, and copies
    walks = 100 * len(branch.train) * math.prod(settings.image_shape) if backbone.sets else 5e8
    return keras_itself + weights + walks + 2000 * pixels(branch, 1)


def own_threads(variables: Mapping[str, str]) -> int:
    """The threads that the user gives each process, or 0."""
    counts = (variables.get(name, "") for name in THREAD_VARIABLES[:3])
    return next((int(count) for count in counts if count.isdecimal() and int(count)), 0)


def in_this_job() -> int:
    return int(os.environ.get(WORKERS, 1))


def is_helper() -> bool:
    return HELPER in os.environ


def go_ahead(record: Path) -> Path:
    """A job's first worker makes this file once it has cleared away what is damaged."""
    return record.with_suffix(".started")
