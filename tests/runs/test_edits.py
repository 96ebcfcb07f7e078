"""An edit to the method makes another branch, and nothing else does."""

import importlib
import linecache
import sys
import zipfile
from types import ModuleType

import pytest
from conftest import training_notebook

from gaitlib import GaitError, files
from gaitlib.config import catalog, profiles
from gaitlib.data import store
from gaitlib.modalities import gei
from gaitlib.networks import training
from gaitlib.networks.backend import keras
from gaitlib.runs import branches, method, planning, portable
from gaitlib.runs.run import Run

SMOKE = profiles.load("smoke", ["combinations=gei+hconl", "trainings=separate"]).changed()


@pytest.fixture
def plan(walker_images, tmp_path):
    def planned(edit=("", ""), chosen=SMOKE, precision=branches.FULL):
        images, split = walker_images(chosen)
        backbone = chosen.backbones[0]
        notebook = training_notebook(chosen, backbone, images, edit)
        code = notebook.fit, notebook.embed
        return planning.plan(chosen, backbone, 0, images, split, tmp_path, *code, precision)

    return planned


def folders(plan):
    return [branch.folder for branch in plan]


@pytest.mark.parametrize(
    "edit",
    [
        ("GlobalAveragePooling2D", "GlobalMaxPooling2D"),
        ('hidden_units, activation="relu"', 'hidden_units, activation="gelu"'),
        ("keras.optimizers.SGD", "keras.optimizers.RMSprop"),
        ("shuffle=False", "shuffle=True"),
    ],
)
def test_an_edit_to_the_notebook_makes_other_branches(plan, edit):
    assert not set(folders(plan(edit))) & set(folders(plan()))


@pytest.mark.parametrize(
    "edit",
    [
        (
            "def fit(branch, bar):",
            'def fit(\n    branch: object,\n    bar,\n):\n    """Says more."""',
        ),
        ("    trunks = network.trunks", "\n    trunks = (network.trunks)  # a remark"),
        ("pictures.use_style()", "pictures.use_style(); colour = 'red'"),
        ("gaitset_stage(first, 64)", "gaitset_stage(first, 48)"),  # another backbone's
        ("TEMPERATURE = 0.2", "TEMPERATURE = 0.3"),  # another loss's
    ],
)
def test_comments_formatting_and_plots_train_nothing(plan, edit):
    assert [branch.files for branch in plan(edit)] == [branch.files for branch in plan()]


def test_an_edit_to_the_embedding_keeps_the_model(plan):
    for edited, before in zip(plan(("test, 12", "test, 24")), plan(), strict=True):
        assert edited.folder == before.folder and edited.results != before.results


def test_an_edit_to_a_modality_changes_its_branch_alone(plan, monkeypatch):
    before = folders(plan())
    monkeypatch.setattr(gei, "hconl", lambda image, *_: image)
    assert [old == new for old, new in zip(before, folders(plan()), strict=True)] == [True, False]


def test_a_constant_that_is_changed_from_a_cell_counts_and_is_named(plan, monkeypatch):
    first = plan()[0]
    files.write_json(first.folder / "branch.json", {"recipe": first.recipe, "code": first.code})
    monkeypatch.setattr(training, "WARM_UP", 0.5)
    (remark,) = plan()[0].prepare()
    assert "WARM_UP" in remark and first.folder.name in remark and first.trained


@pytest.mark.parametrize(
    "edit", [("x, 1, 5,", "x, 1, 7,"), ("TURE = 0.2", "TURE = 0.3"), ("range(5):", "range(4):")]
)
def test_an_edit_to_our_own_recipe_makes_other_branches(plan, edit):
    improved = profiles.load("improved")
    edited = plan(edit, improved)
    assert not set(folders(edited)) & set(folders(plan(chosen=improved)))


def test_precision_is_part_of_a_branch(plan):
    full, half = (plan(precision=precision)[0] for precision in (branches.FULL, branches.HALF))
    assert full.folder != half.folder
    files.write_json(half.folder / "branch.json", {})
    assert plan(chosen=SMOKE.changed(gpu_path=False))[0].folder == full.folder
    # Left on auto, a run that was trained on a GPU can be carried to a laptop.
    assert plan()[0].folder == half.folder and plan()[0].record().precision == "mixed_float16"


