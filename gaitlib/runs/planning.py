"""Which branches a job has, and the hash that each is kept under."""

import hashlib
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from gaitlib import GaitError, files
from gaitlib.config.catalog import in_order
from gaitlib.config.keys import Key
from gaitlib.config.protocols import Split, subjects_of
from gaitlib.config.settings import BEYOND_THE_PAPER, SAVED, Settings, is_named_weights
from gaitlib.core import contours
from gaitlib.data import store
from gaitlib.modalities.images import PICTURES, Modalities, whole
from gaitlib.runs import method, migration, presets, transfer
from gaitlib.runs.branches import BFLOAT, FULL, HALF, SHARED_SETTINGS, Branch

SCHEDULES = files.packaged_table("schedules.toml")
Group = tuple[str, ...]  # the modalities of one branch


def schedule(settings: Settings, backbone: str, modality: str) -> dict[str, Any]:
    """Epochs, batch size and augmentation: the user's, or else the paper's."""
    parts, published = settings.parts, SCHEDULES[settings.entry().schedule]
    published = published | {"epochs": published["epochs"][parts.backbones[backbone].schedule]}
    chosen = {}
    for name in ("epochs", "batch_size", "augment"):
        own = settings.for_modality(name, modality)
        chosen[name] = (
            published[name].get(parts.modalities[modality].schedule) if own is None else own
        )
    return chosen


def sample_shape(settings: Settings, backbone: str, modality: str) -> tuple[int, ...]:
    """(height, width, channels), after the number of frames if the backbone takes sets."""
    if not settings.parts.backbones[backbone].sets:
        return *settings.image_shape, 3
    entry = settings.parts.modalities[modality]
    if entry.is_contour:
        return 1, contours.ROW_COUNT, settings.clip_length, contours.CHANNEL_COUNT
    channels = {"sh": settings.snippet}.get(modality, 3 if entry.colour else 1)
    return settings.set_size if entry.many else 1, *settings.image_shape, channels


def skipped_combinations(settings: Settings, backbone: str, images: Modalities) -> dict[str, str]:
    """The combinations that cannot run, and why."""
    skipped = {}
    for combination in settings.combinations:
        for modality in combination.split("+"):
            label = settings.parts.label(modality)
            if not images.keys(modality):
                skipped[combination] = f"{label} needs frames, and the data has none"
            elif schedule(settings, backbone, modality)["epochs"] is None and not settings.model:
                skipped[combination] = (
                    f"the paper does not train {label} on this data set;"
                    f" set epochs.{modality} to try it"
                )
    if len(skipped) == len(settings.combinations):
        raise GaitError(
            "No combination can run. " + "; ".join(f"{c}: {why}" for c, why in skipped.items())
        )
    return skipped


def plan(
    settings: Settings,
    backbone: str,
    seed: int,
    images: Modalities,
    split: Split,
    folder: Path,
    fit: Callable | None = None,
    embed: Callable | None = None,
    precision: str = FULL,
) -> list[Branch]:
    """`fit` and `embed` are the notebook's. They are hashed, with all that they call."""
    takes_sets, branches = settings.parts.backbones[backbone].sets, []
    code = migration.to_released_code(code_of(fit, embed, settings), takes_sets)
    embedding = _edited({"embed": code.pop("embed")} if embed else {})
    for group in _groups(settings, skipped_combinations(settings, backbone, images)):
        train, test = _sides(images, group, Split([], split.test) if settings.model else split)
        origin = transfer.origin_of(settings, backbone, seed, group)
        used = {name: code[name] for name in code if name in ("fit", *group)}
        used |= {modality: code["gei"] for modality in group if modality not in code}
        stem = folder / f"{backbone}-{'+'.join(group)}-seed{seed}"
        if origin and settings.model:
            recipe, own_precision = origin.branch.recipe | _start(origin), origin.branch.precision
        else:
            recipe = _recipe(settings, backbone, group) | _edited(used) | _start(origin)
            recipe |= {"seed": seed, "classes": len(subjects_of(split.train))}
            recipe["training_data"] = _data_digest(images, group, train, takes_sets)
            recipe, own_precision = _select_recipe(recipe, settings, images, stem, precision)
        tested = _data_digest(images, group, test, takes_sets)
        # An adopted model's hash is of its training, so how it is fed here counts for its results.
        fed: dict[str, Any] = dict(embedding)
        if settings.model:
            fed |= settings.model_dump(include=SAVED - {"fusion_weights", "catalog"}) | _edited(
                used
            )
        frames = (max(len(images.frames(modality, key)) for modality in group) for key in train)
        functions = {settings.parts.store_of(m): images.function(m) for m in group}
        branches.append(
            Branch(
                group,
                recipe,
                _folder(stem, recipe),
                train,
                test,
                files.digest(tested, fed) if fed else tested,
                images=len(train) if takes_sets else sum(frames),
                precision=own_precision,
                code={name: value for part in used.values() for name, value in part.items()},
                samples=tuple(sample_shape(settings, backbone, m) for m in group),
                many=settings.parts.has_frames(group[:1]),
                functions={name: path for name, path in functions.items() if path},
                origin=origin,
                adopted=bool(settings.model),
            )
        )
    return branches


def code_of(
    fit: Callable | None, embed: Callable | None, settings: Settings | None = None
) -> dict[str, dict[str, str]]:
    """For training, embedding and each modality's picture: a digest of every function behind it."""
    code = {name: method.of_functions(f) for name, f in ({"gei": whole} | PICTURES).items()}
    if fit:
        lengths = [vars(Branch)[name].fget for name in ("batch_size", "steps", "epochs")]
        code["fit"] = method.of_functions(fit, *lengths, without=PICTURES, settings=settings)
    if embed:
        code["embed"] = method.of_functions(embed, without=PICTURES, settings=settings)
    return code


