"""The figures of runs, searches and comparisons."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_mcvsvm.data import Dataset
from keras_mcvsvm.data.preprocessing import convert_pixel_range
from keras_mcvsvm.data.stratification import get_class_mask
from keras_mcvsvm.evaluation import fonts
from keras_mcvsvm.evaluation.comparison import Row, get_test_values, group_rows
from keras_mcvsvm.evaluation.predictions import Predictions, select_known_classes
from keras_mcvsvm.layers import SVMHead
from keras_mcvsvm.runs.file_io import write_atomically
from keras_mcvsvm.training.tasks import find_task

type PathFactory = Callable[[str], Path]  # Maps a figure's file name to its path.
_MAX_LABELS = 30  # The number of classes that one figure can label legibly.
_MAX_NAME_LENGTH = 24
_MAX_MATRIX_SIZE = 500  # Above this, adjacent classes share a cell of the confusion matrix.
_MAX_ANNOTATED_SIZE = 15  # Up to this many classes, the cells show their counts.
_MAX_POINTS = 1000
_SAMPLES_PER_CLASS = 7


@contextlib.contextmanager
def _open_figure(
    path: Path, width: float, height: float, names: Iterable[str] = ()
) -> Iterator[Figure]:
    """Yields a figure with fonts that cover `names`, and saves it on exit."""
    # A class name with two dollar signs must not be parsed as mathtext.
    style: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    with matplotlib.rc_context({**style, "font.family": fonts.find_font_families(names)}):
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        with write_atomically(path) as partial:
            figure.savefig(partial)


def _format_label(name: str) -> str:
    is_too_long = len(name) > _MAX_NAME_LENGTH
    return fonts.escape_missing_glyphs(name[: _MAX_NAME_LENGTH - 1] + "…" if is_too_long else name)


def plot_learning_curves(path: Path, history: Mapping[str, Sequence[float]]) -> None:
    task = find_task(history)
    if "l2" in history:  # The exact solver has no epochs.
        values = dict(zip(history["l2"], history[f"val_{task.metric}"], strict=True))
        plot_accuracy_by_value(path, "L2 strength", values, task.title)
        return
    names = [name for name in (task.metric, "loss", "hinge", "scatter") if name in history]
    with _open_figure(path, 3.2 * len(names), 3) as figure:
        for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
            epochs = range(1, len(history[name]) + 1)
            axes.plot(epochs, history[name], ".-", label="training")
            axes.plot(epochs, history[f"val_{name}"], ".-", label="validation")
            axes.set(title=name.replace("_", " "), xlabel="epoch")
        figure.axes[0].legend()


def _plot_confusion_matrix(
    path: Path, labels: np.ndarray, predictions: np.ndarray, names: Sequence[str]
) -> None:
    size = min(len(names), _MAX_MATRIX_SIZE)
    counts = np.histogram2d(labels, predictions, size, [[0, len(names)]] * 2)[0]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    with _open_figure(path, 7, 6, names[:_MAX_LABELS]) as figure:
        axes = figure.subplots()
        extent = (-0.5, len(names) - 0.5, len(names) - 0.5, -0.5)
        image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, extent=extent)
        figure.colorbar(image, label="fraction of the true class")
        axes.set(title="Confusion matrix", xlabel="predicted class", ylabel="true class")
        if len(names) <= _MAX_LABELS:
            axes.set_xticks(range(len(names)), list(map(_format_label, names)), rotation=90)
            axes.set_yticks(range(len(names)), list(map(_format_label, names)))
        for row, column in np.argwhere(counts) if len(names) <= _MAX_ANNOTATED_SIZE else ():
            color = "white" if fractions[row, column] > 0.5 else "black"
            text = f"{counts[row, column]:.0f}"
            axes.text(column, row, text, ha="center", va="center", color=color)


def _plot_precision_recall(path: Path, metrics: dict[str, Any]) -> None:
    """Plots each class that has an image at its threshold. Its area grows with its images."""
    recalls, counts = metrics["per_class_recall"], metrics["per_class_images"]
    names = [name for name in counts if counts[name]]
    points = [(recalls[name], metrics["per_class_precision"][name] or 0) for name in names]
    with _open_figure(path, 6, 5.5, names[:_MAX_ANNOTATED_SIZE]) as figure:
        axes, max_count = figure.subplots(), max(counts.values())
        sizes = [10 + 200 * counts[name] / max_count for name in names]
        x, y = np.transpose(points)
        axes.scatter(x, y, s=sizes, alpha=0.5)
        for name, point in zip(names, points, strict=True):
            if len(names) <= _MAX_ANNOTATED_SIZE:
                axes.annotate(
                    _format_label(name), point, (0, 9), textcoords="offset points", ha="center"
                )
        axes.set(title="Each class at its threshold", xlabel="recall", ylabel="precision")
        axes.set(xlim=(-0.05, 1.08), ylim=(-0.05, 1.08))


def plot_per_class_accuracy(
    path: Path, accuracies: Mapping[str, float | None], title: str = "Recall"
) -> None:
    recalls = sorted((value, name) for name, value in accuracies.items() if value is not None)
    values, names = zip(*recalls[:_MAX_LABELS], strict=True)
    with _open_figure(path, 6, 1.2 + 0.22 * len(names), names) as figure:
        axes = figure.subplots()
        axes.bar_label(axes.barh(range(len(names)), values), fmt="{:.1%}", padding=2)
        axes.set_yticks(range(len(names)), list(map(_format_label, names)))
        suffix = f", the lowest {_MAX_LABELS}" if len(recalls) > _MAX_LABELS else ""
        axes.set(title=f"{title} by class{suffix}", xlim=(0, 1.15))


def plot_features(
    path: Path, features: np.ndarray, labels: np.ndarray, names: Sequence[str], ratio: float | None
) -> None:
    indices = np.random.default_rng(0).permutation(len(labels))[:_MAX_POINTS]
    points, labels = _embed_features(features[indices]), labels[indices]
    with _open_figure(path, 6.5, 6, names[:_MAX_LABELS]) as figure:
        axes = figure.subplots()
        x, y = points.T
        axes.scatter(x, y, s=8, c=labels % 10, cmap="tab10", vmin=-0.5, vmax=9.5, alpha=0.6)
        for label in np.unique(labels) if len(names) <= _MAX_LABELS else ():
            x, y = np.median(points[labels == label], axis=0)
            axes.text(x, y, _format_label(names[label]), weight="bold", ha="center", va="center")
        summary = "" if ratio is None else f"; within / between-class scatter = {ratio:.3g}"
        axes.set(title=f"Test features by t-SNE{summary}", xticks=[], yticks=[])


def _embed_features(features: np.ndarray) -> np.ndarray:
    """Embeds in two dimensions by t-SNE. PCA would fail, as each class has its own axis."""
    from sklearn.manifold import TSNE

    if len(features) < 3:
        return np.eye(len(features), 2)
    perplexity = min(30, len(features) / 3)
    embedding = TSNE(perplexity=perplexity, max_iter=350, init="random", random_state=0)
    return embedding.fit_transform(features)


def _plot_image_grid(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Plots a column of images, with values from 0 to 1, for each of the first classes."""
    names = list(columns)[:_MAX_LABELS]
    row_count = max(len(columns[name]) for name in names)
    with _open_figure(path, 1.0 * len(names), 0.9 * row_count + 0.5, names) as figure:
        for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
            axes.set(title=_format_label(name), anchor="N")
            axes.set_axis_off()
            if len(columns[name]):
                strip = np.concatenate(list(columns[name])).clip(0, 1)
                axes.imshow(np.broadcast_to(strip, (*strip.shape[:2], 3)))


