"""Write files so that a crash never leaves half of one, and read our own tables back."""

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitlib import GaitError

if TYPE_CHECKING:
    import pandas as pd

PACKAGE = Path(__file__).parent
RUN_MARKER = "gaitlib-run.json"  # in every folder that a run has claimed
CACHE_KEY = "key.json"  # in every cache folder that is whole
FORMAT = 1  # of run folders, exported scores and saved models
TEXT_COLUMNS = [
    "subject",
    "condition",
    "gallery_condition",
    "probe_condition",
    "recipe",
    "path",
    "reason",
    "checksum",
]
NAMED_COLUMNS = ["take", "view", "gallery_view", "probe_view"]  # numbers, unless one is a name
FORMULA = r"^(?='*[=+\-@\t\r].)"  # a spreadsheet would run a cell that starts like this


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is written whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:  # a full disk names no file
        raise GaitError(f"{path} could not be written: {error.strerror or error}.") from None
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise GaitError(f"{path} is damaged: {error}.") from None


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged, since its work is then done again."""
    try:
        record = read_json(path)
    except GaitError, OSError:
        return {}
    return record if isinstance(record, dict) else {}


def packaged_table(name: str) -> dict[str, Any]:
    """A TOML file that ships inside gaitlib."""
    return tomllib.loads(next(PACKAGE.glob(f"*/{name}")).read_text("utf-8"))


def from_project(path: str | Path) -> Path:
    """Relative paths start in the project's folder, also when Jupyter starts in `notebooks/`."""
    here = Path.cwd()
    start = here.parent if here.name == "notebooks" else here
    return Path(os.path.abspath(start / Path(str(path)).expanduser()))


def resolve_input_path(path: str | os.PathLike) -> Path:
    """Return the absolute form of a path that the Python interface reads.

    It starts in the working directory, where the interface also writes. If nothing is there, it
    starts in the project's directory, so that a notebook finds `results/`.
    """
    local_path = Path(path).expanduser().absolute()
    return local_path if local_path.exists() else from_project(Path(path))


def read_manifest(path: Path) -> dict[str, Any]:
    """A JSON file that says in which format its folder was written."""
    manifest = read_json(path)
    if manifest["format"] > FORMAT:
        raise GaitError(f"{path.parent} was written by a newer gaitlib. Upgrade to open it.")
    return manifest


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as scratch:
        safe = table.rename(columns=lambda name: re.sub(FORMULA, "'", str(name)))
        for column in safe.select_dtypes(["object", "str"]):
            texts = (text for text in safe[column].unique() if isinstance(text, str))
            risky = {text: f"'{text}" for text in texts if re.match(FORMULA, text)}
            safe[column] = safe[column].map(risky).fillna(safe[column]) if risky else safe[column]
        safe.to_csv(scratch, index=False, float_format="%.12g", lineterminator="\n")


def read_csv(path: Path) -> pd.DataFrame:
    import pandas as pd  # here, so that the command line starts quickly

    as_text = dict.fromkeys(TEXT_COLUMNS + NAMED_COLUMNS, str)
    table = pd.read_csv(path, dtype=as_text, keep_default_na=False, na_values="")
    for column in table.columns.intersection(NAMED_COLUMNS):
        if table[column].dropna().str.fullmatch(r"-?\d+").all():
            table[column] = pd.to_numeric(table[column])
    for column in table.columns.intersection([*TEXT_COLUMNS, *table.select_dtypes("str")]):
        table[column] = table[column].fillna("").str.replace("^'" + FORMULA[1:], "", regex=True)
    return table


def digest(*values: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
