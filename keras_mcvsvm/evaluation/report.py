"""Writes the self-contained page `report.html`, and `predictions.csv`."""

import base64
import dataclasses
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from keras_mcvsvm.data import Split
from keras_mcvsvm.data.preprocessing import convert_to_uint8
from keras_mcvsvm.evaluation.predictions import Predictions, concatenate_field
from keras_mcvsvm.formatting import escape_text
from keras_mcvsvm.runs.file_io import write_atomically, write_csv

_MAX_ERRORS, _MAX_LABEL_ISSUES, _MAX_DUPLICATE_GROUPS, _MAX_GROUP_SIZE = 36, 60, 24, 4
_THUMBNAIL_SIZE = 160
_FIGURE_TITLES = {
    "confusion_matrix.png": "Confusion matrix",
    "per_class_accuracy.png": "Recall by class",
    "precision_recall.png": "Precision and recall",
    "per_class_average_precision.png": "Average precision by class",
    "features.png": "Features of the test images",
    "learning_curves.png": "Learning curves",
    "samples.png": "Sample images",
    "weights.png": "Each class's weights",
}
# The columns of the class table, by their key in the metrics. The first that exists sorts it.
_CLASS_COLUMNS = {
    "per_class_average_precision": "Average precision",
    "per_class_accuracy": "Recall",
    "per_class_recall": "Recall",
    "per_class_precision": "Precision",
    "per_class_threshold": "Threshold",
}
type Sample = tuple[Predictions, int]  # A split's predictions, and an index into them.


@dataclasses.dataclass(frozen=True)
class Report:
    title: str
    findings: Sequence[str]
    metrics: dict[str, Any]
    class_names: Sequence[str]
    pixel_range: tuple[float, float] | None  # None if the inputs are not images.
    scored: Sequence[Predictions]  # The splits that `metrics` describes.
    others: Sequence[Predictions] = ()  # Searched only for label issues and near-duplicates.

    def write(self, get_path: Callable[[str], Path], figures: Sequence[Path]) -> None:
        splits = [*self.scored, *self.others]
        rows = [row for split in splits for row in split.rows(self.class_names)]
        write_csv(get_path("predictions.csv"), rows)
        confidence = concatenate_field(self.scored, "error_confidence")
        errors = _sort_samples(self.scored, concatenate_field(self.scored, "is_wrong"), -confidence)
        margins = concatenate_field(splits, "margin")
        label_issues = _sort_samples(splits, margins < 0, margins)
        columns = {key: title for key, title in _CLASS_COLUMNS.items() if key in self.metrics}
        groups = _group_duplicates(splits)
        figure_paths = {path.name: path for path in figures}
        page = _load_template().render(
            title=self.title,
            summary=self.findings,
            multi_label=splits[0].labels.ndim == 2,
            has_images=self.pixel_range is not None,
            columns=list(columns.values()),
            classes=self._list_class_metrics(list(columns)),
            figures=[
                (title, _encode_data_uri(figure_paths[name].read_bytes(), "png"))
                for name, title in _FIGURE_TITLES.items()
                if name in figure_paths
            ],
            errors=self._make_cards(errors[:_MAX_ERRORS]),
            error_count=len(errors),
            label_issues=self._make_cards(label_issues[:_MAX_LABEL_ISSUES]),
            label_issue_count=len(label_issues),
            has_in_sample_scores=not concatenate_field(splits, "held_out").all(),
            groups=[self._make_cards(g[:_MAX_GROUP_SIZE]) for g in groups[:_MAX_DUPLICATE_GROUPS]],
            group_count=len(groups),
        )
        with write_atomically(get_path("report.html")) as partial:
            partial.write_text(page, encoding="utf-8")

    def _list_class_metrics(self, keys: list[str]) -> list[dict[str, Any]]:
        """Returns a row per class, sorted by the first key. Classes without an image come last."""
        rows = [
            {"name": name, "images": count, "rates": [self.metrics[key][name] for key in keys]}
            for name, count in self.metrics["per_class_images"].items()
        ]
        return sorted(rows, key=lambda row: (not row["images"], row["rates"][0] or 0))

    def _make_cards(self, samples: list[Sample]) -> list[dict[str, Any]]:
        return [
            {
                **predictions.get_row(index, self.class_names),
                "image": self._encode_thumbnail(predictions.split, index),
                # A report may be shared, so it omits the directories above the class's.
                "file": "/".join(PurePath(np.asarray(predictions.split.origins)[index]).parts[-2:]),
            }
            for predictions, index in samples
        ]

    def _encode_thumbnail(self, split: Split, index: int) -> str | None:
        if self.pixel_range is None:
            return None
        pixels = convert_to_uint8(
            split.images(np.array([index]))[0].astype("float32"), self.pixel_range
        )
        image, buffer = (
            Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))),
            io.BytesIO(),
        )
        zoom = max(1, _THUMBNAIL_SIZE // max(image.size))  # A browser's upscaling would blur it.
        image = image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        image.save(buffer, "JPEG", quality=80)
        return _encode_data_uri(buffer.getvalue(), "jpeg")


def _list_samples(splits: Sequence[Predictions]) -> list[Sample]:
    return [(split, index) for split in splits for index in range(len(split.predicted))]


def _sort_samples(
    splits: Sequence[Predictions], mask: np.ndarray, keys: np.ndarray
) -> list[Sample]:
    """Returns the samples in `mask`, by ascending key."""
    samples, order = _list_samples(splits), np.argsort(keys, kind="stable")
    return [samples[index] for index in order[mask[order]]]


def _group_duplicates(splits: Sequence[Predictions]) -> list[list[Sample]]:
    """Returns the near-duplicate groups: label conflicts first, and then split leaks."""
    groups = defaultdict(list)
    for predictions, index in _list_samples(splits):
        if (group_ids := predictions.split.duplicate_group_ids) is not None:
            groups[group_ids[index]].append((predictions, index))

    def count_labels_and_splits(group: list[Sample]) -> tuple[int, int]:
        labels = {p.split.labels[index].tobytes() for p, index in group}
        return len(labels), len({p.name for p, _ in group})

    duplicates = (group for group in groups.values() if len(group) > 1)
    return sorted(duplicates, key=count_labels_and_splits, reverse=True)


def _encode_data_uri(content: bytes, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_mcvsvm.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = escape_text
    environment.filters["percent"] = lambda fraction: "–" if fraction is None else f"{fraction:.1%}"
    return environment.get_template("report.html")
