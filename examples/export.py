"""Exports a model with class names and calibrated probabilities, and calls the SavedModel."""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_mcvsvm as km

x, y = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(x.astype("float32"), y, random_state=0)
model = keras.Sequential([keras.Input((64,)), km.fit_linear(x_train, y_train)])

calibration = km.Calibration.fit(model.predict(x_val, verbose=0), y_val)
names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
km.export_saved_model(model, "runs/example_export", names, calibration=calibration)

loaded = tf.saved_model.load("runs/example_export")
outputs = loaded.signatures["serving_default"](images=tf.constant(x_val[:3]))
served = [name.decode() for name in outputs["class_name"].numpy()]
correct_count = sum(name == names[label] for name, label in zip(served, y_val[:3], strict=True))
print(
    served, outputs["probabilities"].numpy().max(axis=1), f"{correct_count} of 3 names are correct"
)
