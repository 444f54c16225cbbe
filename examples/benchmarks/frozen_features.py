"""Benchmarks the linear probe on DINOv2's frozen features, with few images per class.

    python examples/benchmarks/frozen_features.py heads waste flowers fer2013.npz cifar100.npz
    python examples/benchmarks/frozen_features.py rare waste flowers textures
    python examples/benchmarks/frozen_features.py labels waste flowers textures
    python examples/benchmarks/frozen_features.py unknown waste flowers textures

Each draw takes its training images from a pool of at most 220 per class, and is scored on the
rest of the pool by balanced accuracy. With 100 classes the pool has 120 per class, at 112 pixels.
"""

import argparse
import functools
import time
import warnings
from pathlib import Path

import keras
import numpy as np
from harness import write_results
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import keras_mcvsvm as km
from keras_mcvsvm.applications import feature_extraction
from keras_mcvsvm.data import (
    LoadOptions,
    Split,
    directory_scan,
    image_io,
    load_dataset,
    preprocessing,
)
from keras_mcvsvm.data.stratification import compute_class_ranks
from keras_mcvsvm.inference import ood
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.training import linear_probe, model_factory
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.logit_adjustment import compute_sample_weights
from keras_mcvsvm.training.loss_specs import build_loss
from keras_mcvsvm.training.model_selection import compute_column_scales

TOKEN_WIDTH = 384


class FeaturePool:
    """The images of one data set, with `train`'s features and the raw class token."""

    def __init__(self, path):
        self.name, self.path = Path(path).stem, Path(path)
        data = load_dataset(path, LoadOptions(standard_shape=True))
        self.num_classes, self.shape = len(data.class_names), data.image_shape
        has_many_classes = self.num_classes > 50
        settings = km.Settings(backbone="dinov2small", image_size=112 if has_many_classes else None)
        self.config = resolve_config(settings, DatasetInfo.from_dataset(data, settings))
        backbone = model_factory.build_backbone(
            self.config, data.train.images(slice(2)), data.pixel_range, frozen=True
        )
        self.widths, network = feature_extraction.get_feature_widths(backbone), backbone.layers[-1]
        outputs = keras.ops.concatenate([network.output, network.layers[-1].input[0]], axis=1)
        x = backbone.layers[-2].output
        self.extractor = FeatureExtractor(
            keras.Model(backbone.input, keras.Model(network.input, outputs)(x)), cached=True
        )

        splits = list(data.splits.values())
        labels = np.concatenate([split.labels for split in splits])
        # Keep one image per duplicate group to prevent leakage into a draw's test images.
        unique_indices = np.unique(
            np.concatenate([s.duplicate_group_ids for s in splits]), return_index=True
        )[1]
        order = np.random.default_rng(0).permutation(unique_indices)
        is_selected = np.zeros(len(labels), bool)
        max_per_class = 120 if has_many_classes else 220
        is_selected[order[compute_class_ranks(labels[order]) < max_per_class]] = True
        masks = np.split(is_selected, np.cumsum([len(split) for split in splits]))
        rows = np.concatenate(
            [self.extractor.get_features(s.subset(m)) for s, m in zip(splits, masks, strict=False)]
        )
        self.x, self.token = rows[:, :-TOKEN_WIDTH], rows[:, -TOKEN_WIDTH:]
        self.y = labels[is_selected]

    def draw_split(self, counts, seed):
        """Returns the training and test indices, with `counts` training images per class."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        is_train = (
            compute_class_ranks(self.y[order])
            < np.broadcast_to(counts, self.num_classes)[self.y[order]]
        )
        return order[is_train], order[~is_train]

    def fit_probe(self, train, labels, prior="balanced"):
        """Returns the linear probe with its logit adjustment, as `train` would save it."""
        weights = compute_sample_weights(labels, prior)
        samples = Samples(self.x[train], labels, weights, labels.max() + 1)
        probe = linear_probe.fit_cross_validated_head(
            samples, np.arange(len(train)), self.widths, build_loss(self.config), None
        )
        offsets = linear_probe.fit_out_of_fold_adjustment(prior, probe.out_of_fold)
        out_of_fold = probe.out_of_fold._replace(scores=probe.out_of_fold.scores + offsets)
        return probe._replace(bias=probe.bias + offsets, out_of_fold=out_of_fold)

    def compute_features(self, images):
        rows = np.arange(len(images))
        return self.extractor.compute_features(Split(images, rows, rows))[:, :-TOKEN_WIDTH]


def time_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def limit_to_one_thread(function):
    """On two cores, scikit-learn's solver is several times slower with two BLAS threads."""
    return threadpool_limits.wrap(limits=1)(function)


