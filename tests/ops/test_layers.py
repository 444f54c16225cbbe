"""`SVMHead`, `GlobalBatchNormalization`, `WithinClassScatter` and `ClassCenters`."""

import keras
import numpy as np
import pytest
import reference
from support import assert_close, make_blobs, make_gradient_function, to_numpy

import keras_mcvsvm as km


def build_head_model(width=8, classes=3):
    model = keras.Sequential([keras.Input((width,)), km.layers.SVMHead(classes)])
    model.compile(keras.optimizers.Adam(0.02), km.losses.MCVSVM(), metrics=["accuracy"])
    return model


@pytest.mark.parametrize("batch_size", [32, 1])
def test_head_is_accurate_after_60_steps_on_offset_features(batch_size):
    features, labels = make_blobs(60 * batch_size)
    model = build_head_model()
    model.fit(features + 500, labels, batch_size=batch_size, verbose=0)
    assert np.mean(model.predict(features + 500, verbose=0).argmax(1) == labels) > 0.95


@pytest.mark.parametrize(("classes", "gain"), [(1, 1), (2, 1), (10, 2), (101, 5.5)])
def test_head_gain_depends_on_class_count_and_is_serialized(classes, gain):
    head = km.layers.SVMHead(classes)
    head.build((None, 8))
    features = to_numpy(head.normalize_features(make_blobs()[0], training=True))
    assert_close(features.std(axis=0), np.full(8, gain), 1e-3)
    assert km.layers.SVMHead.from_config(head.get_config()).gain == gain


@pytest.mark.backend
def test_damping_scales_sgd_updates_but_not_adam(no_tracing):
    features, labels = make_blobs(30)

    def compute_kernel_update(optimizer, damping):
        head = km.layers.SVMHead(3, keras.regularizers.L2(0.5), damping=damping)
        model = keras.Sequential([keras.Input((8,)), head])
        head.kernel.assign(np.full((8, 3), 0.1))
        model.compile(optimizer(0.01), km.losses.MCVSVM())
        model.train_on_batch(features, labels)
        return head.kernel.numpy() - np.float32(0.1)

    assert_close(
        compute_kernel_update(keras.optimizers.SGD, 0.25),
        compute_kernel_update(keras.optimizers.SGD, 1) / 4,
        1e-3,
    )
    assert_close(
        compute_kernel_update(keras.optimizers.Adam, 0.25),
        compute_kernel_update(keras.optimizers.Adam, 1),
        0.05,
    )


@pytest.mark.backend
def test_moving_statistics_match_weighted_pooled_samples():
    features = make_blobs()[0] + 100
    layer = km.layers.GlobalBatchNormalization(momentum=0.5)
    layer(features[:200], training=True)
    assert_close(layer.moving_mean, features[:200].mean(0))
    assert_close(layer.moving_variance, features[:200].var(0), 1e-4)
    layer(features[200:] + 5, training=True)
    all_features, weights = (
        np.r_[features[:200], features[200:] + 5],
        np.repeat([0.5, 1], [200, 100]),
    )
    assert_close(layer.moving_mean, np.average(all_features, 0, weights))
    assert_close(
        layer.moving_variance, np.diag(np.cov(all_features.T, aweights=weights, ddof=0)), 1e-4
    )


@pytest.mark.backend
def test_normalization_matches_keras_values_and_gradients():
    x = keras.ops.convert_to_tensor(make_blobs(24)[0].reshape(2, 3, 4, 8))
    results = []
    for cls in (km.layers.GlobalBatchNormalization, keras.layers.BatchNormalization):
        layer = cls(epsilon=1e-3)
        layer.build(x.shape)
        state = [[v.value for v in layer.trainable_variables]]
        state.append([v.value for v in layer.non_trainable_variables])

        def compute_cubed_output(x, layer=layer, state=state):
            return layer.stateless_call(*state, x, training=True)[0] ** 3

        results.append(
            [
                to_numpy(compute_cubed_output(x)),
                to_numpy(make_gradient_function(compute_cubed_output)(x)),
            ]
        )
    assert_close(results[0][0], results[1][0], 1e-4)
    assert_close(results[0][1], results[1][1], 1e-4)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 2, 1),
        pytest.param((5, 3, 3, 3), marks=pytest.mark.backend),
        (4, 2, 5, 12),
        (1, 1, 1, 8),
    ],
)
@pytest.mark.parametrize("is_affine", [False, True])
def test_normalization_of_feature_maps_matches_flattened_input(shape, is_affine):
    maps = np.random.default_rng(0).normal(30, 2, (2, *shape)).astype("float32")
    results = []
    for batches in (maps, maps.reshape(2, -1, shape[-1])):
        layer = km.layers.GlobalBatchNormalization(center=is_affine, scale=is_affine)
        outputs = [to_numpy(layer(batch, training=True)).ravel() for batch in batches]
        results.append([*outputs, *layer.get_weights()])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.backend
