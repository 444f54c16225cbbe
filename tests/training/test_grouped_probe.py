"""Groups govern the probe's folds, its model selection and the unknown threshold."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from support import assert_close

import keras_mcvsvm as km
from keras_mcvsvm.inference import ood
from keras_mcvsvm.linear.model_selection import assign_group_folds
from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.training import linear_probe, model_selection
from keras_mcvsvm.training.logit_adjustment import compute_sample_weights


def make_views(object_count, view_count, width=40, seed=0):
    """Returns features, labels and object ids. Objects differ more than their views."""
    rng, ids = np.random.default_rng(seed), np.arange(object_count).repeat(view_count)
    objects = (
        rng.normal(size=(object_count, width)) + 2 * np.eye(width)[np.arange(object_count) % 3]
    )
    x = 1 + objects[ids] + 0.2 * rng.normal(size=(len(ids), width))
    return x.astype("float32"), ids % 3, ids


@pytest.mark.parametrize("width", [40, 10], ids=["dual", "primal"])
def test_closed_form_matches_leave_one_group_out_ridge_regression(width):
    x, y, ids = (array[2:] for array in make_views(9, 3, width))
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    ridge = model_selection.LeaveOneOutRidge(Samples(x, y, weights, 3), [width], ids)
    fractions = weights / weights.sum()
    scaled = x / np.sqrt(np.sum(fractions @ (x - fractions @ x) ** 2))
    targets, expected = np.eye(3)[y] - fractions @ np.eye(3)[y], []
    for index in ridge.indices:
        others = (array[ids != ids[index]] for array in (scaled, targets, fractions))
        expected.append(Ridge(0.01).fit(*others).predict(scaled[[index]]))
    actual = ridge.compute_scores(model_selection.ProbeParameters(0.0, 0.01))
    assert_close(actual, np.concatenate(expected), 5e-3)


def test_only_group_of_a_class_is_in_no_fold():
    ids, labels = np.arange(24) // 2, np.arange(24) % 2
    labels[0] = 2
    folds = assign_group_folds(labels, ids)
    assert (folds[::2] == folds[1::2]).all() and folds[0] == -1
    assert sorted(np.bincount(folds[2::2])) == [2, 2, 2, 2, 3]


def test_out_of_fold_accuracy_and_unknown_threshold_hold_on_new_objects():
    loss = km.losses.MCVSVM()
    (x, y, ids), (new_x, new_y, _) = make_views(90, 4), make_views(600, 1, seed=1)

    def measure_errors(group_ids):
        samples = Samples(x, y, np.ones(len(y)), 3)
        probe = linear_probe.fit_cross_validated_head(samples, group_ids, [40], loss, None, True)
        scores = new_x @ probe.kernel + probe.bias
        layer = ood.fit_cross_validated_ood(x, probe.out_of_fold, x[:0])
        reported = np.mean(probe.out_of_fold.scores.argmax(1) == y)
        flagged = np.mean(np.asarray(layer([new_x, scores])) > layer.threshold)
        return reported - np.mean(scores.argmax(1) == new_y), flagged

    overstatement, flagged = measure_errors(ids)
    assert abs(overstatement) < 0.1 and flagged < 0.1
    assert measure_errors(np.arange(len(y)))[0] > 0.15


def fit_unknown_score(x, y, supplied_count=0):
    """Returns a function that gives the fraction of features flagged as unknown."""
    samples = Samples(x, y, compute_sample_weights(y, "balanced"), y.max() + 1)
    probe = linear_probe.fit_cross_validated_head(
        samples, np.arange(len(y)), [x.shape[1]], km.losses.MCVSVM(), None
    )
    offsets = linear_probe.fit_out_of_fold_adjustment("balanced", probe.out_of_fold)
    out_of_fold = probe.out_of_fold._replace(scores=probe.out_of_fold.scores + offsets)
    layer = ood.fit_cross_validated_ood(x, out_of_fold, x[:0], supplied_count)

    def compute_flagged_fraction(features):
        scores = features @ probe.kernel + probe.bias + offsets
        return np.mean(np.asarray(layer([features, scores])) > layer.threshold)

    return compute_flagged_fraction


def draw_features(labels, seed, deviation=1.0):
    noise = np.random.default_rng(seed).normal(0, deviation, (len(labels), 200))
    return (1 + 12 * np.eye(200)[labels] + noise).astype("float32")


def test_supplied_validation_split_sets_the_threshold_only_if_it_differs():
    y = np.arange(450) % 3
    x = np.r_[draw_features(y[:420], 0), draw_features(y[420:], 1, deviation=1.3)]
    new = draw_features(y, 2, deviation=1.3)
    assert fit_unknown_score(x, y)(new) > 0.25
    assert fit_unknown_score(x, y, 30)(new) < 0.1
    assert fit_unknown_score(x[:420], y[:420], 30)(new) == fit_unknown_score(x[:420], y[:420])(new)


def test_distances_to_a_small_class_are_corrected():
    """Without the correction, over 40% of the small class is flagged."""
    y = np.repeat([0, 1, 2, 3], [40, 40, 40, 3])
    compute_flagged_fraction = fit_unknown_score(draw_features(y, 0), y)
    assert compute_flagged_fraction(draw_features(np.full(400, 3), 1)) < 0.25
    assert compute_flagged_fraction(draw_features(np.full(400, 9), 1)) > 0.95
