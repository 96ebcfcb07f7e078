"""timm's weights on Hugging Face: their files, input statistics and revision. It needs no Keras.

The cache comes first, so a machine keeps the revision that it fetched and then works offline.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from gaitlib import GaitError

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# It has ImageNet's statistics. Knowing that, a run of our profiles resumes without the cache.
OUR_PROFILES_PRESET = "hf://timm/efficientnet_b0.ra_in1k"
CONFIG, WEIGHTS = "config.json", "model.safetensors"


class Provenance(NamedTuple):
    hashed: dict[str, Any]  # what makes another branch, besides the name of the weights
    recorded: dict[str, str]  # what is only kept with a branch when it is trained


def provenance(weights: str) -> Provenance:
    """Both are empty for weights that are no preset. At most `CONFIG` is fetched."""
    if not weights.startswith("hf://"):
        return Provenance({}, {})
    own, config = statistics(weights), _cached(weights, CONFIG)
    return Provenance(
        {} if own == IMAGENET else {"input_statistics": own},
        {"weights_revision": config.parent.name} if config else {},
    )


def statistics(preset: str) -> dict[str, list[float]]:
    """The `mean` and `std` of each channel, from 0 to 1, that the weights were trained with."""
    if preset == OUR_PROFILES_PRESET and not _cached(preset, CONFIG):
        return IMAGENET
    config = json.loads(_fetch(preset, CONFIG).read_bytes())
    given = config.get("pretrained_cfg", config)  # early files have no such section
    if not given.keys() >= IMAGENET.keys():
        raise GaitError(f"The {CONFIG} of {preset} gives no mean and std to scale images by.")
    return {name: given[name] for name in IMAGENET}


def folder(preset: str) -> Path:
    """Where both files of one revision are."""
    return _fetch(preset, WEIGHTS, revision=_fetch(preset, CONFIG).parent.name).parent


def _fetch(preset: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    cached = _cached(preset, name, revision)
    if cached and _is_whole(cached):
        return cached
    repository, damaged = _repository(preset), cached is not None
    try:
        return Path(hf_hub_download(repository, name, revision=revision, force_download=damaged))
    except Exception as error:  # the client's errors have no common class
        wanted = f"{cached} is damaged, and" if damaged else f"The {name} of {preset}"
        raise GaitError(f"{wanted} cannot be fetched: {_explain_failure(error)}") from None


def _explain_failure(error: BaseException) -> str:
    """Return the HTTP status behind a failed download and the remedy, or else the error's text.

    The client wraps most statuses in an error that blames the connection.
    """
    cause: BaseException | None = error
    while cause is not None and getattr(cause, "response", None) is None:
        cause = cause.__cause__
    if cause is None:
        return f"{str(error).strip():.200}"
    status = cause.response.status_code  # type: ignore[attr-defined]
    if status in (401, 404):  # without a token, an unknown repository gives 401
        remedy = "Check the preset's name, and that HF_TOKEN or the stored token is valid."
    elif status == 403:
        remedy = (
            "Access is denied. For a gated model, accept its terms and set HF_TOKEN. If a proxy"
            " blocks the host, set HF_ENDPOINT to a mirror, or copy HF_HOME from another machine."
        )
    elif status == 429:
        remedy = "The rate limit is exceeded. Retry in a few minutes, or set HF_TOKEN to raise it."
    elif status >= 500:
        remedy = "The service is unavailable. Retry later, or set HF_ENDPOINT to a mirror."
    else:
        remedy = f"{str(cause).strip():.200}"
    return f"Hugging Face answered HTTP {status}. {remedy}"


def _cached(preset: str, name: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(_repository(preset), name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _repository(preset: str) -> str:
    if not re.fullmatch(r"hf://timm/\w[\w.-]*", preset):
        raise GaitError(f"{preset} is not hf://timm/NAME. Only those have a known input scaling.")
    return preset.removeprefix("hf://")


def _is_whole(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        if path.name == CONFIG:
            json.loads(path.read_bytes())
        else:
            safe_open(path, "np")
    except ValueError, SafetensorError:
        return False
    return True
