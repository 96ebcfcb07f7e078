"""Which device trains, how it is tuned, and whether a run should start on it."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gaitlib import GaitError
from gaitlib.config.settings import Settings
from gaitlib.networks import cuda
from gaitlib.networks.backend import keras

STEPS_A_CALL = 16
# The least compute capability with tensor cores for each dtype policy, in order of preference.
# bfloat16 has the range of float32, so it does not overflow where float16 does.
MIN_CAPABILITY = {"mixed_bfloat16": (8, 0), "mixed_float16": (7, 0), "float32": (0, 0)}


def gpus() -> list[str]:
    """The GPUs that the Keras backend will use."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return [
            tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name)
            for gpu in tf.config.list_physical_devices("GPU")
        ]
    if keras.backend.backend() == "jax":
        import jax

        return [device.device_kind for device in jax.devices() if device.platform != "cpu"]
    import torch

    if torch.backends.mps.is_available():
        return ["Apple GPU"]
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def get_compute_capability() -> tuple[int, int] | None:
    """Return (major, minor) of the first GPU, which trains, or None if it is no NVIDIA card."""
    if gpus() in ([], ["Apple GPU"]):
        return None
    if keras.backend.backend() == "tensorflow":
        config = import_module("tensorflow").config
        details = config.experimental.get_device_details(config.list_physical_devices("GPU")[0])
        return details.get("compute_capability")
    if keras.backend.backend() == "jax":
        device = import_module("jax").devices()[0]
        match = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
        return (int(match[1]), int(match[2])) if match else None
    torch = import_module("torch")
    return torch.cuda.get_device_capability(0) if torch.version.cuda else None


def list_supported_precisions() -> list[str]:
    """Return the dtype policies that this machine computes efficiently, the preferred first."""
    if not gpus():
        return ["float32"]
    capability = get_compute_capability()
    if capability is None:  # Apple's and AMD's GPUs
        return ["mixed_float16", "float32"]
    return [name for name, minimum in MIN_CAPABILITY.items() if capability >= minimum]


def select_precision(settings: Settings) -> str:
    """Return the dtype policy for training: "float32", "mixed_float16" or "mixed_bfloat16"."""
    if not settings.gpu_path:
        return "float32"
    if settings.gpu_path != "auto" and not gpus():
        return "mixed_float16"
    return list_supported_precisions()[0]


def describe_missing_kernels() -> str:
    """Return a clause if the backend has no binaries for the GPU, or else an empty string."""
    return cuda.describe_missing_kernels(keras.backend.backend(), get_compute_capability())


def peak_bytes() -> float:
    """The most GPU memory that this process has used; NaN without an NVIDIA card."""
    if gpus() in ([], ["Apple GPU"]):
        return float("nan")
    if keras.backend.backend() == "tensorflow":
        return import_module("tensorflow").config.experimental.get_memory_info("GPU:0")["peak"]
    if keras.backend.backend() == "jax":
        return import_module("jax").devices()[0].memory_stats()["peak_bytes_in_use"]
    return import_module("torch").cuda.max_memory_allocated()


def tune(settings: Settings) -> bool:
    """Set the dtype policy, and return whether to use XLA and on-device augmentation."""
    _keep_freed_memory()
    precision = select_precision(settings)
    keras.config.set_dtype_policy(precision)
    return precision != "float32"  # as `Branch.tuned`


@contextmanager
def quick_arithmetic(settings: Settings) -> Iterator[None]:
    """With `bfloat16`, a processor that has such instructions uses them for what is traced inside.

    TensorFlow rewrites the graph alone. The model stays in float32, and opens anywhere.
    """
    if not uses_bfloat16(settings):
        yield
        return
    choose = import_module("tensorflow").config.optimizer.set_experimental_options
    choose({"auto_mixed_precision_onednn_bfloat16": True})
    try:
        yield
    finally:
        choose({"auto_mixed_precision_onednn_bfloat16": False})


