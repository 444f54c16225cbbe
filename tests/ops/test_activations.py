"""Recovering the logits of a model with an output softmax or sigmoid."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.metrics import f1_score, precision_score, recall_score, roc_auc_score
from support import BACKEND, assert_close, make_blobs, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.ops.activations import get_output_activations

X, Y = make_blobs(24)
skip_on_jax = pytest.mark.skipif(BACKEND == "jax", reason="JAX's softmax does not keep its logits")


def train_two_steps(output_layers, units=3):
    """Returns the logs and weights after two steps from a fixed initial kernel."""
    model = keras.Sequential([keras.Input((8,)), *output_layers])
    model.weights[0].assign(np.random.default_rng(0).normal(0, 0.1, (8, units)))
    metrics = [km.metrics.Accuracy()]
    if BACKEND != "jax" or units == 1:  # On JAX, a metric never gets a softmax's logits.
        metrics.append(km.metrics.ScatterTerm())
    model.compile(keras.optimizers.SGD(0.01), km.losses.MCVSVM(), metrics=metrics)
    history = model.fit(X, Y % max(units, 2), epochs=2, shuffle=False, verbose=0).history
    return [*map(np.array, history.values()), *model.get_weights()]


@functools.cache
def train_without_activation(units, policy):
    keras.config.set_dtype_policy(policy)
    return train_two_steps([layers.Dense(units)], units)


def assert_all_close(actual, expected, tolerance=1e-4):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert_close(actual_value, expected_value, tolerance)


@skip_on_jax
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize(
    "softmax_type", [pytest.param("fused", marks=pytest.mark.backend), "layer", "activation"]
)
def test_final_softmax_does_not_affect_training(policy, softmax_type):
    keras.config.set_dtype_policy(policy)
    variants = {
        "fused": [layers.Dense(3, "softmax")],
        "layer": [layers.Dense(3), layers.Softmax()],
        "activation": [layers.Dense(3), layers.Activation("softmax", dtype="float32")],
    }
    assert_all_close(train_two_steps(variants[softmax_type]), train_without_activation(3, policy))


@pytest.mark.parametrize(
    ("units", "reshaped"),
    [
        pytest.param(1, False, marks=pytest.mark.backend),
        (1, True),
        (3, False),
        pytest.param(3, True, marks=pytest.mark.backend),
    ],
)
def test_final_sigmoid_does_not_affect_training(units, reshaped):
    reshapes = [layers.Reshape((1, units)), layers.Flatten()] if reshaped else []
    actual = train_two_steps([layers.Dense(units, "sigmoid"), *reshapes], units)
    assert_all_close(actual, train_without_activation(units, "float32"))


@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (1, "sigmoid")])
@pytest.mark.backend
def test_head_activation_does_not_affect_training(units, activation):
    head = km.layers.SVMHead(units, activation=activation)
    assert_all_close(
        train_two_steps([head], units), train_two_steps([km.layers.SVMHead(units)], units)
    )
    scores = to_numpy(head.normalize_features(X)) @ head.kernel.numpy() + head.bias.numpy()
    assert_close(head(X), to_numpy(keras.activations.get(activation)(keras.ops.array(scores))))
    assert km.layers.SVMHead.from_config(head.get_config()).activation == activation


UNRECOVERABLE_SOFTMAX = {
    "reshape": lambda: [layers.Dense(3, "softmax"), layers.Reshape((1, 3)), layers.Flatten()],
    "cast": lambda: [
        layers.Dense(3, "softmax", dtype="mixed_bfloat16"),
        layers.Activation("linear"),
    ],
    "logarithm": lambda: [layers.Dense(3, "log_softmax")],
    **({"jax": lambda: [layers.Dense(3, "softmax")]} if BACKEND == "jax" else {}),
}


@pytest.mark.parametrize("kind", UNRECOVERABLE_SOFTMAX)
@pytest.mark.backend
def test_unrecoverable_logits_raise(kind):
    with pytest.raises((ValueError, RuntimeError), match="Cannot recover logits"):
        train_two_steps(UNRECOVERABLE_SOFTMAX[kind]())


@pytest.mark.parametrize("mutation", ["pop", "add", "assign_sigmoid", "assign_linear"])
def test_loss_uses_current_activation_after_model_mutation(mutation):
    dense = layers.Dense(3, "sigmoid" if mutation == "assign_linear" else None)
    model = keras.Sequential([keras.Input((8,)), dense])
    if mutation == "pop":
        model.add(layers.Activation("sigmoid"))
    # A reshape drops the logits that Keras attaches, so the loss must inspect the layers.
    reshapes = [layers.Reshape((1, 3)), layers.Flatten()]
    for layer in reshapes:
        model.add(layer)
    expected = to_numpy(km.losses.MCVSVM()(Y, X / 4 @ dense.kernel.numpy()))

    def evaluate_loss():
        model.compile("sgd", km.losses.MCVSVM())
        return np.array(model.evaluate(X / 4, Y, verbose=0))

    assert_close(evaluate_loss(), expected, 1e-4)
    if mutation == "pop":
        for _ in range(3):
            model.pop()
        model.add(layers.Reshape((3,)))
    elif mutation == "add":
        for layer in (layers.Activation("sigmoid"), layers.Reshape((1, 3)), layers.Flatten()):
            model.add(layer)
    else:
        dense.activation = keras.activations.get(mutation.removeprefix("assign_"))
    assert_close(evaluate_loss(), expected, 1e-4)


def test_multi_output_model_reports_reassigned_activation():
    inputs, dense = keras.Input((8,)), layers.Dense(1, "sigmoid")
    model = keras.Model(inputs, [layers.Dense(3)(inputs), dense(inputs)])
    assert get_output_activations(model) == ["linear", "sigmoid"]
    dense.activation = keras.activations.linear
    assert get_output_activations(model) == ["linear", "linear"]


@pytest.mark.backend
def test_accuracy_accepts_softmax_output():
    model = keras.Sequential([keras.Input((8,)), *UNRECOVERABLE_SOFTMAX["reshape"]()])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=[km.metrics.Accuracy()])
    expected = np.mean(model.predict(X, verbose=0).argmax(axis=1) == Y)
    assert_close(model.evaluate(X, Y, verbose=0)[1], expected)


@pytest.mark.backend
def test_probabilities_outside_model_raise():
    probabilities = to_numpy(keras.ops.softmax(X[:, :3]))
    with pytest.raises(ValueError, match="Cannot recover logits"):
        km.losses.MCVSVM()(Y, probabilities)


@pytest.mark.backend
def test_each_output_uses_its_own_activation():
    def evaluate_loss(activation):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((8,))
        binary = layers.Flatten()(layers.Reshape((1, 1))(layers.Dense(1, activation)(inputs)))
        model = keras.Model(inputs, [layers.Dense(3)(inputs), binary])
        model.compile("sgd", [km.losses.MCVSVM(), km.losses.MCVSVM()])
        return model.evaluate(X / 4, [Y, Y % 2], verbose=0)

    assert_close(np.array(evaluate_loss("sigmoid")), evaluate_loss(None), 1e-4)


class SubclassedModel(keras.Model):
    def __init__(self, activation):
        super().__init__()
        self.dense = layers.Dense(
            1, activation, kernel_initializer=keras.initializers.Constant(0.1)
        )

    def call(self, x):
        return keras.ops.reshape(self.dense(x), (-1, 1)) * 1.0


@pytest.mark.backend
def test_subclassed_model_sigmoid_is_inverted():
    losses = []
    for activation in ("sigmoid", None):
        model = SubclassedModel(activation)
        model.compile("sgd", km.losses.MCVSVM())
        losses.append(model.evaluate(X, Y % 2, verbose=0))
    assert_close(np.array(losses[0]), losses[1], 1e-4)


@pytest.mark.parametrize("convert", [False, True])
def test_builtin_metrics_support_binary_model(convert):
    x, y = make_blobs(384, classes=2, spread=0.6)
    model = keras.Sequential([keras.Input((8,)), layers.Dense(1, "sigmoid")])
    model = km.with_svm_head(model) if convert else model
    metrics = ["accuracy", keras.metrics.Precision(), keras.metrics.Recall()]
    metrics += [keras.metrics.F1Score(threshold=0.5), keras.metrics.AUC(2000)]
    model.compile(keras.optimizers.Adam(0.05), km.losses.MCVSVM(), metrics=metrics)
    model.fit(x, y[:, None] * 1.0, epochs=5, verbose=0)
    logged_values = model.evaluate(x, y[:, None] * 1.0, verbose=0)[1:]

    head = model.layers[-1]
    scores = (to_numpy(head.normalize_features(x)) if convert else x) @ head.kernel.numpy()
    scores = scores[:, 0] + head.bias.numpy()
    expected = [np.mean((scores > 0) == y)]
    expected += [score(y, scores > 0) for score in (precision_score, recall_score, f1_score)]
    actual = np.array([to_numpy(value).item() for value in map(keras.ops.array, logged_values)])
    assert_close(actual, [*expected, roc_auc_score(y, scores)], 2e-3)
    assert 0.7 < expected[0] < 1


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("units", [1, 4])
def test_calibration_recovers_logits(units, activation):
    if (units, activation) == (1, "softmax"):
        with pytest.raises(ValueError, match="activation"):
            km.layers.SVMHead(units, activation=activation)
        return
    scores = np.random.default_rng(0).normal(size=(200, units)).astype("float32")
    labels = scores.argmax(axis=1) if units > 1 else scores[:, 0] > 0.3
    outputs = to_numpy(keras.activations.get(activation)(keras.ops.array(scores)))
    expected = km.Calibration.fit(scores, labels).probabilities(scores[:1])
    assert_close(km.Calibration.fit(outputs, labels).probabilities(outputs[:1]), expected, 1e-3)
