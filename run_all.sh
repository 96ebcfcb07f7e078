#!/usr/bin/env bash
# ./run_all.sh [OPTIONS]   run the study (see --help)
# ./run_all.sh test        run the linter, the type checker and all tests
# GAITLIB_CUDA=1 or 0 says whether to install the CUDA libraries.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
lock=$root/requirements.lock
version=$(tr -d '[:space:]' <"$root/.python-version")
conda_hint="conda env create -f environment.yml && conda activate gaitlib"
case $(uname) in
    MINGW* | MSYS* | CYGWIN*) scripts=Scripts suffix=.exe ;;
    *) scripts=bin suffix= ;;
esac
uv=
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

refuse() {
    echo "$*" >&2
    exit 1
}

is_supported() {
    "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2>/dev/null
}

# An active environment that has gaitlib (conda, a cluster module) is used as it is.
# An activated .venv is not one of those: this script keeps it up to date.
has_active_environment() {
    [[ ! $(dirname "$(command -v python)") -ef $venv/$scripts ]] &&
        is_supported python &&
        python -P -c 'import gaitlib.cli' 2>/dev/null
}

# Runs outside the checkout, where .python-version would disable pyenv's other versions.
run_any_python() {
    local candidate
    for candidate in python3 python "python$version"; do
        (cd "$scratch" && "$candidate" "$@") 2>>"$scratch/python.log" && return
    done
    return 1
}

# uv does not read pip's configuration, which is where a site sets its mirror.
export_pip_index() {
    [[ -z ${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-} ]] || return 0
    local index=${PIP_INDEX_URL:-}
    [[ -n $index ]] || index=$(run_any_python -m pip config get global.index-url) || return 0
    export UV_DEFAULT_INDEX=$index
}

# Sets $uv to .venv's or PATH's, if that is recent enough, or else to a temporary installation.
find_uv() {
    [[ -z $uv ]] || return 0
    export_pip_index
    local candidate
    for candidate in "$@" uv; do
        if [[ $("$candidate" pip install --help 2>/dev/null) == *--config-settings-package* ]]; then
            uv=$candidate
            return
        fi
    done
    local pip_arguments=(-m pip install --quiet --target "$scratch/uv" "$(grep '^uv==' "$lock")")
    : >"$scratch/python.log"
    if ! run_any_python "${pip_arguments[@]}"; then
        if ! run_any_python -m venv "$scratch/pip" ||
            ! "$scratch/pip/$scripts/python" "${pip_arguments[@]}" 2>"$scratch/python.log"; then
            tail -n 3 "$scratch/python.log" >&2
            refuse "gaitlib installs with uv. PATH has no recent uv, and no Python whose pip could" \
                "fetch it. Install uv or pip (python3-pip on Debian), or run: $conda_hint"
        fi
    fi
    uv=$scratch/uv/bin/uv$suffix
}

make_venv() {
    local clear=
    [[ -f $venv/pyvenv.cfg ]] && clear=--clear
    echo "Making $venv${clear:+ anew, without its packages, since its Python is gone or not $version}."
    find_uv
    # uv takes an installed Python of this version, or downloads one, before it clears anything.
    "$uv" venv --quiet --no-project --python "$version" $clear "$venv" ||
        refuse "gaitlib needs Python $version, the latest that TensorFlow supports, and uv could not" \
            "make $venv with one (see above). Install python$version, or run: $conda_hint"
}

# Compiling every installed module would take longer than installing, so Python compiles each at its
# first import. With PYTHONDONTWRITEBYTECODE it would do so at every start: import them once without.
cache_bytecode() {
    [[ -n ${PYTHONDONTWRITEBYTECODE:-} ]] || return 0
    local modules
    for modules in "tensorflow, keras" \
        "cv2, filelock, ipykernel.kernelapp, ipykernel.debugger, jupyterlab.labapp, natsort, nbconvert, \
        pandas.io.formats.style, papermill, pydantic.main, seaborn, sklearn.discriminant_analysis, \
        sklearn.decomposition, snakemake.cli, snakemake.workflow"; do
        PYTHONDONTWRITEBYTECODE='' "$python" -c "import $modules" >/dev/null 2>&1 &
    done
    wait
}

# Installs the arguments at the locked versions, unless the marker file $1 says that it is done.
# The marker is written last, so that an interrupted install, a new lock file or a move repeats it.
install_once() {
    local marker=$venv/$1 message=$2 state
    shift 2
    state="$root $(cat "$lock" "$root/pyproject.toml" | cksum)"
    [[ "$(cat "$marker" 2>/dev/null)" != "$state" ]] || return 0
    echo "$message"
    find_uv "$venv/$scripts/uv$suffix"
    # immutables has no wheel for 3.14. Built without its optional C extension, it needs no compiler.
    # uv splits the path of a constraints file at spaces, so that path is relative.
    "$uv" pip install --quiet --directory "$root" --python "$python" --constraints requirements.lock \
        --config-settings-package immutables:--global-option=build_py \
        --config-settings-package immutables:--build-option=--skip-build "$@"
    cache_bytecode
    echo "$state" >"$marker"
}

check_platform() {
    [[ $(uname) == Darwin ]] || return 0
    if [[ $(uname -m) != arm64 || $(sw_vers -productVersion | cut -d. -f1) -lt 15 ]]; then
        refuse "On a Mac, gaitlib needs Apple silicon (for TensorFlow) and macOS 15 or newer (for OpenCV)."
    fi
}

wants_cuda() {
    [[ $(uname) == Linux && $(uname -m) == x86_64 ]] || return 1 # TensorFlow has no other CUDA build
    [[ ${KERAS_BACKEND:-tensorflow} == tensorflow ]] || return 1 # the others bring their own cuDNN
    if [[ -n ${GAITLIB_CUDA:-} ]]; then
        [[ $GAITLIB_CUDA != 0 ]]
    else # A cluster's login node has no card, but its jobs use this environment.
        nvidia-smi -L >/dev/null 2>&1 || { [[ ${1:-} != test ]] && command -v sbatch >/dev/null; }
    fi
}

python=python
if ! has_active_environment; then
    python=$venv/$scripts/python$suffix
    if ! is_supported "$python"; then
        check_platform
        make_venv
    fi
    install_once installed "Installing the packages into $venv, once." --editable . pip uv
    if [[ ${1:-} == test ]]; then
        install_once installed-test "Installing the test tools, once." --editable '.[test]' --compile-bytecode
    fi
    if wants_cuda "$@"; then
        install_once installed-cuda \
            "Installing the CUDA libraries, which take several GB, once. GAITLIB_CUDA=0 skips them." \
            --editable '.[cuda]'
    fi
fi

if [[ ${1:-} != test ]]; then
    rm -rf "$scratch"
    exec "$python" -m gaitlib run "$@"
fi

cd "$root"
"$python" -m ruff check
"$python" -m ruff format --check
# nbval runs the notebooks in order, as Run All does. The type checker has the other core meanwhile.
"$python" -m mypy &
GAITLIB_PROFILE=$root/tests/workflow/by-hand.toml GAITLIB_OUT=$scratch/out JUPYTER_PREFER_ENV_PATH=1 \
    "$python" -m pytest --nbval-lax --nbval-current-env notebooks
wait $!
# With a test on each core, more threads would only get in each other's way.
OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 \
    "$python" -m pytest --numprocesses 2 --dist loadfile
