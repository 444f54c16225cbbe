"""Output directories preserve user files, and recover from corrupt ones."""

import json
from pathlib import Path

import keras
import pytest
from support import make_striped_images, write_photos

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.runs import output_directory, saved_model_directory
from keras_mcvsvm.runs.file_io import CorruptFileError
from keras_mcvsvm.runs.manifest import COMPARISON, RUN, SEARCH

LINEAR = km.Settings(backbone="linear", image_size=8)


def open_directory(path, kind=RUN, data="same", overwrite=False, **options):
    return output_directory.open_output_directory(
        path, kind, {"method": 3, "data": data}, {}, overwrite=overwrite, **options
    )


def write_file(path, text="user file"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_unrelated_directory_is_not_modified(tmp_path):
    write_file(tmp_path / "model.keras")
    with pytest.raises(FileExistsError, match="not empty"):
        km.train(make_striped_images(), tmp_path)
    with pytest.raises(FileExistsError, match="model.keras was not written by"):
        km.train(make_striped_images(), tmp_path, overwrite=True)
    assert read_files(tmp_path) == {"model.keras": b"user file"}
    for text in ("{}", "notes on my run"):
        write_file(tmp_path / "run.json", text)
        with pytest.raises(FileExistsError, match="run.json was not written by"):
            km.train(make_striped_images(), tmp_path, overwrite=True)


def test_overwrite_deletes_only_owned_files_after_loading_data(tmp_path):
    with open_directory(tmp_path, data="old") as directory:
        write_file(directory.register_file("metrics.json"), "{}")
        write_file(directory.register_file("logs") / "train/events.out.tfevents.1")
        write_file(directory.register_file("saved_model") / "variables/variables.index")
    user_files = [
        "notes.txt",
        "weights.png",
        "logs/train/a.txt",
        "saved_model/assets/words.txt",
    ]
    for name in user_files:
        write_file(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        km.train("absent.npz", tmp_path, overwrite=True)
    assert (tmp_path / "metrics.json").exists()
    with open_directory(tmp_path, data="new", overwrite=True) as directory:
        write_file(directory.register_file("metrics.json"), "{}")
    assert read_files(tmp_path).keys() == {"run.json", "metrics.json", *user_files}
    with (
        pytest.raises(FileExistsError, match="weights.png was not written by"),
        open_directory(tmp_path, data="newer", overwrite=True) as directory,
    ):
        write_file(directory.register_file("weights.png"), "output")
    assert (tmp_path / "weights.png").read_text() == "user file"


def test_manifest_cannot_list_arbitrary_files(tmp_path):
    with open_directory(tmp_path / "run") as directory:
        write_file(directory.register_file("metrics.json"), "{}")
    manifest = {**RUN.read(tmp_path / "run"), "files": ["metrics.json", "../thesis.tex", "*"]}
    write_file(tmp_path / "run/run.json", json.dumps(manifest))
    user_files = [write_file(tmp_path / "thesis.tex"), write_file(tmp_path / "run/notes.txt")]
    with open_directory(tmp_path / "run", overwrite=True) as directory:
        write_file(directory.register_file("metrics.json"), "{}")
    assert all(map(Path.exists, user_files))


def test_run_can_be_written_to_its_data_directory_repeatedly(no_rendering, tmp_path):
    write_photos(tmp_path, ["logs", "planks"])
    photos = read_files(tmp_path)
    for _ in range(2):
        metrics = km.train(tmp_path, tmp_path, LINEAR, overwrite=True)
        assert list(metrics["per_class_accuracy"]) == ["logs", "planks"]
    with pytest.raises(FileExistsError, match="logs was not written by"):
        km.train(tmp_path, tmp_path, LINEAR, overwrite=True, tensorboard=True)
    assert read_files(tmp_path).items() >= photos.items() and (tmp_path / "metrics.json").exists()


def test_comparison_preserves_data_directory_named_cells(tmp_path, monkeypatch, capsys):
    write_photos(tmp_path / "cells")
    photos = read_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["compare", "cells", "--out", ".", "--overwrite"]) == 1
    assert "cells was not written by" in capsys.readouterr().err and read_files(tmp_path) == photos


def test_search_does_not_replace_its_input_weights(tmp_path):
    with open_directory(tmp_path) as directory:
        write_file(directory.register_file("metrics.json"), "{}")
        weights = write_file(directory.register_file("model.keras"))
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="model.keras is an input"):
        km.tuning.tune(
            make_striped_images(), tmp_path, km.Settings(weights=weights), overwrite=True
        )
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("other", [RUN, SEARCH, COMPARISON], ids=lambda kind: kind.title)
def test_all_commands_share_one_lock(tmp_path, other):
    with open_directory(tmp_path, SEARCH), pytest.raises(FileExistsError, match="Another process"):
        open_directory(tmp_path, other, overwrite=True).__enter__()
    assert SEARCH.exists_in(tmp_path)


