"""SavedModel exports, the `predict` command and calibration."""

import csv
import io
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import assert_close, make_striped_images, slow, write_photos

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.data import image_io
from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.evaluation.metrics import compute_calibration_error

NAMES = ["$\\frac$ 猫", "=1+1", "a,b"]


def call_saved_model(path, images):
    signature = tf.saved_model.load(str(path)).signatures["serving_default"]
    return {name: value.numpy() for name, value in signature(images=tf.constant(images)).items()}


def build_small_model(units=3, *input_layers):
    layers = [*input_layers, keras.layers.Flatten(), keras.layers.Dense(units)]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers])


def test_predict_matches_saved_model_and_keras_model(
    shallow_quicknet, no_artifacts, tmp_path, capsys
):
    run, new = tmp_path / "run", tmp_path / "new"
    settings = km.Settings(width=0.125, epochs=2, loss="center")
    km.train(write_photos(tmp_path / "photos", NAMES, side=12), run, settings, verbose=False)
    new.mkdir()
    images = make_striped_images(3, 90)[0]
    for index, size in enumerate([(12, 12), (7, 9), (90, 41)]):
        Image.fromarray(images[index]).resize(size, Image.NEAREST).save(new / f"{index}.jpg")

    assert cli.main(["predict", str(run), str(new), "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert cli.main(["predict", str(run), str(new)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{row['file']}\t{row['class_name']}\t{row['probability']:.4f}"
        + ("\tunknown" if row["unknown"] else "")
        for row in rows
    ]
    model = keras.saving.load_model(run / "model.keras")
    assert cli.main(["export", str(run)]) == 0
    signature = tf.saved_model.load(str(run / "saved_model")).signatures["serving_default"]
    for row, file in zip(rows, sorted(new.iterdir()), strict=True):
        outputs = signature(images=tf.constant(np.asarray(Image.open(file))[None]))
        pixels = image_io.decode_image(file, PreprocessingConfig((12, 12, 3))).pixels
        scores = model(pixels[None].astype("float32"))[0]
        assert_close(outputs["scores"], scores, 5e-3)
        assert outputs["class_name"][0].numpy().decode() == row["class_name"] in NAMES
        assert_close(outputs["probabilities"][0, row["class_id"]], row["probability"], 5e-3)

    capsys.readouterr()
    (new / "corrupt.jpg").write_text("<html>")
    paths = [str(new), str(tmp_path / "photos")]
    assert cli.main(["predict", str(run), *paths, "--format", "csv"]) == 1
    output = capsys.readouterr()
    table = list(csv.DictReader(io.StringIO(output.out)))
    assert len(table) == 33 and "corrupt.jpg" in output.err
    assert {row["class_name"] for row in table} <= {NAMES[0], "'=1+1", "a,b"}


@pytest.mark.parametrize("freeze", [False, True])
def test_export_disables_augmentation_and_takes_any_batch_size(freeze, tmp_path):
    model = build_small_model(3, keras.layers.RandomFlip(), keras.layers.RandomRotation(0.3))
    km.export_saved_model(model, tmp_path, ["a", "b", "c"], freeze=freeze)
    loaded = tf.saved_model.load(str(tmp_path))
    assert bool(loaded.serve.concrete_functions[0].variables) != freeze
    images = make_striped_images(17)[0].astype("float32")
    outputs = call_saved_model(tmp_path, images)
    assert set(outputs) == {"scores", "class_id", "class_name"}
    assert_close(outputs["scores"], model.predict(images, verbose=0))


def test_binary_export_replaces_previous_saved_model(tmp_path):
    km.export_saved_model(build_small_model(), tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("user file")
    calibration = km.Calibration(50.0)
    km.export_saved_model(
        build_small_model(1), tmp_path / "out", ["no", "yes"], calibration=calibration
    )
    images = np.random.default_rng(0).normal(0, 50, (20, 8, 8, 3)).astype("float32")
    outputs = call_saved_model(tmp_path / "out", images)
    assert list(outputs["class_name"] == b"yes") == list(outputs["scores"][:, 0] > 0)
    assert_close(outputs["probabilities"], calibration.probabilities(outputs["scores"]))
    assert (tmp_path / "out" / "notes.txt").exists()


@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (1, "sigmoid")])
@pytest.mark.parametrize("reshaped", [False, True])
def test_model_with_final_activation_serves_logits(units, activation, reshaped, tmp_path):
    logits_model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(units)])
    reshapes = [keras.layers.Reshape((1, units)), keras.layers.Flatten()] if reshaped else []
    model = keras.Sequential(
        [keras.Input((8,)), logits_model, keras.layers.Activation(activation), *reshapes]
    )
    x = np.random.default_rng(0).normal(size=(50, 8)).astype("float32")
    scores = logits_model.predict(x, verbose=0)
    labels = scores.argmax(axis=1) if units > 1 else (scores[:, 0] > 0).astype(int)
    calibration = km.Calibration.fit(model.predict(x, verbose=0), labels)
    km.export_saved_model(model, tmp_path, calibration=calibration)
    outputs = call_saved_model(tmp_path, x)
    assert list(outputs["class_id"]) == list(labels)
    assert_close(
        outputs["probabilities"], km.Calibration.fit(scores, labels).probabilities(scores), 1e-3
    )


