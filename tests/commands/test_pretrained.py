"""The commands on pretrained backbones."""

import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from support import (
    assert_close,
    assert_same_rows,
    build_small_network,
    make_striped_images,
    read_csv_rows,
    resolve_test_config,
    slow,
    write_photos,
)

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.commands import setup
from keras_mcvsvm.runs.manifest import RUN
from keras_mcvsvm.training import fit_loop, model_factory
from keras_mcvsvm.training.checkpoint import Checkpoint
from keras_mcvsvm.training.devices import Devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer


@pytest.fixture
def network_file(tmp_path):
    build_small_network().save(tmp_path / "Network.keras")
    return tmp_path / "Network.keras"


def test_photos_default_to_pretrained_features_unless_options_imply_otherwise(tmp_path):
    photos = write_photos(tmp_path / "large", side=70)

    def resolve_mode(source=photos, on_gpu=False, **options):
        """Returns the backbone, the training mode and the side length of the loaded images."""
        settings, out = km.Settings(**options), tmp_path / "run"
        data, config = setup.prepare_run(source, settings, out, RUN, False, on_gpu)
        assert resolve_test_config(km.Settings(**config.to_settings_dict()), data) == config
        return config.backbone, config.mode, data.image_shape[0]

    probe, fine_tuning = ("dinov2small", "linear_probe", 224), ("dinov2small", "fine_tuning", 224)
    from_scratch = ("quicknet", "gradient", 70)
    for options, expected in [
        ({}, probe),
        ({"loss": "svm"}, probe),
        ({"on_gpu": True, "fine_tune": False}, probe),
        ({"flip": False, "shift": 0}, probe),
        ({"on_gpu": True}, fine_tuning),
        ({"fine_tune": True, "epochs": 2, "flip": True}, fine_tuning),
        ({"backbone": "DINOv2Small", "epochs": 2}, fine_tuning),
        ({"epochs": 2}, fine_tuning),
        ({"flip": True}, fine_tuning),
        ({"batch_size": 4}, fine_tuning),
        ({"learning_rate": 1e-5}, fine_tuning),
        ({"loss": "center"}, fine_tuning),
        ({"loss": "hinge"}, ("dinov2small", "gradient", 224)),
        ({"width": 0.5}, from_scratch),
        ({"recipe": "paper"}, from_scratch),
        ({"on_gpu": True, "backbone": "quicknet"}, from_scratch),
    ]:
        assert resolve_mode(**options) == expected, options
    for options, expected in [
        ({}, "gradient"),
        ({"weights": "imagenet"}, "linear_probe"),
        ({"weights": "imagenet", "epochs": 8}, "fine_tuning"),
        ({"weights": "imagenet", "freeze_epochs": 2}, "gradient"),
    ]:
        assert resolve_mode(backbone="resnet18", **options)[1] == expected, options
    assert resolve_mode(write_photos(tmp_path / "small", side=63))[0] == "quicknet"
    assert resolve_mode(make_striped_images(30, 70)) == from_scratch
    with pytest.raises(ValueError, match="needs a pretrained backbone"):
        resolve_mode(backbone="quicknet", fine_tune=True)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--no-fine-tune --epochs 3", "epochs"),
        ("--optimizer exact --flip", "flip"),
        ("--no-fine-tune --loss center", "loss"),
        ("--no-fine-tune --loss hinge", "fine_tune"),
        ("--optimizer muon", "optimizer"),
        ("--refit", "refit"),
        ("--backbone linear --learning-rate 0.1", "learning_rate"),
        ("--backbone linear --loss center", "loss"),
        ("--loss crossentropy --penalty 2", "penalty"),
        ("--label-smoothing 0.2", "label_smoothing"),
    ],
)
def test_inapplicable_option_is_an_error(options, name, tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", side=64)
    assert cli.main(["train", str(photos), "--out", str(tmp_path / "run"), *options.split()]) == 1
    assert f"error: Expected `{name}`" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_default_run_trains_on_training_and_validation_splits(
    small_dinov2, no_export, tmp_path, capsys, request
):
    photos, run = write_photos(tmp_path / "photos", count=45, side=64), tmp_path / "run"
    command = ["train", str(photos), "--out", str(run), "--image-size", "70", "--overwrite"]
    assert cli.main(command) == 0
    output, metrics = capsys.readouterr(), json.loads((run / "metrics.json").read_text())
    assert "features of dinov2small at 70x70" in output.err
    assert "Selected by cross-validation" in output.out
    assert "Test accuracy 100.0% of 9 images (95% interval 70.1% to 100.0%)" in output.out
    assert (metrics["val_images"], metrics["val_accuracy"]) == (36, 1)
    rows = read_csv_rows(run / "predictions.csv")
    assert len(rows) == 45 and {row["held_out"] for row in rows} == {"true"}

    request.getfixturevalue("no_artifacts")
    write_photos(tmp_path / "more", ["d", "x"], count=10, side=64, seed=1)
    shutil.move(tmp_path / "more" / "d", photos)
    assert cli.main(command) == 0
    assert "Extracting features of 5 images; 45 more are cached" in capsys.readouterr().err


def test_backbone_accepts_model_keras_file_and_run_directory(
    no_tracing, network_file, no_artifacts, tmp_path
):
    photos, network = write_photos(tmp_path / "photos", count=45, side=20), build_small_network()
    before = network.get_weights()
    for name, backbone in (("object", network), ("file", network_file), ("run", tmp_path / "file")):
        metrics = km.train(photos, tmp_path / name, km.Settings(backbone=backbone))
        assert metrics["test_accuracy"] == 1
    assert network.trainable
    assert all(map(np.array_equal, before, network.get_weights(), strict=True))
    network_file.unlink()  # A finished run is self-contained.
    first, *others = (list(km.predict(tmp_path / n, photos)) for n in ("object", "file", "run"))
    for rows in others:
        assert_close([r["probability"] for r in rows], [r["probability"] for r in first], 1e-3)

    x, y = make_striped_images(40, 12, 2)
    grayscale = (x[..., 0] / 255, np.array(["up", "down"])[y])
    settings = km.Settings(backbone=tmp_path / "run")
    assert km.train(grayscale, tmp_path / "grayscale", settings)["test_accuracy"] == 1
    data = km.load_data(grayscale)
    config = resolve_test_config(settings.replace(fine_tune=True), data)
    assert (
        len(model_factory.build_phase_model(config, data, range(1), False).trainable_weights) == 8
    )
    with pytest.raises(FileExistsError, match="is an input"):
        km.train(photos, tmp_path / "run", settings, overwrite=True)


def test_backbone_with_lambda_or_without_image_input_is_rejected(tmp_path):
    with_lambda = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x: x + 1)])
    on_vectors = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    for model, message in ((with_lambda, "no Lambda"), (on_vectors, "height, width")):
        with pytest.raises(ValueError, match=message):
            km.train(make_striped_images(), tmp_path / "run", km.Settings(backbone=model))


