"""The CS231n-style tutorial's linear SVM on raw pixels, as a KerasTuner grid search.

    python examples/tutorial.py cifar10

Mean-subtracted pixels, the Weston-Watkins hinge plus reg/2 * |W|^2, and 2,000 steps of plain SGD
in batches of 200. The grid is evaluated on 1,000 validation images.
"""

import argparse
from pathlib import Path

import keras
import keras_tuner
import numpy as np

import keras_mcvsvm as km
from keras_mcvsvm.data import Split
from keras_mcvsvm.data.batches import TrainingBatches
from keras_mcvsvm.evaluation.plots import plot_linear_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="as for `keras-mcvsvm train`")
parser.add_argument("--out", type=Path, default=Path("runs/tutorial"))
parser.add_argument("--trials", type=int, help="stop after this many of the 24 grid points")
args = parser.parse_args()

data = km.load_data(args.data)
images = np.concatenate([data.train.images(), data.val.images()]).astype("float32")
labels = np.concatenate([data.train.labels, data.val.labels])
train_count = len(labels) - min(1000, len(data.val))
mean = images[:train_count].mean(axis=0)
images -= mean


def build_linear_model():
    initializer = keras.initializers.RandomNormal(stddev=0.001)
    scores = keras.layers.Dense(len(data.class_names), kernel_initializer=initializer)
    return keras.Sequential([keras.Input(data.image_shape), keras.layers.Flatten(), scores])


grid = keras_tuner.HyperParameters()
grid.Choice("learning_rate", [1.4e-7, 1.5e-7, 1.6e-7])
grid.Choice("l2", [1000 * reg / 2 for reg in (8, 9, 10, 11, 18, 19, 20, 21)])  # Keras has no 1/2
grid.Fixed("schedule", "constant")
hypermodel = km.tuning.MCVSVMHyperModel(
    build_linear_model, convert=False, loss="hinge", multi_class="weston_watkins", optimizer="sgd"
)
keras.utils.set_random_seed(0)
tuner = keras_tuner.GridSearch(
    hypermodel,
    "val_accuracy",
    args.trials,
    hyperparameters=grid,
    directory=args.out,
    overwrite=True,
)
train = Split(images, np.arange(train_count), labels[:train_count])
batches = TrainingBatches(train, 200, outputs=1, steps=range(2000), seed=0, flip=False, shift=0)
tuner.search(
    batches, validation_data=(images[train_count:], labels[train_count:]), shuffle=False, verbose=0
)

model = tuner.get_best_models()[0]
predictions = model.predict(data.test.images() - mean, verbose=0).argmax(axis=1)
plot_linear_model(args.out.joinpath, model.layers[-1], data)
print("best:", tuner.get_best_hyperparameters()[0].values)
print(f"test accuracy: {np.mean(predictions == data.test.labels):.2%}; plots are in {args.out}")
