"""Encodings, shapes and dtypes of labels, scores and sample weights."""

import keras
import numpy as np
import pytest
import reference
from keras import ops
from support import (
    BACKEND,
    assert_close,
    make_gradient_function,
    make_random_batch,
    needs_tensorflow,
    to_numpy,
)

import keras_mcvsvm as km

LOSSES = [
    km.losses.MCVSVM(),
    km.losses.MCVSVM(multi_class="weston_watkins"),
    km.losses.MulticlassHinge(multi_class="crammer_singer"),
]


def build_identity_model(units, loss, **options):
    """Returns a compiled model whose scores equal its inputs."""
    dense = keras.layers.Dense(units, kernel_initializer="identity")
    model = keras.Sequential([keras.Input((units,)), dense])
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("size", [pytest.param(5, marks=pytest.mark.backend), 24])
def test_loss_is_invariant_to_label_encoding(loss, size):
    labels, scores = make_random_batch(size, 5)
    one_hot = np.eye(5)[labels]
    expected = to_numpy(loss(labels, scores))
    for encoded in (
        labels[:, None],
        labels.astype("uint8"),
        labels * 1.0,
        one_hot,
        2 * one_hot - 1,
    ):
        assert_close(loss(encoded, scores), expected)


@pytest.mark.backend
def test_loss_and_accuracy_accept_binary_label_encodings():
    scores = np.array([[0.3], [0.2], [-0.4]], "float32")
    expected = reference.compute_energy(scores, np.array([1, 1, 0]), np.eye(1), 0, 4, unbiased=True)
    for labels in ([1, 1, 0], [1, 1, -1], [[1], [1], [-1]], [True, True, False]):
        assert_close(km.losses.MCVSVM()(np.array(labels), scores), expected / 16)
        assert_close(km.metrics.Accuracy()(np.array(labels), scores), 1)


@pytest.mark.backend
def test_soft_labels_weight_one_vs_rest_hinge_and_otherwise_use_argmax():
    labels, scores = make_random_batch()
    mixed_in_labels = (labels + 1) % 5
    soft_labels = 0.7 * np.eye(5)[labels] + 0.3 * np.eye(5)[mixed_in_labels]
    expected = 0.7 * reference.compute_hinges(scores, labels) + 0.3 * reference.compute_hinges(
        scores, mixed_in_labels
    )
    for encoded in (soft_labels, 2 * soft_labels - 1):
        assert_close(
            km.losses.multiclass_squared_hinge(encoded, scores, positive_weight=1), expected
        )
        assert_close(LOSSES[1](encoded, scores), to_numpy(LOSSES[1](labels, scores)))


def test_label_rows_are_parsed_independently():
    soft_labels = np.array([[1, 0, 0], [-1, 1, -1], [0.1, 0.1, 0.8]], "float32")
    scores = make_random_batch(3, 3)[1]
    expected = [
        to_numpy(km.losses.multiclass_hinge(soft_labels[[i]], scores[[i]]))[0] for i in range(3)
    ]
    assert_close(km.losses.multiclass_hinge(soft_labels, scores), expected)


INVALID_LABELS = [
    (10, [3, 10], "label: 10"),
    (10, [3, -1], "label: -1"),
    (10, [3, 2.5], "label: 2.5"),
    (10, [3, np.nan], "label: nan"),
    (1, [1, 2], "label: 2"),
    (3, [[1, 0, 0], [1, 1, 0]], "multi-hot"),
    (3, [[1, 0, 0], [1, 1, -1]], "multi-hot"),
    (3, [[1, 0, 0], [0, 0, 0]], "all-zero"),
]


@pytest.mark.parametrize(
    ("units", "labels", "message"),
    [pytest.param(*INVALID_LABELS[0], marks=pytest.mark.backend), *INVALID_LABELS[1:]],
)
def test_error_reports_invalid_label(units, labels, message):
    for function in (km.losses.MCVSVM(), km.metrics.Accuracy()):
        with pytest.raises(ValueError, match=message):
            function(np.array(labels), np.zeros((2, units), "float32"))


@pytest.mark.skipif(BACKEND == "torch", reason="torch runs eagerly, and raises")
@pytest.mark.parametrize(
    ("units", "labels", "_"),
    [pytest.param(*INVALID_LABELS[2], marks=pytest.mark.backend), *INVALID_LABELS[3:6]],
)
def test_invalid_label_gives_nan_loss_and_finite_weights_when_compiled(units, labels, _):
    model = build_identity_model(units, km.losses.MCVSVM(), jit_compile=True)
    assert np.isnan(model.train_on_batch(np.ones((2, units)), np.array(labels)))
    assert all(np.isfinite(w).all() for w in model.get_weights())


@needs_tensorflow
def test_graph_reports_invalid_label_before_update():
    import tensorflow as tf

    model = build_identity_model(10, km.losses.MCVSVM(), jit_compile=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"from 0 to 9.*\[10\]"):
        model.fit(np.ones((2, 10)), np.array([3, 10]), verbose=0)
    assert_close(model.get_weights()[0], np.eye(10))


