"""`MCVSVMHyperModel` with KerasTuner's own tuners."""

import gc
import warnings

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, make_blobs, make_striped_images

import keras_mcvsvm as km
from keras_mcvsvm.training import memory

X, Y = make_blobs(64)
FIT_ARGUMENTS = {"x": X, "y": Y, "validation_data": (X, Y), "batch_size": 16, "verbose": 0}


@pytest.fixture
def eager_mode(no_garbage_collection):
    """A trial has at most 12 steps, which run faster eagerly than one trace takes."""
    tf.config.run_functions_eagerly(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Even though the `tf.config")  # It concerns tf.data.
        yield
    tf.config.run_functions_eagerly(False)


def build_classifier():
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, "softmax")])


@pytest.mark.parametrize("tuner_name", ["RandomSearch", "BayesianOptimization", "GridSearch"])
@pytest.mark.usefixtures("eager_mode")
def test_hypermodel_works_with_each_tuner(tuner_name, tmp_path):
    hypermodel = km.tuning.MCVSVMHyperModel(build_classifier, learning_rate=0.05)
    tuner = getattr(keras_tuner, tuner_name)(
        hypermodel, "val_accuracy", 2, seed=1, directory=tmp_path
    )
    tuner.search(**FIT_ARGUMENTS, epochs=2)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["COMPLETED"] * 2
    best = tuner.get_best_models()[0]
    assert best.loss.penalty == tuner.get_best_hyperparameters()[0]["penalty"]
    assert np.mean(best.predict(X, verbose=0).argmax(1) == Y) > 0.9


@pytest.mark.usefixtures("eager_mode")
def test_hyperband_promotion_keeps_weights_and_schedule(tmp_path):
    records = []

    class RecordingHyperModel(km.tuning.MCVSVMHyperModel):
        def fit(self, hp, model, *args, **kwargs):
            is_untrained = not model.layers[-1].kernel.numpy().any()
            history = super().fit(hp, model, *args, **kwargs)
            steps = int(model.optimizer.iterations.numpy())
            rate = round(float(model.optimizer.learning_rate), 4)
            records.append((is_untrained, kwargs["initial_epoch"], steps, rate))
            return history

    hp = keras_tuner.HyperParameters()
    hp.Fixed("schedule", "cosine")
    hp.Fixed("warmup", 0.0)
    hp.Fixed("learning_rate", 0.1)
    keras_tuner.Hyperband(
        RecordingHyperModel(build_classifier),
        "val_accuracy",
        2,
        2,
        seed=1,
        hyperparameters=hp,
        directory=tmp_path,
    ).search(**FIT_ARGUMENTS)
    assert set(records) == {(True, 0, 4, 0.05), (False, 1, 8, 0.01), (True, 0, 8, 0.01)}


@pytest.mark.usefixtures("eager_mode")
def test_svm_searches_l2_and_diverged_trial_fails(tmp_path):
    hp = keras_tuner.HyperParameters()
    hp.Choice("learning_rate", [1e12, 0.01])
    hp.Fixed("l2", 0.5)
    hp.Fixed("schedule", "constant")
    hypermodel = km.tuning.MCVSVMHyperModel(build_classifier, loss="svm", optimizer="sgd")
    tuner = keras_tuner.GridSearch(
        hypermodel, "val_accuracy", hyperparameters=hp, directory=tmp_path
    )
    tuner.search(**FIT_ARGUMENTS, epochs=2)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["FAILED", "COMPLETED"]
    assert tuner.get_best_models()[0].layers[-1].kernel_regularizer.l2 == 0.5


@pytest.mark.parametrize("head_type", [km.layers.SVMHead, keras.layers.Dense])
def test_unconverted_head_scales_l2_gradient_by_its_damping(head_type):
    hp = keras_tuner.HyperParameters()
    hp.Fixed("l2", 0.5)
    hypermodel = km.tuning.MCVSVMHyperModel(
        lambda: keras.Sequential([keras.Input((512,)), head_type(10)]), convert=False, loss="svm"
    )
    model = hypermodel.build(hp)
    head = model.layers[-1]
    head.kernel.assign(np.ones((512, 10)))
    with tf.GradientTape() as tape:
        (penalty,) = model.losses
    assert_close(penalty, 0.5 * 512 * 10)
    expected = np.full((512, 10), getattr(head, "damping", 1.0))
    assert_close(tape.gradient(penalty, head.kernel), expected)
    assert head.get_config()["kernel_regularizer"]["config"] == {"l2": 0.5}


def test_named_backbone_trains_on_tf_dataset(shallow_quicknet):
    hypermodel = km.tuning.MCVSVMHyperModel("quicknet", (8, 8, 3), 3, width=0.125)
    hp = keras_tuner.HyperParameters()
    model = hypermodel.build(hp)
    data = tf.data.Dataset.from_tensor_slices(make_striped_images()).batch(20)
    history = hypermodel.fit(hp, model, data, epochs=4, verbose=0, shuffle=False).history
    assert history["accuracy"][-1] > 0.9
    schedule = model.optimizer.get_config()["learning_rate"]["config"]
    assert schedule["steps"] == model.optimizer.iterations.numpy() == 12
    with pytest.raises(keras_tuner.errors.FatalValueError, match="steps_per_epoch"):
        hypermodel.fit(hp, model, data.repeat())


def test_trial_does_not_leak_graphs():
    def build_model():
        layers = [keras.layers.Dense(4, "silu"), keras.layers.Dense(3)]
        return keras.Sequential([keras.Input((8,)), *layers])

    hypermodel, graph_counts = km.tuning.MCVSVMHyperModel(build_model), []
    for _ in range(2):
        hp = keras_tuner.HyperParameters()
        hypermodel.fit(hp, hypermodel.build(hp), **FIT_ARGUMENTS)
        memory.release_models()
        gc.collect()
        graph_counts.append(sum(issubclass(type(item), tf.Graph) for item in gc.get_objects()))
    assert graph_counts[1] <= graph_counts[0]


@pytest.mark.parametrize("source", ["policy", "argument"])
@pytest.mark.usefixtures("eager_mode")
def test_trials_use_requested_precision_and_promotion_keeps_loss_scale(source, tmp_path):
    records = []

    class RecordingHyperModel(km.tuning.MCVSVMHyperModel):
        def fit(self, hp, model, *args, **kwargs):
            scale = model.optimizer.dynamic_scale
            records.append((model.layers[0].compute_dtype, kwargs["initial_epoch"], float(scale)))
            scale.assign(64.0)
            return super().fit(hp, model, *args, **kwargs)

    def build_model():
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), keras.layers.Dense(3)])

    if source == "policy":
        keras.config.set_dtype_policy("mixed_float16")
    hypermodel = RecordingHyperModel(
        build_model, precision="mixed_float16" if source == "argument" else None
    )
    tuner = keras_tuner.Hyperband(hypermodel, "val_accuracy", 2, 2, seed=1, directory=tmp_path)
    tuner.search(**FIT_ARGUMENTS)
    assert set(records) == {("float16", 0, 2**15), ("float16", 1, 64)}


@pytest.mark.usefixtures("eager_mode")
def test_reduce_lr_on_plateau_requires_constant_schedule():
    hypermodel, hp = km.tuning.MCVSVMHyperModel(build_classifier), keras_tuner.HyperParameters()
    plateau = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=100)
    model = hypermodel.build(hp)
    with pytest.raises(keras_tuner.errors.FatalValueError, match="ReduceLROnPlateau.*constant"):
        hypermodel.fit(hp, model, **FIT_ARGUMENTS, callbacks=[plateau])
    assert model.optimizer.iterations.numpy() == 0

    hp = keras_tuner.HyperParameters()
    hp.Fixed("schedule", "constant")
    model = hypermodel.build(hp)
    hypermodel.fit(hp, model, **FIT_ARGUMENTS, epochs=3, callbacks=[plateau])
    assert_close(model.optimizer.learning_rate, 1e-3 / 4)


def test_out_of_memory_fails_the_trial():
    hypermodel, hp = km.tuning.MCVSVMHyperModel(build_classifier), keras_tuner.HyperParameters()
    allocator = keras.callbacks.LambdaCallback(on_train_begin=lambda _: np.empty(2**60, "uint8"))
    with pytest.raises(keras_tuner.errors.FailedTrialError, match="out of memory"):
        hypermodel.fit(hp, hypermodel.build(hp), **FIT_ARGUMENTS, callbacks=[allocator])
