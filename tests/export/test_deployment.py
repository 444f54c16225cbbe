"""One run's SavedModel, ONNX and LiteRT exports, compared with `predict`."""

import json
import re
import shutil
import struct
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import assert_close, assert_same_rows, make_striped_images, run_python, write_photos

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.data.preprocessing import PreprocessingConfig

NAMES = ["a\nb", "c", "猫"]
SIZES = [(12, 12), (7, 9), (90, 41)]
pytestmark = pytest.mark.xdist_group("deployment")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Contains the training images in `photos`, the run in `run`, and other images in `new`."""
    root = tmp_path_factory.mktemp("deployment")
    write_photos(root / "photos", NAMES, count=90, side=12)
    km.train(root / "photos", root / "run", km.Settings(width=0.25, epochs=2), verbose=False)
    (root / "new").mkdir()
    images = make_striped_images(3, 12, seed=1)[0]
    for name, image, size in zip(["0.png", "1.jpg", "2.jpg"], images, SIZES, strict=True):
        Image.fromarray(image).resize(size, Image.NEAREST).save(root / "new" / name)
    Image.new("L", (20, 20), 128).save(root / "new/blank.png")
    return root


def test_serving_bytes_matches_predict(root):
    loaded = tf.saved_model.load(str(root / "run/saved_model"))
    serve, files = loaded.signatures["serving_bytes"], sorted((root / "new").iterdir())
    outputs = serve(image_bytes=tf.constant([file.read_bytes() for file in files]))
    rows = list(km.predict(root / "run", files))
    assert list(outputs["class_name"].numpy()) == [row["class_name"].encode() for row in rows]
    assert list(outputs["unknown"].numpy()) == [row["unknown"] for row in rows]
    assert rows[-1]["unknown"]
    assert_close(outputs["unknown_score"], [row["unknown_score"] for row in rows], 0.01)
    assert_close(np.max(outputs["probabilities"], 1), [row["probability"] for row in rows], 0.01)

    oversized = bytearray(files[0].read_bytes())
    oversized[16:24] = struct.pack(">II", 20_000, 20_000)
    for content, message in ((b"<html>", "JPEG or a PNG"), (bytes(oversized), "80,000,000 pixels")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            serve(image_bytes=tf.constant([content]))


@pytest.mark.parametrize(("format", "name"), [("onnx", "model.onnx"), ("litert", "model.tflite")])
def test_exported_file_matches_run_without_tensorflow(format, name, root, tmp_path):
    assert cli.main(["export", str(root / "run"), "--format", format]) == 0
    shutil.copy(root / "run" / name, tmp_path)
    script = """
import sys
from keras_mcvsvm import cli
assert cli.main(["predict", *sys.argv[1:], "--format", "json", "--top", "2"]) == 0
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    rows = json.loads(run_python("-c", script, tmp_path / name, root / "new").stdout)
    assert_same_rows(rows, km.predict(root / "run", root / "new", 2), 1e-3)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:999])
    with pytest.raises(ValueError, match="corrupt"):
        list(km.predict(tmp_path / name, root / "new"))


def test_quantization_shrinks_file_and_reports_accuracy(root, tmp_path, capsys):
    run = shutil.copytree(root / "run", tmp_path / "run")
    command = ["export", str(run), "--format", "litert", "--quantize"]
    assert cli.main(command) == 0
    log = capsys.readouterr().err
    assert "Keras: 100.0% of 18 images" in log and re.search(
        "Quanti[sz]ed: 100.0% of 18 images", log
    )
    weight_count = keras.saving.load_model(run / "model.keras").count_params()
    assert (run / "model.tflite").stat().st_size < 2 * weight_count
    assert zipfile.ZipFile(run / "model.tflite").read("labels.txt").decode() == "a\\nb\nc\n猫\n"

    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"source": str(tmp_path / "moved")}))
    assert cli.main(command) == 1 and "--data" in capsys.readouterr().err
    assert cli.main([*command, "--data", str(root / "photos")]) == 0
    assert "of 90 images" in capsys.readouterr().err


def test_export_that_differs_from_keras_is_discarded(root, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(root / "run", tmp_path / "run", ignore=lambda *_: ["model.onnx"])
    monkeypatch.setattr(
        PreprocessingConfig,
        "scale_pixels",
        lambda _, images: images / 2 if hasattr(images, "graph") else images,
    )
    assert cli.main(["export", str(run), "--format", "onnx"]) == 1
    assert "differ from the Keras model" in capsys.readouterr().err and not list(run.glob("*.onnx"))


def test_user_model_is_served_with_unknown_score(tmp_path):
    images, labels = make_striped_images(90)
    inputs = keras.Input((8, 8, 3))
    features = keras.layers.GlobalAveragePooling2D()(inputs)
    probabilities = keras.layers.Dense(3, "softmax")(features / 255)
    x, y = keras.Model(inputs, [features, probabilities]).predict(images, verbose=0)
    layer = km.layers.UnknownScore().adapt(x[:60], labels[:60], x[60:], y[60:])
    km.export_saved_model(
        keras.Model(inputs, [probabilities, layer([features, probabilities])]), tmp_path
    )
    batch = np.r_[images[:3], np.full((1, 8, 8, 3), 99)].astype("float32")
    loaded = tf.saved_model.load(str(tmp_path))
    outputs = loaded.serve(batch)
    assert_close(outputs["unknown_score"][:3], layer([x[:3], y[:3]]).numpy(), 1e-3)
    assert list(outputs["unknown"].numpy()) == [False, False, False, True]
