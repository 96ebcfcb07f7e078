"""Spread work over the cores. No process outlives the run that started it, even after `kill -9`.

A kernel has a session of its own, so a signal to the run's group never reaches it or its workers.
"""

import json
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from gaitlib import GaitError

VARIABLE = "GAITLIB_ANCESTORS"  # the host and process id of each one above us that called `hold`
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


@cache
def hold() -> None:
    """End this process and all below it when one of those above it ends."""
    above, host = json.loads(os.environ.get(VARIABLE, "[]")), socket.gethostname()
    os.environ[VARIABLE] = json.dumps([*above, [host, os.getpid()]])
    if watched := [pid for their_host, pid in above if their_host == host]:
        threading.Thread(target=_watch, args=(watched,), daemon=True).start()


def _watch(pids: list[int]) -> None:
    with suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(pid) for pid in pids]
        while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
            time.sleep(0.25)
    end(os.getpid())


def end(pid: int) -> None:
    """Kill a process of ours, and those below it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def apart[Result](doing: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it in a new process, which gives its memory and its GPU back when it ends."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hold) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenProcessPool:
        raise GaitError(f"The process died while {doing}. Did memory run out?") from None


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Meanwhile it counts as not installed, for a library that only loads it in case of need."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]


def cores() -> int:
    """Those that this process may use."""
    from joblib import cpu_count

    return cpu_count()


def memory() -> int:
    """Return the usable bytes: the machine's, or the least limit of a container or Slurm job."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limit of this process's control group and of each ancestor that has one."""
    try:
        memberships = CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, file_name = CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        # A container may mount its own group as the root, so that the deeper paths do not exist.
        relative_path = Path(group.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            with suppress(OSError, ValueError):  # without a limit, the file says "max"
                yield int((mount / directory / file_name).read_text())


def progress(label: str, total: int, **options: Any) -> tqdm:
    """A plain-text bar with the time left. It updates rarely, since it also goes to log files."""
    layout = "{desc}: {percentage:3.0f}%, {elapsed} gone, {remaining} left{postfix}"
    return tqdm(desc=label, total=total, mininterval=3, smoothing=0.1, bar_format=layout, **options)


def in_parallel[Result](
    function: Callable[..., Result], jobs: Sequence[tuple], label: str
) -> Iterator[Result]:
    """Yield `function(*job)` for each job, in order."""
    from joblib import Parallel, delayed  # here, so that the command line starts quickly

    hold()
    workers = -1 if len(jobs) > 1 else 1
    pool = Parallel(workers, return_as="generator", max_nbytes=None, initializer=hold)
    with progress(label, len(jobs)) as bar:
        for result in pool(delayed(_on_one_core)(function, job) for job in jobs):
            bar.update()
            yield result
    sys.stderr.flush()  # or a kernel sends the bar's last newline after the next print


def in_pieces[Item](items: Sequence[Item], largest: int) -> list[Sequence[Item]]:
    """A piece for each job, small enough that every core gets several."""
    size = max(1, min(largest, len(items) // (4 * cores())))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _on_one_core[Result](function: Callable[..., Result], job: tuple) -> Result:
    import cv2

    cv2.setNumThreads(1)  # OpenCV's own threads only get in the way of a busy pool
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name bad files ourselves
    return function(*job)
