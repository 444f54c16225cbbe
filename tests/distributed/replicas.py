"""Trains the same models on one device and under a strategy, and saves the results.

python replicas.py mirrored OUT    two logical devices
python replicas.py stock OUT       the same under TensorFlow's own MirroredStrategy
python replicas.py worker OUT      one of the workers of TF_CONFIG
"""

import contextlib
import gc
import io
import sys
from pathlib import Path
from unittest import mock

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.applications import quicknet
from keras_mcvsvm.commands import artifacts
from keras_mcvsvm.ops.backend import make_value_and_gradient
from keras_mcvsvm.training import model_factory
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.devices import select_devices

# 29 samples in batches of 7: shards of 4 and 3, and a last batch that leaves one shard empty.
rng = np.random.default_rng(0)
IMAGES, LABELS = rng.integers(256, size=(29, 6, 6, 1), dtype="uint8"), rng.integers(3, size=29)


def fit_model(strategy, batch_size=7, reduction="mean"):
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((6, 6, 1)),
                keras.layers.Rescaling(1 / 255),
                keras.layers.Reshape((2, 2, 9)),
                keras.layers.Dense(4, use_bias=False),  # oneDNN cannot convolve an empty shard
                km.layers.GlobalBatchNormalization(),
                keras.layers.Activation("tanh"),
                keras.layers.GlobalAveragePooling2D(),
                km.layers.SVMHead(3, "l2"),
                keras.layers.Softmax(),
            ]
        )
        model.layers[2].kernel.assign(np.random.default_rng(1).normal(size=(9, 4)))
        loss = km.losses.MCVSVM(reduction=reduction)
        metrics = [km.metrics.Accuracy(), km.metrics.ScatterTerm()]
        rate = 0.01 / (batch_size if reduction == "sum" else 1)  # larger steps amplify rounding
        model.compile(keras.optimizers.SGD(rate, momentum=0.5), loss, metrics=metrics)
    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(batch_size)
    history = model.fit(
        data, epochs=2, class_weight={0: 0.5, 1: 1, 2: 2}, verbose=0, shuffle=False
    ).history
    return [*model.get_weights(), *(np.array(history[name]) for name in sorted(history))]


def distribute_arrays(strategy, *arrays):
    """Returns the arrays in shards of 20 and 9 rows, or whole on one device."""

    def get_shard(context):
        rows = [slice(20), slice(20, None)][context.replica_id_in_sync_group]
        rows = rows if context.num_replicas_in_sync > 1 else slice(None)
        return tuple(tf.constant(array[rows]) for array in arrays)

    return strategy.experimental_distribute_values_from_function(get_shard)


def compute_multi_label_loss(strategy):
    """Returns the weighted multi-label loss, and its gradient with respect to the scores."""
    scores, labels = IMAGES[:, 0, :4, 0] / 99 - 1, IMAGES[:, 1, :4, 0] < [20, 60, 128, 256]
    arrays = [array.astype("float32") for array in (scores, labels, np.arange(29) % 3)]
    loss = km.losses.MCVSVM(multi_label=True)
    differentiate = make_value_and_gradient(lambda s, y, weights: loss(y, s, weights))
    shards = distribute_arrays(strategy, *arrays)
    value, gradient = tf.function(lambda: strategy.run(differentiate, shards), autograph=False)()
    return [strategy.reduce("SUM", value, None), strategy.gather(gradient, 0)]


def compute_per_sample_values(strategy):
    """The scatter matrix, and the per-sample losses, of shards of 20 and 9."""
    scores = IMAGES[:, 0, :3, 0].astype("float32") / 99
    scatter = km.layers.WithinClassScatter(3)
    scatter([scores, LABELS])

    shards = distribute_arrays(strategy, scores, LABELS)
    matrix, losses = strategy.run(lambda s, y: (scatter([s, y]), km.losses.mcvsvm(y, s)), shards)
    return [strategy.experimental_local_results(matrix)[0], strategy.gather(losses, 0)]


def simulate_second_replica_overflow(strategy):
    """The kernel and the loss scale after a float16 step in which the last sample overflows."""
    with strategy.scope():
        dense = keras.layers.Dense(3, kernel_initializer="zeros", dtype="mixed_float16")
        model = keras.Sequential([keras.Input((2,)), dense])
        model.compile(
            keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), km.losses.MCVSVM()
        )
    x = np.array([[0.1, 0.1]] * 3 + [[1000, 1000]], "float32")
    model.fit(x, np.array([0, 1, 2, 0]), batch_size=4, shuffle=False, verbose=0)
    return [dense.kernel.numpy(), model.optimizer.dynamic_scale.numpy()]


