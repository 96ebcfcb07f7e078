"""GPUs that are pretended: why one is not used, the trial step, XLA, and `gaitlib check-gpu`."""

import os
import platform
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gaitlib import GaitError, cli, processes
from gaitlib.config.catalog import BUILT_IN
from gaitlib.config.settings import Settings
from gaitlib.extras import gpu_check, training_speed
from gaitlib.networks import cuda, devices
from gaitlib.networks.backend import keras
from gaitlib.runs import onednn

pytestmark = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow" or sys.platform != "linux",
    reason="the causes and commands are those of TensorFlow on Linux",
)
V100 = "echo 'GPU 0: Tesla V100-SXM2-16GB (UUID: GPU-0)'"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A machine without CUDA libraries, whose nvidia-smi runs the script that is given."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "gpus", list)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr("importlib.metadata.distributions", list)

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "nvidia-smi").chmod(0o755)

    cuda.why_unused.cache_clear()
    yield install
    cuda.why_unused.cache_clear()


@pytest.fixture
def pretended_gpu(monkeypatch):
    """A V100. Gives TensorFlow's details of it, which a test may change."""
    import tensorflow as tf

    details = {"device_name": "Tesla V100", "compute_capability": (7, 0)}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    card = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [card])
    yield details
    keras.config.set_dtype_policy("float32")


def refusal():
    with pytest.raises(GaitError, match="finds no GPU") as caught:
        devices.check(Settings())
    return str(caught.value)


def test_a_card_without_libraries_is_named_with_the_command(driver):
    driver(V100)
    command = cuda.install_command("tensorflow")
    assert "'tensorflow[and-cuda]' nvidia-cudnn-cu12==9.10.2.21" in command
    for said in (refusal(), devices.check(Settings(allow_cpu=True))):
        assert "Tesla V100-SXM2-16GB" in said and command in said


def test_a_machine_without_a_driver_is_an_ordinary_cpu(driver):
    assert "no NVIDIA driver" in refusal()
    assert devices.check(Settings(allow_cpu=True)) == "CPU (tensorflow)"


def test_a_broken_driver_is_quoted(driver):
    driver("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "Driver/library version mismatch" in refusal()


def test_a_hidden_card_is_explained(driver, monkeypatch):
    driver(V100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "unset CUDA_VISIBLE_DEVICES" in refusal()


def test_aarch64_is_sent_to_jax(driver, monkeypatch):
    driver(V100)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert re.search(r"'jax\[cuda12\]'.*` and set KERAS_BACKEND=jax", refusal())


def test_with_the_libraries_installed_the_backends_own_complaint_is_shown(driver, monkeypatch):
    driver(V100)
    cudnn = SimpleNamespace(name="nvidia_cudnn_cu12")
    monkeypatch.setattr("importlib.metadata.distributions", lambda: [cudnn])
    monkeypatch.setitem(cuda.LIST_GPUS, "tensorflow", "exit('failed call to cuInit')")
    assert "failed call to cuInit" in refusal()


@pytest.mark.parametrize("gpu_path", ["auto", False])
def test_the_trial_step_trains_as_the_run_will(pretended_gpu, monkeypatch, gpu_path):
    taken, train = [], keras.Model.train_on_batch

    def watched(model, *batch):
        loss = train(model, *batch)
        taken.append((model.jit_compile, model.compute_dtype))
        return loss

    monkeypatch.setattr(keras.Model, "train_on_batch", watched)
    devices.try_training(Settings(gpu_path=gpu_path))
    assert taken == [(True, "float16") if gpu_path else (False, "float32")]
    assert keras.config.dtype_policy().name == "float32"


def test_a_card_without_kernels_fails_the_trial_and_a_cpu_takes_none(monkeypatch):
    def fail(*_):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(keras.Model, "train_on_batch", fail)
    monkeypatch.setattr(devices, "gpus", list)
    devices.try_training(Settings())
    monkeypatch.setattr(devices, "gpus", lambda: ["Tesla P100"])
    monkeypatch.setattr(devices, "get_compute_capability", lambda: (6, 0))
    with pytest.raises(GaitError, match="(?s)Tesla P100.*no kernel image.*pip install"):
        devices.try_training(Settings())


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((6, 1), "float32"),
        ((7, 0), "mixed_float16"),
        ((7, 5), "mixed_float16"),
        ((8, 0), "mixed_bfloat16"),
        ((12, 0), "mixed_bfloat16"),
        (None, "mixed_float16"),
    ],
)
def test_tune_selects_precision_by_compute_capability(pretended_gpu, capability, expected):
    pretended_gpu["compute_capability"] = capability
    for gpu_path, precision in [("auto", expected), (True, expected), (False, "float32")]:
        assert devices.tune(Settings(gpu_path=gpu_path)) == (precision != "float32")
        assert keras.config.dtype_policy().name == precision


def test_select_precision_without_a_gpu_is_float16_only_on_request(driver):
    assert devices.select_precision(Settings(gpu_path="auto")) == "float32"
    assert devices.select_precision(Settings(gpu_path=True)) == "mixed_float16"


def test_check_recommends_jax_for_rtx_50_under_tensorflow(pretended_gpu):
    assert devices.check(Settings()) == "Tesla V100 (tensorflow)"
    pretended_gpu.update(device_name="RTX 5090", compute_capability=(12, 0))
    assert re.search("RTX 5090.*capability 12.0.*KERAS_BACKEND=jax", devices.check(Settings()))
    assert cuda.describe_missing_kernels("jax", (12, 0)) == ""


