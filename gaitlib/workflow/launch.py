"""`gaitlib run`: check what can be checked up front, and hand the stale jobs to Snakemake."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gaitlib import GaitError, processes
from gaitlib.config.settings import Settings
from gaitlib.files import PACKAGE, from_project, read_record, write_json
from gaitlib.networks import cuda
from gaitlib.runs import outputs, workers
from gaitlib.runs.run import Run, source_of
from gaitlib.workflow.jobs import Jobs, notebook, plan, stale
from gaitlib.workflow.task import Machine, Task, executed_path, write_settings

# Our records say what is finished, so Snakemake keeps no state that a kill could leave behind.
SNAKEMAKE = "--keep-going --nolock --drop-metadata --ignore-incomplete --scheduler greedy"


def start(run: Run, until: str | None, dry_run: bool, slurm: bool, options: list[str]) -> None:
    """`options` are for Snakemake."""
    jobs = plan(run, until)
    origin = run.settings.data or "the built-in synthetic walkers"
    sweep = f" A sweep of {len(run.variants)} variants." if run.variants else ""
    settings = run.settings
    print(
        f"Recipe {settings.recipe} on {settings.dataset_label}, from {origin}.{sweep}", flush=True
    )
    _check_files(run, jobs)
    cluster = slurm
    if options:
        from snakemake.cli import get_argument_parser

        asked = get_argument_parser().parse_known_args(options, env_vars={})[0]
        dry_run |= bool(asked.dryrun)
        cluster |= asked.profile not in (None, ["none"]) or asked.executor not in (None, "local")
        if not cluster and str(cores := asked.cores or asked.jobs).isdecimal():
            os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)  # every count of the cores heeds it
    if dry_run:
        return _list(run, jobs)
    if slurm:
        options = [*_slurm_profile(), *options]
    processes.hold()
    outputs.claim(run.out)
    try:
        # Unlike Snakemake's own lock, the system frees this one when a run is killed.
        with FileLock(run.out / "run.lock", timeout=0):
            _run_stale(run, jobs, cluster, options)
    except Timeout:
        raise GaitError(
            f"Another run is using {run.out}. Wait for it, or choose another --out."
        ) from None


def _check_files(run: Run, jobs: Jobs) -> None:
    if run.settings.published:
        from gaitlib.report import published

        published.load(run.settings.published)  # a slip in it should not wait for days of training
    for each in (run, *run.variants):
        each.check_folder()
    for job in jobs.values():
        source = notebook(job.stage)
        outputs.check_executed_notebook(executed_path(job.run.out, source, job.name), source)


def _list(run: Run, jobs: Jobs) -> None:
    waiting = stale(jobs)
    for key, job in jobs.items():
        state = "to run" if key in waiting else "done"
        variant = "" if job.run is run else f"  of {job.run.out.name}"
        why = f"  ({waiting[key]})" if waiting.get(key) else ""
        print(f"{state:7}{job.name:30}{notebook(job.stage).name}{variant}{why}")
    print(f"Combinations: {', '.join(run.settings.combinations)}. Output: {run.out}")


def _slurm_profile() -> list[str]:
    if not shutil.which("sbatch"):
        raise GaitError("--slurm needs Slurm's sbatch command, and this machine has none.")
    own = from_project("slurm")
    return ["--profile", str(own if (own / "config.yaml").exists() else PACKAGE / "workflow/slurm")]


def _run_stale(run: Run, jobs: Jobs, cluster: bool, options: Sequence[str]) -> None:
    began, waiting = time.monotonic(), stale(jobs)
    if not waiting and not options:
        asked_for_scores = any(job.stage == "evaluate" for job in jobs.values())
        if asked_for_scores or not read_record(run.out / "settings.json"):
            write_settings(_settings_files(run))
        print(f"Nothing to do: {run.out} is up to date.")
        return
    for key, why in waiting.items():
        if why:
            print(f"Running {jobs[key].name} again: {why}.", flush=True)
    training = [jobs[key] for key in waiting if jobs[key].stage == "train"]
    for job in training:  # its absence is named before any record is given up
        source_of(job.run.settings)
    wanted = [(job.run.settings, job.parameters["backbone"]) for job in training]
    gpus = _check_training(wanted, cluster) if wanted else []
    errors = [run.out / f"{key}.error" for key in jobs]
    for path in errors:
        path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        error_path = Path(directory, "errors.txt")
        error_path.touch()
        succeeded = submit(run, jobs, list(waiting), None if cluster else gpus, options, error_path)
        snakemake_errors = error_path.read_text("utf-8", "replace").strip()
    if not succeeded:
        causes = "\n".join(path.read_text("utf-8") for path in errors if path.exists())
        full = "The disk is full. " if shutil.disk_usage(run.out).free < 2**20 else ""
        reported = f"Snakemake reported:\n{snakemake_errors[-2000:]}\n" if snakemake_errors else ""
        raise GaitError(
            causes or f"{reported}{full}The run stopped. The same command carries on from here."
        )
    if options and stale(jobs):  # Snakemake was asked for something else, such as its graph
        return
    minutes, seconds = divmod(round(time.monotonic() - began), 60)
    result = run.out / "report.html" if "stages/report" in jobs else run.out
    print(f"Done in {minutes} min {seconds} s: {result}")


def _settings_files(run: Run) -> dict[str, Any]:
    return {str(each.out): each.settings.model_dump(mode="json") for each in (run, *run.variants)}


def submit(
    run: Run,
    jobs: Jobs,
    waiting: list[str],
    gpus: list[str] | None,
    options: Sequence[str],
    error_path: Path = Path(os.devnull),
) -> bool:
    """Run the jobs that wait: on a cluster if `gpus` is None, or else on this machine.

    Snakemake appends its own error messages to `error_path`.
    """
    machine = Machine(
        cores=0 if gpus is None else processes.cores(),
        gpus=gpus or [],
        training_jobs=sum(job.stage == "train" for job in jobs.values()),
        thread_variables={v: os.environ[v] for v in workers.THREAD_VARIABLES if v in os.environ},
    )
    tasks = {}
    for key, job in jobs.items():
        shared = {"profile": str(job.run.out / "settings.json"), "out": str(job.run.out)}
        task = Task(str(notebook(job.stage)), job.after, shared | job.parameters, job.code)
        tasks[key] = task._asdict()
    whole = {"jobs": tasks, "machine": machine._asdict(), "settings": _settings_files(run)}
    write_json(run.out / "plan.json", whole)
    command = [sys.executable, "-m", "gaitlib.workflow.snakemake_main", str(error_path), "study"]
    command += ["--snakefile", str(PACKAGE / "workflow/Snakefile")]
    if machine.cores:
        command += ["--cores", str(len(machine.gpus) or machine.cores)]
    if waiting:  # each loses its record only when it starts
        command += ["--forcerun", *(f"{key}.json" for key in waiting)]
    # Only `options` select a profile: not SNAKEMAKE_PROFILE, nor a profiles/default directory.
    environment = {name: value for name, value in os.environ.items() if name != "SNAKEMAKE_PROFILE"}
    command += ["--workflow-profile", "none"]
    command += [*SNAKEMAKE.split(), *(options or ["--quiet", "all"])]
    snakemake = subprocess.Popen(command, cwd=run.out, env=environment)
    try:
        return not snakemake.wait()
    except KeyboardInterrupt:  # Snakemake got it too, and needs a moment to cancel a cluster's jobs
        with suppress(subprocess.TimeoutExpired):
            snakemake.wait(timeout=60 if gpus is None else 3)
        raise


def _check_training(wanted: list[tuple[Settings, str]], cluster: bool) -> list[str]:
    """Check the device and fetch the weights. Returns the GPUs to share out.

    On a cluster the GPUs are on other machines, and each job checks its own.
    """
    if all(settings.weights_of(backbone) == "none" for settings, backbone in wanted):
        if cluster:
            return []
        if not cuda.may_have_gpu() and all(settings.allow_cpu for settings, _ in wanted):
            print("Training on the CPU.", flush=True)  # Keras would take seconds to say so
            return []
    count = processes.apart("checking the device and the weights", _ask_keras, wanted, cluster)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return visible.split(",")[:count]


def _ask_keras(wanted: list[tuple[Settings, str]], cluster: bool) -> int:
    from gaitlib.networks import backbones, devices

    count = len(devices.gpus())
    if not cluster:
        (device,) = {devices.check(settings) for settings, _ in wanted}
        print(f"Training on {f'{count} x ' if count > 1 else ''}{device}.", flush=True)
        devices.try_training(wanted[0][0])
    for backbone, weights, shape in {
        (s.parts.backbones[name], s.weights_of(name), s.image_shape)
        for s, name in wanted
        if not s.model
    }:
        if weights != "none":
            backbones.load(backbone, weights, shape)
    return count