def test_statistics_exclude_masked_positions():
    features = make_blobs(12)[0].reshape(3, 4, 8)
    valid_mask = np.arange(12).reshape(3, 4) % 3 > 0
    head = km.layers.SVMHead(2)
    head(features, training=True, mask=keras.ops.convert_to_tensor(valid_mask))
    assert_close(head.normalization.moving_mean, features[valid_mask].mean(0))
    assert_close(head.normalization.moving_variance, features[valid_mask].var(0))


def test_inference_and_frozen_head_do_not_update_weights():
    features, labels = make_blobs(64)
    model = build_head_model()
    model.fit(features, labels, verbose=0)
    before = model.get_weights()
    model.evaluate(features + 9, labels, verbose=0)
    model.predict(features + 9, verbose=0)
    model.trainable = False
    model(features + 9, training=True)
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("unbiased", [False, True])
def test_scatter_matrix_matches_reference(unbiased):
    features, labels = make_blobs(40)
    expected = reference.compute_scatter_matrix(features, labels, unbiased=unbiased)
    layer = km.layers.WithinClassScatter(5, unbiased=unbiased)
    inputs = [keras.Input((8,)), keras.Input((), dtype="int32")]
    model = keras.Model(inputs, layer(inputs))
    assert model.output_shape == (8, 8)
    assert_close(model.predict_on_batch([features, labels]), expected)
    assert_close(layer([features, np.eye(5)[labels]]), expected)


@pytest.mark.backend
def test_scatter_layer_gradient_and_metric_match_reference():
    features, labels = make_blobs(20)
    kernel = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    layer = km.layers.WithinClassScatter(3, unbiased=True)

    def compute_scatter_term(x):
        return 0.5 * keras.ops.sum(keras.ops.multiply(layer([x, labels]), kernel @ kernel.T))

    def compute_reference(x):
        return reference.compute_energy(x, labels, kernel, 0, penalty=0, unbiased=True)

    assert_close(km.metrics.ScatterTerm()(labels, features @ kernel), compute_reference(features))
    gradient = make_gradient_function(compute_scatter_term)(keras.ops.convert_to_tensor(features))
    assert_close(gradient, reference.compute_numeric_gradient(compute_reference, features))


@pytest.mark.backend
def test_centers_converge_to_class_means_and_are_serialized(tmp_path):
    features, labels = make_blobs()
    model = keras.Sequential([keras.Input((8,)), km.layers.ClassCenters(3)])
    model.compile(keras.optimizers.SGD(2.0 / model.layers[0].gain ** 2), km.losses.CenterLoss())
    model.fit(features, labels, batch_size=300, epochs=15, verbose=0)
    model.save(tmp_path / "model.keras")
    centers = keras.saving.load_model(tmp_path / "model.keras").layers[0].centers
    assert_close(centers, np.transpose([features[labels == k].mean(0) for k in range(3)]), 1e-4)


def test_centers_converge_at_default_adam_rate():
    features, labels = make_blobs(spread=1)
    model = keras.Sequential([keras.Input((8,)), km.layers.ClassCenters(3)])
    model.compile(keras.optimizers.Adam(1e-3), km.losses.CenterLoss())
    model.fit(np.tile(features, (400, 1)), np.tile(labels, 400), 300, shuffle=False, verbose=0)
    means = np.array([features[labels == k].mean(0) for k in range(3)])
    assert np.abs(means).max() > 1  # 400 unscaled steps of 0.001 would reach only 0.4.
    assert_close(model.layers[0].centers, means.T, 1e-2)


def test_centers_gain_defaults_to_1_in_old_configs():
    layer = km.layers.ClassCenters.from_config({"num_classes": 2})
    layer.build((None, 1))
    layer.set_weights([np.array([[1.0, 3.0]])])
    assert_close(layer(np.zeros((1, 1))), [[1, 9]])


@pytest.mark.parametrize("cls", [km.layers.SVMHead, km.layers.WithinClassScatter])
@pytest.mark.parametrize("count", [0, 2.5, "10"])
def test_invalid_num_classes_raises(cls, count):
    with pytest.raises(ValueError, match="num_classes"):
        cls(count)