class SimulatedTF32Rounding(keras.layers.Layer):
    """As on a GPU, two runs of the same product may round differently while TF32 is on."""

    def call(self, x):
        error = 0.009 * tf.config.experimental.tensor_float_32_execution_enabled()
        return x * (1 + error) if tf.executing_eagerly() else x


def test_tf32_is_disabled_only_during_verification(tmp_path):
    km.export_saved_model(build_small_model(3, SimulatedTF32Rounding()), tmp_path)
    assert (tmp_path / "saved_model.pb").exists()
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_run_on_standardized_arrays_rejects_image_files(tmp_path):
    x, y = make_striped_images()
    data = (x - x.mean()) / x.std(), y
    metrics = km.train(data, tmp_path / "run", km.Settings(backbone="linear"))
    assert "serving_bytes" not in tf.saved_model.load(str(tmp_path / "run/saved_model")).signatures
    assert metrics["test_accuracy"] == 1
    with pytest.raises(ValueError, match="standardi[sz]ed"):
        list(km.predict(tmp_path / "run", write_photos(tmp_path / "photos")))


def test_predict_scales_16_bit_grayscale_as_in_training(no_rendering, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(30):
        directory = tmp_path / "photos" / ["cold", "warm\x1b[2J"][index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        values = rng.integers(100, size=(8, 8)) + 7430 + 100 * (index % 2)
        Image.fromarray(values.astype("uint16")).save(directory / f"{index}.png")
    km.train(tmp_path / "photos", tmp_path / "run", km.Settings(backbone="linear", image_size=8))
    rows = list(km.predict(tmp_path / "run", tmp_path / "photos"))
    assert [row["class_id"] for row in rows] == [0] * 15 + [1] * 15
    assert "\x1b" not in (tmp_path / "run" / "splits.csv").read_text()


class AlwaysRandom(keras.layers.Layer):
    def call(self, x):
        return x * tf.random.uniform(tf.shape(x))


def test_export_that_fails_verification_is_not_written(tmp_path):
    with pytest.raises(RuntimeError, match="differ"):
        km.export_saved_model(build_small_model(3, AlwaysRandom()), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_invalid_export_arguments_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="3 names"):
        km.export_saved_model(build_small_model(), tmp_path / "out", ["a"])
    (tmp_path / "thesis.tex").write_text("user file")
    with pytest.raises(FileExistsError):
        km.export_saved_model(build_small_model(), tmp_path)


@slow
def test_keras_export_supports_saved_model_and_litert(tmp_path):
    model = km.with_svm_head(
        km.applications.QuickNet(input_shape=(8, 8, 3), classes=3, width=0.125)
    )
    model.layers[-1].kernel.assign(keras.random.normal(model.layers[-1].kernel.shape))
    images = make_striped_images(1)[0].astype("float32")
    expected = model.predict(images, verbose=0)
    model.export(str(tmp_path / "saved"), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    assert_close(loaded.serve(images), expected, 1e-4)
    model.export(str(tmp_path / "model.tflite"), format="litert", verbose=False)
    interpreter = tf.lite.Interpreter(str(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], images)
    interpreter.invoke()
    assert_close(
        interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), expected, 1e-4
    )


def test_calibration_recovers_known_temperature():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, 4))
    labels = np.argmax(scores / 0.4 + rng.gumbel(size=scores.shape), axis=1)
    calibration = km.Calibration.fit(scores, labels)
    assert_close(calibration.temperature, 0.4, 0.03)
    is_correct = scores.argmax(axis=1) == labels
    calibrated, uncalibrated = (c.probabilities(scores) for c in (calibration, km.Calibration(1)))
    assert compute_calibration_error(calibrated.max(axis=1), is_correct) < 0.02
    assert compute_calibration_error(uncalibrated.max(axis=1), is_correct) > 0.1


def test_calibration_without_errors_stays_below_certainty():
    scores = np.array([[1.0], [-1.0]] * 5)
    assert 0.9 < km.Calibration.fit(scores, [1, -1] * 5).probabilities(scores).max() < 0.99
