"""The entry point for every source of labelled images."""

from typing import Any

from keras_mcvsvm import limits
from keras_mcvsvm.data.dataset import Dataset, LoadOptions, Source, Split
from keras_mcvsvm.data.readers import read_source
from keras_mcvsvm.data.splitting import split_dataset
from keras_mcvsvm.validation import (
    check_at_most,
    check_boolean,
    check_integer,
    raise_invalid_argument,
)

__all__ = ["Dataset", "LoadOptions", "Source", "Split", "load_data", "load_dataset"]


def load_data(
    source: Source = None,
    image_size: int | None = None,
    *,
    skip_unreadable: bool = False,
    multi_label: bool | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_pattern: str | None = None,
    groups: Any = True,
    group_column: str | None = None,
    group_pattern: str | None = None,
) -> Dataset:
    """Loads labelled images as training, validation and test splits.

    A missing validation or test split is held out from the training data, stratified by class.
    An image's split depends on a hash of its content, and near-duplicates share a split. So do
    the images of a group, such as one patient or clip.

    Args:
        source: A directory of images, or a `.zip` of one; a `.csv`, `.tsv` or `.jsonl` of files
            and labels; FER2013's `.csv`; an `.npz`; SVHN's `.mat`; a tensorflow-datasets name;
            `(images, labels)`; a mapping with the keys of an `.npz`; a `tf.data.Dataset`, or a
            mapping of split names to them; or None for scikit-learn's digits.
        image_size: The side of the square that image files are resized to. Defaults to their
            median size, scaled down to at most 224 pixels.
        skip_unreadable: Whether to skip files that are missing or cannot be decoded.
        multi_label: Whether an image may have any number of labels, which makes the labels rows
            of 0 and 1. By default it may if a table clearly gives several labels per image.
        file_column: The name of a table's column of files. By default it is detected, as are
            the next two.
        label_column: The name of a table's column of labels, or the comma-separated names of its
            columns of 0 and 1.
        split_column: The name of a table's column of splits, or `"none"` to ignore it.
        label_pattern: A regular expression whose first group is the label. It is searched in each
            file's name or, if it contains `/`, in the file's path relative to `source`.
        groups: True to detect groups from columns, directories and file names, or False to ignore
            them. For arrays, also a group id per training image, or a mapping of split names to
            ids. For image files, also a function from a relative path to its id. An image with
            the id None is in no group.
        group_column: The name of a table's column of group ids.
        group_pattern: A regular expression that is searched in each file's relative path. Its
            captured groups, or else its whole match, are the group id.

    Returns:
        A `Dataset` with the splits `train`, `val` and `test`, and their `class_names`.

    Raises:
        FileNotFoundError: If `source` is neither a path nor a tensorflow-datasets name.
        ConnectionError: If a tensorflow-datasets download is unreachable.
        ValueError: If the data is malformed, ambiguous, too small to split or above a limit.

    Example:
        >>> load_data().image_shape
        (8, 8, 1)
    """
    if image_size is not None:
        check_integer("image_size", image_size, 1)
        check_at_most("image_size", image_size, limits.MAX_IMAGE_SIZE)
    if multi_label is not None:
        multi_label = check_boolean("multi_label", multi_label)
    texts: dict[str, Any] = {
        "file_column": file_column,
        "label_column": label_column,
        "split_column": split_column,
        "label_pattern": label_pattern,
        "group_column": group_column,
        "group_pattern": group_pattern,
    }
    for name, value in texts.items():
        if not isinstance(value, str | None):
            raise_invalid_argument(name, "a string", value)
    options = LoadOptions(
        image_size, skip_unreadable, multi_label=multi_label, groups=groups, **texts
    )
    return load_dataset(source, options)


def load_dataset(source: Source, options: LoadOptions) -> Dataset:
    if isinstance(source, Dataset):
        return source
    raw = read_source(source, options)
    return split_dataset(raw, options.multi_label, may_regroup=options.groups is True)
