"""Benchmarks the multi-label linear probe against one-vs-rest logistic regression.

    python examples/benchmarks/multi_label.py waste birds

The arguments are directories of JPEG photos, each in a directory named after its class. They are
tiled into mosaics, of which the last are the test set, and each draw trains on some of the others.
Both heads get DINOv2-small's features, and select their regularization and the weight of the
intermediate features by cross-validation on the training mosaics.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from harness import write_results
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from threadpoolctl import threadpool_limits

import keras_mcvsvm as km
from keras_mcvsvm.applications.feature_extraction import get_feature_widths
from keras_mcvsvm.data import Split
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.inference.label_calibration import MultiLabelCalibration
from keras_mcvsvm.linear.model_selection import assign_folds
from keras_mcvsvm.linear.samples import Samples
from keras_mcvsvm.ops.average_precision import compute_mean_average_precision
from keras_mcvsvm.training import linear_probe, model_factory
from keras_mcvsvm.training.config_resolution import DatasetInfo, resolve_config
from keras_mcvsvm.training.loss_specs import build_loss
from keras_mcvsvm.training.model_selection import compute_column_scales

TILE_SIZE = 112
# By image size: the number of mosaics, how many are test images, and the draws by training size.
PROTOCOLS = {224: (940, 400, {150: 5, 400: 3}), 112: (1934, 700, {400: 3})}
# These have the sizes of the probe's two grids.
ALPHAS, INTERMEDIATE_WEIGHTS = np.logspace(0.25, -5, 8), (0.1, 0.0, 0.3, 1.0, 3.0)


def build_mosaics(directories):
    """Returns mosaics of one to four photos, and their multi-hot labels. No photo is reused."""
    files = [file for path in directories for file in sorted(Path(path).rglob("*.jpg"))]
    names = sorted({file.parent.name for file in files})
    rng, images, labels = np.random.default_rng(0), [], []
    files = [files[index] for index in rng.permutation(len(files))]
    while files:
        image, row = Image.new("RGB", (2 * TILE_SIZE,) * 2, "gray"), np.zeros(len(names), "uint8")
        for cell in rng.permutation(4)[: min(rng.integers(1, 5), len(files))]:
            file = files.pop()
            with Image.open(file) as photo:
                tile = photo.convert("RGB").resize((TILE_SIZE,) * 2, Image.Resampling.BILINEAR)
            image.paste(tile, (cell % 2 * TILE_SIZE, cell // 2 * TILE_SIZE))
            row[names.index(file.parent.name)] = 1
        images.append(np.asarray(image))
        labels.append(row)
    return np.stack(images), np.stack(labels)


def extract_features(images, labels, image_size):
    """Returns `train`'s features, the widths of their blocks, and its configuration."""
    info = DatasetInfo(len(images), image_size, labels.shape[1], multi_label=True)
    config = resolve_config(km.Settings(backbone="dinov2small", image_size=image_size), info)
    backbone = model_factory.build_backbone(config, images[:2], (0, 255), frozen=True)
    split = Split(images, np.arange(len(images)), labels)
    features = FeatureExtractor(backbone, cached=True).get_features(split)
    return features, get_feature_widths(backbone), config


def predict_logistic(x, labels, queries, alphas):
    """Returns scores `(len(alphas), len(queries), K)`, centered on those of the training images."""
    mean = x.mean(axis=0)
    basis = np.linalg.qr((x - mean).T)[0]  # The optimum lies in this span, where fitting is faster.
    x, queries = (x - mean) @ basis, (queries - mean) @ basis
    scores = np.zeros((len(alphas), len(queries), labels.shape[1]))
    for column in np.flatnonzero(labels.any(axis=0)):
        model = LogisticRegression(warm_start=True, tol=1e-6, max_iter=1000)
        for index, alpha in enumerate(alphas):
            model.set_params(alpha=alpha).fit(x, labels[:, column])
            scores[index, :, column] = queries @ model.coef_[0]
    return scores


def tune_logistic(x, labels, test_x, widths):
    """Searches `alpha`, and then the weight. Returns the best pair, and every pair's scores."""
    folds, out_of_fold, test_scores = assign_folds(labels), {}, {}

    def cross_validate(weight, alphas):
        scales = compute_column_scales(x.var(axis=0), widths, weight).astype("float64")
        scaled, scores = x * scales, np.empty((len(alphas), *labels.shape))
        for mask in (folds == fold for fold in np.unique(folds)):
            scores[:, mask] = predict_logistic(scaled[~mask], labels[~mask], scaled[mask], alphas)
        keys, full = (
            [(weight, a) for a in alphas],
            predict_logistic(scaled, labels, test_x * scales, alphas),
        )
        out_of_fold.update(zip(keys, scores, strict=True))
        test_scores.update(zip(keys, full, strict=True))
        return max(
            out_of_fold, key=lambda k: compute_mean_average_precision(out_of_fold[k], labels)
        )

    best = cross_validate(INTERMEDIATE_WEIGHTS[0], ALPHAS)
    for weight in INTERMEDIATE_WEIGHTS[1:]:
        best = cross_validate(weight, best[1:])
    return best, out_of_fold, test_scores


def score_head(out_of_fold, labels, scores, test_labels):
    """Returns the mean average precision, and the macro F1 at the out-of-fold thresholds."""
    predicted = scores > MultiLabelCalibration.fit(out_of_fold, labels, None).score_thresholds
    f1 = f1_score(test_labels, predicted, average="macro")
    return 100 * average_precision_score(test_labels, scores), 100 * f1


def compare_heads(x, labels, test_x, test_labels, widths, config):
    samples = Samples(x, labels, np.ones(len(x)), labels.shape[1])
    probe = linear_probe.fit_cross_validated_head(
        samples, np.arange(len(x)), widths, build_loss(config), None
    )
    scores = test_x @ probe.kernel + probe.bias
    mcvsvm, mcvsvm_f1 = score_head(probe.out_of_fold.scores, labels, scores, test_labels)
    best, out_of_fold, candidates = tune_logistic(x, labels, test_x, widths)
    logistic, logistic_f1 = score_head(out_of_fold[best], labels, candidates[best], test_labels)
    row = {"mcvsvm": mcvsvm, "logistic": logistic, "difference": mcvsvm - logistic}
    # An upper bound for the baseline: its best candidate on the test images.
    bound = 100 * max(average_precision_score(test_labels, each) for each in candidates.values())
    return row | {"logistic_bound": bound, "mcvsvm_f1": mcvsvm_f1, "logistic_f1": logistic_f1}


@threadpool_limits.wrap(limits=1)
def benchmark_draws(image_size, features, labels, widths, config):
    _, test_count, draws = PROTOCOLS[image_size]
    test, rows = (features[-test_count:], labels[-test_count:]), []
    for size, draw_count in draws.items():
        for seed in range(draw_count):
            train = np.random.default_rng(seed).permutation(len(labels) - test_count)[:size]
            row = compare_heads(features[train], labels[train], *test, widths, config)
            rows.append({"image_size": image_size, "training_images": size, "draw": seed} | row)
            print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+")
    mosaics, rows = build_mosaics(parser.parse_args().directories), []
    for image_size, (count, *_) in PROTOCOLS.items():
        images, labels = (array[:count] for array in mosaics)
        features, widths, config = extract_features(images, labels, image_size)
        rows += benchmark_draws(image_size, features, labels, widths, config)
    write_results("multi_label", rows)
