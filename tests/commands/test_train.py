"""`train`: resumption, failures and training modes."""

import json
import signal
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    make_striped_images,
    read_csv_rows,
    resolve_test_config,
    run_python,
    slow,
    write_photos,
)

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.runs.manifest import RUN
from keras_mcvsvm.training import fit_loop, memory
from keras_mcvsvm.training.checkpoint import Checkpoint
from keras_mcvsvm.training.devices import Devices
from keras_mcvsvm.training.errors import DivergenceError
from keras_mcvsvm.training.fit_loop import FitOptions

TINY = km.Settings(width=0.125, epochs=3, shift=1, flip=True, refit=False)
LINEAR_ADAM = km.Settings(backbone="linear", optimizer="adam", epochs=2, steps_per_epoch=2)


def fit_model(settings, source, checkpoint, precision="float32", **options):
    data, devices = km.load_data(source), Devices("CPU", precision)
    config = resolve_test_config(settings, data)
    return fit_loop.fit_model(config, data, devices, FitOptions(checkpoint, **options))


@slow
def test_default_command_learns_digits_without_extra_log_output(tmp_path):
    result = run_python("-m", "keras_mcvsvm", "train", "--out", tmp_path, "--tensorboard")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test_accuracy"] >= 0.98
    summary, _, *class_lines, last_line = result.stderr.splitlines()
    assert summary.startswith("1295 training") and last_line.startswith("Training")
    assert [line.split()[3] for line in class_lines] == list("0123456789")
    absent = {"checkpoint.npz", "samples.png", "weights.png", "model.onnx", "model.tflite"}
    absent |= {"precision_recall.png", "per_class_average_precision.png"}  # Multi-label only.
    assert {path.name for path in tmp_path.glob("[!.]*")} == {RUN.manifest, *RUN.files} - absent
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 4
    script = """
import sys, numpy as np, tensorflow as tf
from sklearn.datasets import load_digits
digits = load_digits()
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
names = serve(images=digits.images[..., None].astype("float32"))["class_name"].numpy()
assert "keras_mcvsvm" not in sys.modules
print(np.mean(names.astype(int) == digits.target))
"""
    assert float(run_python("-c", script, tmp_path / "saved_model").stdout) > 0.99


@slow
def test_killed_run_resumes_to_weights_of_uninterrupted_run(
    shallow_quicknet, no_artifacts, tmp_path, capsys
):
    x, y = make_striped_images()
    np.savez(tmp_path / "data.npz", x=x, y=y)
    script = f"""
import os, sys, keras, keras_mcvsvm as km
from keras_mcvsvm import Settings
km.applications.quicknet._FILTERS = {km.applications.quicknet._FILTERS}
def kill_process(batch, logs):
    if batch == 2 and os.path.exists("run/checkpoint.npz"):
        os.kill(os.getpid(), 9)
killer = keras.callbacks.LambdaCallback(on_train_batch_end=kill_process)
km.train("data.npz", "run", {TINY!r}, callbacks=[killer], precision="float32")
"""
    assert run_python("-c", script, cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert Checkpoint.load(tmp_path / "run" / "checkpoint.npz").epoch == 1
    with pytest.raises(ValueError, match="not finished"):
        list(km.predict(tmp_path / "run", [tmp_path / "data.npz"]))

    command = ["train", str(tmp_path / "data.npz"), "--out", str(tmp_path / "run"), "--flip"]
    command += ["--width", "0.125", "--shift", "1", "--no-refit"]
    command += ["--precision", "float32", "--epochs"]
    assert cli.main([*command, "4"]) == 1
    assert "epochs=3, not 4" in capsys.readouterr().err
    assert cli.main([*command, "3"]) == 0
    assert "Resuming after epoch 1" in capsys.readouterr().err

    uninterrupted = fit_model(TINY, (x, y), tmp_path / "uninterrupted.npz")
    model = keras.saving.load_model(tmp_path / "run" / "model.keras")
    resumed = [*model.variables, *model.optimizer.variables]
    for actual, expected in zip(
        resumed, uninterrupted.model + uninterrupted.optimizer, strict=True
    ):
        assert_close(actual, expected, 1e-3)
    assert cli.main([*command, "3"]) == 1
    assert "finished work" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("precision", "backbone"), [("mixed_bfloat16", "quicknet"), ("mixed_float16", "linear")]
)
def test_mixed_precision_restores_float32_model(shallow_quicknet, precision, backbone, tmp_path):
    data = km.load_data(make_striped_images())
    settings = TINY.replace(backbone=backbone, optimizer="adam" if backbone == "linear" else None)
    state = fit_model(settings, data, tmp_path / "state.npz", precision)
    model = fit_loop.restore_model(resolve_test_config(settings, data), data, state)
    assert state.history["loss"][-1] < state.history["loss"][0]
    assert {layer.compute_dtype for layer in model.layers[-2].layers[1:]} == {"float32"}
    loss = model.evaluate(data.val.images(), data.val.labels, verbose=0)[0]
    assert_close(loss, state.history["val_loss"][-1], 0.1)


