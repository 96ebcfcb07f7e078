"""run_all.sh with stubs for Python and uv, the lock file, and the commands in install hints."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from gaitlib import GaitError
from gaitlib.networks import cuda
from gaitlib.runs import installation

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PYTHON = """
case "$1 $2 $3" in
    "-P -c "*) [[ -n $HAS_GAITLIB ]] ;;
    "-c import tensorflow"*) echo "imported with '$PYTHONDONTWRITEBYTECODE'" >>"{stubs}/log" ;;
    "-c "*) exec {real} -S -c "import sys; sys.version_info = (3, {minor}, 0); $2" ;;
    "-m pip config") [[ -n $CONFIGURED_INDEX ]] && echo "$CONFIGURED_INDEX" ;;
    "-m pip install")
        [[ -z $NO_PIP ]] && mkdir -p "$6/bin" && cp "{stubs}/uv" "$6/bin/uv{suffix}" ;;
    "-m venv "*) exit 1 ;;
    "-m gaitlib "*) echo "ran under 3.{minor}" ;;
esac
"""
# Like the real one, it finds Python 3.14 before it clears the directory.
UV = """
case "$*" in
    "pip install --help") echo --config-settings-package ;;
    "pip install "*) echo "$UV_DEFAULT_INDEX $*" >>"{log}"; [[ -z $FAIL_INSTALL ]] ;;
    "venv "*"--python 3.14 "*)
        directory=${{*: -1}}
        interpreter=$(command -v python3.14) || exit 2
        [[ $* == *--clear* ]] && rm -rf "$directory"
        [[ -e $directory ]] && exit 2
        mkdir -p "$directory/{scripts}" && : >"$directory/pyvenv.cfg"
        cp "$interpreter" "$directory/{scripts}/python{suffix}" ;;
    *) exit 2 ;;
