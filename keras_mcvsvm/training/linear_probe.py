"""Solves a head exactly on fixed features, with L2 selected on validation data or by folds."""

import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_mcvsvm.data import Split, groups
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import FeatureExtractor, apply_in_batches
from keras_mcvsvm.inference.ood import OutOfFold
from keras_mcvsvm.layers import SVMHead
from keras_mcvsvm.limits import MAX_BYTES
from keras_mcvsvm.linear import model_selection as linear
from keras_mcvsvm.linear.lbfgs import ConvergenceError, limit_blas_threads
from keras_mcvsvm.linear.samples import MAX_RANK, MAX_SCORES, Samples
from keras_mcvsvm.linear.solver import Head, LinearProblem
from keras_mcvsvm.training.config import TrainingConfig
from keras_mcvsvm.training.logit_adjustment import compute_sample_weights
from keras_mcvsvm.training.loss_specs import build_loss
from keras_mcvsvm.training.model_selection import compute_column_scales, select_probe_parameters
from keras_mcvsvm.training.tasks import get_task

_log = logging.getLogger(__name__)
# L2 strengths as multiples of the mean feature variance; for a refit, also of the loss's curvature.
_L2_FACTORS, _REFIT_L2_FACTORS = 10.0 ** np.arange(1.5, -4.1, -0.5), 5.0 ** -np.arange(5)
_PROBE_TOLERANCE = 1e-4
_MAX_SELECTION_GROUP_SIZE = 200  # Leaving a group out takes cubic time in its size.
# Below this ratio of variance to mean square, a refit would amplify float32 rounding errors.
_MIN_REFIT_VARIANCE = 1e-4


class Probe(NamedTuple):
    """A cross-validated head, before the logit adjustment."""

    kernel: np.ndarray
    bias: np.ndarray
    out_of_fold: OutOfFold
    selection: dict[str, float]


def get_max_samples(feature_count: int) -> int:
    """Returns how many float32 feature vectors fit in memory, with the solver's own copy."""
    count = MAX_BYTES // (2 * 4 * feature_count)
    return count if feature_count <= MAX_RANK else min(count, MAX_RANK)


def check_solver_limits(images: int, features: int, classes: int, advice: str) -> None:
    if images * classes > MAX_SCORES:
        problem = f"in {classes:,} classes exceed the solver's limit of {MAX_SCORES:,} scores"
    elif images > get_max_samples(features):
        problem = f"of {features} features are too many to solve in memory"
    else:
        return
    raise ValueError(f"{images:,} images {problem}. {advice}")


def extract_samples(
    extractor: FeatureExtractor, splits: Sequence[Split], prior: str, num_classes: int
) -> Samples:
    parts = [extractor.get_features(split) for split in splits]
    features = parts[0] if len(parts) == 1 else np.concatenate(parts)
    labels = np.concatenate([split.labels for split in splits])
    return Samples(features, labels, compute_sample_weights(labels, prior), num_classes)


def _compute_adjusted_scores(
    config: TrainingConfig, train: Samples, val: Samples, head: Head, weighted: bool
) -> np.ndarray:
    scores = val.features @ head[0] + head[1]
    return scores + config.task.fit_offsets(
        config.prior, train.labels, scores, val.labels, weighted
    )


def fit_validated_head(
    config: TrainingConfig, train: Samples, val: Samples, logged_split: Split | None
) -> tuple[linear.Solution, dict[str, list[float]]]:
    """Returns the solution with the best validation metric under the prior, and the path.

    Each step is logged if `logged_split` is the split of `val`.
    """
    problem, values, solutions = LinearProblem(train, build_loss(config)), [], []
    task = config.task

    def score_head(kernel: np.ndarray, bias: np.ndarray) -> float:
        scores = _compute_adjusted_scores(config, train, val, (kernel, bias), weighted=True)
        values.append(task.compute_metric(scores, val.labels))
        return task.compute_metric(scores, val.labels, config.prior)

    grid = _L2_FACTORS * problem.mean_variance * problem.loss_scale
    for solution in linear.solve_l2_path(
        problem, grid if config.select_l2 else [config.l2], score_head
    ):
        solutions.append(solution)
        if logged_split:
            text = task.describe_metric(values[-1], [logged_split])
            _log.info("l2 = %.3g: validation %s %s", solution.l2, task.title, text)
    history = {"l2": [solution.l2 for solution in solutions], f"val_{task.metric}": values}
    return max(solutions, key=lambda solution: solution.score), history


