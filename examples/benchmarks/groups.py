"""Compares the accuracy that `train` reports with the accuracy on objects that it never saw.

    python examples/benchmarks/groups.py accuracy DATA WORK
    python examples/benchmarks/groups.py scaling DATA WORK

DATA has the directories `eth80` (CLASS/OBJECT/view.png), `solar` (ELPV, with a `labels.csv` of
path, defect probability, cell type and module), `waste`, `aerial` and `birds` (CUB-200-2011).
Subsets of them are written to WORK, each as `given/` and `new/`, and loaded at 112 pixels.
"""

import argparse
import hashlib
import shutil
import time
from pathlib import Path

import numpy as np
from harness import write_results
from PIL import Image, ImageEnhance, ImageOps

import keras_mcvsvm as km
from keras_mcvsvm.data import LoadOptions, load_dataset
from keras_mcvsvm.data.dataset import RawDataset, RawSplit
from keras_mcvsvm.data.eval_data import load_evaluation_data
from keras_mcvsvm.data.feature_groups import find_feature_groups
from keras_mcvsvm.data.readers.group_sources import attach_file_groups
from keras_mcvsvm.evaluation import evaluator
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.training import config_resolution as resolution
from keras_mcvsvm.training.devices import select_devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer

IMAGE_SIZE = 112
BACKBONES = {}  # Shared by the data sets, so that the network is built and traced once.


def copy_file(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def hash_name(name):
    return hashlib.md5(str(name).encode()).hexdigest()


def write_eth80(data, work):
    """Every fourth view. Objects 8 to 10 of each class are new."""
    for directory in data.glob("eth80/*/*/"):
        part, label = "new" if int(directory.name) > 7 else "given", directory.parent.name
        for file in sorted(directory.glob("*.png"))[::4]:
            copy_file(file, work / "eth80" / part / label / directory.name / file.name)
            copy_file(file, work / "eth80_flattened" / part / label / file.name)
            copy_file(file, work / "eth80_renamed" / part / label / f"{hash_name(file.name)}.png")


def write_solar(data, work):
    """Every eighth cell. Every fourth module is new."""
    rows = [line.split() for line in (data / "solar/labels.csv").read_text().splitlines()][::8]
    for part in ("given", "new"):
        selected = [row for row in rows if (int(row[3]) % 4 == 0) == (part == "new")]
        for row in selected:
            copy_file(data / "solar" / row[0], work / "solar" / part / row[0])
        lines = ["file,label,type,module", *map(",".join, selected)]
        (work / "solar" / part / "labels.csv").write_text("\n".join(lines))


def augment_image(image, rng):
    image = ImageOps.mirror(image) if rng.random() < 0.5 else image
    image, size = image.rotate(rng.uniform(-15, 15)), np.array(image.size)
    crop_size = size * rng.uniform(0.7, 0.9)
    corner = rng.uniform(0, size - crop_size)
    image = image.resize((256, 192), box=(*corner, *(corner + crop_size)))
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2))


def write_photos(directories, target, given_count, new_count):
    """Returns the given files of each class."""
    rng, given = np.random.default_rng(0), {}
    for directory in directories:
        files = rng.permutation(np.array(sorted(directory.glob("*.jpg"))))
        for index, file in enumerate(files[: given_count + new_count]):
            part = "given" if index < given_count else "new"
            copy_file(file, target / part / directory.name / file.name)
        given[directory.name] = files[:given_count]
    return given


def write_waste(data, work):
    """The augmented sets have four versions of 25 photos per class, and the same new photos."""
    rng = np.random.default_rng(0)
    given = write_photos(sorted(data.glob("waste/*/")), work / "waste", 40, 25)
    for name in ("waste_roboflow", "waste_renamed"):
        shutil.copytree(work / "waste/new", work / name / "new")
    for label, files in given.items():
        (directory := work / "waste_roboflow/given" / label).mkdir(parents=True)
        for index, file in enumerate(np.repeat(files[:25], 4)):
            digest = hash_name(f"{label}{index}")
            path = directory / f"{file.stem}_jpg.rf.{digest}.jpg"
            augment_image(Image.open(file), rng).save(path)
            copy_file(path, work / "waste_renamed/given" / label / f"{digest}.jpg")


