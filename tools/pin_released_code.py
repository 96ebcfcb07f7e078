"""Write `gaitlib/runs/released-code.json`, with which today's code finds released branches.

Run it after changing training code without changing what it computes. Then run the tests in
`tests/released/`, which compare batches and losses with those of the release.
"""

from itertools import product
from pathlib import Path

from gaitlib import files
from gaitlib.config import profiles
from gaitlib.modalities.images import Modalities
from gaitlib.runs import migration, planning
from gaitlib.runs.notebooks import training_notebook

RELEASED_DIGESTS = Path(__file__).parent.parent / "tests/released/59bf576-digests.json"
BACKBONES = {"images": ["mobilenet"], "sets": ["plain", "gaitset", "gaitbase"]}
LOSSES = ["softmax", "triplet", "contrastive", "euclidean-triplet"]


def compute_code(backbone: str, loss: str) -> migration.Code:
    overrides = [f"backbones={backbone}", f"loss={loss}", "batch_size=8", "strip_units=4"]
    settings = profiles.load("paper", [*overrides, "image_size=64"])
    notebook = training_notebook(settings, backbone, Modalities.__new__(Modalities))
    return planning.code_of(notebook.fit, notebook.embed)


def compute_pins() -> dict:
    stored = files.read_json(RELEASED_DIGESTS)
    pins: dict = {"unhashed": stored["unhashed"], "stock": []}
    for kind, backbones in BACKBONES.items():
        pins[kind] = {}
        for backbone, loss in product(backbones, LOSSES):
            for part, current in compute_code(backbone, loss).items():
                released = stored["parts"][stored["recipes"][f"{backbone} {loss}"][part]]
                if part == "fit":
                    pins["stock"].append(files.digest(released))
                if current != released:
                    pin = pins[kind].setdefault(part, {"current": {}, "released": {}})
                    pin["current"] |= dict(sorted(current.items() - released.items()))
                    pin["released"] |= dict(sorted(released.items() - current.items()))
    return pins


if __name__ == "__main__":
    files.write_json(migration.PINS_PATH, compute_pins())
