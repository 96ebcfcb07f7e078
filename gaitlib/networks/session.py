"""Train what a job still lacks, after saying how long that will take."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
from filelock import AcquireReturnProxy, Timeout

from gaitlib import GaitError
from gaitlib.config.catalog import in_order
from gaitlib.networks import backbones, contracts, devices
from gaitlib.networks.backend import keras
from gaitlib.networks.training import Network
from gaitlib.processes import hold, progress
from gaitlib.runs import workers
from gaitlib.runs.branches import FULL, Branch
from gaitlib.runs.job import Job

TIMED_CALLS = 8
WORTH_TIMING = 7e8  # pixels; the smallest network has seen fewer within minutes


def train(
    job: Job, fit: Callable, embed: Callable, network_for: Callable, feed: Any
) -> keras.Model:
    """Returns the trunk of the last modality, to look at."""
    devices.tune(job.settings)
    precision = keras.config.dtype_policy().name
    planned = partial(job.plan, fit=fit, embed=embed, precision=precision)
    go_ahead = workers.go_ahead(job.run.record_path(job.name))
    if workers.is_helper():
        hold()
        while not go_ahead.exists():
            time.sleep(0.1)
        job.branches = planned(job.backbone, job.seed)
        _train_branches(job.branches, fit, embed)
        raise SystemExit  # the cells below are the first worker's
    job.run.begin(job.name)
    job.branches = planned(job.backbone, job.seed)
    for remark in (remark for branch in job.branches for remark in branch.prepare()):
        print(remark)
    if work := sum(map(_work_left, job.branches)):
        start = job.settings.fine_tune or job.settings.weights_of(job.backbone)
        device = devices.check(job.settings)
        crew = f", in {workers.in_this_job()} workers" if workers.in_this_job() > 1 else ""
        print(f"{job.backbone} from weights {start!r} on {device}, seed {job.seed}{crew}.")
    if work:
        contracts.check_branches(job, network_for, feed)
        _warn_of_unconverged_statistics(job, fit)
    if workers.in_this_job() > 1:
        go_ahead.touch()
    if work > WORTH_TIMING:
        batches_of = partial(feed.Batches, job.images, settings=job.settings)
        _forecast(job, planned, partial(time_left, network_for=network_for, batches_of=batches_of))
    last = job.branches[-1]
    return (_train_branches(job.branches, fit, embed) or _saved_trunks(last))[-1]


def _warn_of_unconverged_statistics(job: Job, fit: Callable) -> None:
    """The user's own `fit` may lack the step that estimates them again."""
    has_step = "estimate_batch_statistics" in inspect.unwrap(fit).__code__.co_names
    momentum = job.settings.batch_norm_momentum
    for branch in job.branches:
        if not (has_step or branch.trained or branch.has_converged_statistics(momentum)):
            print(
                f"WARNING: {branch.name} trains for too few steps for batch_norm_momentum="
                f"{momentum}. In notebook 03's fit, after the loop over epochs, add:"
                " training.estimate_batch_statistics(network.model, batches, branch)"
            )


