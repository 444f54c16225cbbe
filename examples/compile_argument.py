"""Trains an ordinary Keras model with the MCVSVM loss."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_mcvsvm as km

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
)
model.compile(
    optimizer=keras.optimizers.Adam(0.01),
    loss=km.losses.MCVSVM(),
    metrics=[km.metrics.Accuracy(), km.metrics.HingeTerm(), km.metrics.ScatterTerm()],
)
model.fit(x_train, y_train, batch_size=100, epochs=10, verbose=2)
print(model.evaluate(x_test, y_test, verbose=0, return_dict=True))
