"""Class names, missing labels and multi-label data in tables."""

import csv
from pathlib import Path

import pytest
from PIL import Image
from support import make_striped_images, write_photos

from keras_mcvsvm.data import LoadOptions
from keras_mcvsvm.data.readers import read_source

LABEL_SETS = [["cat"], ["dog"], ["cat", "dog"], ["sea lion"], ["dog", "sea lion"], ["cat"]]


@pytest.fixture(scope="module")
def read_rows(tmp_path_factory):
    """Returns a function that writes a table for `0.png` to `119.png`, and reads it."""
    directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(make_striped_images(120)[0]):
        Image.fromarray(image).save(directory / f"{index}.png")

    def read_table(rows, header=("file", "labels"), **options):
        with (directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])
        return decode_labels(read_source(directory / "labels.csv", LoadOptions(**options)))

    return read_table


def decode_labels(raw):
    """Returns the class name, or the list of them, for each file in the order of their stems."""
    (split,), labels = raw.splits.values(), {}
    for file, label in zip(split.files, split.labels, strict=True):
        if split.labels.ndim == 2:
            assert label.dtype == "uint8"
            label = [name for name, value in zip(raw.class_names, label, strict=True) if value]
        labels[int(Path(file).stem)] = label if isinstance(label, list) else raw.class_names[label]
    return [labels[index] for index in sorted(labels)]


LIST_FORMATS = {
    "bars": "|".join,
    "semicolons": "; ".join,
    "commas": ", ".join,
    "python": repr,
    "numpy": lambda names: repr(names).replace(",", ""),
    "unquoted": lambda names: repr(names).replace("'", ""),
    "label studio": lambda names: names[0] if len(names) == 1 else repr({"choices": names}),
}


@pytest.mark.parametrize("name", LIST_FORMATS)
def test_lists_are_multi_label(name, read_rows):
    assert read_rows(enumerate(map(LIST_FORMATS[name], LABEL_SETS))) == LABEL_SETS


def test_empty_cell_among_separated_lists_has_no_class(read_rows):
    rows = [(i, "|".join(names), "train") for i, names in enumerate([*LABEL_SETS, [], ["NA"]])]
    # A split without any label is unlabelled.
    assert read_rows([*rows, (9, "", "test")], ["file", "labels", "split"]) == [*LABEL_SETS, []]


def test_empty_list_has_no_class_and_empty_cell_is_unlabelled(read_rows):
    assert read_rows(enumerate([*map(repr, LABEL_SETS), "[]", ""])) == [*LABEL_SETS, []]


@pytest.mark.parametrize("values", [(0, 1), ("0.0", "1.0"), ("FALSE", "TRUE"), (-1, 1)])
def test_indicator_columns_are_multi_label(values, read_rows):
    names, expected = ["sea lion", "cat", "dog"], [*LABEL_SETS, []]
    rows = [[i, *(values[name in each] for name in names)] for i, each in enumerate(expected)]
    assert read_rows([*rows, [7, "", "", ""]], ["file", *names]) == expected


def test_ignored_split_flag_is_not_a_class(read_rows):
    rows, header = [(0, 1, 0, 1), (1, 0, 1, 1)], ["file", "cat", "dog", "is_valid"]
    assert read_rows(rows, header, split_column="none") == ["cat", "dog"]


def test_label_column_selects_indicator_columns(read_rows):
    rows = [
        [i, 30 + i, int("cat" in each), int("dog" in each)] for i, each in enumerate(LABEL_SETS)
    ]
    header, options = ["file", "age", "cat", "dog"], {"multi_label": True}
    expected = [[name for name in each if name != "sea lion"] for each in LABEL_SETS]
    assert read_rows(rows, header, label_column="cat,dog", **options) == expected
    with pytest.raises(ValueError, match="line 2: expected 0 or 1 in the label column 'age'"):
        read_rows(rows, header, label_column="age,dog")


