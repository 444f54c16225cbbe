"""Values and gradients against independent references."""

import itertools

import keras
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from sklearn.metrics import hinge_loss
from support import (
    BACKEND,
    assert_close,
    compile_on_jax,
    make_gradient_function,
    make_random_batch,
    to_numpy,
)

import keras_mcvsvm as km
from keras_mcvsvm.ops.backend import make_value_and_gradient

STRATEGIES = ["ovr", "weston_watkins", "crammer_singer"]
# (multi_class, units, squared, unbiased, weighted): together they cover every branch of the energy.
BACKEND_CASES = [
    ("ovr", 4, True, True, True),
    ("ovr", 1, False, True, False),
    ("weston_watkins", 4, False, False, False),
    ("crammer_singer", 4, True, False, True),
]
ENERGY_OPTIONS = [
    *itertools.product(STRATEGIES, [4], [True, False], [True, False]),
    *itertools.product(STRATEGIES, [1], [True], [False]),
    ("ovr", 1, False, True),
    ("ovr", 30, True, True),
]


def bind_other_arguments(function, arguments, index):
    """Returns `function` as a function of only its argument at `index`."""
    return lambda value: function(*arguments[:index], value, *arguments[index + 1 :])


@pytest.mark.parametrize(
    ("multi_class", "units", "squared", "unbiased", "weighted"),
    [
        pytest.param(*case, marks=[pytest.mark.backend] if case in BACKEND_CASES else [])
        for options in ENERGY_OPTIONS
        for case in [(*options, False), (*options, True)]
    ],
)
def test_energy_and_gradients_match_matrix_form(multi_class, units, squared, unbiased, weighted):
    rng = np.random.default_rng(1)
    point = [rng.normal(size=s).astype("float32") for s in [(12, 3), (3, units), (units,)]]
    labels = rng.integers(max(2, min(units, 6)), size=12)
    weights = np.r_[0, rng.uniform(0.2, 2, 11)].astype("float32") if weighted else None
    options = {"margin": 0.7, "multi_class": multi_class, "penalty": 0.6, "unbiased": unbiased}
    options |= {"positive_weight": 2.5, "positive_margin": 1.3} if multi_class == "ovr" else {}
    loss = km.losses.MCVSVM(squared=squared, **options)

    def compute_loss(x, kernel, bias):
        return loss(labels, ops.matmul(x, kernel) + bias, weights)

    def compute_reference(x, kernel, bias):
        power = 2 if squared else 1
        return reference.compute_energy(
            x, labels, kernel, bias, weights=weights, power=power, **options
        )

    def compute_gradients(*point):
        partials = [bind_other_arguments(compute_loss, point, index) for index in range(3)]
        return [make_gradient_function(f)(x) for f, x in zip(partials, point, strict=True)]

    tensors = [ops.convert_to_tensor(p) for p in point]
    assert_close(compile_on_jax(compute_loss)(*tensors), compute_reference(*point))
    for index, gradient in enumerate(compile_on_jax(compute_gradients)(*tensors)):
        partial = bind_other_arguments(compute_reference, point, index)
        assert_close(gradient, reference.compute_numeric_gradient(partial, point[index]))


@pytest.mark.backend
def test_per_sample_gradient_includes_class_mean():
    labels, scores = make_random_batch(8, 3)

    def compute_first_sample_loss(s):
        deviation = s[0] - s[labels == labels[0]].mean(axis=0)
        return 0.5 * deviation @ deviation + reference.compute_hinges(s, labels)[0]

    gradient = make_gradient_function(
        lambda s: km.losses.mcvsvm(labels, s, penalty=1, unbiased=False, positive_weight=1)[0]
    )(ops.convert_to_tensor(scores))
    assert_close(gradient, reference.compute_numeric_gradient(compute_first_sample_loss, scores))