def write_datasets(data, work):
    write_eth80(data, work)
    write_solar(data, work)
    write_waste(data, work)
    write_photos(sorted(data.glob("aerial/*/")), work / "aerial", 30, 15)
    write_photos(sorted(data.glob("birds/train/*/"))[:10], work / "birds", 20, 10)


def fit_run(source, groups=True):
    """Runs the steps of `train` that determine the model. Returns the data, result and model."""
    settings, devices = (
        km.Settings(image_size=IMAGE_SIZE, groups=groups),
        select_devices("auto", "auto"),
    )
    data = load_dataset(source, resolution.get_load_options(settings))
    config = resolution.resolve_config(
        settings, resolution.DatasetInfo.from_dataset(data, settings)
    )
    trainer = Trainer(data, devices)
    trainer._extractors = {key: FeatureExtractor(b, cached=True) for key, b in BACKBONES.items()}
    trainer.regroup_data(config)
    result = trainer.fit(config, FitOptions(None))
    BACKBONES.update({key: each.backbone for key, each in trainer._extractors.items()})
    return trainer.data, result, evaluator.calibrate_classifier(result, trainer.data)


def measure_accuracy(directory, groups):
    data, result, classifier = fit_run(directory / "given", groups)
    metrics = evaluator.evaluate_test_split(result, classifier, data)[1]
    new = load_evaluation_data(directory / "new", data.preprocessing, data.class_names).splits[
        "all"
    ]
    outputs = classifier.predict_from_features(result.extractor.get_features(new))
    return {
        "data": directory.name,
        "option": "" if groups else "--no-groups",
        "grouped_by": data.group_source,
        "images": sum(map(len, data.splits.values())),
        "groups": len(set().union(*(split.group_ids for split in data.splits.values()))),
        "validation": 100 * metrics["val_accuracy"],
        "reported": 100 * metrics["test_accuracy"],
        "interval_low": 100 * metrics["test_interval"][0],
        "interval_high": 100 * metrics["test_interval"][1],
        "new_images": len(new),
        "new": 100 * float(np.mean(outputs["scores"].argmax(axis=1) == new.labels)),
        "new_flagged": 100 * float(outputs["unknown"].mean()),
    }


def benchmark_accuracy(work):
    for directory in sorted(work.glob("*/")):
        yield (row := measure_accuracy(directory, groups=True))
        if row["grouped_by"] and directory.name in ("eth80", "solar", "waste_roboflow"):
            yield measure_accuracy(directory, groups=False)


def benchmark_scaling(_):
    """CPU seconds for frame names, and for features of 384 values, in 10 classes."""
    for count in (2_000, 20_000, 200_000):
        rng, ids = np.random.default_rng(0), np.arange(count) // 5
        labels, start = ids % 10, time.process_time()
        files = [f"data/{k % 10}/clip{k}_frame{i}.jpg" for i, k in enumerate(ids.tolist())]
        raw = RawDataset({"train": RawSplit(None, labels, files)}, list("0123456789"), None)
        assert attach_file_groups(raw, Path("data"), [], LoadOptions()).group_source
        row = {"images": count, "paths_s": time.process_time() - start}
        features = rng.standard_normal((count // 5, 384), "float32")[ids]
        features += 0.3 * rng.standard_normal(features.shape, "float32")
        start = time.process_time()
        clusters = find_feature_groups(features, labels, np.arange(count))
        row["features_s"] = time.process_time() - start
        yield row | {"groups": count // 5, "clusters": int(clusters.max()) + 1}


STUDIES = {"accuracy": benchmark_accuracy, "scaling": benchmark_scaling}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args, rows = parser.parse_args(), []
    if not args.work.exists():
        write_datasets(args.data, args.work)
    for row in STUDIES[args.study](args.work):
        rows.append(row)
        print(row, flush=True)
    write_results(f"groups_{args.study}", rows)
