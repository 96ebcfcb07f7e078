"""The package's shape: imports point down, and heavy libraries stay where they belong."""

import ast
import subprocess
import sys

import pytest

from gaitlib.files import PACKAGE

EVERYWHERE = {"files", "processes"}
BELOW = {
    "core": set(),
    "config": set(),
    "data": {"config"},
    "synthetic": {"config"},
    "scoring": {"config"},
    "modalities": {"core", "config", "data"},
    "runs": {"core", "synthetic", "config", "data", "modalities", "scoring"},
    "networks": {"core", "config", "modalities", "scoring", "runs"},
    "report": {"config", "scoring", "runs"},
}
BELOW["workflow"] = BELOW["extras"] = set(BELOW)
BELOW["commands"] = set(BELOW)
BACKEND_SPECIFIC = {PACKAGE / "extras/onnx_graph.py"}  # tf2onnx converts TensorFlow graphs


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call):
            yield from list_dynamic_imports(node)


def list_dynamic_imports(call):
    """Return the module names in a call of an import function, or in a `map` over one."""
    function = call.args[0] if ast.unparse(call.func) == "map" else call.func
    if ast.unparse(function).rpartition(".")[2] not in ("import_module", "__import__"):
        return []
    constants = [node for arg in call.args for node in ast.walk(arg) if type(node) is ast.Constant]
    return [node.value for node in constants if isinstance(node.value, str)]


@pytest.mark.parametrize(
    "source",
    [
        "import jax",
        "import_module('jax').devices()",
        "importlib.import_module('jax')",
        "__import__('jax')",
        "map(import_module, ['jax'])",
    ],
)
def test_import_scan_finds_dynamic_imports(source, tmp_path):
    (tmp_path / "module.py").write_text(source)
    assert list(imported(tmp_path / "module.py")) == ["jax"]


def test_every_sub_package_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == BELOW.keys()


@pytest.mark.parametrize("package", BELOW)
def test_imports_point_down(package):
    allowed = {package, "GaitError", *EVERYWHERE, *BELOW[package]}
    for path in (PACKAGE / package).glob("*.py"):
        names = [name.split(".") for name in imported(path)]
        assert {name[1] for name in names if name[0] == "gaitlib"} <= allowed, path
        if package != "networks" and path not in BACKEND_SPECIFIC:
            assert not {name[0] for name in names} & {"keras", "tensorflow", "jax", "torch"}, path
    (docstring,) = ast.parse((PACKAGE / package / "__init__.py").read_text("utf-8")).body
    assert isinstance(docstring.value, ast.Constant)


def test_the_command_starts_without_heavy_libraries():
    script = "import sys, gaitlib.cli; print(*{'keras', 'cv2', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