def compute_mean_recall(labels, predicted, classes=None):
    return 100 * recall_score(labels, predicted, labels=classes, average="macro")


def compare_heads(pool, count, seed):
    train, test = pool.draw_split(count, seed)
    labels, test_labels = pool.y[train], pool.y[test]
    head, seconds = time_call(pool.fit_probe, train, labels)
    baseline = make_pipeline(StandardScaler(), LogisticRegressionCV())
    baseline_seconds = time_call(limit_to_one_thread(baseline.fit), pool.token[train], labels)[1]
    weight = head.selection["earlier_weight"]
    scales = compute_column_scales(pool.x[train].var(0), pool.widths, weight)
    scaled = ((pool.x - pool.x[train].mean(axis=0)) * scales)[:, scales > 0]
    logistic = LogisticRegressionCV(alphas=np.logspace(1, -5, 7))
    logistic_seconds = time_call(limit_to_one_thread(logistic.fit), scaled[train], labels)[1]
    return {
        "usual": compute_mean_recall(test_labels, baseline.predict(pool.token[test])),
        "logistic": compute_mean_recall(test_labels, logistic.predict(scaled[test])),
        "mcvsvm": compute_mean_recall(
            test_labels, (pool.x[test] @ head.kernel + head.bias).argmax(axis=1)
        ),
        "usual_s": baseline_seconds,
        "logistic_s": logistic_seconds,
        "mcvsvm_s": seconds,
    }


def average_draws(function, draws):
    results = [function(seed) for seed in range(draws)]
    return {"draws": draws} | {k: float(np.mean([r[k] for r in results])) for k in results[0]}


def benchmark_heads(pool, others):
    for count, draws in zip(
        (5, 20, 100), (2, 1, 1) if pool.num_classes > 50 else (8, 5, 3), strict=True
    ):
        row = average_draws(functools.partial(compare_heads, pool, count), draws)
        error_reduction = 100 * (row["mcvsvm"] - row["usual"]) / (100 - row["usual"])
        yield {"per_class": count, **row, "fewer_errors": error_reduction}


def benchmark_rare_classes(pool, others):
    """Three classes have 6 training images and the others 40: four fifths of 8 and of 50."""

    def evaluate_draw(seed):
        rare_classes = np.random.default_rng(seed).permutation(pool.num_classes)[:3]
        train, test = pool.draw_split(
            np.where(np.isin(range(pool.num_classes), rare_classes), 6, 40), seed
        )
        row = {}
        for prior in ("training", "balanced"):
            head = pool.fit_probe(train, pool.y[train], prior)
            predicted = (pool.x[test] @ head.kernel + head.bias).argmax(axis=1)
            row[f"rare_recall_{prior}"] = compute_mean_recall(pool.y[test], predicted, rare_classes)
            row[f"accuracy_{prior}"] = compute_mean_recall(pool.y[test], predicted)
        return row

    yield average_draws(evaluate_draw, 10)


