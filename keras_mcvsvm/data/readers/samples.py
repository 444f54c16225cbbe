"""Turns the samples that tables, directories or file names supply into labelled files."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_mcvsvm.data.dataset import LoadOptions
from keras_mcvsvm.data.image_loader import FilesBySplit
from keras_mcvsvm.data.readers.group_columns import GroupCells
from keras_mcvsvm.data.readers.label_lists import MULTI_LABEL_ADVICE
from keras_mcvsvm.data.readers.table import normalize_integer
from keras_mcvsvm.data.split_detection import UNLABELLED
from keras_mcvsvm.formatting import escape_text, format_names

_log = logging.getLogger(__name__)
# What pandas, R, SQL and spreadsheets write for a missing value. `None` and `Na` can be classes.
_MISSING_LABEL = re.compile(
    r"|NA|<NA>|NULL|null|nan|NaN|\\N|#(N/A|(NULL|REF|VALUE|NUM|DIV/0)!|NAME\?)|\?"
    r"|(?i:n/a|no[ _-]?labels?|(un|not[ _-]?)labell?ed)"
)
# Fewer images with several labels than either of these minimums could be mistakes.
_MIN_MULTI_LABEL_COUNT, _MIN_MULTI_LABEL_FRACTION = 2, 0.02


class Sample(NamedTuple):
    file: Path
    split: str
    names: tuple[str, ...]  # Empty if no class applies, and `("",)` if the label is missing.
    location: str  # The table's line or the file, for error messages.
    group_cells: GroupCells = ()


def collect_labeled_files(
    samples: Sequence[Sample], source: Path, options: LoadOptions
) -> FilesBySplit:
    """Normalizes the class names, skips unlabelled samples and merges those of one file."""
    samples = _normalize_samples(samples)
    labels: dict[Path, set[str]] = defaultdict(set)
    for sample in samples:
        labels[sample.file].update(sample.names)
    is_multi_label = options.multi_label or _detect_multi_label(samples, labels, options)
    if (count := sum(not names for names in labels.values())) and is_multi_label:
        _log.info("No class applies to %d image(s). A label of NA would skip them.", count)
    elif count:
        _log.warning("Skipped %d image(s) without a label", count)
    files: FilesBySplit = {}
    for split, file in dict.fromkeys((sample.split, sample.file) for sample in samples):
        if (names := tuple(sorted(labels[file]))) or is_multi_label:
            files.setdefault(split, []).append((file, names if is_multi_label else names[0]))
    if not (files if options.eval_preprocessing else "train" in files):
        raise ValueError(f"{source} has no labelled training images.")
    return files


def _normalize_samples(samples: Sequence[Sample]) -> list[Sample]:
    mapping = _map_class_names(name for sample in samples for name in sample.names)
    labeled, skipped = [], []
    for sample in samples:
        names = tuple(dict.fromkeys(mapping[name] for name in sample.names if name in mapping))
        if sample.split == UNLABELLED or (sample.names and not names):
            skipped.append(sample)
        else:
            labeled.append(sample._replace(names=names))
    if skipped:
        markers = {repr(n) for sample in skipped for n in sample.names if n not in mapping}
        _log.warning(
            "Skipped %d unlabelled image(s)%s, such as %s",
            len(skipped),
            f" marked {format_names(sorted(markers))}" if markers else "",
            escape_text(skipped[0].location),
        )
    return labeled


def _map_class_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to its most frequent spelling. Markers of a missing label have no entry."""
    counts = Counter(names)
    mapping = {
        name: _normalize_name(name) for name in sorted(counts, key=lambda n: (-counts[n], n))
    }
    mapping = {name: text for name, text in mapping.items() if not _MISSING_LABEL.fullmatch(text)}
    others = set(mapping.values()) - {"-1"}
    if len(others) > 1 and all(map(str.isdecimal, others)):  # -1 and 1 are two classes.
        mapping = {name: text for name, text in mapping.items() if text != "-1"}
    spellings: dict[str, str] = {}
    for name, text in mapping.items():
        mapping[name] = spellings.setdefault(_compute_spelling_key(text), text)
        if mapping[name] != text:
            _log.warning("Reading the label %r as %r", name, mapping[name])
    return mapping


def _normalize_name(name: str) -> str:
    return normalize_integer(re.sub(r"[ \xa0]+", " ", unicodedata.normalize("NFC", name)).strip())


def _compute_spelling_key(name: str) -> str:
    """Ignores letter case, character width and a final period. `A` and `a` remain distinct."""
    key = unicodedata.normalize("NFKC", name).removesuffix(".")
    return key.casefold() if len(key) > 1 else key


def _detect_multi_label(
    samples: Sequence[Sample], labels: dict[Path, set[str]], options: LoadOptions
) -> bool:
    """Raises ValueError if some images have several labels, but that could be accidental."""
    if not (files := [file for file, names in labels.items() if len(names) > 1]):
        return False
    # Several annotators, or several objects in an image, also repeat a row with the same label.
    rows = Counter((sample.file, sample.names) for sample in samples)
    first_counts = Counter(file for file, _ in rows)
    conflict_count = sum(count > 1 for count in first_counts.values())
    has_annotators = 0 < conflict_count <= sum(count > 1 for count in rows.values())
    min_count = max(_MIN_MULTI_LABEL_COUNT, _MIN_MULTI_LABEL_FRACTION * len(labels))
    if options.multi_label is None and len(files) >= min_count and not has_annotators:
        _log.info("Multi-label data: %d of %d images have several labels", len(files), len(labels))
        return True
    locations = [sample.location for sample in samples if sample.file == files[0]]
    raise ValueError(
        f"{' and '.join(locations[:2])}: {files[0].name} has the labels "
        f"{format_names(sorted(labels[files[0]]))}. {len(files)} of {len(labels)} images have "
        f"several. {MULTI_LABEL_ADVICE}, or else correct those rows."
    )