@pytest.mark.parametrize(
    ("learning_rate", "steps", "is_kept"), [(1e-9, 2, False), (0.01, 100, True)]
)
def test_fine_tuning_starts_from_linear_probe_and_is_kept_only_if_more_accurate(
    learning_rate, steps, is_kept, no_artifacts, no_rendering, tmp_path, capsys, request
):
    if steps < 10:
        request.getfixturevalue("no_tracing")
    # The class is the position of a bright patch, which pooled random features barely encode.
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    x = rng.integers(0, 3, (300, 4, 4, 1)) * 40 + rng.integers(0, 4, (300, 1, 1, 3)) * 25
    x[np.arange(300), y, y] += 70
    x = x.repeat(2, 1).repeat(2, 2).astype("uint8")
    data, run = tmp_path / "data.npz", tmp_path / "run"
    np.savez(data, x=x[:200], y=y[:200], x_val=x[200:], y_val=y[200:])
    options = {"fine_tune": True, "epochs": 2, "steps_per_epoch": steps, "shift": 0}
    settings = km.Settings(backbone=build_small_network(8), learning_rate=learning_rate, **options)
    stopper = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(stopper.model, "stop_training", True)
    )
    with pytest.raises(RuntimeError, match="can resume"):
        km.train(data, run, settings, callbacks=[stopper], verbose=False)
    first_accuracy = Checkpoint.load(run / "checkpoint.npz").history["val_accuracy"][0]
    metrics = km.train(data, run, settings, verbose=False)
    frozen_accuracy = metrics["chosen"]["frozen_val_accuracy"]
    assert is_kept or first_accuracy == pytest.approx(frozen_accuracy, abs=0.02)
    kernel = keras.saving.load_model(run / "model.keras").get_weights()[0]
    is_changed = not np.array_equal(kernel, build_small_network(8).get_weights()[0])
    assert is_changed == metrics["chosen"]["fine_tuned"] == is_kept
    assert metrics["val_images"] == (100 if is_kept else 261)
    assert len(metrics["history"]["loss"]) == 2
    capsys.readouterr()
    assert cli.main(["evaluate", str(run), str(data)]) == 0
    assert ("0 images; 300 more are cached" in capsys.readouterr().err) != is_kept


