"""Check that this machine trains every recipe, and how fast."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gaitlib import GaitError, processes
from gaitlib.config.catalog import BUILT_IN, PAPER_BACKBONES

if TYPE_CHECKING:
    from gaitlib.extras.gpu_check import Outcome

TARGET = 3  # times the authors' speed, on a GPU
LAST_START = 8 * 60  # seconds
REDUCED = (
    "There is no GPU, so this is a REDUCED check: small images, batches and sets, and only the"
    " first layers of the paper's backbones. It shows that the code runs, and nothing about a GPU."
)


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--backbones",
        nargs="+",
        type=str.lower,
        choices=BUILT_IN.backbones,
        default=list(BUILT_IN.backbones),
        metavar="NAME",
        help="default: all. The first of the paper's is also timed",
    )
    command.add_argument(
        "--allow-cpu", action="store_true", help="without a GPU, run a reduced check"
    )


def carry_out(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    processes.hold()
    if not find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "jax" if find_spec("jax") else "torch")
    from gaitlib.extras import gpu_check
    from gaitlib.networks import devices

    reduced = not devices.gpus()
    if reduced and not arguments.allow_cpu:
        raise GaitError(f"{devices.why_no_gpu()}.\nAdd --allow-cpu for a reduced check.")
    precision = gpu_check.select_precision()
    print(f"Checking {devices.describe()} in {precision}. {REDUCED if reduced else ''}", flush=True)
    warning = devices.describe_missing_kernels()
    if warning:
        print(f"{warning}.", flush=True)
    recipes = gpu_check.recipes(reduced)
    recipes = {name: r for name, r in recipes.items() if r.backbones[0] in arguments.backbones}
    timed = next((name for name in arguments.backbones if name in PAPER_BACKBONES), "")
    verdict, failed = "Speed was not measured: that needs one of the paper's backbones.", []
    try:
        verdict = _speed(timed, reduced) if timed else verdict
    except Exception as error:  # each backend has its own
        verdict, failed = f"Speed could not be measured: {_cause(error)}", ["the timing"]

    def attempt(name: str) -> Outcome:
        if not reduced and time.monotonic() - began > LAST_START:
            backbone = recipes[name].backbones[0]
            return gpu_check.Outcome(f"time ran out; check it with --backbones {backbone}")
        try:
            if reduced:
                return gpu_check.compare(recipes[name], 4)
            return processes.apart("training", gpu_check.compare, recipes[name], 32)
        except Exception as error:
            return gpu_check.Outcome(_cause(error))

    print(f"{'':26}{'float32 loss':>14}{'tuned loss':>14}{'cosine':>9}{'peak GB':>9}")
    # Compiling takes most of the time, and needs cores and not the GPU.
    together = 1 if reduced else min(max(processes.cores() // 2, 1), 3)
    with ThreadPoolExecutor(together) as pool:
        outcomes = list(pool.map(attempt, recipes)) if together > 1 else map(attempt, recipes)
    for name, outcome in zip(recipes, outcomes, strict=True):
        if outcome.failure and together > 1:  # it may have lacked only the others' memory
            outcome = attempt(name) if time.monotonic() - began < LAST_START else outcome
        figures = "{:14.3f}{:14.3f}{:9.4f}{:9.1f}".format(*outcome[1:]).replace("nan", "  -")
        state = f"FAILED: {outcome.failure}" if outcome.failure else "ok"
        print(f"{name:26}{figures}  {state}", flush=True)
        failed += [name] if outcome.failure else []
    print(f"{verdict}\nThe check took {(time.monotonic() - began) / 60:.1f} minutes.")
    if failed:
        raise GaitError(f"These did not pass: {', '.join(failed)}.")


def _speed(backbone: str, reduced: bool) -> str:
    from gaitlib.extras.training_speed import measure

    if reduced:
        speed = measure(backbone, seconds=0.5, image_size=32, aligned_size=64)
        outcome = "applies to a GPU, and was NOT TESTED"
    else:
        speed = processes.apart("timing", measure, backbone)
        outcome = "is MET" if speed.times_the_authors >= TARGET else "is NOT MET"
    return (
        f"{backbone} at batch {speed.batch}, in images a second: ours {speed.ours:.0f}, ours with"
        f" free feeding {speed.constant:.0f}, the authors' way {speed.authors:.0f}.\nOurs is"
        f" {speed.times_the_authors:.2f} times theirs. The target of {TARGET} times {outcome}."
    )


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-400:]}"