@given(st.integers(1, 9), st.integers(2, 12), st.integers(0, 10**6), st.booleans())
def test_random_batch_matches_reference(size, classes, seed, unbiased):
    labels, scores = make_random_batch(size, classes, seed)
    weight = np.sqrt(classes - 1)
    expected = reference.compute_energy(
        scores,
        labels,
        np.eye(classes),
        0,
        penalty=4,
        unbiased=unbiased,
        positive_weight=weight,
        positive_margin=weight,
    )
    assert_close(
        compile_on_jax(km.losses.MCVSVM(unbiased=unbiased))(labels, scores),
        expected / (8 * classes),
    )


@given(st.integers(0, 10**6))
def test_loss_is_invariant_to_sample_and_class_permutations(seed):
    labels, scores = make_random_batch(seed=seed)
    rng = np.random.default_rng(seed)
    rows, columns = rng.permutation(24), rng.permutation(5)
    shuffled = km.losses.MCVSVM()(np.argsort(columns)[labels[rows]], scores[rows][:, columns])
    assert_close(shuffled, to_numpy(km.losses.MCVSVM()(labels, scores)))


def test_crammer_singer_and_binary_hinges_match_scikit_learn():
    labels, scores = make_random_batch()
    actual = km.losses.MulticlassHinge(multi_class="crammer_singer")(labels, scores)
    assert_close(actual, hinge_loss(labels, scores))
    actual = km.losses.MulticlassHinge()(labels % 2, scores[:, :1])
    assert_close(actual, hinge_loss(labels % 2, scores[:, 0]))


def test_one_vs_rest_matches_sum_of_scikit_learn_binary_hinges():
    labels, scores = make_random_batch()
    expected = sum(hinge_loss(labels == k, scores[:, k]) for k in range(5))
    assert_close(km.losses.MulticlassHinge(positive_weight=1)(labels, scores), expected)


@pytest.mark.parametrize(
    ("function", "power"),
    [(km.losses.multiclass_hinge, 1), (km.losses.multiclass_squared_hinge, 2)],
)
def test_weston_watkins_matches_torch(function, power):
    if BACKEND != "torch":
        pytest.skip("runs with the torch backend")
    import torch

    labels, scores = make_random_batch()
    torch_loss = torch.nn.MultiMarginLoss(p=power, margin=1.5, reduction="none")
    # torch divides by the number of classes.
    expected = 5 * torch_loss(torch.tensor(scores), torch.tensor(labels)).numpy()
    assert_close(function(labels, scores, margin=1.5, multi_class="weston_watkins"), expected)


@pytest.mark.parametrize("classes", [2, 7, 100])
def test_default_bias_gradient_is_zero_at_zero_logits(classes):
    loss, zeros = km.losses.MCVSVM(margin=0.5), ops.zeros((classes, classes))
    gradient = to_numpy(make_gradient_function(lambda s: loss(np.arange(classes), s))(zeros))
    assert np.abs(gradient.sum(axis=0)).max() < 1e-6 < np.abs(gradient).min()


@pytest.mark.parametrize("units", [1, 2, 7, 200])
@pytest.mark.parametrize("options", [{}, {"penalty": 0.3, "margin": 2.0}])
def test_default_gradient_matches_crossentropy_at_zero_logits(units, options):
    labels, zeros = np.arange(12) % max(units, 2), ops.zeros((12, units))
    keras_loss = (
        keras.losses.BinaryCrossentropy
        if units == 1
        else keras.losses.SparseCategoricalCrossentropy
    )
    # The terms of Keras' binary cross-entropy are not differentiable at exactly 0.
    expected = to_numpy(
        make_gradient_function(lambda s: keras_loss(from_logits=True)(labels * 1.0, s))(
            zeros + 1e-7
        )
    )
    assert_close(
        make_gradient_function(lambda s: km.losses.MCVSVM(**options)(labels, s))(zeros), expected
    )
    if units > 1:
        squared = km.losses.MulticlassSquaredHinge()
        assert_close(make_gradient_function(lambda s: squared(labels, s))(zeros), expected)


def test_scale_multiplies_loss_and_defaults_to_1_in_old_configs():
    labels, scores = make_random_batch()
    unscaled = float(km.losses.MCVSVM(scale=1)(labels, scores))
    assert_close(km.losses.MCVSVM(scale=0.25)(labels, scores), unscaled / 4)
    config = km.losses.MCVSVM().get_config()
    assert config.pop("scale") == "crossentropy"
    assert_close(km.losses.MCVSVM.from_config(config)(labels, scores), unscaled)


