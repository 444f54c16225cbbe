"""Compares `train` with fastai's `fine_tune`, and our DINOv2 with that of transformers.

    python examples/benchmarks/against_fastai.py waste --baseline-python OTHER_VENV/bin/python

The other environment needs fastai, timm and transformers. Both sides get the same 125 images per
class and the same test split. fastai's learning rate is selected on the validation split, and only
the run at that rate is timed. Times are for whole processes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

RATES, EPOCHS, IMAGES_PER_CLASS = (2e-3, 1e-2), 5, 125
BATCH_SHAPE = (8, 224, 168, 3)


def train_fastai(table, rate):
    import pandas
    from fastai.vision import all as vision

    rows = pandas.read_csv(table)
    test, rows = rows[rows.split == "test"], rows[rows.split != "test"]
    loaders = vision.ImageDataLoaders.from_df(
        rows.assign(is_valid=rows.split == "val"),
        "/",
        fn_col="file",
        label_col="class_name",
        valid_col="is_valid",
        item_tfms=vision.Resize(224),
        batch_tfms=vision.aug_transforms(),
        bs=32,
    )
    learner = vision.vision_learner(loaders, "resnet18.a1_in1k", metrics=vision.accuracy)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(EPOCHS, float(rate))
        scores, labels = learner.get_preds(dl=loaders.test_dl(test, with_labels=True))
        val_accuracy = learner.validate()[1]
    return {"val": 100 * val_accuracy, "accuracy": 100 * float(vision.accuracy(scores, labels))}


def measure_throughput(function):
    times = []
    for _ in range(12):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return {"images_per_second": BATCH_SHAPE[0] / sorted(times)[len(times) // 2]}


def time_transformers_dinov2():
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    images = torch.rand(BATCH_SHAPE).permute(0, 3, 1, 2).contiguous()
    with torch.inference_mode():
        return measure_throughput(lambda: model(images))


def time_keras_dinov2():
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    import numpy as np

    import keras_mcvsvm as km
    from keras_mcvsvm.applications.feature_extraction import build_feature_extractor

    model = km.applications.DINOv2Small(input_shape=BATCH_SHAPE[1:])
    model = build_feature_extractor(model, BATCH_SHAPE[1:])
    return measure_throughput(lambda: model.predict_on_batch(np.zeros(BATCH_SHAPE, "float32")))


def call_in_subprocess(python, *call):
    start = time.perf_counter()
    result = subprocess.run(
        [python, __file__, "call", *map(str, call)], stdout=subprocess.PIPE, check=True
    )
    return {**json.loads(result.stdout.splitlines()[-1]), "seconds": time.perf_counter() - start}


def main():
    from harness import get_or_compute, write_results
    from photos import link_files, time_training

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--baseline-python", required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/fastai"))
    args = parser.parse_args()
    work = args.work.resolve()
    files = [
        f for each in args.data.iterdir() for f in sorted(each.glob("*.jpg"))[:IMAGES_PER_CLASS]
    ]
    steps = {
        "ours": (time_training, work, "run", link_files(files, work / "photos"), "cache"),
        **{
            f"fastai at {rate}": (
                call_in_subprocess,
                args.baseline_python,
                "train_fastai",
                work / "run/splits.csv",
                rate,
            )
            for rate in RATES
        },
        "our DINOv2": (call_in_subprocess, sys.executable, "time_keras_dinov2"),
        "transformers' DINOv2": (
            call_in_subprocess,
            args.baseline_python,
            "time_transformers_dinov2",
        ),
    }
    rows = []
    for label, (function, *arguments) in steps.items():
        row = get_or_compute(work / "rows", label, lambda f=function, a=arguments: f(*a))
        columns = ("val", "accuracy", "seconds", "images_per_second")
        rows.append({"what": label} | {name: row.get(name, "") for name in columns})
    write_results("against_fastai", rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["call"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
