"""Today's code stores, feeds and trains exactly as 59bf576 did."""

import runpy
from pathlib import Path

import pytest
from conftest import ROOT

from gaitlib import files
from gaitlib.runs import migration

DIRECTORY = Path(__file__).parent
GOLDEN = files.read_json(DIRECTORY / "golden.json")
golden = runpy.run_path(str(DIRECTORY / "golden.py"))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    golden["write_cache"](directory)
    return directory


@pytest.mark.usefixtures("require_released_rounding")
def test_stores_have_the_released_checksums(cache):
    assert golden["compute_store_digests"](cache) == GOLDEN["stores"]


@pytest.mark.parametrize("recipe_name", GOLDEN["training"])
def test_training_has_the_released_batches_and_losses(cache, recipe_name, has_released_rounding):
    actual = golden["compute_training_values"](cache, recipe_name)
    expected = GOLDEN["training"][recipe_name]
    assert actual["losses"][0] == pytest.approx(expected["losses"][0], rel=5e-2)
    if has_released_rounding:  # or else single pixels differ, and each step amplifies that
        assert actual["batches"] == expected["batches"]
        assert actual["losses"][0] == pytest.approx(expected["losses"][0], rel=1e-3)
        assert actual["losses"] == pytest.approx(expected["losses"], rel=2e-2)


def test_pins_match_the_current_code():
    tool = runpy.run_path(str(ROOT / "tools/pin_released_code.py"))
    assert tool["compute_pins"]() == files.read_json(migration.PINS_PATH), "run that tool"