def plot_accuracy_curves(
    path: Path,
    name: str,
    curves: Mapping[float, Sequence[float]],
    steps_per_epoch: int,
    metric: str = "accuracy",
) -> None:
    with _open_figure(path, 6, 4) as figure:
        axes = figure.subplots()
        for value, curve in sorted(curves.items()):
            steps = steps_per_epoch * np.arange(1, len(curve) + 1)
            axes.plot(steps, curve, ".-", label=f"{name} = {value:.3g}")
        axes.set(xlabel="step", ylabel=f"validation {metric}", title=f"The best run at each {name}")
        axes.legend()


def plot_accuracy_by_value(
    path: Path, name: str, accuracies: Mapping[float, float], metric: str = "accuracy"
) -> None:
    with _open_figure(path, 5, 3.5) as figure:
        axes = figure.subplots()
        axes.plot(*zip(*sorted(accuracies.items()), strict=True), "o-")
        axes.set(xlabel=name, ylabel=f"validation {metric}")
        if min(accuracies) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:.3g}")
            axes.set_xticks(sorted(accuracies)[:: 1 + len(accuracies) // 8])
            axes.set_xticks([], minor=True)


def plot_comparison(path: Path, rows: Sequence[Row]) -> None:
    """Plots a panel per data set and backbone, with a point for each seed that did not diverge."""
    groups = group_rows(rows)
    column_count = min(len(groups), 3)
    row_count = math.ceil(len(groups) / column_count)
    with _open_figure(path, 4.2 * column_count, 2.6 * row_count, groups) as figure:
        for index, (title, group) in enumerate(groups.items(), 1):
            axes = figure.add_subplot(row_count, column_count, index)
            task, losses = get_test_values(group)
            labels = []
            for row, (loss, seeds) in enumerate(losses.items()):
                percents = 100 * np.array(seeds, float)  # None becomes NaN, which is not drawn
                axes.plot(percents, [row] * len(seeds), "o", alpha=0.6)
                axes.plot(percents.mean(), row, "k|", markersize=16)
                labels.append(f"{loss}\n({seeds.count(None)} diverged)" if None in seeds else loss)
            axes.set_yticks(range(len(losses)), labels)
            axes.set_ylim(len(losses) - 0.5, -0.5)
            axes.set(title=fonts.escape_missing_glyphs(title), xlabel=f"test {task.title}, %")


def plot_test_results(
    get_path: PathFactory,
    scored: Sequence[Predictions],
    names: Sequence[str],
    metrics: dict[str, Any],
) -> None:
    if not any(metrics["per_class_images"].values()):  # No multi-label image has a class.
        return
    if precisions := metrics.get("per_class_average_precision"):
        _plot_precision_recall(get_path("precision_recall.png"), metrics)
        path = get_path("per_class_average_precision.png")
        plot_per_class_accuracy(path, precisions, "Average precision")
        return
    labels, predicted = select_known_classes(scored, "labels", "predicted")
    _plot_confusion_matrix(get_path("confusion_matrix.png"), labels, predicted, names)
    plot_per_class_accuracy(get_path("per_class_accuracy.png"), metrics["per_class_accuracy"])


def plot_linear_model(
    get_path: PathFactory, head: keras.Layer, data: Dataset, size: int = 0
) -> None:
    """Plots each class's sample images, and its weights as an image (`size` x `size`, if given)."""
    shape = (size, size, data.image_shape[2]) if size else data.image_shape
    names = data.class_names[:_MAX_LABELS]
    samples = {}
    for label, name in enumerate(names):
        indices = np.flatnonzero(get_class_mask(data.train.labels, label))
        images = data.train.images(indices[:_SAMPLES_PER_CLASS])
        samples[name] = convert_pixel_range(images.astype("float32"), data.pixel_range, (0, 1))
    _plot_image_grid(get_path("samples.png"), samples)
    kernel = keras.ops.convert_to_numpy(head.kernel).T
    if isinstance(head, SVMHead):
        variance = head.normalization.moving_variance.numpy()
        kernel = kernel / np.sqrt(variance + head.normalization.epsilon)
    weights = ((kernel - kernel.min()) / (np.ptp(kernel) or 1)).reshape(-1, 1, *shape)
    _plot_image_grid(get_path("weights.png"), dict(zip(names, weights, strict=False)))
