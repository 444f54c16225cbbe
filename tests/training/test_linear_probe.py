"""Model selection and the exact solve of a head on fixed features."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from support import assert_close, make_blobs, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.training import linear_probe, model_selection
from keras_mcvsvm.training.logit_adjustment import compute_sample_weights

LOSS = km.losses.MCVSVM(0.25)


def fit_probe(x, y, widths=None, prior="balanced", l2=None, group_ids=None):
    group_ids = np.arange(len(y)) if group_ids is None else group_ids
    samples = Samples(x, y, compute_sample_weights(y, prior), y.max() + 1)
    return linear_probe.fit_cross_validated_head(
        samples, group_ids, widths or [x.shape[1]], LOSS, l2
    )


@pytest.mark.parametrize("size", [12, 40], ids=["dual", "primal"])
def test_closed_form_matches_leave_one_out_ridge_regression(size):
    x, y = make_blobs(size, 20, spread=0.5)
    weights = np.random.default_rng(0).uniform(0.5, 2, size)
    ridge = model_selection.LeaveOneOutRidge(Samples(x, y, weights, 3), [8, 12])
    fractions = weights / weights.sum()
    variances = fractions @ (x - fractions @ x) ** 2
    scaled = x * model_selection.compute_column_scales(variances, [8, 12], 0.3)
    targets = np.eye(3)[y] - fractions @ np.eye(3)[y]
    expected = []
    for index in ridge.indices:
        others = (np.delete(array, index, 0) for array in (scaled, targets, fractions))
        expected.append(Ridge(0.01).fit(*others).predict(scaled[[index]]))
    actual = ridge.compute_scores(model_selection.ProbeParameters(0.3, 0.01))
    assert_close(actual, np.concatenate(expected), 2e-3)


def test_informative_feature_block_is_selected():
    informative, y = make_blobs(150, 30, spread=0.4)
    noise = 100 * np.random.default_rng(1).normal(size=informative.shape).astype("float32")
    probe = fit_probe(np.c_[informative, noise], y, [30, 30])
    assert probe.selection["earlier_weight"] == 0 and not probe.kernel[30:].any()
    assert fit_probe(np.c_[noise, informative], y, [30, 30]).selection["earlier_weight"] == 3


def test_probe_is_optimal_and_scores_are_out_of_fold():
    x, y = make_blobs(90, 120, spread=0.2)
    probe = fit_probe(x, y, l2=1e-3)
    scaled = x / np.sqrt(x.var(axis=0).sum())

    def compute_scores(train_mask):
        return to_numpy(km.fit_linear(scaled[train_mask], y[train_mask], LOSS, 1e-3)(scaled))

    assert_close(x @ probe.kernel + probe.bias, compute_scores(y >= 0), 0.01)
    held_out = probe.out_of_fold.folds == 2
    assert_close(probe.out_of_fold.scores[held_out], compute_scores(~held_out)[held_out], 0.05)


def test_duplicates_do_not_leak_random_labels():
    x, y = make_blobs(100, 200, 2, spread=0)
    probe = fit_probe(np.r_[x, x], np.r_[y, y], group_ids=np.tile(np.arange(100), 2))
    assert np.mean(probe.out_of_fold.scores.argmax(axis=1) == np.r_[y, y]) < 0.65


def test_balanced_prior_raises_recall_of_rare_classes():
    x, y = make_blobs(3000, 200, 6, spread=0.3)
    train = np.concatenate([np.flatnonzero(y == k)[: 6 if k < 3 else 50] for k in range(6)])
    x_test, y_test, rare_recalls, accuracies = x[1000:], y[1000:], {}, {}
    for prior in ("training", "balanced"):
        probe = fit_probe(x[train], y[train], prior=prior)
        offsets = linear_probe.fit_out_of_fold_adjustment(prior, probe.out_of_fold)
        is_correct = (x_test @ probe.kernel + probe.bias + offsets).argmax(axis=1) == y_test
        rare_recalls[prior], accuracies[prior] = is_correct[y_test < 3].mean(), is_correct.mean()
    assert rare_recalls["balanced"] > max(0.65, rare_recalls["training"] + 0.2)
    assert accuracies["balanced"] > accuracies["training"]
