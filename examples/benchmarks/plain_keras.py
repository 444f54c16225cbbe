"""The baseline of `interfaces.py`: each command, written with Keras alone.

python examples/benchmarks/plain_keras.py predict|export|train|tune ARGUMENTS
"""

import sys
import tempfile
from collections.abc import Callable

import keras

from keras_mcvsvm.applications import QuickNet  # so that both sides run the same network

TRAINING_BATCH_SIZE = 125


def load_images(directory, side, batch_size=250, **options):
    return keras.utils.image_dataset_from_directory(
        directory, image_size=(side, side), batch_size=batch_size, verbose=False, **options
    )


def predict_images(model_file, directory):
    model = keras.saving.load_model(model_file, compile=False)
    images = load_images(directory, model.input_shape[1], labels=None, shuffle=False)
    for file, row in zip(images.file_paths, model.predict(images, verbose=0), strict=True):
        print(file, row.argmax(), row.max())


def export_model(model_file, output_directory):
    keras.saving.load_model(model_file, compile=False).export(output_directory, verbose=False)


def build_classifier(learning_rate=1e-3):
    model = QuickNet(classes=10)
    loss = "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
    return model


def get_fit_arguments(directory):
    train_data, val_data = load_images(
        directory, 32, TRAINING_BATCH_SIZE, validation_split=0.1, subset="both", seed=0
    )
    return {"x": train_data, "validation_data": val_data, "steps_per_epoch": 1}


def train_model(directory):
    build_classifier().fit(**get_fit_arguments(directory), verbose=2)


def tune_model(directory, trials):
    import keras_tuner

    def build_model(hp):
        return build_classifier(hp.Float("learning_rate", 1e-4, 1e-2, sampling="log"))

    with tempfile.TemporaryDirectory() as temporary_directory:
        tuner = keras_tuner.RandomSearch(
            build_model, "val_accuracy", int(trials), directory=temporary_directory
        )
        report = keras.callbacks.LambdaCallback(on_train_end=lambda _: print("Trial ended"))
        tuner.search(**get_fit_arguments(directory), callbacks=[report], verbose=0)


if __name__ == "__main__":
    commands: dict[str, Callable] = {
        "predict": predict_images,
        "export": export_model,
        "train": train_model,
        "tune": tune_model,
    }
    commands[sys.argv[1]](*sys.argv[2:])
