"""The versions of Python and of the libraries that results depend on."""

import platform
from contextlib import suppress
from importlib import metadata

BACKENDS = ["tensorflow", "jax", "torch"]
PACKAGES = ["gaitlib", "keras", *BACKENDS, "numpy", "opencv-python-headless", "scikit-learn"]


def list_versions() -> dict[str, str]:
    """Return the version of Python and of each installed package of `PACKAGES`."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def list_training_versions(backend: str) -> dict[str, str]:
    """Return `list_versions()` without Python and without the Keras backends that are not used."""
    unused = {"python", *BACKENDS} - {backend}
    return {name: version for name, version in list_versions().items() if name not in unused}