def refit_head(
    config: TrainingConfig,
    classifier: Classifier,
    extractor: FeatureExtractor,
    train_split: Split,
    val_split: Split,
) -> bool:
    """Sets a trained head to its optimum if that raises the validation metric; returns whether."""
    head, prior = classifier.head, config.prior

    def extract_head_inputs(split: Split) -> Samples:
        samples = extract_samples(extractor, [split], prior, head.kernel.shape[1])
        if not isinstance(head, SVMHead):
            return samples
        x = samples.features
        return samples._replace(
            features=apply_in_batches(head.normalize_features, np.empty_like(x), x)
        )

    def score_head(kernel: np.ndarray, bias: np.ndarray, weighted: bool = True) -> float:
        scores = _compute_adjusted_scores(config, train, val, (kernel, bias), weighted)
        return config.task.compute_metric(scores, val.labels, prior)

    train = extract_head_inputs(train_split.sample(get_max_samples(head.kernel.shape[0])))
    if (train.labels == train.labels[:1]).all():
        return False
    val, problem = extract_head_inputs(val_split), LinearProblem(train, build_loss(config))
    if problem.mean_variance < _MIN_REFIT_VARIANCE * np.square(val.features).mean():
        return False
    best_score = initial_score = score_head(head.kernel.numpy(), head.bias.numpy(), weighted=False)
    l2_values = _REFIT_L2_FACTORS * problem.mean_variance * problem.hinge_curvature
    with contextlib.suppress(ConvergenceError):  # The trained head is then kept.
        for solution in linear.solve_l2_path(
            problem, l2_values, score_head, linear.COARSE_TOLERANCE
        ):
            if solution.score > best_score:
                best_score = solution.score
                head.kernel.assign(solution.kernel)
                head.bias.assign(solution.bias)
    return best_score > initial_score


def fit_cross_validated_head(
    samples: Samples,
    group_ids: np.ndarray,
    widths: Sequence[int],
    loss: keras.Loss,
    l2: float | None,
    has_groups: bool = False,
) -> Probe:
    """Selects the weight of the feature blocks of sizes `widths`, and `l2` if it is None.

    Without `has_groups`, equal `group_ids` are near-duplicates, which one image can represent.
    """
    x, labels, weights, num_classes, _ = samples
    # Assign folds per group to prevent label leakage.
    _, firsts, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    if has_groups:
        folds = linear.assign_group_folds(labels, inverse)
        rows = np.flatnonzero(groups.rank_within_groups(inverse) < _MAX_SELECTION_GROUP_SIZE)
    else:
        folds, rows = linear.assign_folds(labels[firsts])[inverse], firsts
    with limit_blas_threads(len(labels) * min(x.shape) ** 2 // 8):
        parameters = select_probe_parameters(
            Samples(x[rows], labels[rows], weights[rows], num_classes),
            widths,
            inverse[rows] if has_groups else None,
        )
        scales = compute_column_scales(x.var(axis=0), widths, parameters.earlier_weight)
        columns = np.flatnonzero(scales) if scales.any() else np.arange(1)
        scaled = x[:, columns]
        scaled *= scales[columns]
        problem = LinearProblem(samples._replace(features=scaled), loss, precise=False)
        if l2 is None:  # Ridge regression approximates only a loss with the scatter term.
            ridge_l2 = parameters.ridge * problem.ridge_unit
            l2_folds = folds if has_groups else None
            l2 = ridge_l2 if problem.has_scatter else linear.select_l2(problem, l2_folds)
        kernel = np.zeros((len(scales), num_classes), "float32")
        kernel[columns], bias = problem.solve(l2, _PROBE_TOLERANCE)
        out_of_fold = OutOfFold(labels, linear.predict_out_of_fold(problem, folds, l2), folds)
    selection = {**parameters._asdict(), "l2": l2}
    return Probe(kernel * scales[:, None], bias.astype("float32"), out_of_fold, selection)


def fit_out_of_fold_adjustment(prior: str, out_of_fold: OutOfFold) -> np.ndarray:
    labels, scores, folds = out_of_fold
    task = get_task(multi_label=labels.ndim == 2)
    return task.fit_offsets(prior, labels, scores[folds >= 0], labels[folds >= 0], True)