def _train_branches(branches: list[Branch], fit: Callable, embed: Callable) -> list[keras.Model]:
    """Take the longest that is free, until all are done.

    Returns the trunks of `branches[-1]`, unless a later branch may have taken over its network.
    """
    trunks: list[keras.Model] = []
    waiting = list(branches)
    if workers.in_this_job() > 1:  # alone, the plan's order builds the fewest networks
        waiting.sort(key=_work_left, reverse=True)
    with progress("Training", 1, disable=not any(map(_work_left, branches))) as bar:
        while waiting:
            branch, lock = _first_free(waiting)
            with lock:
                # The bar counts this worker's share.
                work = [_steps_left(each) * each.images_a_step for each in [branch, *waiting]]
                bar.total = bar.n + max(work[0], sum(work) // workers.in_this_job())
                if not branch.trained or not branch.embedded:
                    trunks = _saved_trunks(branch) if branch.trained else fit(branch, bar)
                    if not branch.embedded:
                        for modality, trunk in zip(branch.modalities, trunks, strict=True):
                            embed(branch, modality, trunk)
                    trunks = trunks if branch is branches[-1] else []
    return trunks


def _first_free(waiting: list[Branch]) -> tuple[Branch, AcquireReturnProxy]:
    """Lock it, and take it off the list. If its worker dies, a branch is free again."""
    while True:
        for index, branch in enumerate(waiting):
            with suppress(Timeout):
                lock = branch.lock().acquire(timeout=0)
                return waiting.pop(index), lock
        if workers.is_helper():
            raise SystemExit
        time.sleep(0.2)


def _steps_left(branch: Branch) -> int:
    try:
        return branch.steps_left
    except FileNotFoundError:  # another worker has just finished it, and removed its checkpoint
        return 0


def _work_left(branch: Branch) -> int:
    return workers.pixels(branch, _steps_left(branch))


def _saved_trunks(branch: Branch) -> list[keras.Model]:
    paths = map(branch.model_path, branch.modalities)
    return [backbones.load_trunk(path, branch.recipe["weights"]) for path in paths]


def defined(table: dict[str, Any], name: str, table_name: str) -> Any:
    """A notebook's entry for a name of the catalogue."""
    if name not in table:
        raise GaitError(
            f"Notebook 03 has no {name} in its table `{table_name}`. Add it there, and run from the"
            " folder that holds your notebooks/."
        )
    return table[name]


def first_batches(job: Job, feed: Any) -> dict[str, np.ndarray]:
    """For each modality. A model that is only scored has none, and shows test sequences."""
    found: dict[str, np.ndarray] = {}
    for branch in job.branches:
        if branch.adopted:
            branch = replace(branch, train=branch.test, images=len(branch.test))
        inputs, _ = feed.Batches(job.images, replace(branch, precision=FULL), job.settings)[0]
        found = dict(zip(branch.modalities, inputs, strict=True)) | found
    return {modality: found[modality] for modality in in_order(found)}


def _forecast(job: Job, planned: Callable, time_for: Callable[[list[Branch]], timedelta]) -> None:
    """From a few real steps that are then undone. A long grid's first job times the others too."""
    left = timedelta(seconds=time_for(job.branches).total_seconds() // workers.in_this_job())
    print(f"This job will train for about {left} (h:mm:ss).")
    first, *others = job.run.training_jobs
    if left > timedelta(minutes=10) and others and first == job.name:
        known = job.settings.parts.backbones
        for other in job.run.settings.backbones:
            # Only those that this job's functions can build.
            if (
                other == job.backbone
                or known[other].application
                and known[job.backbone].application
            ):
                every = [each for seed in job.run.settings.seeds for each in planned(other, seed)]
                print(f"All seeds of {other}: about {time_for(every)} for one worker.")


def seconds_a_step(network: Network, batches: Any) -> float:
    """From the gaps between calls, which leave out tracing and the start of `fit`."""
    ends, began = [], time.perf_counter()
    steps_a_call = network.model.steps_per_execution
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: ends.append((float(logs["loss"]), time.perf_counter()))
    )  # reading the loss waits for the device
    stream = devices.stream(batches.for_epoch(0, (1 + TIMED_CALLS) * steps_a_call))
    with devices.quick_arithmetic(batches.settings):
        network.model.fit(stream, shuffle=False, verbose=0, callbacks=[clock])
    network.timing_seconds += time.perf_counter() - began
    return float(np.median(np.diff([moment for _, moment in ends]))) / steps_a_call


def time_left(
    plan: list[Branch],
    network_for: Callable[[Branch], Network],
    batches_of: Callable[[Branch], Any],
) -> timedelta:
    pace: dict[tuple, float] = {}
    seconds = 0.0
    for branch in (branch for branch in plan if not branch.trained):
        if (kind := (branch.network_key, branch.batch_size)) not in pace:
            pace[kind] = seconds_a_step(network_for(branch), batches_of(branch))
        seconds += pace[kind] * _steps_left(branch)
    return timedelta(seconds=round(seconds))
