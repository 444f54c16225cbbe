"""The losses and metrics with `multi_label=True`, against one explicit S_w per output."""

import keras
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from support import assert_close, compile_on_jax, make_gradient_function, to_numpy

import keras_mcvsvm as km

RNG = np.random.default_rng(0)
FEATURES, KERNEL = RNG.normal(size=(12, 3)), RNG.normal(size=(3, 5))
SCORES = (FEATURES @ KERNEL).astype("float32")
# The outputs are never positive, always positive, and positive for a growing fraction.
LABELS = (RNG.random((12, 5)) < [0, 1, 0.15, 0.4, 0.7]).astype("float32")
WEIGHTS = (RNG.uniform(0.5, 2, 12) * (np.arange(12) != 4)).astype("float32")


def compute_energy(kernel, labels, weights, **options):
    """Sums the binary energies. A label of -1 gives its sample weight 0 in that output."""
    return sum(
        reference.compute_energy(
            FEATURES, y, kernel[:, [k]], 0, weights=weights * (y >= 0), **options
        )
        for k, y in enumerate(labels.T)
    )


@pytest.mark.backend
@pytest.mark.parametrize(
    ("squared", "unbiased", "has_ignored"), [(True, True, True), (False, False, False)]
)
def test_energy_and_gradient_match_explicit_scatter_matrices(squared, unbiased, has_ignored):
    labels = np.where(has_ignored & (np.arange(60).reshape(12, 5) % 7 == 0), -1, LABELS)
    options = {"penalty": 0.7, "unbiased": unbiased, "positive_weight": 2.0}
    loss = km.losses.MCVSVM(squared=squared, ignore_class=-1, multi_label=True, **options)

    def compute_actual(kernel):
        return loss(labels, ops.matmul(FEATURES.astype("float32"), kernel), WEIGHTS)

    def compute_expected(kernel):
        return compute_energy(kernel, labels, WEIGHTS, power=1 + squared, **options)

    kernel = ops.convert_to_tensor(KERNEL, "float32")
    assert_close(compile_on_jax(compute_actual)(kernel), compute_expected(KERNEL))
    gradient = compile_on_jax(make_gradient_function(compute_actual))(kernel)
    assert_close(gradient, reference.compute_numeric_gradient(compute_expected, KERNEL), 1e-4)


@pytest.mark.parametrize("name", ["MCVSVM", "MulticlassHinge", "MulticlassSquaredHinge"])
@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 4))
def test_default_loss_is_mean_of_binary_losses(name, seed, size, units):
    rng, loss_class = np.random.default_rng(seed), getattr(km.losses, name)
    scores = rng.normal(size=(size, units)).astype("float32")
    labels = rng.choice([-1, 0, 0.3, 0.8, 1], (size, units))
    expected = np.mean([loss_class()(labels[:, k], scores[:, [k]]) for k in range(units)])
    assert_close(loss_class(multi_label=True)(labels, scores), expected)


def test_default_gradient_at_zero_matches_binary_crossentropy():
    losses = km.losses.MCVSVM(multi_label=True), keras.losses.BinaryCrossentropy(from_logits=True)
    actual, expected = (
        make_gradient_function(lambda scores, loss=loss: loss(LABELS, scores))(ops.zeros((12, 5)))
        for loss in losses
    )
    assert_close(actual, to_numpy(expected))


def test_crossentropy_matches_keras():
    expected = keras.losses.BinaryCrossentropy(True, 0.2)(LABELS, SCORES, WEIGHTS)
    actual = km.losses.Crossentropy(0.2, multi_label=True)(LABELS, SCORES, WEIGHTS)
    assert_close(actual, to_numpy(expected))


def test_positions_are_samples_and_ignored_rows_leave_divisor():
    loss = km.losses.MCVSVM(ignore_class=255, multi_label=True)
    labels = np.concatenate([LABELS[:9], np.full((3, 5), 255)])
    actual = loss(labels.reshape(2, 2, 3, 5), SCORES.reshape(2, 2, 3, 5))
    assert_close(actual, to_numpy(loss(LABELS[:9], SCORES[:9])))


def test_metrics_match_references():
    loss = km.losses.MCVSVM(multi_label=True)
    scatter = km.metrics.ScatterTerm(loss)(LABELS, SCORES)
    hinge = km.metrics.HingeTerm(loss)(LABELS, SCORES)
    assert_close(scatter, compute_energy(KERNEL, LABELS, np.ones(12), penalty=0, unbiased=True))
    assert_close(hinge, np.sum(np.maximum(0, 1 - (2 * LABELS - 1) * SCORES) ** 2) / 12)
    accuracy = km.metrics.Accuracy(ignore_class=-1, multi_label=True)
    assert_close(accuracy([[1, 0, -1], [1, 1, 0]], [[0.1, -2, -1], [-0.1, 3, 1]]), (1 + 1 / 3) / 2)


class SubclassedModel(keras.Model):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def call(self, inputs):
        return self.head(inputs)


@pytest.mark.backend
@pytest.mark.parametrize("is_subclassed", [False, True])
def test_compiled_step_reads_logits_of_sigmoid(is_subclassed, tmp_path):
    head = layers.Dense(5, "sigmoid")
    head.build((None, 3))
    head.kernel.assign(KERNEL)
    model = SubclassedModel(head) if is_subclassed else keras.Sequential([keras.Input((3,)), head])
    loss = km.losses.MCVSVM(scale=1, multi_label=True)
    model.compile("sgd", loss, jit_compile=keras.backend.backend() != "torch")
    if not is_subclassed:
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    expected = compute_energy(KERNEL, LABELS, np.ones(12), penalty=4, unbiased=True)
    assert_close(model.train_on_batch(FEATURES.astype("float32"), LABELS), expected, 1e-4)


def test_half_precision_scores_give_float32_result():
    loss, scores = km.losses.MCVSVM(multi_label=True), (100 * SCORES).astype("float16")
    expected = loss(LABELS, scores.astype("float32"))
    assert_close(loss(LABELS, ops.convert_to_tensor(scores)), to_numpy(expected))


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        (km.losses.MCVSVM(), LABELS, "pass multi_label=True"),
        (km.losses.MCVSVM(multi_label=True), np.zeros(12), r"multi-hot rows of shape \(12, 5\)"),
        (km.losses.MCVSVM(multi_label=True), 2 * LABELS, "rows of 0/1"),
    ],
)
def test_invalid_labels_raise(loss, labels, message):
    with pytest.raises(ValueError, match=message):
        loss(labels, SCORES)


def test_softmax_and_single_label_losses_are_rejected():
    with pytest.raises(ValueError, match="False for CenterLoss"):
        km.losses.CenterLoss(multi_label=True)
    with pytest.raises(ValueError, match="'ovr', as multi_label=True"):
        km.losses.MCVSVM(multi_class="crammer_singer", multi_label=True)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(5, "softmax")])
    model.compile("sgd", km.losses.MCVSVM(multi_label=True), run_eagerly=True)
    with pytest.raises(ValueError, match="ends in a sigmoid or in no activation"):
        model.test_on_batch(FEATURES, LABELS)
