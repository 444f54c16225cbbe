"""Sources that are read differently now must load for a run of 0.3 as that release loaded them."""

import pytest
from support import write_photos

from keras_mcvsvm.data import LoadOptions, load_dataset
from keras_mcvsvm.migrations.datasets import load_legacy_dataset


def write_table(directory, header, format_row, name="labels.csv"):
    files = sorted(write_photos(directory, ["a", "b"]).glob("*/*.png"))
    rows = [format_row(int(file.stem), file.parent.name) for file in files]
    (directory / name).write_text("\n".join([header, *rows]))
    return directory / name


def write_split_lists(directory):
    write_table(directory, "", lambda i, label: f"{label}/{i:03}" * (i < 20), "train.txt")
    return write_table(
        directory, "", lambda i, label: f"{label}/{i:03}" * (i >= 20), "test.txt"
    ).parent


def write_roboflow_table(directory):
    write_photos(directory, ["other"], 4, seed=1)
    write_table(
        directory / "train", "file,x,y", lambda i, _: f"{i:03},{i % 2},{1 - i % 2}", "_classes.csv"
    )
    return directory


SOURCES = {
    "row numbers": lambda d: write_table(
        d, "id,picture,label", lambda i, label: f"{(i + 1) % 30:03},{i:03}.png,{label}"
    ),
    "two label columns": lambda d: write_table(
        d, "file,category,label", lambda i, label: f"{i:03},c{i % 3},{label}"
    ),
    "split flag": lambda d: write_table(
        d, "file,label,is_valid", lambda i, label: f"{i:03},{label},{i > 20}"
    ),
    "missing labels": lambda d: write_table(
        d, "file,label", lambda i, _: f"{i:03},{['NA', 'Glass', 'glass', '1.0', ''][i % 5]}"
    ),
    "unlabelled directory": lambda d: write_photos(d, ["a", "b", "no_label"]),
    "split lists": write_split_lists,
    "partial roboflow table": write_roboflow_table,
}
# The prefix of the fingerprint that 0.3.0 computes.
EXPECTED = {
    "row numbers": "fe72c6d97406",
    "two label columns": "5171bb0c554f",
    "split flag": "ba4785ffc1a5",
    "missing labels": "737ccd601591",
    "unlabelled directory": "821dbae28ddf",
    "split lists": "ba4785ffc1a5",
    "partial roboflow table": "6c55c15ccf64",
}


@pytest.mark.parametrize("name", SOURCES)
def test_method_3_reproduces_recorded_fingerprint(name, tmp_path):
    source = SOURCES[name](tmp_path)
    assert load_legacy_dataset(source, LoadOptions(), 3).fingerprint[:12] == EXPECTED[name]
    try:
        assert load_dataset(source, LoadOptions()).fingerprint[:12] != EXPECTED[name]
    except ValueError:
        assert name in ("two label columns", "partial roboflow table")


def test_label_options_are_rejected_for_earlier_work(tmp_path):
    with pytest.raises(ValueError, match="`label_column` to be unset to resume"):
        load_legacy_dataset(SOURCES["split flag"](tmp_path), LoadOptions(label_column="label"), 3)
