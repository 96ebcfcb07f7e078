"""Run one notebook with papermill, showing its progress."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from gaitlib import GaitError, processes
from gaitlib.files import read_json
from gaitlib.runs import outputs

# jsonschema would spend seconds on this optional parser, for a format that notebooks do not have.
with processes.hidden("rfc3987_syntax"):
    import papermill
    from papermill.engines import NBClientEngine, papermill_engines

SAVE_EVERY = 10  # seconds
KERNEL = ["--log-level=CRITICAL", "--HistoryManager.enabled=False"]
# By default, a fifth of the time of the imports goes into looking for garbage, and more at the end.
LESS_SWEEPING = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)"
KERNEL += [f"--IPKernelApp.exec_lines=exec({LESS_SWEEPING!r}, dict())"]


class SavingRarely(NBClientEngine):
    """papermill's own engine writes the whole notebook twice for every cell."""

    @classmethod
    def execute_managed_notebook(cls, manager: Any, kernel_name: str, **options: Any) -> None:
        save = manager.save

        def save_if_due() -> None:
            if (manager.now() - manager.last_save_time).total_seconds() > SAVE_EVERY:
                save()

        manager.save = save_if_due
        try:
            super().execute_managed_notebook(manager, kernel_name, **options)
        finally:
            manager.save = save


papermill_engines.register("gaitlib", SavingRarely)


def execute(notebook: Path, executed: Path, parameters: dict[str, Any]) -> None:
    processes.hold()
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # or a user-level python3 kernel shadows ours
    for name in ("papermill", "traitlets"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # papermill only warns of these.
    if unknown := set(parameters) - set(papermill.inspect_notebook(_literal(notebook))):
        raise GaitError(f"{notebook} has lost the parameters {', '.join(sorted(unknown))}.")
    outputs.check_executed_notebook(executed, notebook)
    executed.parent.mkdir(parents=True, exist_ok=True)
    executed.unlink(missing_ok=True)
    try:
        papermill.execute_notebook(
            _literal(notebook), _literal(executed), parameters, "gaitlib", kernel_name="python3",
            progress_bar=False, log_output=True, stdout_file=sys.stdout, stderr_file=sys.stderr,
            extra_arguments=KERNEL,
        )  # fmt: skip
    except papermill.PapermillExecutionError as error:
        cell = f"cell [{error.exec_count}]"
        cause = error.evalue if error.ename == "GaitError" else f"{error.ename}: {error.evalue}"
    except RuntimeError as error:
        cell, cause = _last_cell(executed), f"The kernel stopped ({error}). Did memory run out?"
    except OSError as error:
        cell, cause = _last_cell(executed), str(error)
    else:
        return
    cause = re.sub(r"\x1b\[[0-9;]*m", "", cause)
    raise GaitError(f"{notebook.name} failed in {cell} (see {executed}):\n{cause}")


def _literal(path: Path) -> str:
    """papermill reads braces as format fields."""
    return str(path).replace("{", "{{").replace("}", "}}")


def _last_cell(executed: Path) -> str:
    try:
        cells = [cell for cell in read_json(executed)["cells"] if cell["cell_type"] == "code"]
    except OSError, GaitError:
        return "a cell that could not be saved"
    return f"cell [{sum(bool(c['metadata']['papermill']['start_time']) for c in cells) or 1}]"
