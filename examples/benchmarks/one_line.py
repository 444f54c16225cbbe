"""Changes the loss, and then the last layer, in five typical Keras scripts.

    python examples/benchmarks/one_line.py cifar10.npz cifar100.npz

Each script keeps its softmax or sigmoid, its constant learning rate and its metrics, and ends with
the weights of its best epoch on the validation split. The images are halved to 16 pixels, so that
the whole table takes about half an hour on one core. The two classes are CIFAR-10's first two,
aeroplane and car. Several processes can share the work.
"""

import argparse
import functools
import itertools
import math
import statistics
from pathlib import Path

import keras
import numpy as np
from harness import get_or_compute, write_results
from keras import layers

import keras_mcvsvm as km

BATCH_SIZE, SHAPE = 64, (16, 16, 3)
STEPS, EPOCHS = {2: 600, 10: 1200, 100: 2100}, 6
OPTIMIZERS = {
    "sgd 0.01": lambda rate_factor: keras.optimizers.SGD(0.01 * rate_factor, momentum=0.9),
    "sgd 0.1": lambda rate_factor: keras.optimizers.SGD(0.1 * rate_factor, momentum=0.9),
    "adam": lambda rate_factor: keras.optimizers.Adam(1e-3 * rate_factor),
    "rmsprop": lambda rate_factor: keras.optimizers.RMSprop(1e-3 * rate_factor),
}
# The loss, and the last layer as a function of its units and its activation.
VARIANTS = {
    "crossentropy": (None, layers.Dense),
    "Dense": (km.losses.MCVSVM, layers.Dense),
    "SVMHead": (km.losses.MCVSVM, lambda units, name: km.layers.SVMHead(units, activation=name)),
}


def build_dropout_cnn():
    return [
        *(layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D()),
        *(layers.Conv2D(48, 3, activation="relu"), layers.MaxPooling2D(padding="same")),
        *(layers.Flatten(), layers.Dropout(0.25)),
    ]


def build_normalized_cnn():
    def build_stage(filters):
        convolution = layers.Conv2D(filters, 3, 2, "same", use_bias=False)
        return [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]

    return [*build_stage(16), *build_stage(32), *build_stage(64), layers.Flatten()]


def build_mlp():
    return [layers.Flatten(), layers.Dense(192, "relu"), layers.Dense(128, "relu")]


def build_binary_cnn():
    return [*build_dropout_cnn(), layers.Dense(64, "relu")]


# Each script's layers before the last, and its numbers of classes.
SCRIPTS = {
    "dropout CNN": (build_dropout_cnn, (2, 10, 100)),
    "normalised CNN": (build_normalized_cnn, (2, 10, 100)),
    "transfer": (build_normalized_cnn, (2, 10, 100)),
    "binary": (build_binary_cnn, (2,)),
    "MLP": (build_mlp, (2, 10, 100)),
}


@functools.cache
def load_task(paths, classes):
    data, splits = km.load_data(paths[classes == 100]), {}
    for name in ("train", "val", "test"):
        split = getattr(data, name)
        split = split.subset(split.labels < classes)
        halved = split.images().reshape(-1, 16, 2, 16, 2, 3).mean(axis=(2, 4), dtype="float32")
        splits[name] = halved / 255, split.labels
    return splits


def evaluate_accuracy(model, images, labels):
    outputs = np.concatenate([model.predict_on_batch(x) for x in np.array_split(images, 10)])
    predicted = outputs[:, 0] > 0.5 if outputs.shape[1] == 1 else outputs.argmax(axis=1)
    return float(np.mean(predicted == labels))


def fit_model(model, data, steps, seed):
    """Trains, restores the best epoch's weights, and returns the last loss."""
    images, labels = data["train"]
    rng, size, epochs = np.random.default_rng(seed), steps * BATCH_SIZE, []
    order = np.concatenate([rng.permutation(len(labels)) for _ in range(size // len(labels) + 1)])
    for indices in np.split(order[:size], EPOCHS):
        logs = model.fit(
            images[indices], labels[indices], BATCH_SIZE, shuffle=False, verbose=0
        ).history
        epochs.append((evaluate_accuracy(model, *data["val"]), model.get_weights()))
    model.set_weights(max(epochs, key=lambda epoch: epoch[0])[1])
    return logs["loss"][0]


@functools.cache
def get_pretrained_weights(paths, classes):
    """Trains the normalized CNN with cross-entropy on the other data set; returns its weights."""
    other = 10 if classes == 100 else 100
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input(SHAPE), *build_normalized_cnn(), layers.Dense(other, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=50)
    fit_model(model, load_task(paths, other), 3000, 0)
    return model.get_weights()[:-2]


def run_script(paths, script, classes, optimizer, variant, seed):
    """Returns the validation and test accuracy, and whether the loss stayed finite."""
    data, (loss, last_layer) = load_task(paths, classes), VARIANTS[variant]
    weights = get_pretrained_weights(paths, classes) if script == "transfer" else None
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    base = keras.Sequential([keras.Input(SHAPE), *SCRIPTS[script][0]()])
    units, activation, baseline = classes, "softmax", "sparse_categorical_crossentropy"
    if script == "binary":
        units, activation, baseline = 1, "sigmoid", "binary_crossentropy"
    model = keras.Sequential([keras.Input(SHAPE), base, last_layer(units, activation)])
    # Transfer learning trains the head first, and then everything at a tenth of the rate.
    phases = [(False, 1.0), (True, 0.1)] if weights else [(True, 1.0)]
    if weights:
        base.set_weights(weights)
    for phase, (base.trainable, rate_factor) in enumerate(phases):
        metrics = [keras.metrics.Recall(), keras.metrics.AUC()] if units == 1 else None
        options = {"metrics": metrics, "steps_per_execution": 25}
        model.compile(OPTIMIZERS[optimizer](rate_factor), loss() if loss else baseline, **options)
        last_loss = fit_model(model, data, STEPS[classes] // len(phases), [seed, phase])
    accuracies = {name: evaluate_accuracy(model, *data[name]) for name in ("val", "test")}
    return {"finite": math.isfinite(last_loss), **accuracies}


def iter_rows(paths, seeds, work):
    for script, (_, class_counts) in SCRIPTS.items():
        for classes, optimizer in itertools.product(class_counts, OPTIMIZERS):
            row = {"script": script, "classes": classes, "optimizer": optimizer}
            for variant in VARIANTS:
                keys = [(script, classes, optimizer, variant, seed) for seed in range(seeds)]
                runs = [
                    get_or_compute(work, key, functools.partial(run_script, paths, *key))
                    for key in keys
                ]
                percents = [100 * result["test"] for result in runs]
                row[variant] = statistics.mean(percents)
                row[f"{variant} deviation"] = statistics.pstdev(percents)
                row[f"{variant} diverged"] = sum(not result["finite"] for result in runs)
            yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10")
    parser.add_argument("cifar100")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work", type=Path, default="runs/one_line", help="the result cache")
    args = parser.parse_args()
    write_results("one_line", iter_rows((args.cifar10, args.cifar100), args.seeds, args.work))