def benchmark_label_noise(pool, others):
    """Corrupts 5% of 100 labels per class, and reports their recall in the lowest 10% by margin."""

    def evaluate_draw(seed):
        train, rng = pool.draw_split(100, seed)[0], np.random.default_rng(seed)
        train_labels, corrupted = pool.y[train], rng.permutation(len(train))[: len(train) // 20]
        train_labels[corrupted] = (
            train_labels[corrupted] + rng.integers(1, pool.num_classes, len(corrupted))
        ) % pool.num_classes
        scores = pool.fit_probe(train, train_labels).out_of_fold.scores
        is_true_class = np.eye(pool.num_classes, dtype=bool)[train_labels]
        margins = scores[is_true_class] - np.where(is_true_class, -np.inf, scores).max(axis=1)
        return {"found": 100 * np.isin(corrupted, np.argsort(margins)[: len(train) // 10]).mean()}

    yield average_draws(evaluate_draw, 5)


def make_ood_images(pool, others):
    rng, decoding = np.random.default_rng(1), preprocessing.PreprocessingConfig(pool.shape)
    files = [
        f
        for path in others
        for f in rng.permutation(np.array(directory_scan.scan_directory(Path(path)).list_files()))[
            :100
        ]
    ]
    colors = np.r_[np.linspace(0, 255, 16)[:, None].repeat(3, 1), rng.uniform(0, 255, (16, 3))]
    noise = rng.normal(128, np.geomspace(8, 128, 32)[:, None, None, None], (32, *pool.shape))
    return {
        "foreign": np.stack([image_io.decode_image(file, decoding).pixels for file in files]),
        "blank": np.broadcast_to(colors[:, None, None], (32, *pool.shape)).astype("uint8"),
        "noise": noise.clip(0, 255).astype("uint8"),
    }


def benchmark_ood(pool, others):
    """A third of the classes is held out, and the others have 60 training images each."""
    ood_features = {
        k: pool.compute_features(images) for k, images in make_ood_images(pool, others).items()
    }
    outlier_images = ood.generate_outlier_images(pool.shape, (0, 255))
    outliers = pool.extractor.compute_features(outlier_images)[:, :-TOKEN_WIDTH]

    def evaluate_draw(seed):
        ids = np.random.default_rng(seed).permutation(pool.num_classes)
        is_known = ids < pool.num_classes - round(pool.num_classes / 3)
        train, test = pool.draw_split(np.where(is_known, 60, 0), seed)
        train_labels, is_new = ids[pool.y[train]], ~is_known[pool.y[test]]
        head = pool.fit_probe(train, train_labels)
        layer = ood.fit_cross_validated_ood(pool.x[train], head.out_of_fold, outliers)

        def compute_ood_score(x):
            return keras.ops.convert_to_numpy(layer([x, x @ head.kernel + head.bias]))

        logistic = make_pipeline(StandardScaler(), LogisticRegressionCV())
        softmax = logistic.fit(pool.token[train], train_labels).predict_proba(pool.token[test])
        probabilities = km.Calibration.fit(
            head.out_of_fold.scores, train_labels, None
        ).probabilities(pool.x[test] @ head.kernel + head.bias)
        flagged = {"false_alarms": pool.x[test[~is_new]], **ood_features}
        return {
            **{
                name: 100 * np.mean(compute_ood_score(x) > layer.threshold)
                for name, x in flagged.items()
            },
            "auroc": 100 * roc_auc_score(is_new, compute_ood_score(pool.x[test])),
            "auroc_own_softmax": 100 * roc_auc_score(is_new, -probabilities.max(axis=1)),
            "auroc_logistic_softmax": 100 * roc_auc_score(is_new, -softmax.max(axis=1)),
        }

    yield average_draws(evaluate_draw, 8)


STUDIES = {
    "heads": benchmark_heads,
    "rare": benchmark_rare_classes,
    "labels": benchmark_label_noise,
    "unknown": benchmark_ood,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", nargs="+")
    args, rows = parser.parse_args(), []
    for path in args.data:
        pool = FeaturePool(path)
        for row in STUDIES[args.study](pool, [other for other in args.data if other != path]):
            rows.append({"data": pool.name, **row})
            print(rows[-1], flush=True)
    write_results(f"frozen_{args.study}", rows)