def test_a_float16_branch_of_format_1_is_not_taken_for_float32(plan):
    old = plan()[0]
    files.write_json(old.folder / "branch.json", {})
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype=branches.HALF)]).save(
        old.model_path("gei")
    )
    assert zipfile.is_zipfile(old.model_path("gei"))
    assert plan(chosen=SMOKE.changed(gpu_path=False))[0].folder != old.folder
    assert (
        plan(chosen=SMOKE.changed(gpu_path=True), precision=branches.HALF)[0].folder == old.folder
    )


def test_a_users_own_module_counts_and_may_not_change_unseen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_layers.py").write_text("def width():\n    return 8\n")
    files.write_json(
        tmp_path / "x.ipynb", {"cells": [{"cell_type": "code", "source": "import own_layers"}]}
    )
    own = importlib.import_module("own_layers")
    before = method.of_functions(own.width), method.of_notebook(tmp_path / "x.ipynb")
    (tmp_path / "own_layers.py").write_text("def width():\n    return 128\n")
    assert method.differences(before[1], method.of_notebook(tmp_path / "x.ipynb")) == "own_layers"
    with pytest.raises(GaitError, match="own_layers.py was edited after it was imported"):
        method.of_functions(own.width)
    assert method.of_functions(importlib.reload(own).width) != before[0]


def test_an_installed_package_has_the_digests_of_a_checkout(monkeypatch):
    in_a_checkout = method.of_functions(store.read)
    monkeypatch.setattr(method, "_is_library", lambda path: True)
    assert method.of_functions(store.read) == in_a_checkout


def test_a_magic_hides_no_import(tmp_path):
    cell = {
        "cell_type": "code",
        "source": "%matplotlib inline\nfrom gaitlib.modalities import walks",
    }
    files.write_json(tmp_path / "x.ipynb", {"cells": [cell]})
    assert {"gaitlib.modalities.walks", "gaitlib.data.silhouettes"} <= method.of_notebook(
        tmp_path / "x.ipynb"
    ).keys()


def test_a_whole_occlusion_map_is_kept_and_a_cut_one_is_named(plan):
    branch = plan()[0]
    files.write_json(branch.occlusion_path, [[0.5]])
    assert branch.prepare() == [] and branch.occlusion_path.exists()
    branch.occlusion_path.write_text("[[0.")
    assert "damaged" in branch.prepare()[0] and not branch.occlusion_path.exists()


def test_an_interrupted_branch_resumes_on_a_gpu(plan):
    begun = plan()[0]
    files.write_json(begun.checkpoint_path, {})
    assert plan(precision=branches.HALF)[0].folder == begun.folder


def test_a_later_cache_needs_no_raw_data(tmp_path):
    run = Run("smoke", data=tmp_path / "elsewhere", out=tmp_path / "out")
    assert (run.cached("baseline-gei", lambda to: (to / "made").touch()) / "made").exists()


def test_a_library_that_pip_put_into_any_folder_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "bought-1.dist-info").mkdir()
    (tmp_path / "bought-1.dist-info/RECORD").write_text("bought.py,,\n")
    for name in ("bought", "written"):
        (tmp_path / f"{name}.py").write_text("")
        importlib.import_module(name)
    cell = {"cell_type": "code", "source": "import bought, written"}
    files.write_json(tmp_path / "x.ipynb", {"cells": [cell]})
    assert set(method.of_notebook(tmp_path / "x.ipynb")) == {"x.ipynb", "written"}
    assert method.is_users("written") and not method.is_users("bought")


def test_a_users_object_with_slots_counts_by_its_values():
    def using(width):
        shape = type("Shape", (), {"__slots__": ["width"], "__module__": "__main__"})()
        shape.width = width
        return lambda: shape

    assert method.of_functions(using(8)) == method.of_functions(using(8))
    assert method.of_functions(using(8)) != method.of_functions(using(9))


