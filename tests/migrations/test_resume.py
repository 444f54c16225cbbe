"""Interrupted work of versions 0.2 and 0.3 resumes with its own release's configuration."""

from pathlib import Path

import pytest
from support import unpack_stored_outputs, write_photos

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.migrations.resume import read_legacy_manifest, restore_comparison, restore_run
from keras_mcvsvm.runs.manifest import RUN

# A command's options, and the backbone, mode and `freeze_epochs` that version 0.3 selected.
METHOD_3_CASES = [
    ({"epochs": 4}, ("quicknet", "gradient", 0)),
    ({"flip": False}, ("quicknet", "gradient", 0)),
    ({"backbone": "dinov2small", "flip": False}, ("dinov2small", "fine_tuning", 0)),
    ({"backbone": "resnet18", "weights": "imagenet", "epochs": 8}, ("resnet18", "gradient", 2)),
]
# The settings that determined those in version 0.3's `run.json`, for the same four commands.
METHOD_3_STORED_SETTINGS = [
    {"backbone": "quicknet", "fine_tune": None, "freeze_epochs": 0, "optimizer": "muon"},
    {"backbone": "quicknet", "fine_tune": None, "freeze_epochs": 0, "optimizer": "muon"},
    {"backbone": "dinov2small", "fine_tune": True, "freeze_epochs": None, "optimizer": "adamw"},
    {"backbone": "resnet18", "fine_tune": None, "freeze_epochs": 2, "optimizer": "adamw"},
]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Images that are large enough for the pretrained default backbone."""
    return write_photos(tmp_path_factory.mktemp("images"), count=15, side=70)


@pytest.fixture
def stored_commands(tmp_path, monkeypatch):
    """Unpacks the directories of format 3 into the working directory."""
    expected = unpack_stored_outputs(3, tmp_path, monkeypatch)
    return {name: expected[name]["command"] for name in ("run", "search")}


@pytest.mark.parametrize(("method", "penalty"), [(2, 4), (3, 1)])
def test_long_comparison_keeps_default_penalty_of_its_release(method, penalty):
    _, (config,) = restore_comparison(method, None, [km.Settings()], ["mcvsvm"], on_gpu=False)
    assert (config.method, config.epochs, config.penalty) == (method, 30, penalty)


def test_long_run_of_0_2_keeps_its_penalty():
    manifest = {"method": 2, "settings": {"backbone": "quicknet", "epochs": 30, "penalty": 4.0}}
    _, config = restore_run(manifest, None, km.Settings())
    assert (config.method, config.penalty, config.prior) == (2, 4, "training")
    assert not config.scale_loss


@pytest.mark.parametrize(("options", "expected"), METHOD_3_CASES)
def test_comparison_of_0_3_keeps_its_network(options, expected, images):
    _, (config,) = restore_comparison(3, images, [km.Settings(**options)], ["mcvsvm"], on_gpu=False)
    assert (config.backbone, config.mode, config.freeze_epochs) == expected


@pytest.mark.parametrize(
    ("case", "stored"), list(zip(METHOD_3_CASES, METHOD_3_STORED_SETTINGS, strict=True))
)
def test_run_of_0_3_keeps_its_network(case, stored, images):
    options, expected = case
    manifest = {"method": 3, "settings": options | stored}
    _, config = restore_run(manifest, images, km.Settings(**options))
    assert (config.backbone, config.mode, config.freeze_epochs) == expected
    assert config.method == 3 and not config.antialias


def test_only_interrupted_work_is_restored(stored_commands):
    assert read_legacy_manifest(Path("interrupted_run"), RUN, overwrite=False)["method"] == 3
    assert read_legacy_manifest(Path("interrupted_run"), RUN, overwrite=True) is None
    assert read_legacy_manifest(Path("finished_run"), RUN, overwrite=False) is None


@pytest.mark.parametrize(
    ("name", "old", "new", "difference"),
    [
        ("run", "--epochs 3", "--epochs 4", "epochs=3, not 4"),
        ("run", "--flip", "--no-flip", "flip=True, not False"),
        ("run", "--flip", "--flip --loss svm", "loss='mcvsvm', not 'svm'"),
        # A value that equals its default must also override the stored one.
        ("run", "--width 0.125", "--width 1", "width=0.125, not 1"),
        ("run", "photos", "data.npz", "other data"),
        ("search", "--epochs 2", "--epochs 3", "epochs=2, not 3"),
    ],
)
def test_changed_command_is_rejected(name, old, new, difference, stored_commands, capsys):
    directory = Path(f"interrupted_{name}")

    def read_files():
        return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}

    original_files = read_files()
    command = stored_commands[name].replace(old, new).split()
    assert cli.main([*command, "--out", str(directory)]) == 1
    error = capsys.readouterr().err
    assert "contains unfinished work" in error and difference in error
    assert read_files() == original_files
