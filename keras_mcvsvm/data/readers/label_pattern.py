"""Extracts labels from file names with a regular expression."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from keras_mcvsvm.data.dataset import LoadOptions
from keras_mcvsvm.data.readers.label_lists import parse_label_cells
from keras_mcvsvm.data.readers.samples import Sample
from keras_mcvsvm.validation import raise_invalid_argument


def extract_labels(samples: Sequence[Sample], root: Path, options: LoadOptions) -> list[Sample]:
    """Labels each sample with the first group of `options.label_pattern`.

    The pattern is searched in the file's name or, if it contains `/`, in its path from `root`. A
    file without a match is unlabelled.
    """
    pattern = _compile_pattern(options)

    def format_subject(file: Path) -> str:
        text = file.name
        if "/" in pattern.pattern:
            text = (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()
        return format_path_text(text)

    subjects = [format_subject(sample.file) for sample in samples]
    cells = [(match := pattern.search(subject)) and match[1] or "" for subject in subjects]
    if subjects and not any(cells):
        expected = f"a pattern that matches files such as {subjects[0]!r}"
        raise_invalid_argument("label_pattern", expected, pattern.pattern)
    locations = {cell: s.location for cell, s in zip(cells, samples, strict=True) if cell}
    parts = parse_label_cells(locations, options) | {"": ("",)}
    return [s._replace(names=parts[cell]) for cell, s in zip(cells, samples, strict=True)]


def format_path_text(text: str) -> str:
    """Returns a path in the form that a typed pattern can match."""
    return unicodedata.normalize("NFC", os.fsencode(text).decode(errors="backslashreplace"))


def _compile_pattern(options: LoadOptions) -> re.Pattern[str]:
    text = str(options.label_pattern)
    if options.label_column:
        raise_invalid_argument("label_pattern", "unset if `label_column` is set", text)
    try:
        pattern = re.compile(text)
    except re.PatternError as error:
        raise_invalid_argument("label_pattern", f"a valid regular expression ({error})", text)
    if not pattern.groups:
        raise_invalid_argument("label_pattern", "a pattern with the label in parentheses", text)
    return pattern
