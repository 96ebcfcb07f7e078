"""Fingerprint code by what it does, so that an edit makes old results out of date by itself.

Comments, docstrings, annotations and formatting are left out. So is the Python version.
"""

import ast
import dis
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from gaitlib import GaitError
from gaitlib.config.settings import Settings
from gaitlib.files import PACKAGE, digest, from_project, read_json

LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
# These move results about and change none. Settings enter each hash by their values.
BOOKKEEPING = {
    "gaitlib.files", "gaitlib.processes", "gaitlib.config.settings", "gaitlib.config.catalog",
    "gaitlib.runs.method", "gaitlib.runs.presets", "gaitlib.runs.run", "gaitlib.config.records",
    "gaitlib.runs.portable", "gaitlib.runs.job", "gaitlib.runs.imaging",
    "gaitlib.networks.cost", "gaitlib.networks.cuda", "gaitlib.runs.versions",
}  # fmt: skip
GENERATED_MEMBERS = {"_abc_impl", "_fields", "_field_defaults", "_make", "_replace", "_asdict"}
UNREAD_FIELDS = {"annotation", "returns", "ctx", "kind", "type_comment"}


def of_functions(
    *roots: Any, without: Any = None, settings: Settings | None = None
) -> dict[str, str]:
    """A digest for each function and constant that `roots` use, directly or not.

    They are taken as they stand in this process, so an edit that is not yet saved counts.

    Args:
        without: An object that is left out, wherever it is used.
        settings: The run's settings, which are hashed elsewhere. Any other `Settings` that the
            code uses count by how they differ from these.

    Raises:
        GaitError: If a notebook's own `settings` differ from `settings`.
    """
    walk = _Walk(without, settings)
    for root in roots:
        walk.describe(root)
    return dict(sorted(walk.found.items()))


def of_notebook(path: Path) -> dict[str, str]:
    """A digest for a notebook's code, each own module that it imports, and files that they name."""
    cells = [cell for cell in read_json(path)["cells"] if cell["cell_type"] == "code"]
    found, trees = {}, [(path.name, ast.Module([_parse_cell(cell) for cell in cells], []))]
    tables = [file for file in PACKAGE.rglob("*.*") if file.suffix in (".toml", ".csv", ".jinja")]
    for name, tree in trees:  # it grows as modules are found
        found[name], texts, imported = _facts(tree)
        found |= {
            file.name: digest(file.read_bytes().hex()) for file in tables if file.name in texts
        }
        if "gaitlib.run" in imported:  # every notebook of format 1 has it
            raise GaitError(
                f"{path} was made for an earlier gaitlib. Run `gaitlib init` in a new folder, and"
                " carry your edits over."
            )
        for module in imported:
            if module not in dict(trees) and (file := _own_file(module, path.parent)):
                trees.append((module, _parse(file.read_text("utf-8"), str(file))))
    return found


