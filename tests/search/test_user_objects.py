"""A search keeps the user's optimiser, loss and metrics, and calls a builder as it asks."""

import functools

import keras
import keras_tuner
import numpy as np
import pytest
from keras_tuner import HyperParameters
from sklearn.metrics import average_precision_score, f1_score
from support import assert_close, make_blobs

import keras_mcvsvm as km
from keras_mcvsvm.tuning import MCVSVMHyperModel

X, Y = make_blobs(32)
ONE_HOT = np.eye(3, dtype="float32")[Y]
FIT_ARGUMENTS = {"x": X, "y": ONE_HOT, "validation_data": (X, ONE_HOT), "batch_size": 16}
FIT_ARGUMENTS["verbose"] = 0
pytestmark = pytest.mark.usefixtures("no_tracing", "no_garbage_collection")


def build_classifier(units=3, activation="softmax", **compile_arguments):
    layers = [keras.layers.Dense(4), keras.layers.Dense(units, activation)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    if compile_arguments:
        model.compile(**compile_arguments)
    return model


def build_trial(builder, fixed=(), **options):
    """Returns a trial's model and hyperparameters, with the values in `fixed`."""
    hp = HyperParameters()
    for name, value in dict(fixed).items():
        hp.Fixed(name, value)
    return MCVSVMHyperModel(builder, **options).build(hp), hp


def get_arguments(instance):
    return {k: v for k, v in instance.get_config().items() if k not in ("name", "learning_rate")}


def get_schedule_config(model):
    return model.optimizer.get_config()["learning_rate"]["config"]


def compute_max_output(y_true, y_pred):
    return keras.ops.max(y_pred, axis=-1)


class ScaledMean(keras.metrics.Mean):
    """It is unregistered, and its config omits `factor`."""

    def __init__(self, factor=1):
        super().__init__(name="scaled_mean")
        self.factor = factor

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(self.factor * y_pred)


def test_trial_keeps_compile_arguments_and_varies_only_searched_values():
    def build_model():
        return build_classifier(
            optimizer=keras.optimizers.SGD(0.05, momentum=0.8, clipnorm=1),
            loss=km.losses.MCVSVM(penalty=1, margin=2, ignore_class=-1),
            metrics=[keras.metrics.TopKCategoricalAccuracy(2, "top2"), ScaledMean(6)],
            weighted_metrics=[compute_max_output],
            steps_per_execution=2,
        )

    assert (
        build_trial(build_model)[1].values.items() >= {"penalty": 1, "learning_rate": 0.05}.items()
    )
    model, _ = build_trial(build_model, {"penalty": 16.0, "learning_rate": 0.1})
    original = build_model()
    assert get_arguments(model.loss) == get_arguments(original.loss) | {"penalty": 16}
    assert get_arguments(model.optimizer) == get_arguments(original.optimizer)
    assert get_schedule_config(model)["peak"] == 0.1 and model.steps_per_execution == 2
    logs = model.evaluate(X, ONE_HOT, verbose=0, return_dict=True)
    assert {"top2", "accuracy", "hinge", "scatter"} < logs.keys()
    assert_close([logs["scaled_mean"], logs["compute_max_output"]], [2, 1 / 3])  # A softmax.


@pytest.mark.parametrize("selector", ["var_names", "var_list"])
def test_trial_keeps_weight_decay_exclusions(selector):
    def build_model():
        model, optimizer = build_classifier(), keras.optimizers.SGD(0.5, weight_decay=1.0)
        biases = {"var_names": ["bias"], "var_list": [layer.bias for layer in model.layers]}
        optimizer.exclude_from_weight_decay(**{selector: biases[selector]})
        model.compile(optimizer)
        return model

    model, _ = build_trial(build_model, {"schedule": "constant"})
    for weight in model.trainable_weights:
        weight.assign(np.ones(weight.shape))
    model.optimizer.apply([keras.ops.zeros(weight.shape) for weight in model.trainable_weights])
    assert [weight.numpy().mean() for weight in model.trainable_weights] == [0.5, 1, 0.5, 1]


def test_object_arguments_are_copied_and_override_compile():
    objects = {
        "optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.Lion(0.002), 64.0),
        "loss": km.losses.MulticlassHinge(margin=3),
        "metrics": [keras.metrics.MeanMetricWrapper(compute_max_output, "max_output")],
    }
    hypermodel = MCVSVMHyperModel(
        lambda: build_classifier(optimizer="adam", loss="mse", metrics=["auc"]), **objects
    )
    for _ in range(2):
        hp = HyperParameters()
        model = hypermodel.build(hp)
        history = hypermodel.fit(hp, model, **FIT_ARGUMENTS).history
        assert "max_output" in history and "auc" not in history
        assert isinstance(model.optimizer.inner_optimizer, keras.optimizers.Lion)
        assert (model.optimizer.initial_scale, model.optimizer.iterations.numpy()) == (64, 2)
        assert model.loss.margin == 3 and (hp["l2"], hp["learning_rate"]) == (1e-4, 0.002)
    assert not objects["optimizer"].built and objects["metrics"][0].count.numpy() == 0


def test_builder_may_apply_operations_outside_layers():
    def build_model():
        inputs = keras.Input((8,))
        return keras.Model(inputs, keras.layers.Dense(3)(2 * inputs[:, ::-1] - 1))

    model, _ = build_trial(build_model)
    assert_close(keras.Model(model.input, model.layers[-1].input)(X), 2 * X[:, ::-1] - 1)


def test_named_settings_override_compile():
    builder = functools.partial(
        build_classifier, optimizer="rmsprop", loss=km.losses.MCVSVM(margin=2, multi_label=True)
    )
    model, hp = build_trial(builder, optimizer="sgd", loss="mcvsvm", penalty=16)
    assert type(model.optimizer) is keras.optimizers.SGD and hp["learning_rate"] == 0.01
    assert (model.loss.margin, model.loss.penalty, model.loss.multi_label) == (2, 16, True)
    model, _ = build_trial(builder, loss="svm")
    assert type(model.loss) is km.losses.MulticlassSquaredHinge and model.loss.multi_label


@pytest.mark.parametrize(
    ("loss", "units", "expected"),
    [
        (keras.losses.SparseCategoricalCrossentropy(ignore_class=9), 3, {"ignore_class": 9}),
        ("categorical_crossentropy", 3, {}),
        ([km.losses.mcvsvm], 3, {}),
        ("binary_crossentropy", 1, {}),
        ("binary_crossentropy", 3, {"multi_label": True}),
    ],
)
def test_crossentropy_is_replaced_by_mcvsvm(loss, units, expected):
    model, _ = build_trial(lambda: build_classifier(units, "sigmoid", loss=loss))
    assert get_arguments(model.loss) == get_arguments(km.losses.MCVSVM(**expected))


def test_multi_label_trial_reports_keras_metrics_on_sigmoid_outputs():
    loss, labels = km.losses.MCVSVM(multi_label=True), (X[:, :3] > 0).astype("float32")
    hypermodel = MCVSVMHyperModel(
        lambda: build_classifier(3, "sigmoid", loss=loss, metrics=["accuracy", "binary_accuracy"]),
        learning_rate=0.05,
    )
    model = hypermodel.build(hp := HyperParameters())
    hypermodel.fit(hp, model, X, labels, epochs=3, verbose=0)
    logs = model.evaluate(X, labels, verbose=0, return_dict=True)
    expected = np.mean((model(X).numpy() > 0.5) == labels)
    assert_close([logs["accuracy"], logs["binary_accuracy"]], [expected] * 2)
    assert_close(logs["mean_average_precision"], average_precision_score(labels, model(X)), 0.01)


def test_optimizer_schedule_is_kept_unless_learning_rate_is_given():
    def build_model():
        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
        return build_classifier(optimizer=keras.optimizers.SGD(schedule))

    model, hp = build_trial(build_model)
    assert get_schedule_config(model)["decay_rate"] == 0.5 and list(hp.values) == ["penalty"]
    assert get_schedule_config(build_trial(build_model, learning_rate=0.2)[0])["peak"] == 0.2
    with pytest.raises(ValueError, match="`learning_rate` too"):
        build_trial(build_model, warmup=0.1)


@pytest.mark.parametrize("rate_name", ["lr", "learning_rate"])
def test_values_that_builder_searches_are_not_searched_again(rate_name):
    def build_model(hp):
        optimizer = keras.optimizers.Adam(hp.Float(rate_name, 1e-5, 0.1, sampling="log"))
        loss = km.losses.MCVSVM(hp.Choice("hinge_weight", [0.5, 3.0]))
        return build_classifier(optimizer=optimizer, loss=loss)

    _, hp = build_trial(build_model)
    hp.values |= {rate_name: 0.0123456789, "hinge_weight": 3.0}
    model = MCVSVMHyperModel(build_model).build(hp)
    assert hp.values.keys() == {rate_name, "hinge_weight", "schedule", "warmup"}
    assert_close([get_schedule_config(model)["peak"], model.loss.penalty], [0.0123456789, 3])


def test_searched_rate_is_relative_to_each_searched_optimizer():
    def build_model(hp):
        return build_classifier(optimizer=hp.Choice("optimizer", ["adam", "sgd"]))

    _, hp = build_trial(build_model)
    hp.values |= {"optimizer": "sgd", "learning_rate": 2e-3}  # Twice the default of Adam.
    assert_close(get_schedule_config(MCVSVMHyperModel(build_model).build(hp))["peak"], 0.02)
    model, _ = build_trial(build_model, {"optimizer": "sgd", "learning_rate": 2e-3})
    assert get_schedule_config(model)["peak"] == 2e-3


def test_f1_score_objective_is_maximized_also_in_stored_search(tmp_path):
    def make_tuner(average):
        hp = HyperParameters()
        hp.Choice("learning_rate", [1e-30, 0.05])
        hypermodel = MCVSVMHyperModel(
            lambda: build_classifier(metrics=[keras.metrics.F1Score(average)], optimizer="adam")
        )
        options = {"hyperparameters": hp, "tune_new_entries": False, "directory": tmp_path}
        return keras_tuner.GridSearch(hypermodel, "val_f1_score", project_name=average, **options)

    make_tuner("macro").search(**FIT_ARGUMENTS, epochs=2)
    tuner = make_tuner("macro")
    best, worst = tuner.oracle.get_best_trials(2)
    predictions = tuner.get_best_models()[0](X).numpy().argmax(axis=1)
    assert_close(best.score, f1_score(Y, predictions, average="macro"))
    assert best.score > worst.score + 0.1
    with pytest.raises(keras_tuner.errors.FatalValueError, match='average="macro"'):
        make_tuner(None).search(**FIT_ARGUMENTS)


def test_hyperband_promotes_user_optimizer_with_accumulation_in_float16(tmp_path):
    records = set()

    class RecordingHyperModel(MCVSVMHyperModel):
        def fit(self, hp, model, *args, **kwargs):
            optimizer = model.optimizer.inner_optimizer
            has_momentum = any(momentum.numpy().any() for momentum in optimizer.momentums)
            model.optimizer.dynamic_scale.assign(8.0)  # No step overflows.
            history = super().fit(hp, model, *args, **kwargs)
            rate = round(float(optimizer.learning_rate), 4)
            records.add((kwargs["initial_epoch"], has_momentum, int(optimizer.iterations), rate))
            return history

    hp = HyperParameters()
    for name, value in {"schedule": "cosine", "warmup": 0.0, "learning_rate": 0.1}.items():
        hp.Fixed(name, value)
    optimizer = keras.optimizers.SGD(momentum=0.9, gradient_accumulation_steps=2)
    hypermodel = RecordingHyperModel(
        lambda: build_classifier(optimizer=optimizer), precision="mixed_float16"
    )
    options = {"seed": 1, "hyperparameters": hp, "directory": tmp_path}
    keras_tuner.Hyperband(hypermodel, "val_accuracy", 2, 2, **options).search(**FIT_ARGUMENTS)
    assert records == {(0, False, 1, 0.05), (1, True, 2, 0.01), (0, False, 2, 0.01)}


def build_sized_model(hp=None, units=5):
    return build_classifier(hp.Fixed("units", 7) if isinstance(hp, HyperParameters) else units)


class SizedModelFactory:
    def __call__(self, units=5, *, space: HyperParameters | None = None):
        return build_sized_model(space, units)


@pytest.mark.parametrize(
    ("builder", "expected_units"),
    [
        (lambda units=5: build_classifier(units), 5),
        (lambda **options: build_sized_model(**options), 5),
        (functools.partial(build_classifier, units=6), 6),
        (functools.partial(build_classifier, 6), 6),
        (functools.partial(lambda units, hp: build_sized_model(hp, units), units=6), 7),
        (build_sized_model, 7),
        (lambda space, /: build_sized_model(space), 7),
        (lambda *args, **kwargs: build_sized_model(*args, **kwargs), 7),
        (SizedModelFactory(), 7),
    ],
)
def test_builder_gets_hp_only_if_it_asks(builder, expected_units):
    assert build_trial(builder)[0].output_shape == (None, expected_units)


@pytest.mark.parametrize(
    ("builder", "options", "message"),
    [
        (lambda hp, units: None, {}, "functools.partial"),
        (lambda: None, {}, "return a Keras model"),
        (lambda: build_classifier(loss="mse"), {}, 'Pass loss="mcvsvm"'),
        (build_classifier, {"loss": keras.losses.CategoricalCrossentropy()}, "Expected `loss`"),
        (build_classifier, {"optimizer": keras.optimizers.SGD}, "Expected `optimizer`"),
        (build_classifier, {"metrics": "auc"}, "Expected `metrics`"),
        (build_classifier, {"metrics": [ScaledMean(6)]}, r"omits the arguments \['factor'\]"),
        (build_classifier, {"loss": km.losses.MCVSVM(), "multi_label": True}, "`multi_label`"),
    ],
)
def test_argument_that_cannot_be_honored_is_rejected(builder, options, message):
    with pytest.raises(ValueError, match=message):
        build_trial(builder, **options)
