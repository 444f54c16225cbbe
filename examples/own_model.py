"""Takes a typical transfer-learning script through a search, a report and a SavedModel.

    python examples/own_model.py PHOTOS

PHOTOS contains `train/CLASS/*.jpg` and `test/CLASS/*.jpg`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import keras
import keras_tuner
import numpy as np
from keras import layers

import keras_mcvsvm as km

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/own_model"))
parser.add_argument("--weights", choices=["imagenet", "random"], default="imagenet")
parser.add_argument("--image-size", type=int, default=160)
parser.add_argument("--trials", type=int, default=8)
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

keras.utils.set_random_seed(0)
size = (args.image_size, args.image_size)
options = {"image_size": size, "label_mode": "categorical", "batch_size": 16}
train_data, val_data = keras.utils.image_dataset_from_directory(
    args.photos / "train", validation_split=0.2, subset="both", seed=0, **options
)
class_names = train_data.class_names
test_data = keras.utils.image_dataset_from_directory(
    args.photos / "test", class_names=class_names, shuffle=False, **options
)


def build_model(dropout=0.1):
    weights = "imagenet" if args.weights == "imagenet" else None
    backbone = keras.applications.VGG16(include_top=False, weights=weights, pooling="avg")
    backbone.trainable = False
    images = keras.Input((*size, 3), name="photo")
    x = layers.RandomZoom(0.1)(layers.RandomFlip("horizontal")(images))
    x = backbone(keras.applications.vgg16.preprocess_input(x))
    x = layers.Dropout(dropout)(x)
    model = keras.Model(images, layers.Dense(len(class_names), "softmax")(x))
    model.compile(
        keras.optimizers.Adam(1e-3, clipnorm=1.0),
        km.losses.MCVSVM(),
        metrics=["accuracy", keras.metrics.F1Score("macro")],
    )
    return model


# Search lambda and the schedule. Each trial keeps the optimiser and the metrics above.
tuner = keras_tuner.RandomSearch(
    km.tuning.MCVSVMHyperModel(build_model),
    objective="val_f1_score",
    max_trials=args.trials,
    seed=1,
    directory=args.out,
    project_name="search",
    overwrite=True,
)
pruner = km.tuning.TrialPruner(tuner)
tuner.search(
    train_data,
    validation_data=val_data,
    epochs=args.epochs,
    callbacks=[pruner],
    shuffle=False,
    verbose=0,
)
model = tuner.get_best_models()[0]
print("best hyperparameters:", tuner.get_best_hyperparameters()[0].values)

# Write the report on the test images, and the SavedModel.
km.evaluate(model, test_data, args.out / "report", class_names=class_names, overwrite=True)
km.export_saved_model(model, args.out / "saved_model", class_names, resize=True)

# Another process, which imports only TensorFlow, classifies the test files' bytes.
client = [sys.executable, Path(__file__).with_name("call_saved_model.py"), args.out / "saved_model"]
paths = "\n".join(test_data.file_paths)
reply = subprocess.run(client, input=paths, stdout=subprocess.PIPE, encoding="utf-8", check=True)
rows = [json.loads(line) for line in reply.stdout.splitlines()]

expected = model.predict(test_data, verbose=0)
actual = keras.ops.softmax(np.array([row["scores"] for row in rows]))
pairs = zip(rows, expected.argmax(axis=1), strict=True)
match_count = sum(row["class_name"] == class_names[index] for row, index in pairs)
print(f"{match_count} of {len(rows)} served classes are Keras' own")
print(f"largest difference from Keras' outputs: {np.abs(actual - expected).max():.7f}")