@pytest.mark.parametrize("multi_label", [None, True])
def test_repeated_rows_are_multi_label(multi_label, read_rows):
    expected = [*LABEL_SETS, ["sea turtle"]]
    rows = [(index, name) for index, names in enumerate(expected) for name in names]
    assert read_rows(rows, multi_label=multi_label) == expected
    with pytest.raises(ValueError, match="line 4 and .*line 5: 2.png has the labels cat, dog"):
        read_rows(rows, multi_label=False)


@pytest.mark.parametrize(
    "names",
    [
        ["horse jumping", "horse racing", "nascar racing"],
        ["tench, Tinca tinca", "maillot", "maillot, tank suit", "missile", "projectile, missile"],
        ["Apple, healthy", "Apple, scab", "Tomato, healthy", "Tomato, scab"],
        ["red shirt", "red hat", "blue shirt", "blue hat", "green shirt", "green hat"],
        ["baseball", "bat", "baseball bat", "hot dog", "dog"],
        ["A", "a", "None", "Na", "unknown"],
        ["-1", "1"],
    ],
)
def test_class_names_are_kept(names, read_rows):
    assert read_rows(enumerate(3 * names)) == 3 * names


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["cat", "dog", "cat dog", "cat dog"], " "),
        (["0 3", "3", "0 3 5", "3 5", "0 5"], " "),
        (["animal;bird", "animal;fish", "flora;moss"], ";"),
    ],
)
def test_ambiguous_cells_need_an_option(cells, separator, read_rows):
    with pytest.raises(ValueError, match="line [24]: .*--multi-label.*--no-multi-label"):
        read_rows(enumerate(cells))
    assert read_rows(enumerate(cells), multi_label=False) == cells
    assert read_rows(enumerate(cells), multi_label=True) == [c.split(separator) for c in cells]


@pytest.mark.parametrize(
    ("rows", "header"),
    [
        ([(0, "cat"), (1, "dog"), (1, "cat")], ["file", "label"]),
        ([(0, "cat"), (1, "dog"), (2, "cat|dog")], ["file", "label"]),
        ([(0, 1, 0), (1, 0, 1), (2, 1, 1)], ["file", "cat", "dog"]),
        ([*enumerate(["cat", "dog"] * 60), (0, "dog"), (1, "cat")], ["file", "label"]),
        ([*enumerate(["cat"] * 3 + ["dog"] * 3), *enumerate(["cat", "dog"] * 3)], ["id", "label"]),
    ],
    ids=["one row", "one list", "one indicator row", "rare conflicts", "two annotators"],
)
def test_accidental_conflicts_raise(rows, header, read_rows):
    with pytest.raises(ValueError, match="has the labels cat, dog.*--multi-label"):
        read_rows(rows, header)
    assert ["cat", "dog"] in read_rows(rows, header, multi_label=True)


def test_evaluation_does_not_split_known_class_names(read_rows):
    names = ["sea lion", "sea turtle"]
    labels = read_rows(enumerate(names), multi_label=True, eval_class_names=names)
    assert labels == [["sea lion"], ["sea turtle"]]


def test_missing_labels_are_skipped_and_spellings_merged(read_rows, caplog):
    cells = ["glass", "Glass", "glass", "tin  can", "tin\xa0can", "NA", "NULL", "nan", "#N/A", ""]
    assert read_rows(enumerate(cells)) == ["glass"] * 3 + ["tin can"] * 2
    assert "Skipped 5 unlabelled image(s) marked '#N/A', '', 'NA', 'NULL', 'nan'" in caplog.text
    assert "Reading the label 'Glass' as 'glass'" in caplog.text
    assert read_rows(enumerate(["0", "1.0", "-1", "2,0", "-1.0", "2.0e+00"])) == [*"0122"]


def test_copies_in_several_class_directories_become_one_multi_label_image(tmp_path):
    write_photos(tmp_path, ["a", "b"], 4)
    (tmp_path / "a/000.png").copy_into(tmp_path / "b")
    raw = read_source(tmp_path, LoadOptions(multi_label=True))
    assert decode_labels(raw) == [["a", "b"], ["b"], ["a"], ["b"]]
    assert len(raw.splits["train"].labels) == 4
