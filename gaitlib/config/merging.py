"""Lay one table of settings over another, before any of it is checked."""

import re
from functools import reduce
from typing import Any

from gaitlib import GaitError
from gaitlib.config.catalog import MODALITIES, PAPER_BACKBONES

Values = dict[str, Any]

# These take one value for all, or a table with a value for each name.
TABLES = dict.fromkeys(["epochs", "batch_size", "augment", "fusion_weights"], MODALITIES)
TABLES["weights"] = PAPER_BACKBONES
LISTS = ("backbones", "combinations", "trainings", "seeds", "train_subjects", "test_subjects")


def merge(old: Values, new: Values) -> Values:
    merged = dict(old)
    for key, value in new.items():
        if key == "sweep":
            value = _axes(value)
        if key in TABLES and not isinstance(value, dict):
            value = dict.fromkeys(TABLES[key], value)
        elif key in LISTS and not isinstance(value, list):
            value = [value]
        elif key in (*TABLES, "walkers", "sweep", "extra"):
            value = _over(old.get(key), value, depth=1)
        elif key == "catalog":
            value = _over(old.get(key), value, depth=3)
        merged[key] = value
    return merged


def nested(key: str, value: Any) -> Values:
    """`a.b` and 1 make {"a": {"b": 1}}."""
    return reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


def _over(old: Any, new: Any, depth: int) -> Any:
    if not depth or not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: _over(old.get(key), value, depth - 1) for key, value in new.items()}


def _axes(sweep: Any, prefix: str = "") -> dict[str, dict[str, Values]]:
    """An axis lists the values of one setting, or names choices that each change several."""
    if not isinstance(sweep, dict) or prefix.count(".") > 2:
        name = f"sweep.{prefix}".rstrip(".")
        raise GaitError(f"{name} needs a list of values, or named choices.")
    axes = {}
    for key, given in sweep.items():
        if given and isinstance(given, list):
            axes[prefix + key] = {_label(value): nested(prefix + key, value) for value in given}
        elif given and isinstance(given, dict) and all(map(_is_choice, given.values())):
            axes[prefix + key] = dict(given)
        else:
            axes |= _axes(given or None, f"{prefix}{key}.")
    return axes


def _label(value: Any) -> str:
    if isinstance(value, list):  # a numeric subject or take has one label, as text or as a number
        return re.sub(r"'(0|[1-9]\d*)'", r"\1", str(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_choice(value: Any) -> bool:
    return isinstance(value, dict) and "sweep" not in value
