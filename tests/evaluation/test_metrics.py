"""Metric values, and the rendering of class names in CSV files and plots."""

import io

import keras
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from scipy.stats import binomtest
from sklearn import metrics
from support import assert_close

import keras_mcvsvm as km
from keras_mcvsvm import formatting
from keras_mcvsvm.data import Split
from keras_mcvsvm.evaluation import evaluator, fonts, plots, text_summary
from keras_mcvsvm.evaluation.metrics import (
    compute_classification_metrics,
    compute_scatter_ratio,
    predict_nearest_neighbor,
)
from keras_mcvsvm.evaluation.predictions import Predictions
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.runs.file_io import print_csv
from keras_mcvsvm.training.result import TrainingResult


def test_scatter_ratio_matches_worked_example():
    features = np.array([[0, 0], [2, 0], [10, 3], [10, -3], [10, 0]])
    labels = np.array([0, 0, 1, 1, 1])
    within = (1 + 1) + (9 + 9 + 0)
    between = 2 * (1 - 6.4) ** 2 + 3 * (10 - 6.4) ** 2
    assert_close(compute_scatter_ratio(features, labels), within / between)
    assert compute_scatter_ratio(features, 0 * labels) is None


def test_nearest_neighbor_uses_euclidean_distance():
    reference, labels = np.array([[1.0, 0], [10, 1], [0, 3]]), np.array([7, 8, 9])
    actual = predict_nearest_neighbor(np.array([[9.0, 0], [1, 0.1], [1, 2]]), reference, labels)
    assert list(actual) == [8, 7, 9]


def test_metrics_match_worked_example():
    def make_images(*values):
        return np.array(values, "uint8").reshape(-1, 1, 1)

    arrays = {"x": make_images(0, 250), "y": [0, 1]}
    arrays |= {"x_val": make_images(10, 90, 200), "y_val": [0, 1, 1]}
    arrays |= {"x_test": make_images(20, 70, 110, 230), "y_test": [0, 0, 1, 1]}
    data = km.load_data(arrays)
    model = keras.Sequential(
        [keras.Input((1, 1, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    model.set_weights([np.array([[-1.0, 1]]), np.array([100.0, -100])])  # The boundary is 100.
    classifier = Classifier(keras.Model(model.inputs[0], model.outputs[0]), data.class_names)
    result = TrainingResult(classifier, FeatureExtractor(classifier.backbone), [data.train], "CPU")
    calibrated = evaluator.calibrate_classifier(result, data)
    test, actual = evaluator.evaluate_test_split(result, calibrated, data)
    assert list(test.margin) == [160, 60, 20, 260]
    assert (actual["test_accuracy"], actual["val_accuracy"]) == (1, 2 / 3)
    assert actual["nearest_neighbour_accuracy"] == 3 / 4  # 70 is nearest to 90, of class 1.
    assert_close(actual["scatter_ratio"], (25**2 + 60**2) / (2 * 62.5**2))


def test_csv_escapes_control_characters_and_formulas():
    file = io.StringIO()
    print_csv([{"name": name} for name in ("\x1b[2Ja", "=1+1", "-3", "猫")], file)
    assert file.getvalue().split() == ["name", "\\x1b[2Ja", "'=1+1", "-3", "猫"]


def test_csv_preserves_unicode_spaces():
    file, name = io.StringIO(), "Screenshot at 9.41\u202fAM.png"
    print_csv([{"file": name}], file)
    assert name in file.getvalue()


def test_plot_has_no_missing_glyphs(tmp_path, recwarn):
    plots.plot_per_class_accuracy(
        tmp_path / "plot.png", {"猫と犬": 0.5, "고양이": 0.7, "Ж\x07": 1.0}
    )
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def has_installed_glyph(character):
    """Reads the fonts' character maps with fontTools; the code under test uses FreeType."""
    for entry in font_manager.fontManager.ttflist:
        is_regular = entry.style == "normal" and entry.weight in (400, "normal")
        if is_regular and not entry.name.startswith(("Last Resort", ".LastResort", "LastResort")):
            with TTFont(entry.fname, fontNumber=0, lazy=True) as font:
                if ord(character) in (font.getBestCmap() or {}):
                    return True
    return False


def test_only_missing_glyphs_are_escaped():
    # DejaVu Sans has Cyrillic. U+0378 is unassigned, and CJK depends on the installed fonts.
    assert fonts.escape_missing_glyphs("Ж\u0378") == "Ж\\u0378"
    expected = "Ж猫" if has_installed_glyph("猫") else "Ж\\u732b"
    assert fonts.escape_missing_glyphs("Ж猫") == expected


def test_fallback_font_supplies_missing_glyph():
    script_capital = "\U0001d49c"  # Matplotlib's STIX fonts have it.
    assert fonts.escape_missing_glyphs(script_capital) == script_capital
    assert len(fonts.find_font_families([script_capital])) == 2


@pytest.mark.parametrize(("correct_count", "count"), [(0, 4), (4, 4), (20, 24), (9143, 10_000)])
def test_wilson_interval_matches_scipy(correct_count, count):
    expected = binomtest(correct_count, count).proportion_ci(method="wilson")
    assert_close(
        formatting.compute_wilson_interval(correct_count / count, count), tuple(expected), 1e-4
    )


def test_summary_matches_scikit_learn_and_lists_low_recall_classes():
    labels = np.repeat([0, 1, 2, 3, 4], [50, 40, 10, 5, 7])
    predicted = np.r_[[0] * 50, [1] * 38, [2] * 2, [2] * 2, [0] * 8, [1] * 5, [0] * 7]
    outputs = {"scores": np.eye(4)[predicted], "probabilities": np.eye(4)[predicted]}
    predictions = Predictions.from_outputs("test", Split(None, labels, labels), outputs, True)
    actual = compute_classification_metrics([predictions], list("abcd"))
    known = labels[:-7], predicted[:-7]  # The model has no output for the last class.
    assert_close(actual["balanced_accuracy"], metrics.balanced_accuracy_score(*known))
    precisions = metrics.precision_score(*known, labels=[0, 1, 2], average=None)
    assert list(actual["per_class_precision"].values()) == [*precisions, None]
    lines = text_summary.summarize_evaluation(
        actual | {"trained_on": 0, "images_of_other_classes": 0}
    )
    assert lines[0] == "Accuracy 85.7% of 105 images (95% interval 77.8% to 91.1%)"
    assert [line.partition(":")[0] for line in lines[-2:]] == [
        "d has zero recall",
        "c has low recall",
    ]