@pytest.mark.parametrize(
    "edit",
    [
        ("pictures.use_style()", "settings = settings.changed(momentum=0.1)"),
        ("pictures.use_style()", "settings = settings.changed(); settings.epochs['gei'] = 9"),
    ],
)
def test_settings_changed_in_the_notebook_are_an_error(plan, edit):
    with pytest.raises(GaitError, match=r"changed settings.(momentum from 0.9 to 0.1|epochs)"):
        plan(edit)


def test_a_second_settings_object_counts_by_its_changes(plan):
    def plan_with_momentum(momentum):
        definition = f"other = settings.changed(momentum={momentum})\ndef optimizer():"
        return folders(plan(("def optimizer():", f"{definition}\n    other")))

    assert plan_with_momentum(0.1) == plan_with_momentum(0.1) != plan_with_momentum(0.2)


def run_cell(source):
    kernel = ModuleType("__main__")
    name = f"cell-{files.digest(source)}"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), vars(kernel))
    return kernel


@pytest.mark.parametrize(
    "definition",
    [
        "import pathlib\nC = pathlib.Path('weights-VALUE.h5')",
        "class C:\n    sizes = {'width': VALUE}",
        "class C:\n    _width = VALUE",
        "import numpy\nclass C:\n    scale = numpy.array([VALUE])",
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n    sizes = {VALUE}",
        "import enum\nclass C(enum.Enum):\n    WIDTH = VALUE",
        "import pandas\nC = pandas.Series([0] * 99 + [VALUE] + [0] * 99).to_frame()",
        "import scipy.stats\nC = scipy.stats.norm(0, VALUE)",
        "import numpy\ndef f(x):\n    return VALUE * x\nC = numpy.vectorize(f)",
        "def C():\n    pass\nC.width = VALUE",
        "import functools\ndef scale(f):\n    @functools.wraps(f)\n    def g():\n"
        "        return VALUE * f()\n    return g\n@scale\ndef C():\n    return 1",
    ],
)
def test_any_constant_of_the_user_is_fingerprinted(definition):
    def compute_digests(value):
        source = definition.replace("VALUE", value) + "\ndef fit():\n    return C"
        return method.of_functions(run_cell(source).fit)

    assert compute_digests("4") == compute_digests("4") != compute_digests("8")


def test_the_scaling_of_a_built_in_backbone_is_hashed(plan, monkeypatch):
    before = folders(plan())
    entry = catalog.BUILT_IN.backbones["mobilenet"].model_copy(update={"scaling": "torch"})
    monkeypatch.setitem(catalog.BUILT_IN.backbones, "mobilenet", entry)
    assert not set(folders(plan())) & set(before)


def test_renaming_local_variables_keeps_a_modality_function():
    source = "def f(walk):\n    a = walk.aligned()\n    b = len(a)\n    return total(a) / b"
    renamed = "def g(seq):\n    x = seq.aligned()\n    y = len(x)\n    return total(x) / y"
    assert portable.alike(source, renamed)
    assert not portable.alike(source, renamed.replace("total(x) / y", "total(y) / x"))
    assert not portable.alike(source, renamed.replace("total", "other"))


def test_a_set_network_on_a_custom_gei_function_has_its_own_hash(plan, monkeypatch, tmp_path):
    settings = profiles.load("demo", ["combinations=gei"])
    before = folders(plan(chosen=settings))
    monkeypatch.setattr("gaitlib.modalities.images.Modalities.function", lambda *_: tmp_path)
    assert folders(plan(chosen=settings)) != before


@pytest.mark.parametrize(
    "source",
    [
        "import own_package.nets\ndef fit():\n    return own_package.nets.build()",
        "def fit():\n    from own_package.nets import build\n    return build()",
        "def fit():\n    import own_package.nets\n    return own_package.nets.build()",
    ],
)
def test_a_users_module_counts_however_it_is_imported(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package/__init__.py").touch()
    digests = []
    for width in (8, 128):
        (tmp_path / "own_package/nets.py").write_text(f"def build():\n    return {width}\n")
        digests.append(method.of_functions(run_cell(source).fit))
        del sys.modules["own_package"], sys.modules["own_package.nets"]
    assert digests[0] != digests[1]
