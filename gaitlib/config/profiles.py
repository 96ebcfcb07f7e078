"""From a profile and `--set` to checked settings."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gaitlib import GaitError
from gaitlib.config import inheritance
from gaitlib.config.merging import Values, merge, nested
from gaitlib.config.overrides import get_setting_type, parse_list, parse_setting
from gaitlib.config.settings import Settings, is_named_weights, validate
from gaitlib.files import PACKAGE, from_project

PROFILES = PACKAGE / "profiles"
BUILT_IN = {path.stem: path for path in sorted(PROFILES.glob("*.toml"))}
PATHS = ("data", "videos", "published", "partition", "model", "fine_tune")
MAX_BYTES, MAX_EXTENDS = 1_000_000, 16


def load(profile: str, overrides: Sequence[str] = (), **given: str) -> Settings:
    """A profile, then KEY=VALUE `overrides`, then those of `given` that are not empty."""
    ours, own = _read(profile)
    typed = own
    for override in overrides:
        typed = _with_override(typed, override, own.get("extra", {}))
    typed = inheritance.with_run_named(merge(typed, {k: v for k, v in given.items() if v}))
    origin = f"Settings of {profile}"
    if not (source := typed.get("model") or typed.get("fine_tune")):
        return validate(merge(ours, typed), origin)
    # A run's own settings.json has inherited already, and must open without its source.
    if own.get("trained_on") and source in (own.get("model"), own.get("fine_tune")):
        return validate(typed, origin)
    insisted = {override.partition("=")[0].split(".")[0].strip() for override in overrides}
    in_file = not {"model", "fine_tune", "weights"} & (insisted | {k for k in given if given[k]})
    typed = merge({key: ours[key] for key in ours.keys() & inheritance.NOT_INHERITED}, typed)
    return validate(inheritance.inherit(from_project(source), typed, insisted, in_file), origin)


def anchored(values: Values, locate: Callable[[str], Path]) -> Values:
    """The same settings, with every path made absolute by `locate`."""
    values = merge({}, values)
    for key in PATHS:
        if values.get(key):
            values[key] = str(locate(str(values[key])))
    for backbone, weights in values.get("weights", {}).items():
        if not is_named_weights(str(weights)):
            values["weights"][backbone] = str(locate(str(weights)))
    for choices in values.get("sweep", {}).values():
        choices |= {label: anchored(changes, locate) for label, changes in choices.items()}
    return values


def _read(profile: str, children: tuple[Path, ...] = ()) -> tuple[Values, Values]:
    """What gaitlib's own profiles say, and what the user's files say over that."""
    path = BUILT_IN.get(profile.lower(), Path(profile)).resolve()
    if not path.is_file():
        raise GaitError(f"No profile {profile}. Give a TOML file or one of: {', '.join(BUILT_IN)}.")
    if path in children or len(children) > MAX_EXTENDS:
        raise GaitError(f"{path} extends itself, or over {MAX_EXTENDS} profiles extend each other.")
    if path.stat().st_size > MAX_BYTES:
        raise GaitError(f"{path} is over 1 MB, which is too large for a profile.")
    try:
        parse = json.loads if path.suffix == ".json" else tomllib.loads  # a run saves JSON
        values = parse(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise GaitError(f"{path} is not valid UTF-8 TOML: {error}") from None
    # A profile works from any folder.
    values = anchored(values, lambda given: path.parent / Path(given).expanduser())
    ours: Values = {}
    own: Values = {}
    if parent := str(values.pop("extends", "")):
        parent = parent if parent.lower() in BUILT_IN else str(path.parent / parent)
        ours, own = _read(parent, (*children, path))
    # Changed settings must not pass for the recipe that they were derived from.
    name = re.sub(r"[^A-Za-z0-9]+", "-", path.stem).strip("-")[:60] or "custom"
    values = {"recipe": name} | values
    if profile.lower() in BUILT_IN:
        return merge(ours, values), own
    return ours, merge(own, values)


def _with_override(values: Values, override: str, declared: Values) -> Values:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise GaitError(f"--set takes KEY=VALUE, not {override!r}.")
    top, _, inner = key.partition(".")
    if top == "extra" and declared and inner not in declared:
        nearest = difflib.get_close_matches(inner, declared, 1, 0)[0]
        raise GaitError(f"The profile's [extra] has no {inner}. Did you mean extra.{nearest}?")
    try:
        if top == "sweep" and inner:
            return merge(values, {"sweep": {inner: parse_list(text, _get_type(inner, declared))}})
        change = nested(key, parse_setting(text, _get_type(key, declared)))
    except RecursionError:
        raise GaitError(f"--set {key}: the value is nested too deeply.") from None
    takes = top in ("gallery", "probes") and bool(inner)
    if takes and isinstance(values.get(top), dict):  # probes.bg=... keeps the other probes
        change[top] = values[top] | change[top]
    return merge(values, change)


def _get_type(key: str, declared: Values) -> Any:
    """Return the type of a setting. An `extra` that the profile declares as text stays text."""
    top, _, inner = key.partition(".")
    default = declared.get(inner) if top == "extra" else None
    if isinstance(default, str):
        return str
    if isinstance(default, list) and default and all(isinstance(item, str) for item in default):
        return list[str]
    return get_setting_type(key)
