"""The search space and the pruning callback, with a user's own hypermodel."""

import keras
import keras_tuner
import pytest
from support import assert_close, make_blobs

import keras_mcvsvm as km

X, Y = make_blobs(32)
pytestmark = pytest.mark.usefixtures("no_tracing", "no_garbage_collection")


def build_model(hp):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3)])
    loss = km.losses.MCVSVM(km.tuning.declare_penalty(hp))
    optimizer = keras.optimizers.SGD(km.tuning.declare_schedule(hp, steps=4, learning_rate=0.01))
    model.compile(optimizer, loss, metrics=["accuracy"])
    model.optimizer.build(model.trainable_variables)
    return model


def test_declared_space_is_that_of_the_hypermodel():
    expected, hp = keras_tuner.HyperParameters(), keras_tuner.HyperParameters()
    km.tuning.MCVSVMHyperModel("linear", (2, 2, 1), 3, learning_rate=0.01).build(expected)
    build_model(hp)
    assert hp.get_config() == expected.get_config()
    hp.values |= {"penalty": 0.25, "learning_rate": 0.02, "schedule": "steps"}
    hp.values |= {"first_drop": 0.5, "second_drop": 0.75}
    model, rates = build_model(hp), []
    for step in range(4):
        model.optimizer.iterations.assign(step)
        rates.append(float(model.optimizer.learning_rate))
    assert model.loss.penalty == 0.25
    assert_close(rates, [0.02, 0.02, 0.002, 0.0002])


def test_hyperband_promotion_continues_declared_schedule(tmp_path):
    steps = set()

    class StepRecorder(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            steps.add((epoch, int(self.model.optimizer.iterations)))

    tuner = keras_tuner.Hyperband(build_model, "accuracy", 2, 2, seed=1, directory=tmp_path)
    tuner.search(X, Y, batch_size=16, verbose=0, callbacks=[StepRecorder()])
    assert any(trial.hyperparameters["tuner/round"] for trial in tuner.oracle.trials.values())
    assert steps == {(0, 0), (1, 2)}
    with pytest.raises(ValueError, match="other than Hyperband"):
        km.tuning.TrialPruner(tuner)


# The first three trials gain up to 0.3 after the first epoch and 0.1 after the second, to 0.9.
CURVES = [
    *([0.6, 0.8, 0.9], [0.7, 0.7, 0.8], [0.8, 0.85, 0.1]),
    *([0.58, 0.99, 0.99], [0.6, 0.7, 0.99], [float("nan"), 0.99, 0.99], [0.8, 0.1, 0.85]),
]


class ScriptedHyperModel(keras_tuner.HyperModel):
    """Logs `sign` times each trial's row of `CURVES` as the metric `quality`."""

    def __init__(self, sign):
        super().__init__()
        self.sign, self.epoch_counts = sign, []

    def build(self, hp):
        hp.Float("unused", 0, 1)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def fit(self, hp, model, callbacks, **options):
        curve = CURVES[len(self.epoch_counts)]
        logger = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda i, logs: logs.update(quality=self.sign * curve[i])
        )
        history = model.fit(X, Y, epochs=3, callbacks=[logger, *callbacks], **options)
        self.epoch_counts.append(len(history.epoch))
        return 0.0


@pytest.mark.parametrize(("direction", "sign"), [("max", 1), ("min", -1)])
def test_pruner_stops_trials_by_the_curves_of_a_stored_search(direction, sign, tmp_path):
    hypermodel, objective = ScriptedHyperModel(sign), keras_tuner.Objective("quality", direction)
    for trial_count in (3, len(CURVES)):
        tuner = keras_tuner.RandomSearch(hypermodel, objective, trial_count, 1, directory=tmp_path)
        tuner.search(verbose=0, callbacks=[km.tuning.TrialPruner(tuner)])
    assert hypermodel.epoch_counts == [3, 3, 3, 1, 2, 1, 3]


def test_pruner_requires_the_objective_in_the_logs(tmp_path):
    tuner = keras_tuner.RandomSearch(build_model, "val_accuracy", 1, directory=tmp_path)
    with pytest.raises(keras_tuner.errors.FatalValueError, match="'val_accuracy' in the logs"):
        tuner.search(X, Y, verbose=0, callbacks=[km.tuning.TrialPruner(tuner)])