def _groups(settings: Settings, skipped: dict[str, str]) -> list[Group]:
    """Trained separately, each modality comes once."""
    combinations = [tuple(c.split("+")) for c in settings.combinations if c not in skipped]
    groups: list[Group] = []
    if "separate" in settings.trainings:
        groups += [(modality,) for modality in in_order(m for c in combinations for m in c)]
    if "joint" in settings.trainings:
        groups += [combination for combination in combinations if combination not in groups]
    return groups


def _sides(images: Modalities, group: Group, split: Split) -> Split:
    complete = set.intersection(*(images.keys(modality) for modality in group))
    kept = Split(*([key for key in side if key in complete] for side in split))
    if any(all_of and len(subjects_of(side)) < 2 for all_of, side in zip(split, kept, strict=True)):
        raise GaitError(
            f"Fewer than two training or test subjects have {'+'.join(group)}. Are their videos"
            " missing?"
        )
    return kept


def _recipe(settings: Settings, backbone: str, group: Group) -> dict[str, Any]:
    crops = [name for modality in group for name in settings.parts.modalities[modality].settings]
    recipe = settings.model_dump(mode="json", include=SHARED_SETTINGS.union(crops))
    recipe |= settings.model_dump(include=BEYOND_THE_PAPER, exclude_defaults=True)
    recipe |= schedule(settings, backbone, group[-1])  # jointly, the second modality's
    if recipe["augment"]:
        recipe |= {"rotation": settings.rotation, "shift": settings.shift}
    entry = settings.parts.backbones[backbone]
    definition = entry.model_dump(include={"application", "scaling", "sets"})
    if definition != migration.RELEASED_BACKBONES.get(backbone):
        recipe["catalog"] = definition
    weights = settings.weights_of(backbone)
    recipe |= {"modalities": list(group), "backbone": backbone, "gaitlib_method": 1}
    return recipe | {"weights": _identify_weights(weights)} | presets.provenance(weights).hashed


def _start(origin: transfer.Origin | None) -> dict[str, list[str]]:
    if not origin:
        return {}
    models = [origin.branch.model_path(origin.folder.parent, m) for m in origin.branch.modalities]
    return {"starts from": [_identify_weights(str(path)) for path in models]}


def _edited(code: dict[str, dict[str, str]]) -> dict[str, str]:
    """Format 1 hashed no code. Code that computes the same stays out of the hash too."""
    digests = {name: files.digest(functions) for name, functions in code.items()}
    unhashed = migration.UNHASHED_DIGESTS
    return {f"code of {name}": new for name, new in digests.items() if new not in unhashed}


def _folder(stem: Path, recipe: dict[str, Any]) -> Path:
    return stem.with_name(f"{stem.name}-{files.digest(recipe)}")


def _select_recipe(
    recipe: dict[str, Any], settings: Settings, images: Modalities, stem: Path, precision: str
) -> tuple[dict[str, Any], str]:
    """Return the complete recipe and its precision.

    Version 0.1 left some choices out of the hash. A branch that it finished keeps its recipe.
    """
    takes_sets = settings.parts.backbones[recipe["backbone"]].sets
    has_custom_gei = "gei" in recipe["modalities"] and bool(images.function("gei"))
    choices = {}
    if takes_sets and has_custom_gei:
        choices["gei_source"] = "stored"  # and not the mean over a random window of frames
    if settings.reshape and not takes_sets:
        choices["reshape_scope"] = "batch"
    either = settings.gpu_path == "auto"
    released = _with_precision(recipe, stem, precision, either)
    directory = _folder(stem, released[0])
    has_same_gei = (directory / "gei.ipynb").exists() or "gei_source" not in choices
    if not choices or (migration.is_released_branch(directory) and has_same_gei):
        return released
    return _with_precision(recipe | choices, stem, precision, either)


def _with_precision(
    recipe: dict[str, Any], stem: Path, wanted: str, either: bool
) -> tuple[dict[str, Any], str]:
    """With `either`, a finished branch is kept, so that a run can move between GPU and CPU."""
    # Format 1 hashed no precision, so the plain name belongs to whichever its model has.
    folder = _folder(stem, recipe)
    resumes = either and (folder / "checkpoint.npz").exists()  # a checkpoint suits both
    plain = wanted if resumes else _saved_precision(folder / f"{recipe['modalities'][0]}.keras")
    options = [
        (recipe if precision == plain else recipe | {"precision": precision}, precision)
        for precision in ([wanted, FULL, HALF, BFLOAT] if either else [wanted])
    ]
    finished = (o for o in options if (_folder(stem, o[0]) / "branch.json").exists())
    return next(finished, options[0])


def _saved_precision(model: Path) -> str:
    if not zipfile.is_zipfile(model):
        return FULL
    with zipfile.ZipFile(model) as archive:
        return HALF if HALF.encode() in archive.read("config.json") else FULL


def _data_digest(images: Modalities, group: Group, keys: list[Key], whole_walks: bool) -> str:
    pictures = [images.frames(modality, key) for modality in group for key in keys]
    if whole_walks:
        pictures += map(images.all_frames, keys)
    return files.digest(keys, store.content_digest(pictures))


def _identify_weights(weights: str) -> str:
    if is_named_weights(weights):
        return weights
    if not Path(weights).is_file():
        raise GaitError(f"The weights file {weights} does not exist.")
    return _file_digest(weights, Path(weights).stat().st_mtime_ns)


@cache
def _file_digest(path: str, _modified: int) -> str:
    with open(path, "rb") as file:
        return f"file sha256:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
