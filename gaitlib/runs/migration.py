"""Find the branches that earlier releases stored, although the code has changed since.

A branch's hash holds a digest of every function that trains it. `released-code.json` lists the
functions that changed since version 0.1 without changing what they compute, with both digests.
`tools/pin_released_code.py` writes it, and `tests/released/` checks the claim.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from gaitlib import files

if TYPE_CHECKING:
    from .branches import Branch

Code = dict[str, dict[str, str]]  # for `fit`, `embed` and each modality: digests by function name

PINS_PATH = Path(__file__).with_name("released-code.json")
_PINS = files.read_json(PINS_PATH)
# Commit 536e1f3 hashed no code, so the code that computes the same stays out of a hash.
UNHASHED_DIGESTS = set(_PINS["unhashed"])
RELEASED_OPTIMIZER_DIGEST = "e512b93a6bd10732"
# Version 0.1 left the definitions of its own backbones out of a hash.
RELEASED_BACKBONES = {
    "mobilenet": {"application": "MobileNet", "scaling": "signed", "sets": False},
    "efficientnet": {"application": "EfficientNetB0", "scaling": "bytes", "sets": False},
    "convnext": {"application": "ConvNeXtBase", "scaling": "bytes", "sets": False},
    "vgg16": {"application": "VGG16", "scaling": "caffe", "sets": False},
    "resnet50": {"application": "ResNet50", "scaling": "caffe", "sets": False},
    "plain": {"application": "", "scaling": "bytes", "sets": True},
    "gaitset": {"application": "", "scaling": "bytes", "sets": True},
    "gaitbase": {"application": "", "scaling": "bytes", "sets": True},
}


def to_released_code(code: Code, takes_sets: bool) -> Code:
    """Return `code` with the digests of version 0.1 for each function that is not edited."""
    pins = _PINS["sets" if takes_sets else "images"]
    translated = dict(code)
    for part in code.keys() & pins.keys():
        translated[part] = _translate_digests(code[part], **pins[part])
    return translated


def _translate_digests(
    digests: dict[str, str], current: dict[str, str], released: dict[str, str]
) -> dict[str, str]:
    """`current` has the functions that are new or changed, `released` those changed or removed."""
    translated = {
        name: digest for name, digest in released.items() if name in digests or name not in current
    }
    translated |= {name: digest for name, digest in digests.items() if current.get(name) != digest}
    return dict(sorted(translated.items()))


def is_stock_code(branch: Branch) -> bool:
    """Return whether `branch` is trained by gaitlib's own notebook 03, with no edit."""
    digest = branch.recipe.get("code of fit")
    return digest is None or digest in _PINS["stock"]


def is_released_branch(directory: Path) -> bool:
    """Return whether `directory` holds a branch that version 0.1 finished."""
    facts = files.read_record(directory / "branch.json")
    return bool(facts) and "versions" not in facts


def list_outdated_methods(branch: Branch) -> list[str]:
    """Return a message for each defect of version 0.1 that the finished `branch` may have."""
    if branch.adopted or not is_released_branch(branch.folder):
        return []
    recipe = branch.recipe
    defects = []
    if recipe.get("reshape") and all(len(shape) == 3 for shape in branch.samples):
        defects.append("with one body-shape warp for each subject, and not for each batch")
    if not branch.has_converged_statistics(recipe["batch_norm_momentum"]):
        defects.append("with batch statistics that had not converged")
    if branch.code.get("optimizer", RELEASED_OPTIMIZER_DIGEST) != RELEASED_OPTIMIZER_DIGEST:
        defects.append("at the rate of learning_rate, whatever rate `optimizer()` gives")
    return [
        f"branches/{branch.folder.name} is kept as version 0.1 trained it: {defect}. Raise"
        " method_version to train it again."
        for defect in defects
    ]
