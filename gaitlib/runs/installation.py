"""The shell command that adds packages to the running environment, however it was installed."""

import shlex
import shutil
import sys
from importlib.util import find_spec

from gaitlib.files import PACKAGE

ONNX = ["onnx", "onnxruntime", "tf2onnx"]  # the extra `onnx` in pyproject.toml


def format_install_command(*requirements: str) -> str:
    """Return a command that installs `requirements`, and works from any directory.

    Pass an extra's own packages and never `gaitlib[EXTRA]`, since gaitlib is not on PyPI.
    In a checkout, the command selects the versions of the lock file.
    """
    lock_path = PACKAGE.parent / "requirements.lock"
    constraints = ["-c", str(lock_path)] if lock_path.is_file() else []
    arguments = [*requirements, *constraints]
    pip_command = shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    if find_spec("pip"):
        return pip_command
    uv_path = shutil.which("uv")
    if uv_path:
        return shlex.join([uv_path, "pip", "install", "--python", sys.executable, *arguments])
    return f"{shlex.join([sys.executable, '-m', 'ensurepip'])} && {pip_command}"
