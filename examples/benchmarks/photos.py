"""Times `train` and `predict` on a directory of images, as whole processes and from an empty cache.

    python examples/benchmarks/photos.py waste --work runs/photos

The plain Keras script loads the run's `model.keras`, and reads files with Keras' own utilities.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import get_or_compute, run_command, write_results

from keras_mcvsvm.data import directory_scan

PLAIN_KERAS = """
import sys, keras, keras_mcvsvm
model = keras.saving.load_model(sys.argv[1], compile=False)
size = model.input_shape[1:3]
images = keras.utils.image_dataset_from_directory(sys.argv[2], None, image_size=size, shuffle=False)
print(model.predict(images, verbose=0).argmax(axis=1))
"""


def link_files(files, directory):
    for file in files:
        link = directory / file.parent.name / file.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(file.resolve())
    return directory


def time_training(work, name, data, cache, *options):
    os.environ["KERAS_MCVSVM_CACHE"] = str(work / cache)
    seconds, memory = run_command("train", data, "--out", work / name, "--overwrite", *options)
    metrics = json.loads((work / name / "metrics.json").read_text())
    return {"seconds": seconds, "peak_MB": memory, "accuracy": 100 * metrics["test_accuracy"]}


def time_plain_keras(run, directory):
    start = time.perf_counter()
    command = [sys.executable, "-c", PLAIN_KERAS, run / "model.keras", directory]
    subprocess.run(
        command, check=True, capture_output=True, env={**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"}
    )
    return {"seconds": time.perf_counter() - start}


def time_command(*arguments):
    return dict(zip(("seconds", "peak_MB"), run_command(*arguments), strict=True))


def iter_steps(data, work):
    files, run = directory_scan.scan_directory(data).list_files(), work / "all"
    subset = link_files([file for i, file in enumerate(files) if i % 21], work / "most_photos")
    yield (
        "train, a tenth",
        time_training,
        work,
        "tenth",
        link_files(files[::10], work / "few_photos"),
        "cache1",
    )
    yield "train, all but 5%", time_training, work, "most", subset, "cache2"
    yield "train again, with the 5%", time_training, work, "all", data, "cache2"
    for file_format in ("onnx", "litert"):
        yield f"export {file_format}", time_command, "export", run, "--format", file_format
    for count in (1, 1000):
        directory = link_files(files[:count], work / f"photos_{count}")
        yield f"plain Keras, {count}", time_plain_keras, run, directory
        for model in (run, run / "model.onnx"):
            yield (
                f"predict {model.suffix or 'run'}, {count}",
                time_command,
                "predict",
                model,
                directory,
            )
    yield "train --fine-tune, cached", time_training, work, "tuned", data, "cache2", "--fine-tune"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--work", type=Path, default=Path("runs/photos"), help="holds the runs and the result cache"
    )
    args, rows = parser.parse_args(), []
    for label, function, *arguments in iter_steps(args.data, args.work):
        row = get_or_compute(args.work / "rows", label, lambda f=function, a=arguments: f(*a))
        rows.append({"what": label, "seconds": "", "peak_MB": "", "accuracy": "", **row})
    write_results("photos", rows)
