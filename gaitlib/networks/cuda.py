"""Why a Keras backend does not use an NVIDIA card, and the command that mends it."""

import os
import platform
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata

from gaitlib.runs import installation

# The same as the extra `cuda` in pyproject.toml, which says why cuDNN is pinned.
TENSORFLOW = ["tensorflow[and-cuda]", "nvidia-cudnn-cu12==9.10.2.21"]
NO_DRIVER = "this machine has no NVIDIA driver (no nvidia-smi). On a cluster, add --slurm"
LIST_GPUS = {
    "tensorflow": "import tensorflow as tf; tf.config.list_physical_devices('GPU')",
    "jax": "import jax; jax.devices('gpu')",
    "torch": "import torch; torch.cuda.init()",
}


def may_have_gpu() -> bool:
    """A quick answer, without Keras."""
    if sys.platform != "linux" or os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
        return True
    drivers = ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"]  # NVIDIA's, WSL's and AMD's
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, drivers))


def install_command(backend: str) -> str:
    packages = {
        "tensorflow": TENSORFLOW,
        "jax": ["jax[cuda12]"],
        "torch": ["--force-reinstall", "torch"],
    }
    return installation.format_install_command(*packages[backend])


def describe_missing_kernels(backend: str, capability: tuple[int, int] | None) -> str:
    """Return a clause if `backend` has no binaries for the compute `capability`, or else ""."""
    if backend != "tensorflow" or capability is None or capability < (12, 0):  # the RTX 50 series
        return ""
    major, minor = capability
    return (
        f"TensorFlow has no binaries for compute capability {major}.{minor}, so its first start"
        " compiles them, which can take 30 minutes or fail: to avoid that, run"
        f" `{install_command('jax')}` and set KERAS_BACKEND=jax"
    )


def missing_libraries(backend: str) -> str:
    """A clause, or nothing if the environment has them. It needs no card, as on a login node."""
    if sys.platform != "linux":
        return f"{backend} gets its CUDA libraries only on Linux: on Windows, use WSL2"
    if backend == "tensorflow" and platform.machine() != "x86_64":
        return (
            f"tensorflow has no CUDA on {platform.machine()}: run `{install_command('jax')}` and"
            " set KERAS_BACKEND=jax"
        )
    wanted = {"tensorflow": "nvidia-cudnn-cu12", "jax": "jax-cuda", "torch": "nvidia-cudnn"}
    installed = (str(package.name).replace("_", "-") for package in metadata.distributions())
    if any(name.startswith(wanted[backend]) for name in installed):
        return ""
    return f"the CUDA libraries for {backend} are not installed: run `{install_command(backend)}`"


@cache
def why_unused(backend: str) -> str:
    """A clause, for a backend that found no GPU. Nothing if there is no NVIDIA driver."""
    try:
        driver = _output("nvidia-smi", "-L")
    except OSError:
        return ""
    if not (card := re.search(r"^GPU \d+: (.+?)(?: \(UUID|$)", driver, re.MULTILINE)):
        return f"the NVIDIA driver lists no card ({driver:.200})"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES hides the {card[1]}: run `unset CUDA_VISIBLE_DEVICES`"
    if missing := missing_libraries(backend):
        return f"the driver lists the {card[1]}, but {missing}"
    complaint = _output(sys.executable, "-c", LIST_GPUS[backend])  # this process has silenced it
    return (
        f"it cannot open the {card[1]} ({complaint[-600:]}): update the NVIDIA driver, or run"
        f" `{install_command(backend)}`"
    )


def _output(*command: str) -> str:
    loud = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_ENABLE_ONEDNN_OPTS": "0"}
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", env=loud, timeout=60)
    except subprocess.TimeoutExpired:  # a stuck driver
        return f"{command[0]} does not answer"
    return (done.stdout + done.stderr).strip()