def test_run_replaces_search_only_with_overwrite(tmp_path):
    with open_directory(tmp_path, SEARCH) as directory:
        write_file(directory.register_file("trials") / "abc/trial.json", "{}")
        write_file(directory.register_file("search_best.png"))
    with pytest.raises(FileExistsError, match="unfinished search"):
        open_directory(tmp_path).__enter__()
    with open_directory(tmp_path, overwrite=True):
        assert [path.name for path in tmp_path.glob("[!.]*")] == ["run.json"]


def test_unfinished_run_with_checkpoint_is_protected(tmp_path):
    for data in ("first", "second"):
        with open_directory(tmp_path, data=data) as directory:
            assert RUN.read(tmp_path)["data"] == data
            checkpoint = directory.register_file("checkpoint.npz")
    checkpoint.touch()
    with pytest.raises(FileExistsError, match="other data"):
        open_directory(tmp_path, data="third").__enter__()


def test_newer_format_version_is_rejected(tmp_path):
    write_file(
        tmp_path / "run.json", json.dumps({"format_version": 99, "versions": {"keras_mcvsvm": "9"}})
    )
    with pytest.raises(ValueError, match="newer"):
        km.train(make_striped_images(), tmp_path, overwrite=True)


def test_format_1_checkpoint_is_rejected_and_preserved(tmp_path):
    manifest = {"format_version": 1, "versions": {"keras_mcvsvm": "0.1.0"}, "data": "same"}
    write_file(tmp_path / "run.json", json.dumps(manifest))
    (tmp_path / "checkpoint.npz").touch()
    with pytest.raises(FileExistsError, match="keras-mcvsvm 0.1"):
        open_directory(tmp_path).__enter__()
    assert (tmp_path / "checkpoint.npz").exists()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("name", ["checkpoint.npz", "run.json"])
def test_truncated_file_of_unfinished_run_is_reported_and_overwritten(
    no_tracing, name, no_rendering, tmp_path, capsys
):
    def interrupt_training(*_):
        raise KeyboardInterrupt

    run, photos = tmp_path / "run", write_photos(tmp_path / "photos")
    callback = keras.callbacks.LambdaCallback(on_epoch_end=interrupt_training)
    with pytest.raises(KeyboardInterrupt):
        km.train(photos, run, LINEAR.replace(optimizer="adam", epochs=2), callbacks=[callback])
    truncate_file(run / name)
    command = ["train", str(photos), "--out", str(run), "--backbone", "linear"]
    command += ["--optimizer", "adam", "--epochs", "2", "--image-size", "8"]
    assert cli.main(command) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert f"{name} is missing or corrupt" in last_line and "--overwrite" in last_line
    assert cli.main([*command, "--overwrite"]) == 0
    # Without a manifest, the checkpoint's owner is unknown, so it is moved and not deleted.
    assert (run / "damaged-1/checkpoint.npz").exists() == (name == "run.json")


def test_truncated_file_of_finished_run_is_reported(no_rendering, tmp_path):
    run = tmp_path / "run"
    km.train(write_photos(tmp_path / "photos"), run, LINEAR)
    for name in ("calibration.json", "model.keras", "run.json"):
        truncate_file(run / name)
        with pytest.raises(CorruptFileError, match=f"{name} is missing or corrupt"):
            list(km.predict(run, tmp_path / "photos"))
    km.train(tmp_path / "photos", run, LINEAR, overwrite=True)
    class_ids = [row["class_id"] for row in km.predict(run, tmp_path / "photos")]
    assert class_ids == [0] * 10 + [1] * 10 + [2] * 10


def test_overwrite_deletes_only_corrupt_comparison_results(tmp_path):
    with open_directory(tmp_path, COMPARISON) as directory:
        intact = write_file(directory.register_file("cells") / "a/result.json", "{}")
        corrupt = write_file(directory.register_file("cells") / "b/result.json", "{")
    with open_directory(tmp_path, COMPARISON, overwrite=True):
        assert intact.exists() and not corrupt.exists()


def test_export_preserves_nested_user_files_and_deletes_old_weights(tmp_path):
    for name in ("saved_model.pb", "assets/words.txt", "variables/variables.data-00001-of-00002"):
        write_file(tmp_path / "served" / name)
    with saved_model_directory.replace_saved_model(tmp_path / "served") as new:
        write_file(new / "saved_model.pb", "new")
        (new / "assets").mkdir()
    assert read_files(tmp_path) == {
        "served/saved_model.pb": b"new",
        "served/assets/words.txt": b"user file",
    }


@pytest.mark.parametrize("next_command", ["export", "train"])
def test_interrupted_export_restores_previous_saved_model(next_command, tmp_path):
    write_file(tmp_path / ".partial-saved_model/new/saved_model.pb", "truncated")
    write_file(tmp_path / ".partial-saved_model/old/notes.txt")
    if next_command == "export":
        with saved_model_directory.replace_saved_model(tmp_path / "saved_model") as new:
            write_file(new / "saved_model.pb")
    else:
        open_directory(tmp_path).__enter__()
    assert (tmp_path / "saved_model/notes.txt").exists() and not list(tmp_path.glob(".partial*"))
