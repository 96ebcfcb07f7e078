"""Parse the value of `--set KEY=VALUE` according to the type of the setting.

The syntax is TOML's, with optional quotes around text and optional brackets around a list. A text
setting keeps its spelling: `1_2`, `0x10`, `1.10` and `true` are not converted.
"""

import re
import tomllib
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from gaitlib.config.settings import Settings

QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
# A quote opens a string only at the start of a value, so that O'Brien needs no escaping.
DELIMITERS = re.compile(rf"(?<![^\s,\[{{=])(?:{QUOTED})|[\[\]{{}},]")


def get_setting_type(key: str) -> Any:
    """Return the annotation of the setting with the dotted name `key`, or `Any` if unknown."""
    annotation: Any = Settings
    for name in key.split("."):
        annotation = _get_field_type(annotation, name)
    return annotation


def parse_setting(text: str, annotation: Any) -> Any:
    """Return the value that `text` gives a setting of type `annotation`."""
    is_list = any(get_origin(member) in (list, tuple) for member in _flatten_union(annotation))
    if is_list and not _is_table(text):
        return parse_list(text, _get_item_type(annotation))
    return _parse_value(text, annotation)


def parse_list(text: str, item_type: Any) -> list[Any]:
    """Return the comma-separated values in `text`, which may be enclosed in brackets."""
    items = _split_items(text)
    if len(items) == 1 and _is_list(items[0]):
        items = _split_items(items[0][1:-1])
    return [_parse_value(item, item_type) for item in items]


def _parse_value(text: str, annotation: Any) -> Any:
    if re.fullmatch(QUOTED, text):
        return _parse_toml(text, default=text[1:-1])
    if _flatten_union(annotation) == [str]:  # a pattern or a path may hold brackets and braces
        return text
    if _is_list(text):
        item_type = _get_item_type(annotation)
        return [_parse_value(item, item_type) for item in _split_items(text[1:-1])]
    if _is_table(text):
        return _parse_table(text, annotation)
    if _accepts_text(annotation):
        return text
    return _parse_toml(text, default=text)


def _parse_table(text: str, annotation: Any) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for item in _split_items(text[1:-1]):
        key, _, value = item.partition("=")
        names = [name.strip("\"'") for name in re.findall(rf"{QUOTED}|[^.\s]+", key)]
        parent = table
        field_type = annotation
        for name in names[:-1]:
            if not isinstance(parent.get(name), dict):
                parent[name] = {}
            parent = parent[name]
            field_type = _get_field_type(field_type, name)
        parent[names[-1]] = _parse_value(value.strip(), _get_field_type(field_type, names[-1]))
    return table


def _parse_toml(text: str, default: str) -> Any:
    """Return `text` as a TOML string, number or boolean, or else `default`."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return default
    if isinstance(value, str) and re.fullmatch(QUOTED, text):
        return value
    is_number = isinstance(value, int | float) and "#" not in text  # TOML would drop a comment
    return value if is_number else default


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas outside of quotes, brackets and braces."""
    items = []
    depth = 0
    start = 0
    for match in DELIMITERS.finditer(text):
        if match[0] in ("[", "{"):
            depth += 1
        elif match[0] in ("]", "}"):
            depth -= 1
        elif match[0] == "," and depth == 0:
            items.append(text[start : match.start()].strip())
            start = match.end()
    last_item = text[start:].strip()
    return [*items, last_item] if last_item else items


def _is_list(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def _is_table(text: str) -> bool:
    if not (text.startswith("{") and text.endswith("}")):
        return False
    return all(re.match(r"[^=.][^=]*=", item) for item in _split_items(text[1:-1]))


def _flatten_union(annotation: Any) -> list[Any]:
    """Return the types that `annotation` allows, without their `Annotated` metadata."""
    if get_origin(annotation) is Annotated:
        return _flatten_union(get_args(annotation)[0])
    if get_origin(annotation) is UnionType:
        return [member for part in get_args(annotation) for member in _flatten_union(part)]
    return [annotation]


def _get_field_type(annotation: Any, name: str) -> Any:
    for member in _flatten_union(annotation):
        if get_origin(member) is dict:
            return get_args(member)[1]
        is_model = isinstance(member, type) and issubclass(member, BaseModel)
        if is_model and name in member.model_fields:
            return member.model_fields[name].annotation
    return Any


def _get_item_type(annotation: Any) -> Any:
    for member in _flatten_union(annotation):
        if get_origin(member) in (list, tuple):
            return get_args(member)[0]
    return Any


def _accepts_text(annotation: Any) -> bool:
    """Return whether a scalar is text. One scalar may stand for a whole list or table."""
    for member in _flatten_union(annotation):
        if member is str:
            return True
        if get_origin(member) in (list, dict) and _accepts_text(get_args(member)[-1]):
            return True
    return False
