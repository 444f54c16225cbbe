"""Multi-label metrics, probabilities and thresholds."""

import keras
import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics as reference

import keras_mcvsvm as km
from keras_mcvsvm.data import Split
from keras_mcvsvm.evaluation.metrics import compute_classification_metrics
from keras_mcvsvm.evaluation.predictions import Predictions
from keras_mcvsvm.ops.average_precision import MeanAveragePrecision, compute_average_precisions
from keras_mcvsvm.training.tasks import MultiLabelTask


def make_scores(size, rates, distance=2.5, seed=0):
    """Returns Gaussian scores, their labels, and their true probabilities."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((size, len(rates))) < rates).astype("uint8")
    scores = rng.normal(size=labels.shape) + distance * labels
    return scores, labels, expit(distance * (scores - distance / 2) + logit(rates))


def make_predictions(probabilities, labels, threshold=0.5):
    rows = np.arange(len(labels))
    outputs = {"scores": logit(probabilities), "probabilities": probabilities}
    outputs["predicted"] = probabilities > threshold
    return Predictions.from_outputs("test", Split(rows, rows, labels, rows), outputs, True)


def compute_macro_f1(labels, predicted):
    return reference.f1_score(labels, predicted, average="macro", zero_division=0)


def test_average_precision_equals_scikit_learns_with_ties():
    scores, labels, _ = make_scores(200, [0.05, 0.3, 1 - 1e-9, 1e-9])
    actual = compute_average_precisions(scores.round(), labels)
    expected = reference.average_precision_score(labels[:, :3], scores[:, :3].round(), average=None)
    np.testing.assert_allclose(actual, [*expected, np.nan])


def test_streaming_metric_accumulates_weighted_batches():
    scores, labels, _ = make_scores(200, [0.05, 0.3, 1e-9])
    scores, weights = scores.astype("float32") - 1, np.arange(200, dtype="float32") % 3
    metric = keras.metrics.deserialize(keras.metrics.serialize(MeanAveragePrecision(3)))
    for rows in (slice(100), slice(100, None)):
        metric.update_state(labels[rows], scores[rows], weights[rows])
    expected = reference.average_precision_score(
        labels[:, :2], scores[:, :2], sample_weight=weights
    )
    assert float(metric.result()) == pytest.approx(expected, abs=2e-3)


def test_streaming_metric_runs_under_xla_in_half_precision():
    scores, labels, _ = make_scores(64, [0.2, 0.5])
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity(dtype="mixed_float16")])
    loss = km.losses.MCVSVM(multi_label=True)
    jit = keras.backend.backend() != "torch"
    model.compile(loss=loss, metrics=[MeanAveragePrecision(2)], jit_compile=jit)
    logs = model.evaluate(scores, labels, verbose=0, return_dict=True)
    expected = reference.average_precision_score(labels, scores)
    assert logs["mean_average_precision"] == pytest.approx(expected, abs=5e-3)


def test_metrics_equal_scikit_learns():
    _, labels, probabilities = make_scores(300, [0.1, 0.3, 0.5, 1e-9])
    metrics = compute_classification_metrics([make_predictions(probabilities, labels)], "abcd")
    labels, probabilities = labels[:, :3], probabilities[:, :3]
    predicted = probabilities > 0.5
    expected = {
        "mean_average_precision": reference.average_precision_score(labels, probabilities),
        "macro_f1": compute_macro_f1(labels, predicted),
        "micro_f1": reference.f1_score(labels, predicted, average="micro"),
        "exact_match": reference.accuracy_score(labels, predicted),
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    columns = reference.precision_recall_fscore_support(labels, predicted, average=None)
    for key, values in zip(("precision", "recall", "f1", "images"), columns, strict=True):
        absent = 0 if key == "images" else None
        assert list(metrics[f"per_class_{key}"].values()) == pytest.approx([*values, absent])


def test_interval_covers_the_mean_average_precision():
    task, rates = MultiLabelTask(), [0.05, 0.1, 0.4]
    expected, covered = task.compute_metric(*make_scores(100_000, rates)[:2]), []
    for seed in range(1, 101):
        _, labels, probabilities = make_scores(300, rates, seed=seed)
        predictions = make_predictions(probabilities, labels)
        low, high = compute_classification_metrics([predictions], "abc")["interval"]
        covered.append(low <= expected <= high and high - low < 0.3)
    assert np.mean(covered) >= 0.93


def test_suspect_has_the_lowest_margin():
    probabilities = np.array([[0.9, 0.2], [0.99, 0.4], [0.3, 0.02]])
    predictions = make_predictions(probabilities, np.array([[1, 0], [0, 1], [0, 1]]), 0.1)
    rows = list(predictions.rows(["a", "b"]))
    assert [row["suspect"] for row in rows] == ["b", "a", "b"]
    assert [row["margin"] for row in rows] == pytest.approx(logit([0.8, 0.01, 0.02]))
    assert (rows[0]["label"], rows[0]["predicted"]) == (["a"], ["a", "b"])
    assert predictions.is_wrong.all()


def test_margin_of_a_rare_label_is_relative_to_its_frequency():
    labels, probabilities = np.eye(10, 2, dtype="uint8"), np.full((10, 2), 1e-3)
    probabilities[[0, 1], [0, 1]] = 0.3, 0.05
    margins = make_predictions(probabilities, labels).margin
    np.testing.assert_allclose(margins[:2], logit([0.3, 0.05]) - logit(0.1))


def test_calibration_recovers_true_probabilities_at_any_scale():
    rates, scales = [0.02, 0.1, 0.5], np.array([0.01, 1, 30])
    scores, labels, expected = make_scores(5000, rates)
    outputs = scales * scores - [5, 0, 40]
    calibration = km.MultiLabelCalibration.fit(outputs, labels)
    assert np.abs(calibration.probabilities(outputs) - expected).mean(axis=0).max() < 0.01
    predicted = calibration.probabilities(outputs) > calibration.thresholds
    assert np.array_equal(predicted, outputs > calibration.score_thresholds)
    best = [
        max(reference.f1_score(y, p > threshold) for threshold in np.arange(0.1, 0.7, 0.1))
        for y, p in zip(labels.T, expected.T, strict=True)
    ]
    assert compute_macro_f1(labels, predicted) > np.mean(best) - 0.01


def test_calibration_inverts_a_sigmoid():
    scores, labels, _ = make_scores(200, [0.1, 0.5])
    calibration = km.MultiLabelCalibration.fit(expit(scores), labels)
    expected = km.MultiLabelCalibration.fit(scores, labels).probabilities(scores)
    np.testing.assert_allclose(calibration.probabilities(expit(scores)), expected, atol=1e-3)


def test_thresholds_of_labels_with_few_held_out_positives_beat_the_empirical_optimum():
    rates = [0.02] * 20 + [0.3] * 3
    scores, labels, _ = make_scores(60, rates)
    assert np.sum(~labels.any(axis=0)) >= 3
    thresholds = km.MultiLabelCalibration.fit(scores, labels).score_thresholds
    empirical = []
    for y, s in zip(labels.T, scores.T, strict=True):
        f1 = 2 * np.cumsum(y[np.argsort(-s)]) / (np.arange(1, len(y) + 1) + y.sum())
        empirical.append(np.sort(s)[::-1][f1.argmax() :][:2].mean())
    scores, labels, _ = make_scores(5000, rates, seed=1)
    f1 = reference.f1_score(labels, scores > thresholds, average=None)
    assert f1.mean() > compute_macro_f1(labels, scores > empirical) + 0.02
    assert f1.min() > 0.3


def test_constant_or_uninformative_label_is_handled():
    scores, labels, _ = make_scores(300, [0.3, 0.03, 1e-9, 1 - 1e-9])
    scores[:, 1], scores[:, 2:] = np.random.default_rng(1).normal(size=300), [-1, 1]
    predicted = scores > km.MultiLabelCalibration.fit(scores, labels).score_thresholds
    assert predicted[:, 1].mean() < 0.1
    assert predicted[:, 2:].mean(axis=0).tolist() == [0, 1]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda: km.MultiLabelCalibration.fit([[1.0, -1.0]], [0]), "labels"),
        (lambda: km.MultiLabelCalibration.fit([[1.0, np.nan]], [[0, 1]]), "scores"),
        (lambda: km.MultiLabelCalibration([1, 1], [0, 0], [0.5]), "thresholds"),
        (lambda: km.MultiLabelCalibration([1], [0], [1.5]), "thresholds"),
        (lambda: km.MultiLabelCalibration([-1], [0], [0.5]), "slopes"),
    ],
)
def test_invalid_calibration_is_rejected(function, message):
    with pytest.raises(ValueError, match=message):
        function()
