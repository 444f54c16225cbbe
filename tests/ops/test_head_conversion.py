"""`with_svm_head`."""

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_close, make_blobs, to_numpy

import keras_mcvsvm as km


def build_sequential(*output_layers):
    return keras.Sequential(
        [keras.Input((8,)), layers.Dense(6, "tanh", name="backbone"), *output_layers]
    )


def build_functional(*output_layers):
    x = inputs = keras.Input((8,))
    x = layers.Dense(6, "tanh", name="backbone")(x)
    for layer in output_layers:
        x = layer(x)
    return keras.Model(inputs, x)


def build_nested_functional():
    inputs = keras.Input((6,))
    return keras.Model(inputs, layers.Softmax()(layers.Dense(3)(inputs)))


OUTPUT_LAYERS = {
    "fused": lambda: [layers.Dense(3, "softmax")],
    "activation": lambda: [layers.Dense(3), layers.Activation("softmax")],
    "layer": lambda: [layers.Dense(3), layers.BatchNormalization(), layers.Softmax()],
    "logits": lambda: [layers.Dense(3)],
    "nested": lambda: [keras.Sequential([layers.Dense(3, "softmax")])],
    "nested softmax": lambda: [layers.Dense(3), keras.Sequential([layers.Softmax()])],
    "nested functional": lambda: [build_nested_functional()],
    "convolution": lambda: [
        layers.Reshape((1, 1, 6)),
        layers.Conv2D(3, 1),
        layers.Reshape((3,)),
        layers.Activation("softmax"),
    ],
}


@pytest.mark.parametrize("build", [build_sequential, build_functional])
@pytest.mark.parametrize("variant", OUTPUT_LAYERS)
def test_conversion_replaces_classifier_and_preserves_features(build, variant):
    model = build(*OUTPUT_LAYERS[variant]())
    converted = km.with_svm_head(model, num_classes=4)
    kernel = np.random.default_rng(0).normal(size=(6, 4))
    next(w for w in converted.weights if tuple(w.shape) == (6, 4)).assign(kernel)
    inputs = make_blobs(5)[0]
    features = to_numpy(model.get_layer("backbone")(inputs))
    assert_close(
        converted(inputs), (1 + 3**0.5) / 2 * features @ kernel, 1e-3
    )  # The factor is `gain`.


def test_conversion_supports_softmax_operation_and_sigmoid_unit():
    converted = km.with_svm_head(build_functional(layers.Dense(3), keras.ops.softmax))
    assert isinstance(converted.operations[-1], km.layers.SVMHead)
    assert km.with_svm_head(build_sequential(layers.Dense(1, "sigmoid"))).output_shape == (None, 1)


