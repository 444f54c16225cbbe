"""Searches lambda and the learning-rate schedule for a model of your own with KerasTuner."""

import keras
import keras_tuner
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_mcvsvm as km

x, y = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(x / 16, y, stratify=y, random_state=0)


def build_model(hp):
    hidden = keras.layers.Dense(hp.Choice("units", [64, 128]), "relu")
    return keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10, "softmax")])


tuner = keras_tuner.RandomSearch(
    km.tuning.MCVSVMHyperModel(build_model, learning_rate=0.01),
    objective="val_accuracy",
    max_trials=3,
    directory="runs/example_search",
    overwrite=True,  # KerasTuner would otherwise return a stored result, even for other data.
)
tuner.search(x_train, y_train, validation_data=(x_val, y_val), batch_size=100, epochs=5, verbose=0)
print(tuner.get_best_hyperparameters()[0].values)
print(f"best validation accuracy {tuner.oracle.get_best_trials()[0].score:.3f}")
