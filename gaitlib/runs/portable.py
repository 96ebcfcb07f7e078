"""A notebook's function, kept beside a model so that it runs without that notebook.

It is kept as a notebook of one cell, and Jupyter's own signatures say whether it may be run.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gaitlib import GaitError, files
from gaitlib.config.settings import Settings
from gaitlib.runs import method


def source_of(function: Callable) -> str:
    """With the imports, constants and other functions of the user's that it needs. It is last."""
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        raise GaitError("Write a modality's function with def, so that a model can keep it.")
    parts: dict[str, str] = {}
    _define(function, parts)
    return "\n\n\n".join(parts.values())


def alike(one: str, other: str) -> bool:
    """Whether two sources differ only in comments, annotations, formatting and local names."""
    return method.meaning(_parse_normalized(one)) == method.meaning(_parse_normalized(other))


def _parse_normalized(source: str) -> ast.Module:
    """Parse `source`, and number the arguments and local variables of each function."""
    tree = ast.parse(source)
    for function in tree.body:
        if not isinstance(function, ast.FunctionDef):
            continue
        nodes = list(ast.walk(function))
        # Only the last function is called by position alone. A helper's may be keywords.
        is_entry_point = function is tree.body[-1]
        arguments = [node for node in nodes if isinstance(node, ast.arg) and is_entry_point]
        variables = [node for node in nodes if isinstance(node, ast.Name)]
        assigned = [node.id for node in variables if isinstance(node.ctx, ast.Store)]
        local_names = dict.fromkeys([*(node.arg for node in arguments), *assigned])
        numbered = {name: f"<{index}>" for index, name in enumerate(local_names)}
        for argument in arguments:
            argument.arg = numbered[argument.arg]
        for variable in variables:
            variable.id = numbered.get(variable.id, variable.id)
        if is_entry_point:
            function.name = "<entry point>"
    return tree


def save(path: Path, source: str) -> None:
    import nbformat
    from nbformat.sign import NotebookNotary

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source, id="function")])
    with files.replacing(path) as scratch:
        nbformat.write(notebook, scratch)
    with NotebookNotary() as notary:
        notary.sign(nbformat.read(path, 4))


def read(path: Path) -> str:
    return "".join(files.read_json(path)["cells"][0]["source"])


def load(path: Path, settings: Settings) -> Callable:
    """It may read the model's `settings`. Code from elsewhere runs only once it is trusted."""
    import nbformat
    from nbformat.sign import NotebookNotary

    source = read(path)
    with NotebookNotary() as notary:
        if not notary.check_signature(nbformat.read(path, 4)):
            raise GaitError(
                f"This model makes its images with the Python code in {path}, which was not"
                " written under this account. Read it, and if you trust it, run `jupyter trust`"
                " on that file."
            )
    return compiled(source, settings, str(path))


def compiled(source: str, settings: Settings, origin: str) -> Callable:
    names: dict[str, Any] = {"__name__": "__main__", "settings": settings}
    try:
        exec(compile("from __future__ import annotations\n" + source, origin, "exec"), names)
    except Exception as error:  # it is the user's code
        raise GaitError(
            f"The code of {origin} cannot run without its notebook: {error!r}."
        ) from None
    return names[ast.parse(source).body[-1].name]  # type: ignore[attr-defined]


def settings_read(source: str) -> set[str]:
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if getattr(node.value, "id", "") == "settings"}


def _define(function: FunctionType, parts: dict[str, str]) -> None:
    parts[function.__name__] = ""  # it may call itself
    text = textwrap.dedent(inspect.getsource(function)).strip()
    tree: Any = ast.parse(text).body[0]
    heading = ast.List(
        [*tree.args.defaults, *filter(None, tree.args.kw_defaults), *tree.decorator_list]
    )
    named = {node.id for node in ast.walk(heading) if isinstance(node, ast.Name)}
    used = {
        name: function.__globals__[name] for name in sorted(named & function.__globals__.keys())
    }
    used |= method.globals_of(function) | dict(inspect.getclosurevars(function).nonlocals)
    for name, value in used.items():
        if name in parts or isinstance(value, Settings) and name == "settings":
            continue
        if isinstance(value, FunctionType) and method.is_users(value.__module__):
            _define(value, parts)
            parts.setdefault(name, f"{name} = {value.__name__}")
        else:
            parts[name] = _binding(name, value)
    del parts[function.__name__]
    parts[function.__name__] = text


def _binding(name: str, value: Any) -> str:
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    if isinstance(value, np.ndarray | np.generic):
        return f"import numpy\n{name} = numpy.array({value.tolist()}, '{value.dtype}')"
    if isinstance(value, Path):
        return f"import pathlib\n{name} = pathlib.Path({str(value)!r})"
    if callable(value) and getattr(value, "__module__", None):
        return f"from {value.__module__} import {value.__name__} as {name}"
    return f"{name} = {value!r}"
