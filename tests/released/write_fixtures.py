"""Write the archives in this directory with the code of an earlier release.

    python write_fixtures.py CHECKOUT_OF_536e1f3 CHECKOUT_OF_59bf576 EMPTY_DIRECTORY

Run it with an interpreter that has those commits' libraries. All data is synthetic. The archives
are frozen: a later release adds its own, and never rewrites these.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import nbformat

SYNTHETIC = "walkers.subjects=4 walkers.train_subjects=2 walkers.frames=12 walkers.views=54,90"
PLAIN = "width=4 strip_units=2 test_sets=2 batch_size=8 max_steps=2 walkers.videos=false"
MOBILENET = "backbones=mobilenet weights=none seeds=0 stride=4 max_steps=2 aligned_size=64"
EDITED_GEI = """def gait_energy_image(walk):
    silhouettes = walk.aligned(walk.whole_cycles)
    return 255 * (gei.total(silhouettes) / (255 * len(silhouettes))) ** 0.5
"""
SAVE_MODELS = """
import gaitlib, numpy
masks = numpy.load("masks.npz")["masks"]
vectors = {}
for name, combination in {"custom-modality": "geni", "edited-gei": "gei"}.items():
    model = gaitlib.load_model("run", combination)
    model.save(name)
    vectors[name] = model.embed(masks)
numpy.savez("vectors.npz", **vectors)
"""
WRITE_MASKS = """
import numpy
from gaitlib.synthetic import cameras, walkers
rng = numpy.random.default_rng(0)
walk = walkers.walk(walkers.person(rng), "nm", 30, rng, rng.random(4))
numpy.savez_compressed("masks.npz", masks=cameras.true_masks(cameras.shoot(walk, 90)))
"""
# Caches and executed notebooks are rebuilt, and the others hold paths of the machine.
EXCLUDED = ("cache", ".snakemake", "plan.json", "*.lock", "figures", "report.html")


def run_python(checkout, directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, check=True)


def run_study(checkout, directory, profile, overrides, *options):
    directory.mkdir(exist_ok=True)
    settings = [f"--set={override}" for override in f"{SYNTHETIC} {overrides}".split()]
    command = ["-m", "gaitlib", "run", "--profile", profile, "--out", "run", "--until", "evaluate"]
    run_python(checkout, directory, *command, *settings, *options)


def add_manual_examples(checkout, directory):
    """Follow docs/extending.md of `checkout`, and edit the GEI."""
    manual = (checkout / "docs/extending.md").read_text("utf-8")
    profile = (directory / "study.toml").read_text("utf-8")
    notebooks = {path: nbformat.read(path, 4) for path in directory.glob("notebooks/*.ipynb")}
    for location, text in re.findall(r"<!-- (.*?) -->\n```\w+\n(.*?)```", manual, re.DOTALL):
        if location == "settings":
            for line in text.splitlines():
                profile = re.sub(rf"(?m)^{line.split()[0]} = .*", line, profile)
        elif location == "profile":
            profile += f"\n{text}"
        else:
            for notebook in notebooks.values():
                for index, cell in enumerate(list(notebook.cells)):
                    if cell.source.startswith(location.removeprefix("after: ")):
                        notebook.cells.insert(index + 1, nbformat.v4.new_code_cell(text))
    (directory / "study.toml").write_text(profile, "utf-8")
    for path, notebook in notebooks.items():
        for cell in notebook.cells:
            if cell.source.startswith("def gait_energy_image"):
                cell.source = EDITED_GEI
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        nbformat.write(notebook, path)


def write_archive(directory):
    for executed in list(directory.glob("run/**/notebooks")):
        shutil.rmtree(executed)

    def select_member(member):
        if any(Path(member.name).match(pattern) for pattern in EXCLUDED):
            return None
        member.uname = member.gname = ""
        return member

    with tarfile.open(Path(__file__).with_name(f"{directory.name}.tar.xz"), "w:xz") as archive:
        archive.add(directory, ".", filter=select_member)


def main(first, second, root):
    run_study(first, root / "536e1f3-smoke", "smoke", "combinations=gei+sh stride=4")
    run_study(first, root / "536e1f3-improved", "improved", f"{MOBILENET} strip_units=2")
    separate = "combinations=gei+of,head+leg trainings=separate"
    run_study(second, root / "59bf576-smoke", "smoke", separate)
    run_study(second, root / "59bf576-improved", "improved", PLAIN)
    sweep = "--sweep=learning_rate=0.001,0.004"
    run_study(second, root / "59bf576-sweep", "improved", f"{PLAIN} combinations=gei", sweep)
    study = root / "59bf576-init"
    run_python(second, root, "-m", "gaitlib", "init", study.name)
    add_manual_examples(second, study)
    run_study(second, study, "study.toml", PLAIN)
    run_python(second, study, "-c", WRITE_MASKS + SAVE_MODELS)
    for directory in root.iterdir():
        write_archive(directory)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