def uses_bfloat16(settings: Settings) -> bool:
    if not settings.bfloat16 or keras.backend.backend() != "tensorflow" or gpus():
        return False
    return platform.system() == "Linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def _keep_freed_memory() -> None:
    """A step frees large buffers and takes them again.

    By default each goes back to the system and returns page by page, which can cost more than the
    arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
        for option in {
            trim_threshold: 2**31 - 1,
            top_pad: 2**27,
            mmap_max: 0,
            arena_max: 1,
        }.items():
            ctypes.CDLL(None).mallopt(*option)


def uses_xla(tuned: bool) -> bool:
    """A model's `jit_compile`. Left alone, Keras turns it on wherever TensorFlow sees a GPU.

    On a CPU, XLA makes TensorFlow several times slower. JAX has no other way to compute.
    """
    return {"tensorflow": tuned, "jax": True}.get(keras.backend.backend(), False)


def compile_options(tuned: bool) -> dict[str, Any]:
    """Under PyTorch, Keras takes one step a call."""
    several = tuned and keras.backend.backend() != "torch"
    return {"jit_compile": uses_xla(tuned), "steps_per_execution": STEPS_A_CALL if several else 1}


def stream(batches: keras.utils.PyDataset) -> Any:
    """The same batches in order, for `fit`.

    Keras would have TensorFlow tune its prefetching. That tuner sleeps ever longer, and `fit` can
    end up waiting for it, which up to doubles the time of an epoch.
    """
    if keras.backend.backend() != "tensorflow":
        return batches
    tf, steps = import_module("tensorflow"), len(batches)
    shapes = tf.nest.map_structure(
        lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), batches[0]
    )
    data = tf.data.Dataset.from_generator(
        lambda: (batches[step] for step in range(steps)), output_signature=shapes
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    counted = data.apply(tf.data.experimental.assert_cardinality(steps))
    return counted.prefetch(STEPS_A_CALL).with_options(options)


def describe(settings: Settings | None = None) -> str:
    """Given the settings of a training, it also says whether their bfloat16 takes effect."""
    arithmetic = ", bfloat16" if settings and uses_bfloat16(settings) else ""
    return f"{next(iter(gpus()), 'CPU')} ({keras.backend.backend()}{arithmetic})"


def check(settings: Settings) -> str:
    """The training device, unless it is a CPU that the settings do not allow."""
    if gpus():
        warning = describe_missing_kernels()
        return f"{describe()}, but {warning}" if warning else describe()
    if not settings.allow_cpu:
        raise GaitError(
            f"{why_no_gpu()}.\nAt the paper's settings a CPU trains for weeks. See docs/scale.md to"
            " turn on a GPU, or add --set allow_cpu=true to go ahead."
        )
    cause = cuda.why_unused(keras.backend.backend())
    return f"{describe()}, because {cause}" if cause else describe()


def why_no_gpu() -> str:
    backend = keras.backend.backend()
    return f"{backend} finds no GPU, because {cuda.why_unused(backend) or cuda.NO_DRIVER}"


def try_training(settings: Settings) -> None:
    """Take one step on the GPU, if there is one. A card can be listed and yet have no kernels."""
    if not gpus():
        return
    layers, policy = keras.layers, keras.config.dtype_policy()
    try:
        tuned = tune(settings)
        model = keras.Sequential(
            [
                keras.Input((16, 16, 3)),
                layers.Conv2D(8, 3),
                layers.BatchNormalization(),
                layers.DepthwiseConv2D(3),
                layers.GlobalAveragePooling2D(),
                layers.Dense(4, activation="softmax", dtype="float32"),
            ]
        )
        model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=uses_xla(tuned))
        images = np.random.default_rng(0).random((4, 16, 16, 3), np.float32)
        if not np.isfinite(loss := model.train_on_batch(images, np.arange(4))):
            raise ArithmeticError(f"the loss is {loss}")
    except Exception as error:  # each backend has its own
        remedy = describe_missing_kernels() or (
            f"Install the CUDA libraries with `{cuda.install_command(keras.backend.backend())}`,"
            " or add --set gpu_path=false to train without XLA and mixed precision"
        )
        raise GaitError(
            f"{describe()} cannot take a training step: {str(error).strip()[-600:]}\n{remedy}."
        ) from None
    finally:
        keras.config.set_dtype_policy(policy)
