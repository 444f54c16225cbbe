"""XLA compiles a training step once, independently of the label values."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from support import needs_tensorflow, run_python

import keras_mcvsvm as km

pytestmark = needs_tensorflow
BATCH_SIZE = 6


# Each factory takes the class count and returns a function of labels and scores.
FACTORIES = {
    **{name: lambda _, name=name: getattr(km.losses, name)() for name in km.losses.__all__[:5]},
    **{name: lambda _, name=name: getattr(km.losses, name) for name in km.losses.__all__[5:]},
    "weston_watkins": lambda _: km.losses.MCVSVM(multi_class="weston_watkins", ignore_class=1),
    "crammer_singer": lambda _: km.losses.MCVSVM(multi_class="crammer_singer"),
    **{name: lambda _, name=name: getattr(km.metrics, name)() for name in km.metrics.__all__},
}


def wrap_layer(layer, takes_labels=False):
    def call_layer(labels, scores):
        if takes_labels:
            return layer([scores, labels])
        return km.losses.MCVSVM()(labels, layer(scores, training=True))

    return call_layer


def make_unknown_score(_):
    layer = km.layers.UnknownScore()
    return lambda labels, scores: layer([scores, scores])


def make_multi_label_loss(classes):
    loss = km.losses.MCVSVM(multi_label=True, ignore_class=-1)

    def compute_loss(labels, scores):
        labels = keras.ops.one_hot(labels, classes) if len(labels.shape) == 1 else labels
        # The entry after each positive label is ignored.
        return loss(labels - keras.ops.roll(labels, 1, axis=1), scores)

    return compute_loss


FACTORIES |= {
    "multi_label": make_multi_label_loss,
    "UnknownScore": make_unknown_score,
    "SVMHead": lambda classes: wrap_layer(km.layers.SVMHead(classes, activation="softmax")),
    "ClassCenters": lambda classes: wrap_layer(km.layers.ClassCenters(classes)),
    "GlobalBatchNormalization": lambda _: wrap_layer(km.layers.GlobalBatchNormalization()),
    "WithinClassScatter": lambda classes: wrap_layer(km.layers.WithinClassScatter(classes), True),
}


def count_compiled_modules(dump_directory):
    return len(list(dump_directory.glob("*before_optimizations.txt")))


def count_compilations(function, classes, one_hot, dump_directory):
    """Returns the compilation counts of the first batch, and of two with other labels."""
    import tensorflow as tf

    def run_step(labels, scores):
        with tf.GradientTape() as tape:
            tape.watch(scores)
            value = function(labels, scores)
        return value, tape.gradient(value, scores)

    rng, scores = np.random.default_rng(0), tf.random.normal((BATCH_SIZE, classes))
    batches = [rng.integers(classes, size=BATCH_SIZE, dtype="int32") for _ in range(3)]
    batches = [
        tf.one_hot(labels, classes) if one_hot else tf.constant(labels) for labels in batches
    ]
    run_step(batches[0], scores)  # This builds the layers.
    compiled = tf.function(run_step, jit_compile=True, autograph=False)
    counts = [count_compiled_modules(dump_directory)]
    for labels in batches:
        compiled(labels, scores)
        counts.append(count_compiled_modules(dump_directory))
    return [counts[1] - counts[0], counts[3] - counts[1]]


def use_label_as_constant(labels, scores):
    """A positive control: it recompiles for every batch of labels."""
    import tensorflow as tf

    return tf.reduce_sum(tf.tile(scores, [labels[0] + 1, 1]))


@pytest.mark.slow
def test_new_labels_do_not_trigger_recompilation(tmp_path):
    assert {*km.losses.__all__, *km.metrics.__all__, *km.layers.__all__} <= FACTORIES.keys()
    # XLA dump_directory each compiled module to a directory that must be configured at start-up.
    env = {
        "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_backend_optimization_level=0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    counts = json.loads(run_python(__file__, tmp_path, env=env).stdout)
    assert counts.pop("control") == [1, 2]
    assert counts == dict.fromkeys(counts, [1, 0]) and len(counts) == 2 * len(FACTORIES)


if __name__ == "__main__":
    dump_directory = Path(sys.argv[1])
    compilation_counts = {
        f"{name} {classes}": count_compilations(factory(classes), classes, one_hot, dump_directory)
        for name, factory in FACTORIES.items()
        for classes, one_hot in [(3, True), (200, False)]
    }
    compilation_counts["control"] = count_compilations(
        use_label_as_constant, 200, False, dump_directory
    )
    print(json.dumps(compilation_counts))
