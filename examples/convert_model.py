"""Gives a trained softmax classifier an SVM head, by gradient descent and by the exact solver."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_mcvsvm as km

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)

backbone = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu")])
softmax = keras.Sequential([keras.Input((64,)), backbone, keras.layers.Dense(10, "softmax")])
softmax.compile("adam", "sparse_categorical_crossentropy")
softmax.fit(x_train, y_train, epochs=10, verbose=0)

converted = km.with_svm_head(softmax)
converted.compile("adam", km.losses.MCVSVM())
converted.fit(x_train, y_train, epochs=10, verbose=0)

head = km.fit_linear(backbone.predict(x_train, verbose=0), y_train)
solved = keras.Sequential([keras.Input((64,)), backbone, head])

for name, model in {"softmax": softmax, "converted": converted, "solved": solved}.items():
    print(name, (model.predict(x_test, verbose=0).argmax(axis=1) == y_test).mean())
