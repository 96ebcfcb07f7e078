import shutil

import pytest
from conftest import ROOT

from gaitlib import GaitError, cli
from gaitlib.config import profiles, settings, sweeps
from gaitlib.config.keys import view_labels
from gaitlib.config.settings import Settings, Walkers
from gaitlib.runs import planning
from gaitlib.runs.run import Run


@pytest.mark.parametrize("profile", [path.stem for path in profiles.PROFILES.glob("*.toml")])
def test_built_in_profiles_load(profile):
    assert profiles.load(profile).recipe == profile


def test_the_paper_profile_is_the_published_recipe():
    paper = profiles.load("paper")
    assert (
        paper.optimizer,
        paper.learning_rate,
        paper.momentum,
        paper.image_size,
        paper.frames,
    ) == ("sgd", 1e-4, 0.9, 224, 30)
    assert planning.schedule(paper, "efficientnet", "hconl") == {
        "epochs": 130,
        "batch_size": 4,
        "augment": True,
    }
    assert planning.schedule(paper, "vgg16", "of") == {
        "epochs": 7,
        "batch_size": 1,
        "augment": False,
    }
    assert planning.schedule(paper.changed(dataset="outdoor-gait"), "convnext", "gei") == {
        "epochs": 10,
        "batch_size": 1,
        "augment": False,
    }


def test_overrides_as_people_type_them():
    typed = [
        "learning_rate=1e-3",
        "seeds=1,2",
        "backbones=[VGG16, resnet50]",
        "augment=False",
        "epochs=5",
        "epochs.gei = 7",
        "combinations=HConL+GEI",
        "walkers.views=036,090",
    ]
    loaded = profiles.load("demo", typed)
    assert (loaded.learning_rate, loaded.seeds, loaded.backbones) == (
        1e-3,
        [1, 2],
        ["vgg16", "resnet50"],
    )
    assert (loaded.augment["gei"], loaded.epochs["gei"], loaded.epochs["sh"]) == (False, 7, 5)
    assert (loaded.combinations, loaded.walkers.views) == (["gei+hconl"], [36, 90])


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("epoch=3", "Did you mean epochs"),
        ("walkers.subject=3", "Did you mean walkers.subjects"),
        ("epochs=0", "greater than 0"),
        ("combinations=gei+flow", "'flow' is none of the modalities"),
        ("head_box=[0.5, 0.1, 0, 1]", "top < bottom"),
        ("learning_rate=nan", "finite"),
        ("weights=[1]", "weights"),
        ("pattern={person}/{take}", "needs {subject}"),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_mistakes_are_named(override, cause):
    with pytest.raises(GaitError, match=cause):
        profiles.load("demo", [override])


def test_a_users_profile(tmp_path):
    path = tmp_path / "my lab.toml"
    path.write_text(
        'extends = "demo"\r\ndata = "masks"\r\ngallery = {NM = [1]}\r\nprobes = {nm = [2]}\r\n',
        "utf-8-sig",
    )
    loaded = profiles.load(str(path))
    assert (loaded.recipe, loaded.optimizer, loaded.data) == (
        "my-lab",
        "muon",
        str(tmp_path / "masks"),
    )
    assert loaded.entry().protocols["custom"].gallery == {"nm": [1]}
    path.write_text("gallery = {nm = [1, 2]}\nprobes = {nm = [2]}")
    with pytest.raises(GaitError, match="both gallery and probe"):
        profiles.load(str(path))


def test_a_dry_run_lists_the_grid_and_writes_nothing(tmp_path, capsys):
    cli.main(["run", "--profile", "paper", "--dry-run", "--out", str(tmp_path / "out")])
    assert capsys.readouterr().out.count("03_train.ipynb") == 5
    assert not (tmp_path / "out").exists()