def count_all_reduces(strategy):
    """Returns the number of all-reduces in one training step of a QuickNet."""
    data, settings = km.load_data(), km.Settings(width=0.125)
    with strategy.scope():
        model = model_factory.build_phase_model(
            resolve_config(settings, DatasetInfo.from_dataset(data, settings)),
            data,
            range(1),
            False,
        )
    context = tf.distribute.ReplicaContext
    batch = (tf.zeros((4, 8, 8, 1)), tf.constant([0, 1, 0, 1]))
    with mock.patch.object(
        context, "all_reduce", side_effect=context.all_reduce, autospec=True
    ) as spy:
        step = tf.function(lambda: strategy.run(model.train_step, (batch,)), autograph=False)
        step.get_concrete_function()
    return spy.call_count // strategy.num_replicas_in_sync


def run_search(strategy, out):
    # These are created outside the strategy's scope, so the hypermodel must copy them into it.
    optimizer = keras.optimizers.SGD(momentum=0.9, global_clipnorm=1)
    options = {"optimizer": optimizer, "metrics": [keras.metrics.SparseTopKCategoricalAccuracy(2)]}
    hypermodel = km.tuning.MCVSVMHyperModel("linear", (6, 6, 1), 3, **options)
    tuner = keras_tuner.RandomSearch(
        hypermodel, "val_accuracy", 1, distribution_strategy=strategy, directory=out / "tuner"
    )
    data = (IMAGES.astype("float32"), LABELS)
    tuner.search(*data, validation_data=data, batch_size=8, epochs=2, verbose=0)
    (out / "tuner-status").write_text(tuner.oracle.get_best_trials()[0].status)


def run_train_command(out, strategy):
    # Eight validation images are one more than a batch.
    parts = {"train": slice(17), "val": slice(17, 25), "test": slice(25, None)}
    arrays = {f"x_{name}": IMAGES[rows] for name, rows in parts.items()}
    arrays |= {f"y_{name}": LABELS[rows] for name, rows in parts.items()}
    np.savez(out.with_suffix(f".{ROLE}.npz"), **arrays)
    options = "--width 0.125 --epochs 2 --batch-size 7 --optimizer sgd --precision float32"
    command = ["train", str(out.with_suffix(f".{ROLE}.npz")), "--out", str(out), *options.split()]
    assert cli.main([*command, "--strategy", strategy]) == 0


if __name__ == "__main__":
    ROLE, out = sys.argv[1], Path(sys.argv[2])
    gc.freeze()
    quicknet._FILTERS = (72,)  # One stage has every layer type, and a third of the tracing time.
    # The report does not depend on the devices. A mirrored run's export has a test of its own.
    artifacts.write_run_report = lambda *_: None
    if not ROLE.startswith("worker"):
        artifacts.export_run_saved_model = lambda *_: None
    if ROLE.startswith("worker"):
        np.savez(out / f"{ROLE}-fit.npz", *fit_model(select_devices().strategy))
        overflow = simulate_second_replica_overflow(select_devices().strategy)
        np.savez(out / f"{ROLE}-overflow.npz", *overflow)
        run_train_command(out / f"{ROLE}-run", "auto")
        sys.exit()
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    one = tf.distribute.get_strategy()
    if ROLE == "stock":
        stock = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        np.savez(out / "single-stock.npz", *fit_model(one, 8, "sum"))
        np.savez(out / "mirrored-stock.npz", *fit_model(stock, 8, "sum"))
        np.savez(out / "stock-overflow.npz", *simulate_second_replica_overflow(stock))
        run_search(stock, out)
        sys.exit()
    for name, strategy in [("single", one), ("mirrored", select_devices("mirrored").strategy)]:
        np.savez(out / f"{name}-fit.npz", *fit_model(strategy))
        np.savez(out / f"{name}-values.npz", *compute_per_sample_values(strategy))
        np.savez(out / f"{name}-multi_label.npz", *compute_multi_label_loss(strategy))
        run_train_command(out / f"{name}-run", name)
    np.savez(out / "mirrored-overflow.npz", *simulate_second_replica_overflow(strategy))
    (out / "all-reduces").write_text(str(count_all_reduces(strategy)))
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        arguments = "--batch-size 1 --epochs 1 --steps-per-epoch 1 --strategy mirrored"
        cli.main(["train", "--out", str(out / "empty-shard"), *arguments.split()])
    (out / "empty-shard-stderr").write_text(stderr.getvalue())
    # This is oneDNN's fault itself, found without the code that guards against it.
    empty = tf.nn.conv2d(tf.zeros((0, 8, 8, 1)), tf.zeros((3, 3, 1, 5)), 1, "VALID")
    (out / "empty-shape").write_text(str(tuple(empty.shape)))
    options = "--backbone linear --optimizer adamw --epochs 1 --batch-size 75"
    options += " --trials 2 --strategy mirrored"
    sys.exit(cli.main(["tune", "--out", str(out / "search"), *options.split()]))
