"""The commands on multi-label data."""

import csv
import io
import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score
from support import assert_close, needs_tensorflow, read_csv_rows, slow

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.training.tasks import MultiLabelTask

NAMES = ["<b>red", "green", "sky blue"]
METRIC = MultiLabelTask.metric
pytestmark = pytest.mark.xdist_group("multi_label")


def make_images(count, seed=0):
    """Returns noisy images in which class k brightens channel k, and their multi-hot labels."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((count, 3)) < [0.15, 0.3, 0.5]).astype("uint8")
    return rng.integers(0, 130, (count, 12, 12, 3), "uint8") + 100 * labels[:, None, None], labels


def write_table(directory, images, labels):
    directory.mkdir()
    lines = ["file,labels"]
    for index, (image, row) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(directory / f"{index:03}.png")
        lines.append(f'{index:03}.png,"{np.compress(row, NAMES).tolist()}"')
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Contains a backbone, tables in `photos` and `new`, and a linear probe in `run`."""
    root = tmp_path_factory.mktemp("multi_label")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 64, -2), keras.layers.Conv2D(24, 3, 2, activation="relu")]
    keras.Sequential([keras.Input((12, 12, 3)), *layers]).save(root / "backbone.keras")
    images, labels = make_images(150)
    labels[[3, 4], [0, 2]] ^= 1
    table = write_table(root / "photos", images, labels)
    write_table(root / "new", *make_images(30, seed=1))
    settings = km.Settings(backbone=root / "backbone.keras", fine_tune=False, multi_label=True)
    km.train(table, root / "run", settings, verbose=False)
    return root


@pytest.fixture(scope="module")
def rows(root):
    return list(km.predict(root / "run", [root / "new"]))


def get_probabilities(rows):
    return np.array([[row["probabilities"][name] for name in NAMES] for row in rows])


def test_predict_and_the_sign_of_the_scores_give_the_true_labels(root, rows):
    images, labels = make_images(30, seed=1)
    assert [sorted(row["class_names"]) for row in rows] == [
        list(np.compress(row, NAMES)) for row in labels
    ]
    assert np.abs(get_probabilities(rows) - labels).mean() < 0.05
    model = keras.saving.load_model(root / "run/model.keras")
    assert np.array_equal(model.predict_on_batch(images) > 0, labels)
    with pytest.raises(ValueError, match=r"top.*multi-label"):
        list(km.predict(root / "run", [root / "new"], top=2))


def test_metrics_and_report_describe_each_label(root):
    metrics = json.loads((root / "run/metrics.json").read_text())
    test = [row for row in read_csv_rows(root / "run/predictions.csv") if row["split"] == "test"]
    labels = np.array([[name in row["label"].split("; ") for name in NAMES] for row in test])
    probabilities = get_probabilities(km.predict(root / "run", [row["file"] for row in test]))
    assert metrics[f"test_{METRIC}"] == pytest.approx(
        average_precision_score(labels, probabilities)
    )
    assert list(metrics["per_class_images"].values()) == labels.sum(axis=0).tolist()
    page = (root / "run/report.html").read_text()
    assert f"Test mean average precision {metrics[f'test_{METRIC}']:.1%}" in page
    assert f"<td>{metrics['per_class_threshold']['green']:.1%}</td>" in page
    assert "&lt;b&gt;red" in page
    assert "<b>red" not in page


def test_flipped_labels_have_the_lowest_margins(root):
    rows = sorted(read_csv_rows(root / "run/predictions.csv"), key=lambda r: float(r["margin"]))
    actual = {(row["file"][-7:], row["suspect"]) for row in rows if float(row["margin"]) < 0}
    assert actual == {("003.png", NAMES[0]), ("004.png", NAMES[2])}


def test_predict_formats(root, rows, capsys):
    def run_predict(format):
        assert cli.main(["predict", str(root / "run"), str(root / "new"), "--format", format]) == 0
        return capsys.readouterr().out

    assert json.loads(run_predict("json")) == rows
    lines, table = run_predict("text").splitlines(), csv.DictReader(io.StringIO(run_predict("csv")))
    for row, line, record in zip(rows, lines, table, strict=True):
        assert line.split("\t")[1::2] == row["class_names"]
        assert record["class_names"] == "; ".join(row["class_names"])
        assert float(record["probability_green"]) == pytest.approx(
            row["probabilities"]["green"], 1e-5
        )


@needs_tensorflow
def test_saved_model_matches_predict(root, rows):
    import tensorflow as tf

    serve = tf.saved_model.load(str(root / "run/saved_model")).signatures["serving_bytes"]
    outputs = serve(image_bytes=tf.stack([tf.io.read_file(row["file"]) for row in rows]))
    assert_close(outputs["probabilities"], get_probabilities(rows), 1e-4)
    labels = make_images(30, seed=1)[1]
    assert np.array_equal(outputs["predicted"], labels)
    assert np.array_equal(outputs["class_name"].numpy().astype(str), np.where(labels, NAMES, ""))