@cache
def _facts(tree: ast.AST) -> tuple[str, set[Any], list[str]]:
    """Its digest, constants and imports. The notebooks share most of their modules."""
    constants = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return digest(meaning(tree)), constants, list(_imported(tree))


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The names whose values differ, for a message."""
    names = [name for name in now | before if before.get(name) != now.get(name)]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


class _Walk:
    def __init__(self, without: Any, settings: Settings | None) -> None:
        self.without = without
        self.settings = settings
        self._in_user_code = False
        self.found: dict[str, str] = {}
        self._seen: dict[int, Any] = {}

    def describe(self, value: Any) -> Any:
        """Something that JSON can hold. Own code goes into `found`, and leaves only its name."""
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Path) and self._in_user_code:
            project = from_project(".")  # which may be moved
            return str(value.relative_to(project) if value.is_relative_to(project) else value)
        if isinstance(value, Path) or value is self.without:  # a run may be moved
            return "left out"
        if isinstance(value, dict):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value), key=str)
        if isinstance(value, list | tuple):
            if type(value) not in (list, tuple):
                self.describe(type(value))
            return [self.describe(item) for item in value]
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return self.describe([value.__self__, value.__name__])
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type) or inspect.isroutine(value):
            if _is_own(value.__module__):
                self._visit(inspect.unwrap(value))  # type: ignore[arg-type]
            for wrapper in _list_user_wrappers(value):
                self._visit(wrapper)
            return value.__name__
        return self._instance(value)

    def _instance(self, value: Any) -> Any:
        kind, module = self.describe(type(value)), type(value).__module__
        if isinstance(value, Enum) and is_users(module):
            return [kind, self.describe(value.value)]
        if isinstance(value, BaseModel) and module not in BOOKKEEPING:
            return value.model_dump(mode="json")
        if module.startswith("gaitlib"):  # they hold settings and data, which are hashed apart
            changes = self._list_changes(getattr(value, "settings", value))
            return [kind, changes] if changes else kind
        if hasattr(value, "to_csv"):  # the repr of a long table leaves rows out
            return digest(value.to_csv())
        if hasattr(value, "get_config"):  # Keras numbers its objects' names as they are made
            return [kind, self.describe(value.get_config() | {"name": ""})]
        if _is_own(module):
            return [kind, self.describe(object.__getstate__(value) or {})]  # slots too
        if type(value).__repr__ is object.__repr__:
            arguments = _select_arguments(value) if self._in_user_code else {}
            return [kind, self.describe(arguments)] if arguments else kind
        return self.describe(value.tolist()) if hasattr(value, "tolist") else repr(value)

    def _visit(self, code: FunctionType | type) -> None:
        if id(code) in self._seen:
            return
        self._seen[id(code)] = code
        was_in_user_code = self._in_user_code
        self._in_user_code = is_users(code.__module__)
        if isinstance(code, type):
            self._note(_label(code), [self.describe(code.__bases__), list(self._members(code))])
        else:
            self._visit_function(code)
        self._in_user_code = was_in_user_code

    def _list_changes(self, value: Any) -> dict[str, Any]:
        """Return the fields in which `value`, if it is a `Settings`, differs from the run's."""
        if self.settings is None or not isinstance(value, Settings) or value == self.settings:
            return {}
        expected = self.settings.model_dump(mode="json")
        actual = value.model_dump(mode="json")
        return {name: actual[name] for name in actual if actual[name] != expected[name]}

    def _visit_function(self, code: FunctionType) -> None:
        tree = _source_of(code)
        outer = [cell.cell_contents for cell in code.__closure__ or ()]
        given = self.describe([code.__defaults__, code.__kwdefaults__, outer])
        self._note(_label(code), [meaning(tree) if tree else _instructions(code.__code__), given])
        attributes = {name: item for name, item in vars(code).items() if not name.startswith("__")}
        if attributes and self._in_user_code:
            self._note(f"attributes of {_label(code)}", self.describe(attributes))
        for name, value in _uses(code, tree):
            if name == "settings" and self.settings and self._list_changes(value):
                self.settings.check_unchanged(value)
            described = self.describe(value)
            if getattr(value, "__name__", "").split(".")[-1] != name.split(".")[-1]:
                self.found[f"{name} in {_label(code)}"] = digest(described)

    def _members(self, owner: type) -> Iterator[tuple[str, Any]]:
        for name, member in sorted(vars(owner).items()):
            if isinstance(member, property | cached_property | staticmethod | classmethod):
                member = next(filter(None, (getattr(member, a, None) for a in _INNER)))
            written = getattr(member, "__module__", "") == owner.__module__
            if inspect.isfunction(member) and written and member.__code__.co_filename != "<string>":
                if not name.startswith("__annotate"):
                    yield name, self.describe(member)
            elif _is_class_constant(name, member, self._in_user_code):
                yield name, self.describe(member)

    def _note(self, label: str, described: Any) -> None:
        self.found[label] = digest(self.found.get(label), described)  # lambdas share a label


_INNER = ("fget", "func", "__func__")  # where each kind of decorated method keeps its function


def _is_class_constant(name: str, member: Any, is_user_class: bool) -> bool:
    """Return whether the class body assigns `member`, as against Python or a metaclass."""
    if not name.startswith("_") and isinstance(member, int | float | str | tuple | list):
        return True
    if not is_user_class:
        return False
    if name.startswith("_") and (name.endswith("_") or name in GENERATED_MEMBERS):
        return False
    if member is None or name == "model_config":
        return False
    return inspect.isfunction(member) or not hasattr(type(member), "__get__")


def _select_arguments(instance: Any) -> dict[str, Any]:
    """Return the public attributes of a library's object that may be what it was built from."""
    plain_types = FunctionType | partial | int | float | str | tuple | dict
    attributes = getattr(instance, "__dict__", {}).items()
    return {n: v for n, v in attributes if not n.startswith("_") and isinstance(v, plain_types)}


def _list_user_wrappers(function: Any) -> Iterator[FunctionType]:
    """Yield what the user's decorators wrapped around `function` with `functools.wraps`."""
    while hasattr(function, "__wrapped__"):
        if isinstance(function, FunctionType) and is_users(function.__globals__["__name__"]):
            yield function
        function = function.__wrapped__


