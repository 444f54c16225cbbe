"""The losses, layers and metrics in `compile`, `fit`, `save` and `load_model`."""

import keras
import numpy as np
import pytest
from support import (
    BACKEND,
    assert_close,
    make_blobs,
    make_random_batch,
    needs_tensorflow,
    run_python,
    to_numpy,
)

import keras_mcvsvm as km


def build_compiled_model(loss=None, **options):
    keras.utils.set_random_seed(0)
    loss = loss or km.losses.MCVSVM(penalty=0.5)
    head = km.layers.SVMHead(3, kernel_regularizer=keras.regularizers.L2(1e-3))
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(6, "tanh"), head])
    metrics = [km.metrics.Accuracy(), km.metrics.HingeTerm(loss), km.metrics.ScatterTerm(loss)]
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), loss, metrics=metrics, **options)
    return model


def fit_model(model):
    features, labels = make_blobs(100)  # A partial last batch makes the batch size dynamic.
    return model.fit(features, labels, batch_size=32, epochs=2, shuffle=False, verbose=0).history


def compute_accuracy(model, features, labels):
    return np.mean(to_numpy(model(features)).argmax(axis=1) == labels)


@pytest.mark.skipif(BACKEND == "torch", reason="torch runs eagerly")
@pytest.mark.parametrize(
    "multi_class", [pytest.param("ovr", marks=pytest.mark.backend), "crammer_singer"]
)
def test_eager_graph_and_xla_agree(multi_class):
    loss = km.losses.MCVSVM(multi_class=multi_class)
    eager = fit_model(build_compiled_model(loss, run_eagerly=True))
    for jit in (False, True):
        model = build_compiled_model(loss, jit_compile=jit)
        for name, values in fit_model(model).items():
            assert_close(values, eager[name], 1e-4)
        assert model.jit_compile == jit


@pytest.mark.parametrize(
    "policy", [pytest.param("mixed_float16", marks=pytest.mark.backend), "mixed_bfloat16"]
)
def test_mixed_precision_trains_and_keeps_float32_scores(policy):
    expected = fit_model(build_compiled_model())["loss"]
    keras.config.set_dtype_policy(policy)
    model = build_compiled_model(auto_scale_loss=False)
    assert_close(fit_model(model)["loss"], expected, 0.03)
    assert model.predict(np.ones((1, 8)), verbose=0).dtype == "float32"


@pytest.mark.backend
def test_term_metrics_sum_to_loss():
    model = build_compiled_model()
    fit_model(model)
    logs = model.evaluate(*make_blobs(100), verbose=0, return_dict=True)
    l2 = 1e-3 * np.square(model.layers[-1].kernel.numpy()).sum()
    assert logs["scatter"] > 0
    assert_close(logs["loss"], (logs["scatter"] + 0.5 * logs["hinge"]) / (2 * 0.5 * 3) + l2)


@pytest.mark.slow
def test_saved_model_resumes_training_in_new_process(tmp_path):
    model = build_compiled_model()
    fit_model(model)
    model.save(tmp_path / "model.keras")
    features, labels = make_blobs(100)
    np.savez(tmp_path / "data.npz", x=features, y=labels)
    script = """
import keras_mcvsvm, keras, numpy as np
model = keras.saving.load_model("model.keras")
model.fit(**np.load("data.npz"), batch_size=32, epochs=2, shuffle=False, verbose=0)
np.savez("weights.npz", *model.get_weights())
"""
    run_python("-c", script, cwd=tmp_path)
    fit_model(model)
    resumed = np.load(tmp_path / "weights.npz").values()
    for expected_value, actual_value in zip(model.get_weights(), resumed, strict=True):
        assert_close(actual_value, expected_value)


def test_config_stores_resolved_positive_hinge():
    config = km.losses.MCVSVM().get_config()
    assert config["positive_weight"] == config["positive_margin"] == "sqrt"
    labels, scores = make_random_batch(classes=17)
    options = {"positive_weight": 4, "scale": "crossentropy"}
    expected = float(km.losses.MCVSVM(positive_margin=4, **options)(labels, scores))
    assert_close(km.losses.MCVSVM.from_config(config)(labels, scores), expected)

    del config["positive_margin"]  # A config without this key has equal margins.
    expected = float(km.losses.MCVSVM(positive_margin=1, **options)(labels, scores))
    assert_close(km.losses.MCVSVM.from_config(config)(labels, scores), expected)


@pytest.mark.parametrize(
    "loss",
    [
        km.losses.MulticlassHinge(2.0, "crammer_singer", ignore_class=1),
        km.losses.MulticlassSquaredHinge(0.5, positive_weight=3, reduction="sum"),
        km.losses.MCVSVM(0.3, squared=False, unbiased=False, multi_class="weston_watkins"),
        pytest.param(km.losses.mcvsvm, marks=pytest.mark.backend),
    ],
)
def test_loss_serialization_round_trip(no_tracing, loss, tmp_path):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3)])
    model.compile("sgd", loss)
    fit_model(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.test_on_batch(*make_blobs()), model.test_on_batch(*make_blobs()))


def test_auto_positive_weight_separates_100_classes():
    features, labels = make_blobs(4000, 32, 100, spread=0.8)
    accuracies = []
    for weight in ("auto", 1):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(64, "relu"), km.layers.SVMHead(100)]
        model = keras.Sequential([keras.Input((32,)), *layers])
        loss = km.losses.MCVSVM(positive_weight=weight)
        model.compile(keras.optimizers.Adam(0.01), loss)
        model.fit(features[:3000], labels[:3000], batch_size=250, epochs=12, verbose=0)
        accuracies.append(compute_accuracy(model, features[3000:], labels[3000:]))
    assert accuracies[0] > max(0.6, accuracies[1] + 0.03)


@pytest.mark.parametrize("learning_rate", [0.01, 0.1])
def test_sgd_converges_at_crossentropy_learning_rates(learning_rate):
    features, labels = make_blobs(3000, 16, 25, spread=1)
    features = features / 2 + 0.5  # A common offset correlates the hidden features.
    crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    accuracies = []
    for head_class, loss in [
        (keras.layers.Dense, crossentropy),
        (keras.layers.Dense, km.losses.MCVSVM()),
        (km.layers.SVMHead, km.losses.MCVSVM()),
    ]:
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((16,)), keras.layers.Dense(512, "relu"), head_class(25)]
        )
        model.compile(keras.optimizers.SGD(learning_rate, momentum=0.9), loss)
        model.fit(features[:2000], labels[:2000], batch_size=50, epochs=5, verbose=0)
        accuracies.append(compute_accuracy(model, features[2000:], labels[2000:]))
    assert min(accuracies[1:]) > accuracies[0] - 0.04 > 0.7


def test_early_stopping_maximizes_accuracy(no_tracing):
    stopping = keras.callbacks.EarlyStopping("accuracy")
    build_compiled_model().fit(*make_blobs(32), callbacks=[stopping], verbose=0)
    assert stopping.monitor_op(1.0, 0.5)


@needs_tensorflow
def test_graph_supports_dynamic_batch_and_sequence_sizes():
    import tensorflow as tf

    labels, scores = make_random_batch()
    loss = km.losses.MCVSVM()
    signature = [tf.TensorSpec((None, None), "int64"), tf.TensorSpec((None, None, 5))]
    for jit in (False, True):
        function = tf.function(lambda y, s: loss(y, s), signature, jit_compile=jit)
        actual = function(labels.reshape(4, 6), scores.reshape(4, 6, 5))
        assert_close(actual, float(loss(labels, scores)))