def test_resumed_run_keeps_loss_scale(no_tracing, tmp_path):
    data, path = km.load_data(make_striped_images()), tmp_path / "state.npz"
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: callback.model.optimizer.dynamic_scale.assign(64.0)
    )
    fit_model(LINEAR_ADAM, data, path, "mixed_float16", stop_epoch=1, callbacks=[callback])
    step_count = LINEAR_ADAM.epochs * LINEAR_ADAM.steps_per_epoch
    assert fit_model(LINEAR_ADAM, data, path, "mixed_float16").loss_scale == [64, step_count]


def test_non_finite_weights_raise_divergence_error_despite_finite_loss(no_tracing, tmp_path):
    def set_infinite_weight(logs):
        callback.model.trainable_weights[0].assign_add(np.full((192, 3), np.inf, "float32"))

    callback = keras.callbacks.LambdaCallback(on_test_end=set_infinite_weight)
    settings = LINEAR_ADAM.replace(epochs=1)
    with pytest.raises(DivergenceError, match="weight is not finite"):
        fit_model(settings, make_striped_images(), tmp_path / "state.npz", callbacks=[callback])
    assert not (tmp_path / "state.npz").exists()


def test_oom_error_is_one_line_that_names_options_to_lower(
    no_export, tmp_path, monkeypatch, capsys
):
    def raise_oom_error(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating\n" * 50)

    monkeypatch.setattr(keras.Model, "fit", raise_oom_error)
    assert cli.main(["train", "--out", str(tmp_path), "--batch-size", "77"]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: Training ran out of memory. Lower --batch-size (now 77)")


def test_missing_tensorflow_gradient_registry_is_tolerated(monkeypatch):
    assert "Relu" in memory._get_gradient_registry()
    monkeypatch.setitem(sys.modules, "tensorflow.python.framework.ops", None)
    with memory.release_custom_gradients():
        assert memory._get_gradient_registry() == {}


def test_saved_keras_model_continues_training_and_resolves_jit_compile_on_load(
    no_tracing, no_artifacts, tmp_path, monkeypatch
):
    # On one GPU, Keras resolves "auto" to XLA, and would store that.
    with monkeypatch.context() as patch:
        patch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: True)
        km.train(make_striped_images(), tmp_path, LINEAR_ADAM.replace(epochs=1))
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.jit_compile == keras.Sequential()._resolve_auto_jit_compile()
    assert_close(model.optimizer.learning_rate, 1e-4)
    losses = model.fit(*make_striped_images(), epochs=3, batch_size=60, verbose=0).history["loss"]
    assert losses[2] < 0.99 * losses[0]


def test_head_on_frozen_backbone_matches_fit_linear(shallow_quicknet, no_artifacts, tmp_path):
    data = km.load_data()
    network = km.applications.QuickNet(
        input_shape=(8, 8, 1), width=0.125, include_top=False, pooling="avg"
    )
    km.applications.quicknet.whiten(network, data.train.images() * (255 / 16))
    network.save_weights(tmp_path / "w.weights.h5")
    options = {"weights": tmp_path / "w.weights.h5", "epochs": 1, "freeze_epochs": 1, "l2": 1e-6}
    km.train(data, tmp_path / "run", km.Settings(width=0.125, prior="training", **options))
    features = network.predict(data.train.images() * (255 / 16), verbose=0)
    expected = km.fit_linear(features, data.train.labels, l2=1e-6)(features).numpy()
    model = keras.saving.load_model(tmp_path / "run" / "model.keras")
    assert_close(model.predict(data.train.images(), verbose=0), expected, 5e-3)
    assert np.mean(expected.argmax(axis=1) == data.train.labels) > 0.5


def test_run_counts_near_duplicates_and_records_split_assignments(no_artifacts, tmp_path, capsys):
    (x, y), (unseen, labels) = make_striped_images(), make_striped_images(6, seed=1)
    # Three test images duplicate training images, and the other six are mislabeled.
    test = {"x_test": np.r_[x[:3], unseen], "y_test": np.r_[y[:3], (labels + 1) % 3]}
    np.savez(tmp_path / "data.npz", x=x, y=y, **test)
    command = ["train", str(tmp_path / "data.npz"), "--backbone", "linear", "--limit", "30"]
    assert cli.main([*command, "--out", str(tmp_path / "run")]) == 0
    output = capsys.readouterr()
    assert "3 test images have a near-duplicate in another split" in output.err
    assert "Test accuracy 33.3% of 9" in output.out
    assert "Without near-duplicates 0.0% of 6" in output.out
    rows = read_csv_rows(tmp_path / "run" / "splits.csv")
    splits = [row["split"] for row in rows]
    assert [splits.count(name) for name in ("train", "unused", "val", "test")] == [30, 24, 6, 9]
    assert {row["file"]: row["copy_of"] for row in rows if row["copy_of"]} == {
        f"test[{i}]": f"train[{i}]" for i in range(3)
    }


def test_divergence_is_an_error(no_export, tmp_path, capsys):
    options = ["--backbone", "linear", "--optimizer", "sgd", "--learning-rate", "1e9"]
    assert cli.main(["train", "--out", str(tmp_path), *options]) == 1
    assert "error: Training diverged" in capsys.readouterr().err
    assert not (tmp_path / "metrics.json").exists()


def test_unit_range_floats_train_like_uint8(no_tracing, tmp_path):
    x, y = make_striped_images()
    expected = fit_model(LINEAR_ADAM, (x, y), tmp_path / "uint8.npz")
    actual = fit_model(LINEAR_ADAM, (x / 255, y), tmp_path / "float.npz")
    assert_close(actual.history["loss"], expected.history["loss"])


def test_backbone_is_unfrozen_after_freeze_epochs(shallow_quicknet, no_tracing, tmp_path):
    network = km.applications.QuickNet(input_shape=(8, 8, 3), width=0.125)
    network.save_weights(tmp_path / "w.weights.h5")
    settings = TINY.replace(weights=tmp_path / "w.weights.h5", freeze_epochs=2, steps_per_epoch=2)
    pretrained = network.get_weights()[:-2]

    def compute_changed_mask(state):
        pairs = zip(pretrained, state.model, strict=False)
        return [not np.array_equal(before, after) for before, after in pairs]

    frozen = fit_model(settings, make_striped_images(), tmp_path / "state.npz", stop_epoch=2)
    assert not any(compute_changed_mask(frozen)) and frozen.model[-5].any()
    unfrozen = fit_model(settings, make_striped_images(), tmp_path / "state.npz")
    assert all(compute_changed_mask(unfrozen)[2:])  # The first two are the fixed whitening weights.


def test_linear_backbone_selects_l2_on_validation_split_and_plots_weights(no_export, tmp_path):
    run = tmp_path / "run"
    metrics = km.train(write_photos(tmp_path / "photos"), run, km.Settings(backbone="linear"))
    history, head = metrics["history"], keras.saving.load_model(run / "model.keras").layers[-1]
    assert head.kernel_regularizer.l2 == history["l2"][np.argmax(history["val_accuracy"])]
    assert metrics["test_accuracy"] == 1
    assert (run / "weights.png").exists() and (run / "samples.png").exists()


def test_batches_with_one_sample_per_class_log_a_warning(caplog):
    fit_loop._warn_about_singletons(np.arange(1000) % 10, 32)
    assert not caplog.text
    fit_loop._warn_about_singletons(np.arange(1000), 32)
    assert "Only 3% of samples" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 0},
        {"width": -1},
        {"loss": "mse"},
        {"warmup": 1},
        {"first_drop": 0.9},
        {"seed": None},
        {"imbalance": 0.5},
        {"image_size": 100_000},
        {"width": 1000},
        {"shift": 100_000},
    ],
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        km.Settings(**options)
