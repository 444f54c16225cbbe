"""Times the input pipeline alone: shuffled, shifted and flipped batches from disk into `fit`.

    python examples/benchmarks/input_pipeline.py

The model reads one pixel of each image, so nearly all of the time is the pipeline's.
"""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from harness import write_results
from PIL import Image

import keras_mcvsvm as km
from keras_mcvsvm.data.batches import TrainingBatches

# The side, the default batch size at that side, and the number of steps to time.
CASES = [(32, 250, 2000), (224, 64, 300)]


def make_image_split(side, directory):
    rng = np.random.default_rng(0)
    for index in range(500):
        (directory / str(index % 2)).mkdir(exist_ok=True)
        tiles = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="uint8"))
        tiles.resize((side, side)).save(directory / str(index % 2) / f"{index}.bmp")
    return km.load_data(directory).train


def measure_throughput(split, side, batch_size, steps):
    batches = TrainingBatches(split, batch_size, 1, range(steps), 0, True, side // 16)
    # In a real run the device converts the pixels, so the input keeps the batches' dtype.
    images = keras.Input((side, side, 3), dtype=batches[0][0].dtype.name)
    pixels = keras.ops.cast(images[:, 0, 0], "float32")
    model = keras.Model(images, keras.layers.Dense(1)(pixels))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    seconds = []
    for _ in range(4):  # The first round includes tracing.
        start = time.perf_counter()
        model.fit(batches.to_fit_input(), shuffle=False, verbose=0)
        seconds.append(time.perf_counter() - start)
    return round(steps * batch_size / np.median(seconds[1:]))


if __name__ == "__main__":
    rows = []
    for side, batch_size, steps in CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            throughput = measure_throughput(
                make_image_split(side, Path(temporary_directory)), side, batch_size, steps
            )
        rows.append({"side": side, "batch_size": batch_size, "images_per_second": throughput})
    write_results("input_pipeline", rows)