def _label(code: FunctionType | type) -> str:
    return f"{code.__module__}.{code.__qualname__}".removeprefix("__main__.").removeprefix(
        "gaitlib."
    )


def _is_own(module: str | None) -> bool:
    """Of gaitlib, of a notebook, or of a module that the user wrote."""
    if module is None or module in BOOKKEEPING:
        return False
    if module.partition(".")[0] in ("__main__", "gaitlib"):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and not _is_library(Path(str(file)))


def is_users(module: str) -> bool:
    return _is_own(module) and module.partition(".")[0] != "gaitlib"


def _is_library(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    if installed or any(map(path.is_relative_to, LIBRARIES)):
        return True
    return any(child.name in _installed_in(child.parent) for child in (path, *path.parents))


@cache
def _installed_in(folder: Path) -> set[str]:
    """What pip put into another folder, as with --target or a cluster's modules."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def globals_of(function: FunctionType) -> dict[str, Any]:
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    names = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _uses(function: FunctionType, tree: ast.AST | None) -> Iterator[tuple[str, Any]]:
    """The globals that a function reads, and what it takes from own modules."""
    codes, used = list(_nested(function.__code__)), globals_of(function)
    yield from used.items()
    modules = [value.__name__ for value in used.values() if isinstance(value, ModuleType)]
    for module in _imported(tree) if tree else []:  # those that the function itself imports
        if _own_file(module, Path.cwd()) and module != "gaitlib":
            modules.append(import_module(module).__name__)
    attributes = sorted({name for code in codes for name in code.co_names})
    for module in filter(_is_own, modules):  # it grows as submodules are found
        members = vars(sys.modules[module])
        for name in (name for name in attributes if name in members):
            if not isinstance(members[name], ModuleType):
                yield f"{module.removeprefix('gaitlib.')}.{name}", members[name]
            elif is_users(members[name].__name__) and members[name].__name__ not in modules:
                modules.append(members[name].__name__)


def _source_of(function: FunctionType) -> ast.AST | None:
    """None for code that was run from a string."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    if not (text := "".join(linecache.getlines(code.co_filename))):
        return None
    is_module = function.__globals__.get("__file__") == code.co_filename
    if is_module and code not in _compiled(text, code.co_filename):
        raise GaitError(f"{code.co_filename} was edited after it was imported. Restart the kernel.")
    return ast.Module(
        [
            node  # type: ignore[misc]
            for node in ast.walk(_parse(text, code.co_filename))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "<lambda>") == code.co_name
            and [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
        ],
        [],
    )


@lru_cache(64)
def _compiled(text: str, name: str) -> list[CodeType]:
    return list(_nested(compile(text, name, "exec", dont_inherit=True)))


@cache
def _parse(text: str, name: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError as error:
        raise GaitError(f"{name}, line {error.lineno}: {error.msg}.") from None


def _parse_cell(cell: dict[str, Any]) -> Any:
    text = "".join(cell["source"])
    with suppress(SyntaxError):
        return ast.parse(text)
    from IPython.core.inputtransformer2 import TransformerManager  # slow, and only magics need it

    with suppress(SyntaxError):
        return ast.parse(TransformerManager().transform_cell(text))
    return ast.Constant(text)  # it will fail when it is run, and name its cell


def _instructions(code: CodeType) -> list[tuple[str, str]]:
    steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    return [(s.opname, s.argrepr) for s in steps if not isinstance(s.argval, CodeType)]


def meaning(node: Any) -> Any:
    """A syntax tree as plain values, without what makes no difference when it runs."""
    if isinstance(node, list):
        return [meaning(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in UNREAD_FIELDS]
    return [type(node).__name__, *([n, meaning(v)] for n, v in fields if v not in (None, []))]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imported(tree: ast.AST) -> Iterator[str]:
    """Every name that may be a module, since `from a import b` does not say whether b is."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]


def _own_file(module: str, beside: Path) -> Path | None:
    """The source of a module of gaitlib or of the user's. Nothing is imported."""
    top, *inner = module.split(".")
    if top == "gaitlib":
        folder = PACKAGE
    elif (spec := PathFinder.find_spec(top, [str(beside), *sys.path])) and spec.origin:
        if _is_library(Path(spec.origin).absolute()):
            return None
        folder = Path(spec.origin.removesuffix(".py").removesuffix("__init__"))
    else:
        return None
    path = folder.joinpath(*inner)
    return next(
        (file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None
    )