@needs_tensorflow
@pytest.mark.parametrize(
    "options, name, tolerance",
    [
        (["--format", "onnx"], "model.onnx", 1e-4),
        (["--format", "litert", "--quantize"], "model.tflite", 0.02),
    ],
)
def test_exported_file_matches_predict_with_edited_thresholds(
    options, name, tolerance, root, rows, tmp_path
):
    run = shutil.copytree(root / "run", tmp_path / "run")
    calibration = json.loads((run / "calibration.json").read_text())
    calibration["thresholds"][1] = 1e-12
    (run / "calibration.json").write_text(json.dumps(calibration))
    assert cli.main(["export", str(run), *options]) == 0
    actual = list(km.predict(run / name, [root / "new"]))
    assert_close(get_probabilities(actual), get_probabilities(rows), tolerance)
    assert [set(row["class_names"]) for row in actual] == [
        {"green", *row["class_names"]} for row in rows
    ]


def test_evaluate_aligns_the_classes_of_a_table(root, no_rendering):
    metrics = km.evaluate(root / "run", root / "new/labels.csv")
    assert (metrics[METRIC], metrics["exact_match"], metrics["trained_on"]) == (1, 1, 0)
    calibration = json.loads((root / "run/calibration.json").read_text())
    assert list(metrics["per_class_threshold"].values()) == calibration["thresholds"]
    assert list(metrics["per_class_images"].values()) == make_images(30, 1)[1].sum(0).tolist()


def test_images_without_any_class_have_no_average_precision(root, tmp_path, no_rendering):
    images, labels = make_images(30, seed=1)
    mask = ~labels.any(axis=1)
    metrics = km.evaluate(root / "run", (images[mask], labels[mask]), tmp_path / "out")
    assert (metrics[METRIC], metrics["exact_match"]) == (None, 1)
    assert "precision is undefined" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "linear"},
        {"backbone": "linear", "optimizer": "adam", "epochs": 2, "refit": True, "loss": "svm"},
        pytest.param({"width": 0.125, "epochs": 3, "batch_size": 16}, marks=slow),
    ],
)
def test_training_from_scratch(options, tmp_path, no_rendering):
    metrics = km.train(make_images(200), tmp_path / "run", km.Settings(**options), verbose=False)
    assert metrics[f"test_{METRIC}"] > 0.95
    assert metrics["test_macro_f1"] > 0.85
    assert max(metrics["history"][f"val_{METRIC}"]) > 0.9


def test_fine_tuning_logs_the_metric_that_selects_the_model(root, tmp_path, no_rendering):
    images, labels = make_images(150)
    labels ^= np.random.default_rng(1).random(labels.shape) < 0.2
    settings = km.Settings(backbone=root / "backbone.keras", epochs=1, learning_rate=0.01)
    metrics = km.train((images, labels), tmp_path / "run", settings, verbose=False)
    chosen = metrics["chosen"]
    before, after = (chosen[f"{name}_val_{METRIC}"] for name in ("frozen", "fine_tuned"))
    assert after == pytest.approx(metrics["history"][f"val_{METRIC}"][-1], abs=0.01)
    assert chosen["fine_tuned"] == (after > before)


@needs_tensorflow
def test_tune_ranks_trials_by_mean_average_precision(root, tmp_path, no_artifacts):
    settings = km.Settings(backbone=root / "backbone.keras", fine_tune=False, multi_label=True)
    metrics = km.tuning.tune(root / "photos/labels.csv", tmp_path / "run", settings, trials=2)
    values = [float(row[f"val_{METRIC}"]) for row in read_csv_rows(tmp_path / "run/trials.csv")]
    assert len(values) == 2
    assert metrics[f"val_{METRIC}"] == pytest.approx(max(values), 1e-5)


def test_compare_reports_mean_average_precision(root, tmp_path, no_rendering, capsys):
    arguments = ["compare", root / "photos/labels.csv", "--out", tmp_path / "out", "--multi-label"]
    arguments += ["--backbones", root / "backbone.keras", "--no-fine-tune"]
    assert cli.main(list(map(str, arguments))) == 0
    results = {row["loss"]: row for row in read_csv_rows(tmp_path / "out/results.csv")}
    assert list(results) == ["crossentropy", "svm", "mcvsvm"]
    expected = json.loads((root / "run/metrics.json").read_text())[f"test_{METRIC}"]
    assert float(results["mcvsvm"][f"test_{METRIC}"]) == pytest.approx(expected, 1e-5)
    assert "test mean average precision" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        {"prior": "balanced"},
        {"loss": "center"},
        {"multi_class": "weston_watkins"},
        {"imbalance": 10},
        {"multi_label": False},
    ],
)
def test_setting_that_cannot_apply_is_rejected(options, tmp_path):
    data, (name,) = km.load_data(make_images(40)), options
    with pytest.raises(ValueError, match=name):
        km.train(data, tmp_path / "run", km.Settings(**options))
    assert not (tmp_path / "run").exists()