esac
"""
TOOLS = [
    "bash",
    "cat",
    "cksum",
    "cp",
    "cut",
    "dirname",
    "grep",
    "mkdir",
    "mktemp",
    "rm",
    "tail",
    "tr",
]


class Machine:
    """Linux with Python 3.15 as the default, Python 3.14, no uv and no compiler."""

    def __init__(self, directory):
        self.stubs = directory
        self.path = directory / "bin"
        self.checkout = directory / "a checkout"
        self.log = directory / "log"
        self.venv = self.checkout / ".venv"
        self.path.mkdir()
        self.checkout.mkdir()
        self.log.touch()
        for tool in TOOLS:
            (self.path / tool).symlink_to(shutil.which(tool))
        for name in ("run_all.sh", "pyproject.toml", "requirements.lock", ".python-version"):
            shutil.copy(ROOT / name, self.checkout)
        self.system("Linux", "x86_64")
        self.write_stubs()

    def write_stubs(self, scripts="bin", suffix=""):
        self.command("../uv", UV.format(log=self.log, scripts=scripts, suffix=suffix))
        self.write_python("python3", 15, suffix)
        self.write_python("python3.14", 14, suffix)

    def command(self, name, script=""):
        (self.path / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (self.path / name).chmod(0o755)

    def system(self, name, processor):
        self.command("uname", f"[[ $1 == -m ]] && echo {processor} || echo {name}")

    def write_python(self, name, minor, suffix=""):
        script = PYTHON.format(real=sys.executable, minor=minor, stubs=self.stubs, suffix=suffix)
        self.command(name, script)

    def run(self, *arguments, **variables):
        return subprocess.run(
            [self.checkout / "run_all.sh", *arguments],
            env={"PATH": str(self.path)} | variables,
            capture_output=True,
            text=True,
        )

    @property
    def cuda_installs(self):
        return self.log.read_text().count("cuda]")


@pytest.fixture
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("machine"))


def test_first_run_installs_only_the_study_once(machine):
    for _ in range(2):
        assert "ran under 3.14" in machine.run().stdout
    (command,) = machine.log.read_text().splitlines()
    assert "--constraints requirements.lock" in command and command.endswith("--editable . pip uv")
    assert "immutables:--build-option=--skip-build" in command


def test_bytecode_is_cached_once_despite_pythondontwritebytecode(machine):
    for _ in range(2):
        assert machine.run(PYTHONDONTWRITEBYTECODE="1").returncode == 0
    assert machine.log.read_text().splitlines()[1:] == ["imported with ''"]


def test_test_command_installs_the_test_extra_once(machine):
    for _ in range(2):
        assert machine.run("test").returncode == 0
    assert machine.log.read_text().count(".[test]") == 1


def test_missing_python_314_is_reported_before_installing(machine):
    (machine.path / "python3.14").unlink()
    result = machine.run()
    assert result.returncode and "needs Python 3.14" in result.stderr
    assert not machine.venv.exists() and not machine.log.read_text()


def test_missing_pip_is_reported_unless_uv_is_on_path(machine):
    result = machine.run(NO_PIP="1")
    assert result.returncode and "Install uv or pip" in result.stderr
    shutil.copy(machine.stubs / "uv", machine.path)
    assert "ran under 3.14" in machine.run(NO_PIP="1").stdout


def test_outdated_uv_on_path_is_not_used(machine):
    machine.command("uv", "echo 'unexpected argument'; exit 2")
    assert "ran under 3.14" in machine.run().stdout


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "CONFIGURED_INDEX", "UV_DEFAULT_INDEX"])
def test_uv_uses_the_configured_index(machine, variable):
    machine.run(**{variable: "file:///mirror"})
    assert machine.log.read_text().startswith("file:///mirror ")


def test_failed_install_is_repeated(machine):
    assert machine.run(FAIL_INSTALL="1").returncode
    assert "Installing the packages" in machine.run().stdout


def test_venv_of_python_311_is_replaced_even_if_activated(machine):
    machine.run()
    machine.write_python("../a checkout/.venv/bin/python", 11)
    (machine.venv / "old-package").touch()
    result = machine.run(PATH=f"{machine.venv}/bin:{machine.path}", HAS_GAITLIB="1")
    assert "Installing the packages" in result.stdout and "ran under 3.14" in result.stdout
    assert not (machine.venv / "old-package").exists()


def test_venv_without_its_python_is_replaced(machine):
    machine.run()
    (machine.venv / "bin" / "python").unlink()
    result = machine.run()
    assert "Installing the packages" in result.stdout and "ran under 3.14" in result.stdout


def test_new_lock_file_updates_activated_venv_and_keeps_user_packages(machine):
    machine.run()
    (machine.venv / "torch").touch()
    with (machine.checkout / "requirements.lock").open("a") as file:
        file.write("new-package==1\n")
    result = machine.run(PATH=f"{machine.venv}/bin:{machine.path}", HAS_GAITLIB="1")
    assert "Installing the packages" in result.stdout and "ran under 3.14" in result.stdout
    assert (machine.venv / "torch").exists()


def test_active_environment_is_used_only_if_it_has_gaitlib(machine):
    machine.write_python("python", 14)
    assert "ran under 3.14" in machine.run(HAS_GAITLIB="1").stdout and not machine.venv.exists()
    assert "ran under 3.14" in machine.run().stdout and machine.venv.exists()


@pytest.mark.parametrize("sign", ["nvidia-smi", "sbatch"])
def test_cuda_is_installed_once_a_card_or_a_cluster_appears(machine, sign):
    assert machine.run().returncode == 0 and machine.cuda_installs == 0
    machine.command(sign)
    for refusal in ({"GAITLIB_CUDA": "0"}, {"KERAS_BACKEND": "jax"}):
        assert machine.run(**refusal).returncode == 0 and machine.cuda_installs == 0
    for _ in range(2):
        assert machine.run().returncode == 0 and machine.cuda_installs == 1


def test_cuda_can_be_asked_for(machine):
    assert machine.run(GAITLIB_CUDA="1").returncode == 0 and machine.cuda_installs == 1


def test_aarch64_gets_no_cuda_libraries_that_tensorflow_cannot_use(machine):
    machine.system("Linux", "aarch64")
    machine.command("nvidia-smi")
    assert machine.run().returncode == 0 and machine.cuda_installs == 0


def test_windows_keeps_its_python_in_scripts(machine):
    machine.system("MINGW64_NT-10.0", "x86_64")
    machine.write_stubs("Scripts", ".exe")
    assert "ran under 3.14" in machine.run().stdout


@pytest.mark.parametrize(
    ("processor", "version", "works"),
    [("arm64", "14.7", False), ("x86_64", "15.1", False), ("arm64", "15.0", True)],
)
def test_a_mac_without_wheels_is_refused(machine, processor, version, works):
    machine.system("Darwin", processor)
    machine.command("sw_vers", f"echo {version}")
    done = machine.run()
    assert (done.returncode == 0, "macOS 15" in done.stderr) == (works, not works)


def test_the_pinned_cudnn_is_one_that_tensorflow_takes():
    extra = PROJECT["optional-dependencies"]["cuda"]
    assert extra == cuda.TENSORFLOW and "nvidia-cudnn-cu12==9.10.2.21" in extra
    needs = map(Requirement, metadata.requires("tensorflow"))
    assert all("9.10.2.21" in need.specifier for need in needs if "cudnn" in need.name)


def test_python_version_agrees_across_files():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"- python={version}\n" in (ROOT / "environment.yml").read_text()
    candidates = [f"3.{minor}" for minor in range(10, 20)]
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(candidates)) == [version]


def test_lock_file_has_only_versions_and_satisfies_the_requirements():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line) for line in lines)
    versions = dict(line.split()[0].split("==") for line in lines)
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert versions[requirement.name] in requirement.specifier


def test_requirements_exclude_the_numpy_that_breaks_tensorflow():
    requirements = {each.name: each for each in map(Requirement, PROJECT["dependencies"])}
    assert "2.6.0" not in requirements["numpy"].specifier


@pytest.mark.parametrize("in_checkout", [True, False])
@pytest.mark.parametrize(
    ("has_pip", "uv_path", "expected"),
    [
        (True, "/bin/uv", "PYTHON -m pip install"),
        (False, "/bin/uv", "/bin/uv pip install --python PYTHON"),
        (False, None, "PYTHON -m ensurepip && PYTHON -m pip install"),
    ],
)
def test_install_command_uses_the_available_installer(
    tmp_path, monkeypatch, has_pip, uv_path, expected, in_checkout
):
    monkeypatch.setattr(installation, "find_spec", lambda name: has_pip)
    monkeypatch.setattr(shutil, "which", lambda name: uv_path)
    monkeypatch.setattr(installation, "PACKAGE", tmp_path / "gaitlib")
    expected = expected.replace("PYTHON", shlex.quote(sys.executable)) + " 'jax[cuda12]'"
    if in_checkout:
        (tmp_path / "requirements.lock").touch()
        expected += f" -c {tmp_path}/requirements.lock"
    assert cuda.install_command("jax") == expected


def test_onnx_hint_installs_the_packages_of_the_extra(tmp_path, monkeypatch):
    from gaitlib.extras import onnx_graph

    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(GaitError) as caught:
        onnx_graph.export(None, tmp_path / "model.onnx", 64)
    packages = PROJECT["optional-dependencies"]["onnx"]
    assert str(caught.value).endswith(installation.format_install_command(*packages))
