"""Compares training from a directory of PNGs with training from arrays, and measures peak memory.

    python examples/benchmarks/image_directories.py speed cifar10.npz
    python examples/benchmarks/image_directories.py memory
    python examples/benchmarks/image_directories.py camera PHOTOS

`camera` tiles the JPEGs below PHOTOS into 12-megapixel images, so that these are as detailed as
a camera's, and compares loading them with `image_dataset_from_directory`.

The networks are narrow, because a fast training step exposes a slow input pipeline.
"""

import argparse
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from harness import run_command, time_interleaved, write_results
from PIL import Image

import keras_mcvsvm as km


def write_images(root, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / f"{label:03}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / f"{label:03}" / f"{index:05}.png", compress_level=1)


def benchmark_speed(source, work_dir):
    data = km.load_data(source)
    for name in ("train", "val", "test"):
        write_images(
            work_dir / "photos" / name, getattr(data, name).images(), getattr(data, name).labels
        )
    for name, path in {"npz": source, "directory": work_dir / "photos"}.items():
        start = time.perf_counter()
        dataset = km.load_data(path)
        load_seconds, end_times = time.perf_counter() - start, list[float]()
        timer = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, t=end_times: t.append(time.perf_counter())
        )
        settings = km.Settings(width=0.25, epochs=3, flip=True)
        metrics = km.train(dataset, work_dir / name, settings, callbacks=[timer], verbose=False)
        assert metrics is not None
        yield {
            "source": name,
            "load_s": load_seconds,
            "later_epoch_s": float(np.diff(end_times).mean()),
            "test_accuracy": metrics["test_accuracy"],
        }


def benchmark_memory(_, work_dir):
    rng = np.random.default_rng(0)
    for count in (500, 5000):
        tiles = (rng.integers(256, size=(14, 14, 3), dtype="uint8") for _ in range(count))
        images = (tile.repeat(16, 0).repeat(16, 1) for tile in tiles)
        write_images(work_dir / f"photos{count}", images, np.arange(count) % 5)
        options = ["--width", 0.25, "--epochs", 1, "--batch-size", 32]
        _, peak = run_command(
            "train", work_dir / f"photos{count}", "--out", work_dir / str(count), *options
        )
        yield {"photos": count, "decoded_MB": count * 224 * 224 * 3 / 1e6, "peak_MB": peak}


def benchmark_camera(source, work_dir, count=96):
    files, rng = np.array(sorted(Path(source).rglob("*.jpg"))), np.random.default_rng(0)
    for index in range(count):
        image = Image.new("RGB", (4000, 3000))
        for tile_index, file in enumerate(rng.choice(files, 64)):
            image.paste(
                Image.open(file).resize((500, 375)), (tile_index % 8 * 500, tile_index // 8 * 375)
            )
        (work_dir / str(index % 2)).mkdir(exist_ok=True)
        image.save(work_dir / str(index % 2) / f"{index}.jpg", quality=90)

    def load_with_keras():
        options = {"image_size": (168, 224), "shuffle": False, "verbose": False}
        return list(keras.utils.image_dataset_from_directory(work_dir, **options))

    milliseconds = time_interleaved(
        {"ours": lambda: km.load_data(work_dir), "keras": load_with_keras}, min_rounds=3
    )
    yield {
        "MB_per_photo": sum(file.stat().st_size for file in work_dir.rglob("*.jpg")) / count / 1e6,
        **{f"{name}_ms_per_photo": value / count for name, value in milliseconds.items()},
        "speedup": milliseconds["keras"] / milliseconds["ours"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["speed", "memory", "camera"])
    parser.add_argument("data", nargs="?")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = {
            "speed": benchmark_speed,
            "memory": benchmark_memory,
            "camera": benchmark_camera,
        }[args.benchmark]
        rows = benchmark(args.data, Path(directory))
        write_results(f"image_directories_{args.benchmark}", rows)