@pytest.mark.parametrize(
    ("capability", "precision"),
    [((6, 0), "float32"), ((7, 0), "mixed_float16"), ((12, 0), "mixed_bfloat16")],
)
def test_check_gpu_names_the_precision(pretended_gpu, monkeypatch, capsys, capability, precision):
    pretended_gpu["compute_capability"] = capability
    monkeypatch.setattr(processes, "apart", lambda *_: gpu_check.Outcome(""))
    cli.main(["check-gpu", "--backbones", "plain"])
    output = capsys.readouterr().out
    assert f"(tensorflow) in {precision}." in output
    assert ("KERAS_BACKEND=jax" in output) == (capability == (12, 0))


def test_off_the_gpu_path_nothing_is_compiled_by_xla(pretended_gpu):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile()
    assert model.jit_compile  # Keras's own choice on a GPU
    model.compile(**devices.compile_options(devices.tune(Settings(gpu_path=False))))
    assert not model.jit_compile


@pytest.mark.parametrize(
    ("option", "cause"), [("--profile=paper", "allow_cpu=true"), ("--set=weights=no.h5", "no.h5")]
)
def test_training_is_checked_before_any_work(driver, option, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "apart", lambda _, function, *given: function(*given))
    with pytest.raises(SystemExit, match=cause):
        cli.main(["run", "--profile=smoke", option, "--until=train", f"--out={tmp_path}/out"])
    assert not (tmp_path / "out/cache").exists()


def test_a_process_that_dies_is_an_error_and_no_hang():
    with pytest.raises(GaitError, match="died while leaving"):
        processes.apart("leaving", os._exit, 1)


def test_the_check_covers_every_backbone_and_needs_a_gpu(driver):
    for reduced in (False, True):
        recipes = gpu_check.recipes(reduced).values()
        assert {recipe.backbones[0] for recipe in recipes} == BUILT_IN.backbones.keys()
    with pytest.raises(SystemExit, match="(?s)finds no GPU.*--allow-cpu"):
        cli.main(["check-gpu"])


def test_the_reduced_check_trains_and_claims_nothing_of_a_gpu(driver, capsys, monkeypatch):
    first = dict([next(iter(gpu_check.recipes(reduced=True).items()))])
    (name,) = first
    stock = keras.applications.MobileNet
    monkeypatch.setattr(gpu_check, "recipes", lambda reduced: first)
    # Its first two blocks, since tracing all of it twice takes too long.
    monkeypatch.setattr(
        keras.applications, "MobileNet", lambda **options: first_blocks(stock(**options), **options)
    )
    try:
        cli.main(["check-gpu", "--allow-cpu"])
    finally:
        keras.config.set_dtype_policy("float32")
    said = capsys.readouterr().out
    assert "REDUCED" in said and "NOT TESTED" in said
    assert re.search(rf"{name} .* ok", said) and re.search(r"Ours is \d+\.\d+ times", said)


def first_blocks(model, pooling=None, **_):
    features = model.get_layer("conv_pw_2_relu").output
    pooled = keras.layers.GlobalAveragePooling2D()(features) if pooling else features
    return keras.Model(model.input, pooled)


@pytest.mark.parametrize(("ours", "verdict"), [(310, "is MET"), (290, "is NOT MET")])
def test_on_a_gpu_the_check_gives_its_verdict_and_fails_on_a_recipe(
    pretended_gpu, ours, verdict, capsys, monkeypatch
):
    def apart(doing, function, *given):
        if function is training_speed.measure:
            return training_speed.Speed("vgg16", 4, ours, 100, 400, 9)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(processes, "apart", apart)
    monkeypatch.setattr(processes, "cores", lambda: 8)
    with pytest.raises(SystemExit, match="did not pass: paper vgg16"):
        cli.main(["check-gpu", "--backbones", "VGG16"])
    said = capsys.readouterr().out
    assert f"The target of 3 times {verdict}" in said and "out of memory" in said


def test_the_projection_counts_the_papers_images():
    speeds = [training_speed.Speed("mobilenet", batch, 1000, 1, 1, 1) for batch in (4, 1)]
    images = 8140 * (50 + 70 + 80 + 70 + 30 * (10 + 7))
    hours = training_speed.projected_hours(speeds)["projected hours"].item()
    assert hours == pytest.approx(images / 1000 / 3600)


def python(script, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=kept | variables, capture_output=True, text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is turned on for x86")
def test_onednn_is_left_alone_for_batches_of_one(monkeypatch):
    monkeypatch.setattr(onednn.os, "environ", {})
    onednn.prefer(Settings())
    assert onednn.os.environ == {}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is turned on for x86")
def test_onednn_is_on_and_quiet():
    done = python(
        "from gaitlib.config import profiles\nfrom gaitlib.runs import onednn\n"
        "onednn.prefer(profiles.load('improved'))\n"
        "from gaitlib.networks.backend import keras\n"
        "from tensorflow.python.util import _pywrap_util_port as port\n"
        "keras.layers.Conv2D(2, 3)(keras.ops.ones((1, 8, 8, 3)))\n"
        "print(port.IsMklEnabled())"
    )
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_trial_in_float16_takes_its_first_step(tmp_path):
    recipe = gpu_check.recipes(reduced=True)["demo plain"].changed(gpu_path=True)
    try:
        trial = training_speed.Trial(recipe, tmp_path)
        trial.fit(1)
    finally:
        devices.tune(recipe.changed(gpu_path=False))
    optimizer = trial.network.model.optimizer
    assert (float(optimizer.dynamic_scale), int(optimizer.inner_optimizer.iterations)) == (16, 1)