def test_tune_and_compare_extract_each_image_once(
    no_rendering, no_tracing, network_file, no_artifacts, tmp_path, capsys
):
    photos = write_photos(tmp_path / "photos", count=45, side=16, seed=5)
    tune = ["tune", photos, "--backbone", network_file, "--out", tmp_path / "run", "--trials", 3]
    assert cli.main(list(map(str, tune))) == 0
    log = capsys.readouterr().err
    assert log.count("Extracting") == 1 and "which is within the noise" in log
    assert len({row["penalty"] for row in read_csv_rows(tmp_path / "run/trials.csv")}) == 3
    compare = ["compare", photos, "--backbones", network_file, "--out", tmp_path / "compared"]
    assert cli.main(list(map(str, compare))) == 0
    output = capsys.readouterr()
    assert "Extracting features of 0 images; 45 more" in output.err
    rows = read_csv_rows(tmp_path / "compared/results.csv")
    assert [(row["loss"], row["test_accuracy"]) for row in rows] == [
        (loss, "1") for loss in ("crossentropy", "svm", "mcvsvm")
    ]
    # The solver is deterministic: there is no seed, and no deviation over seeds.
    assert {row["seed"] for row in rows} == {""} and "100.00 ±" not in output.out
    assert "within the noise" in output.out


def test_evaluate_extracts_only_new_images_and_scores_as_without_a_cache(
    no_rendering, network_file, no_artifacts, tmp_path, capsys, monkeypatch
):
    photos, run = write_photos(tmp_path / "photos", count=45, side=16, seed=6), tmp_path / "run"
    km.train(photos, run, km.Settings(backbone=network_file))
    Image.new("RGB", (16, 16), "teal").save(next(photos.iterdir()) / "new.png")
    assert cli.main(["evaluate", str(run), str(photos)]) == 0
    assert "Extracting features of 1 images; 45 more" in capsys.readouterr().err
    monkeypatch.setenv("KERAS_MCVSVM_CACHE", "")
    km.evaluate(run, photos)
    cached, uncached = (
        {row["file"]: float(row["margin"]) for row in read_csv_rows(run / name / "predictions.csv")}
        for name in ("evaluation-1", "evaluation-2")
    )
    assert cached == pytest.approx(uncached, abs=1e-3)


@slow
def test_tune_searches_fine_tuning_learning_rate(network_file, no_artifacts, tmp_path):
    settings = km.Settings(backbone=network_file, fine_tune=True, epochs=1, shift=0)
    km.tuning.tune(make_striped_images(60, 16), tmp_path / "run", settings, trials=2)
    rows = read_csv_rows(tmp_path / "run/trials.csv")
    assert len({row["learning_rate"] for row in rows}) == 2 and rows[0]["val_accuracy"] == "1"


@pytest.mark.download
def test_run_with_pretrained_weights_exports_to_every_format(tmp_path):
    rng, run = np.random.default_rng(0), tmp_path / "run"
    for name in ("china", "flower"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index, (top, left) in enumerate(rng.integers((60, 100), (150, 260), (12, 2))):
            crop = load_sample_image(f"{name}.jpg")[top : top + 120 + 10 * index, left : left + 240]
            Image.fromarray(crop).save(tmp_path / "photos" / name / f"{index}.jpg")
    Image.new("RGB", (99, 99), "grey").save(tmp_path / "blank.png")
    assert cli.main(["train", str(tmp_path / "photos"), "--out", str(run)]) == 0
    assert json.loads((run / "metrics.json").read_text())["test_accuracy"] == 1
    files = [
        tmp_path / "blank.png",
        tmp_path / "photos/china/3.jpg",
        tmp_path / "photos/flower/3.jpg",
    ]
    expected = list(km.predict(run, files))
    assert [row["unknown"] for row in expected] == [True, False, False]
    for export_format, name in (("onnx", "model.onnx"), ("litert", "model.tflite")):
        assert cli.main(["export", str(run), "--format", export_format]) == 0
        assert_same_rows(km.predict(run / name, files), expected, 2e-3)


@slow
def test_fine_tuning_with_float16_and_xla_updates_only_later_blocks(small_dinov2, tmp_path):
    data = km.load_data(make_striped_images(90, 28))
    settings = km.Settings(backbone="dinov2small", image_size=28, epochs=3, shift=0)
    config, options = resolve_test_config(settings, data), FitOptions(tmp_path / "checkpoint.npz")
    trainer = Trainer(data, Devices("CPU", "mixed_float16", jit=True))
    assert trainer.fit_trial(config, options, 3)[-1] == 1
    tuned = fit_loop.restore_model(config, data, Checkpoint.load(options.checkpoint))
    frozen = trainer.fit(config.replace(mode="linear_probe"), options).classifier.model
    for name, is_trained in (("block1", False), ("block7", True)):
        blocks = [model.layers[-2].get_layer(name).widen[0].numpy() for model in (tuned, frozen)]
        assert np.array_equal(*blocks) != is_trained