def test_every_setting_is_documented():
    manual = (ROOT / "docs/settings.md").read_text("utf-8")
    names = [
        *Settings.model_fields.keys() - {"walkers"},
        *(f"walkers.{name}" for name in Walkers.model_fields),
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_any_case_and_lists_without_brackets():
    typed = (
        "metric=Euclidean optimizer=AdamW gallery.nm=1,2 probes.nm=5 recipe=2024 walkers.views=90"
    )
    loaded = profiles.load("paper", typed.split())
    assert (loaded.metric, loaded.optimizer, loaded.recipe) == ("euclidean", "adamw", "2024")
    assert (loaded.gallery, loaded.probes, loaded.walkers.views) == (
        {"nm": [1, 2]},
        {"nm": [5]},
        [90],
    )


def test_probes_can_be_given_one_condition_at_a_time():
    loaded = profiles.load("demo", ["gallery.nm=[1]", "probes.nm=[5,6]", "probes.bg=[1]"])
    assert loaded.probes == {"nm": [5, 6], "bg": [1]}


def test_walkers_given_as_data_stay_labelled(tmp_path):
    def opened(data):
        return Run("smoke", data=data, out=tmp_path / "out")

    data = tmp_path / "walkers"
    (data / "silhouettes").mkdir(parents=True)
    assert opened(data).settings.dataset_label == "casia-b"
    (data / settings.SYNTHETIC_MARKER).touch()
    for form in (data, data / "silhouettes", shutil.make_archive(tmp_path / "all", "zip", data)):
        assert opened(form).settings.dataset_label == "synthetic-casia-b"
    opened(data).finish("preprocess", [])
    data.rename(tmp_path / "moved")
    assert opened(data).settings.dataset_label == "synthetic-casia-b"


def test_a_misspelt_condition_gets_the_nearest_name():
    with pytest.raises(GaitError, match="no condition nn. Did you mean nm"):
        profiles.load("paper", ["probes.nn=[6]"])


def test_angles_get_degrees_and_cameras_do_not():
    assert list(view_labels([0, 18, "front"]).values()) == ["0°", "18°", "front"]
    assert list(view_labels([1, 2, 10]).values()) == ["1", "2", "10"]


@pytest.mark.parametrize(
    "text", ["1_2", "0x10", "0o7", "1e3", "1.10", "+5", "2024-01-05", "12:30:00", "true", "inf"]
)
def test_set_keeps_the_spelling_of_text(text):
    overrides = [f"test_subjects={text}", f"train_subjects=[3, {text}]", f"data={text}"]
    overrides += [f"gallery.nm={text},07", f"probes={{bg=[{text}]}}"]
    loaded = profiles.load("paper", overrides, dataset="folders")
    assert loaded.test_subjects == [text]
    assert loaded.train_subjects == ["3", text]
    assert loaded.data == text
    assert loaded.gallery == {"nm": [text, 7]}
    assert loaded.probes == {"bg": [text]}
    swept = profiles.load("paper", [f"sweep.test_subjects={text},[{text},4]"])
    choices = [variant.settings.test_subjects for variant in sweeps.variants(swept)]
    assert choices == [[text], [text, "4"]]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("recipe=1.10", "1.10"),
        ("data=2024 # old", "2024 # old"),
        ('data="a b"', "a b"),
        ("data=[2024]", "[2024]"),
        ("pattern={subject}/{take}", "{subject}/{take}"),
        ("test_subjects=O'Brien,D'Arcy", ["O'Brien", "D'Arcy"]),
        ("test_subjects=\"Lee, A\",'1_2',007", ["Lee, A", "1_2", "007"]),
        ("max_steps=1_000", 1000),
        ("extra.day=2024-01-05", {"day": "2024-01-05"}),
        ("extra={a.b=[1, 2.5], c=true}", {"a": {"b": [1, 2.5]}, "c": True}),
    ],
)
def test_set_parses_a_value_by_its_settings_type(override, expected):
    name = override.partition("=")[0].partition(".")[0]
    assert getattr(profiles.load("paper", [override]), name) == expected


def test_set_keeps_an_extra_that_is_declared_as_text(tmp_path):
    (tmp_path / "mine.toml").write_text('[extra]\nversion = "1.0"')
    loaded = profiles.load(str(tmp_path / "mine.toml"), ["extra.version=1.10"])
    assert loaded.extra == {"version": "1.10"}


@pytest.mark.parametrize(
    "command", ["report A", "export A B", "score A --dataset folders", "init A"]
)
def test_cli_rejects_arguments_after_the_separator(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        cli.main([*command.split(), "--", "C"])
    assert "unrecognized arguments after --: C" in capsys.readouterr().err