@pytest.mark.backend
def test_sparse_class_table_matches_reference():
    labels, scores = make_random_batch(40, 200)
    labels = labels % 7 * 29
    expected = reference.compute_energy(scores, labels, np.eye(200), 0, 0.01, unbiased=True)
    assert_close(km.losses.MCVSVM(0.01, positive_weight=1)(labels, scores), expected)


def test_large_true_class_score_preserves_precision():
    scores = np.array([[3000.0, -0.999, -5.0]], "float32")
    assert_close(
        km.losses.MulticlassSquaredHinge(scale=1)([0], scores),
        reference.compute_hinges(scores, [0])[0],
    )


def test_unbiased_scatter_is_independent_of_batch_size():
    labels, scores = make_random_batch(2048, 100)
    for size in (64, 2048):
        metric = km.metrics.ScatterTerm()
        for start in range(0, 2048, size):
            metric.update_state(labels[start : start + size], scores[start : start + size])
        assert_close(metric.result(), 100 / 2, 0.03)  # unit variance in 100 scores


@pytest.mark.parametrize("shape", [(4, 100_000), (1, 1000, 1000, 3)])
def test_large_inputs_avoid_quadratic_memory(shape):
    labels, scores = np.zeros(shape[:-1], "int32"), np.zeros(shape, "float32")
    assert_close(km.losses.MCVSVM(1, positive_weight=1)(labels, scores), shape[-1], 1e-3)


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight", None])
def test_reduction_matches_reference(reduction):
    labels, scores = make_random_batch()
    weights = np.linspace(0, 3, 24, dtype="float32")
    losses = (
        reference.compute_hinges(scores, labels, positive_weight=2, positive_margin=2) * weights
    )
    divisor = {"sum": 1, "mean": 24, "mean_with_sample_weight": weights.sum()}.get(reduction)
    actual = km.losses.MulticlassSquaredHinge(reduction=reduction, scale=1)(labels, scores, weights)
    assert_close(actual, losses.sum() / divisor if divisor else losses)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": 0},
        {"penalty": float("nan")},
        {"penalty": "1"},
        {"margin": -1},
        {"multi_class": "ovo"},
        {"positive_weight": "balanced"},
        {"positive_weight": -2},
        {"positive_weight": 3, "multi_class": "crammer_singer"},
        {"positive_margin": 0},
        {"positive_margin": "sqrt", "multi_class": "weston_watkins"},
        {"ignore_class": 1.5},
        {"scale": 0},
        {"scale": "softmax"},
        {"squared": "no"},
        {"unbiased": None},
        {"reduction": "max"},
    ],
)
def test_invalid_arguments_raise_in_constructor(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        km.losses.MCVSVM(**options)


@pytest.mark.backend
def test_smoothed_crossentropy_matches_reference():
    labels, scores = make_random_batch(6, 4)
    targets = 0.9 * np.eye(4)[labels] + 0.1 / 4
    probabilities = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    loss = km.losses.Crossentropy(label_smoothing=0.1)
    differentiate = make_value_and_gradient(lambda logits: loss(labels, logits))
    value, gradient = differentiate(ops.convert_to_tensor(scores))
    assert_close(value, -(targets * np.log(probabilities)).sum() / 6)
    assert_close(gradient, (probabilities - targets) / 6)


@pytest.mark.parametrize("name", ["multiclass_hinge", "multiclass_squared_hinge", "mcvsvm"])
def test_legacy_function_name_resolves_to_unscaled_loss(name):
    labels, scores = make_random_batch(12, 4)
    function = getattr(km.losses, name)
    legacy_function = keras.saving.get_registered_object(f"keras_mcvsvm>{name}")
    assert_close(legacy_function(labels, scores), to_numpy(function(labels, scores, scale=1)))
    assert keras.saving.get_registered_name(function) == f"keras_mcvsvm>scaled_{name}"