def test_conversion_and_training_do_not_mutate_original():
    model = build_sequential(layers.BatchNormalization(), layers.Dense(3, "softmax"))
    config, weights = model.get_config(), model.get_weights()
    converted = km.with_svm_head(model)
    converted.compile(keras.optimizers.Adam(0.05), km.losses.MCVSVM(), metrics=["accuracy"])
    assert converted.fit(*make_blobs(320), epochs=3, verbose=0).history["accuracy"][-1] > 0.9
    assert model.get_config() == config
    for before, after in zip(weights, model.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.backend
def test_shared_frozen_adapted_and_lambda_layers_are_preserved():
    inputs, data = keras.Input((8,)), make_blobs()[0]
    normalization, shared = layers.Normalization(), layers.Dense(8, trainable=False)
    normalization.adapt(data)
    x = layers.Lambda(lambda t: 2 * t)(shared(shared(normalization(inputs))))
    model = keras.Model(inputs, layers.Dense(3, "softmax", kernel_regularizer="l2")(x))
    converted = km.with_svm_head(model)
    head = converted.layers[-1]
    assert_close(
        keras.Model(converted.input, head.input)(data), to_numpy(keras.Model(inputs, x)(data))
    )
    assert len(converted.trainable_weights) == 2 and head.kernel_regularizer is not None


@pytest.mark.parametrize("build", [build_sequential, build_functional])
@pytest.mark.parametrize("nested", [keras.Sequential, None])
def test_frozen_base_can_be_unfrozen_and_refrozen(no_tracing, build, nested):
    inputs = keras.Input((6,))
    base_layers = [layers.Dense(5), layers.BatchNormalization(), km.layers.SVMHead(4)]
    base = (
        nested([inputs, *base_layers])
        if nested
        else keras.Model(inputs, base_layers[2](base_layers[1](base_layers[0](inputs))))
    )
    base_layers[2].kernel.assign(np.eye(5, 4))
    base.trainable = False
    model = build(base, layers.Dense(3, "softmax"))
    converted = km.with_svm_head(model)
    cloned_base = converted.layers[-2]
    assert not cloned_base.trainable and not cloned_base.layers[-1].normalization.trainable
    assert len(converted.trainable_weights) == len(model.trainable_weights) == 4

    base.trainable = converted.trainable = True
    assert len(converted.trainable_weights) == len(model.trainable_weights) == 10
    before = cloned_base.get_weights()
    converted.compile("adam", km.losses.MCVSVM())
    converted.fit(*make_blobs(64), epochs=2, verbose=0)
    assert not np.array_equal(before[0], cloned_base.get_weights()[0])
    cloned_base.trainable = False
    assert len(converted.trainable_weights) == 4


@pytest.mark.parametrize("build", [build_sequential, build_functional])
def test_frozen_model_trains_head_and_can_be_unfrozen(build, tmp_path):
    model = build(layers.Dense(3, "softmax"))
    model.trainable = False
    converted = km.with_svm_head(model)
    converted.save(tmp_path / "model.keras")
    assert [w.name for w in converted.trainable_weights] == ["kernel", "bias"]
    for restored in (
        keras.saving.load_model(tmp_path / "model.keras"),
        keras.models.clone_model(converted),
    ):
        assert type(restored) is type(model) and len(restored.weights) == len(converted.weights)
    assert len(km.with_svm_head(converted).trainable_weights) == 2
    converted.trainable = True
    assert len(converted.trainable_weights) == 4 and not model.trainable_weights


@pytest.mark.backend
def test_partially_frozen_base_keeps_trainable_flags():
    base = keras.Sequential([keras.Input((6,)), layers.Dense(5), layers.Dense(4)])
    base.trainable = False
    base.layers[1].trainable = True
    cloned_base = km.with_svm_head(build_sequential(base, layers.Dense(3))).layers[1]
    assert [layer.trainable for layer in (cloned_base, *cloned_base.layers)] == [False, False, True]


def test_activation_is_applied_after_output_pooling():
    output_layers = [
        layers.Reshape((2, 1, 3)),
        layers.Conv2D(1, 1),
        layers.GlobalAveragePooling2D(),
    ]
    model = build_sequential(*output_layers, layers.Activation("sigmoid"))
    converted, logit_model = (km.with_svm_head(model, activation=name) for name in ("auto", None))
    converted.set_weights([np.full(w.shape, 0.5) for w in converted.weights])
    logit_model.set_weights(converted.get_weights())
    assert_close(
        converted(make_blobs(5)[0]), to_numpy(keras.ops.sigmoid(logit_model(make_blobs(5)[0])))
    )


class SubclassedModel(keras.Model):
    pass


def build_two_output_model():
    inputs = keras.Input((8,))
    return keras.Model(inputs, [layers.Dense(3)(inputs), layers.Dense(2)(inputs)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (SubclassedModel, "not a Sequential or Functional"),
        (lambda: keras.Sequential([layers.Dense(3)]), "not built"),
        (build_two_output_model, "2 outputs"),
        (lambda: build_sequential(layers.Dense(3, "relu", name="last")), "'last'"),
        (lambda: keras.Sequential([keras.Input((3,)), layers.Softmax()]), "no Dense"),
    ],
)
def test_unsupported_model_raises_with_reason(build, message):
    with pytest.raises(ValueError, match=message):
        km.with_svm_head(build())