@pytest.mark.parametrize(
    ("labels", "scores"), [((4, 3), (4, 5)), ((3,), (4, 5)), ((4,), (4, 2, 5)), ((4,), (4,))]
)
def test_incompatible_shapes_raise(labels, scores):
    with pytest.raises(ValueError, match="shape"):
        km.losses.MCVSVM()(np.zeros(labels), np.zeros(scores, "float32"))


def test_zero_weight_sample_does_not_affect_class_mean():
    labels, scores = make_random_batch()
    loss = km.losses.MCVSVM(reduction="sum")
    scores[:3] = 1000
    weights = np.arange(24) >= 3
    assert_close(loss(labels, scores, weights), to_numpy(loss(labels[3:], scores[3:])))


@pytest.mark.parametrize("source", ["arrays", pytest.param("tf.data", marks=needs_tensorflow)])
def test_class_weights_apply_to_hinge_and_scatter(source):
    labels, scores = make_random_batch()
    class_weights = np.array([0, 1, 2, 0.5, 3])
    data = {"x": scores, "y": labels, "batch_size": 24}
    if source == "tf.data":
        import tensorflow as tf

        data = {"x": tf.data.Dataset.from_tensor_slices((scores, labels)).batch(24)}
    model = build_identity_model(5, km.losses.MCVSVM(1, unbiased=False, positive_weight=1))
    history = model.fit(
        **data, class_weight=dict(enumerate(class_weights)), verbose=0, shuffle=False
    )
    expected = reference.compute_energy(scores, labels, np.eye(5), 0, weights=class_weights[labels])
    assert_close(history.history["loss"][0], expected)


@pytest.mark.backend
def test_masked_positions_are_ignored():
    labels, scores = make_random_batch()
    valid_mask = np.arange(24) % 4 != 3
    scores[~valid_mask] = 0
    model = keras.Sequential([keras.Input((4, 5)), keras.layers.Masking()])
    model.compile("sgd", km.losses.MCVSVM(), metrics=[km.metrics.Accuracy()])
    padded_labels = np.where(valid_mask, labels, 99).reshape(6, 4)
    loss, accuracy = model.evaluate(scores.reshape(6, 4, 5), padded_labels, verbose=0)
    assert_close(loss, to_numpy(km.losses.MCVSVM()(labels[valid_mask], scores[valid_mask])))
    assert_close(accuracy, np.mean(scores.argmax(1)[valid_mask] == labels[valid_mask]))


@pytest.mark.parametrize("shape", [(6, 4), (2, 3, 4)])
@pytest.mark.parametrize("ignored", [255, -1])
def test_every_position_is_a_sample_unless_ignored(shape, ignored):
    labels, scores = make_random_batch()
    valid_mask = np.arange(24) % 5 != 0
    expected = to_numpy(km.losses.MCVSVM()(labels[valid_mask], scores[valid_mask]))
    masked_labels = np.where(valid_mask, labels, ignored).reshape(shape)
    loss = km.losses.MCVSVM(ignore_class=ignored)
    for encoded in (
        masked_labels,
        masked_labels[..., None],
        masked_labels[..., None] == np.arange(5),
    ):
        assert_close(loss(encoded, scores.reshape(*shape, 5)), expected)
    assert_close(loss(np.full(shape, ignored), scores.reshape(*shape, 5)), 0)


def test_sample_weight_broadcasts_over_positions():
    labels, scores = make_random_batch(16)
    weights = np.array([1, 2, 0, 3], "float32")
    actual = km.losses.MCVSVM()(labels.reshape(4, 4), scores.reshape(4, 4, 5), weights)
    assert_close(actual, to_numpy(km.losses.MCVSVM()(labels, scores, weights.repeat(4))))


@pytest.mark.backend
def test_half_precision_matches_float32():
    scores = np.array([[-300, 300], [1, 2]], "float32")
    expected = to_numpy(km.losses.MCVSVM()([0, 0], scores))
    half_scores = ops.cast(ops.convert_to_tensor(scores), "float16")
    assert_close(km.losses.MCVSVM(dtype="mixed_float16")([0, 0], half_scores), expected)

    scores = np.where(np.arange(1000) == 257, 32, -1)[None].astype("float32")
    half_scores = ops.cast(ops.convert_to_tensor(scores), "bfloat16")
    assert_close(km.losses.MCVSVM(dtype="bfloat16")([257], half_scores), 0)


@pytest.mark.parametrize("labels", [[2], [0, 1, 2], [0, 0, 4]])
def test_singleton_and_absent_classes_give_finite_loss(labels):
    scores = ops.convert_to_tensor(make_random_batch(len(labels))[1])
    for loss in LOSSES:
        gradient = to_numpy(make_gradient_function(lambda s, loss=loss: loss(labels, s))(scores))
        assert np.isfinite(to_numpy(loss(labels, scores))) and np.isfinite(gradient).all()
