"""Directory layouts of downloaded data sets. Each file's stem is its expected split and class."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_photos

import keras_mcvsvm as km
from keras_mcvsvm.data import directory_scan, split_detection


def create_tree(root, *specs):
    """Each of `specs` is "PATH" or "PATH=SPLIT CLASS". The files are empty."""
    for spec in specs:
        path, _, expected = spec.partition("=")
        (root / path).mkdir(parents=True, exist_ok=True)
        (root / path / f"{expected or 'unlabelled'}.jpg").touch()
    return root


def list_class_specs(path, split, names=("cat", "dog")):
    return [f"{path}/{name}={split} {name}" for name in names]


def assert_expected_labels(root):
    files = split_detection.detect_splits(directory_scan.scan_directory(root))
    actual = {
        file: f"{split} {label}"
        for split, labeled_files in files.items()
        for file, label in labeled_files
    }
    labelled = {file for file in root.rglob("*.jpg") if file.stem != "unlabelled"}
    assert actual == {file: file.stem for file in labelled}


VALID_LAYOUTS = {
    "doubled": [
        *list_class_specs("training_set/training_set", "train"),
        *list_class_specs("test_set/test_set", "test"),
    ],
    "intel": [
        *list_class_specs("seg_train/seg_train", "train"),
        *list_class_specs("seg_test/seg_test", "test"),
        "seg_pred/seg_pred",
    ],
    "camel case": [
        *list_class_specs("TrainData", "train"),
        *list_class_specs("valset", "val"),
        "single_prediction",
    ],
    "val and test alone": [*list_class_specs("val", "train"), *list_class_specs("test", "test")],
    "wrapped": list_class_specs("archive/photos/v2", "train"),
    "wrapped splits": [
        *list_class_specs("a/b/train", "train"),
        *list_class_specs("a/b/valid", "val", ["dog"]),
    ],
    "unlabelled val": [*list_class_specs("train", "train"), "val/images"],
    "unlabelled test": [*list_class_specs("train", "train"), "test/test"],
    "images below classes": ["cat/images=train cat", "dog/images=train dog"],
    "breeds below classes": ["cat/persian=train cat", "cat/siamese=train cat", "dog/pug=train dog"],
    "splits inside classes": [
        f"{c}/{s}={s} {c}" for c in ("cat", "dog") for s in ("train", "test")
    ],
    "a class called train": list_class_specs(".", "train", ["car", "train"]),
    "a class called train, in train": [
        *list_class_specs("train", "train", ["car", "train"]),
        *list_class_specs("test", "test", ["train"]),
    ],
    "a bullet train": [
        "bullet_train/day=train bullet_train",
        "bullet_train/night=train bullet_train",
        "car=train car",
    ],
    "test results": list_class_specs(".", "train", ["test_negative", "test_positive"]),
    "a test group": list_class_specs(".", "train", ["control", "test"]),
    "kinds of train": [f"{k}_train/{k}{i}=train {k}_train" for k in ("fast", "slow") for i in "12"],
    "another letter case": [
        *list_class_specs("train", "train"),
        "test/Cat=test cat",
        "test/DOG=test dog",
    ],
}
AMBIGUOUS_LAYOUTS = {
    "share subdirectory names": [*list_class_specs("part1", ""), *list_class_specs("part2", "")],
    "photos contains the same directories": [
        *list_class_specs(".", ""),
        *list_class_specs("photos", ""),
    ],
    "data contains the same directories": [
        f"{top}{s}/{c}" for top in ("", "data/") for s in ("train", "test") for c in "ab"
    ],
    "copy contains the same directories": [
        *list_class_specs("train", ""),
        *list_class_specs("train/copy", ""),
        *list_class_specs("test", ""),
    ],
    "extra contains images": [*list_class_specs("train", ""), *list_class_specs("extra", "")],
    "train2 contains images": [
        *list_class_specs("train", ""),
        *list_class_specs("train2", ""),
        *list_class_specs("test", ""),
    ],
    "named like splits": ["train", "test"],
    "no training split": [*list_class_specs(".", ""), "test"],
    "two or more classes": ["cat"],
}


@pytest.mark.parametrize("name", VALID_LAYOUTS)
def test_layout_yields_expected_classes_and_splits(name, tmp_path):
    assert_expected_labels(create_tree(tmp_path, *VALID_LAYOUTS[name]))


@pytest.mark.parametrize("message", AMBIGUOUS_LAYOUTS)
def test_ambiguous_layout_raises(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        km.load_data(create_tree(tmp_path, *AMBIGUOUS_LAYOUTS[message]))


@pytest.mark.parametrize("sibling", ["test", "test/test", "val/images", "unlabelled"])
def test_nested_directory_beside_unlabelled_split_raises(sibling, tmp_path):
    with pytest.raises(ValueError, match="Move the classes into train/"):
        km.load_data(create_tree(tmp_path, *list_class_specs("pets", ""), sibling))


SPLIT_NAMES = {
    "train": ["train", "Training", "training_set", "seg_train", "A", "part1"],
    "val": ["val", "valid", "dev", "validation_data", "B"],
    "test": ["test", "test_set", "Testing", "seg_test", "C"],
}
CLASSES = ["cat", "dog", "0", "10", "train", "test tube", "images", "猫"]
WRAPPERS = st.lists(st.sampled_from(["archive", "data", "v1"]), max_size=2)


@st.composite
def generate_layouts(draw):
    """Returns specs for `create_tree`, and whether all of the split names are recognizable."""
    names = draw(st.lists(st.sampled_from(CLASSES), min_size=2, max_size=4, unique=True))
    top, specs, is_standard = "/".join([".", *draw(WRAPPERS)]), [], True
    splits = draw(
        st.sampled_from([[], ["train"], ["train", "test"], ["train", "val"], [*SPLIT_NAMES]])
    )
    for split in splits or ["train"]:
        directory = draw(st.sampled_from(SPLIT_NAMES[split])) if splits else "."
        is_standard &= len(splits) < 2 or directory not in ("A", "B", "C", "part1")
        path = "/".join([top, *[directory] * draw(st.integers(1, 2))])
        present = names if split == "train" else names[: draw(st.integers(1, len(names)))]
        for name in present:
            below = draw(st.sampled_from(["", "", "/images", f"/more of {name}"]))
            specs.append(f"{path}/{name}{below}={split} {name}")
    if splits and "test" not in splits and draw(st.booleans()):
        specs.append(f"{top}/test/{draw(st.sampled_from(['', 'test', 'unknown']))}")
        is_standard &= not any(f"/{name}/" in specs[0] for name in ("A", "part1"))
    return specs, is_standard and not {"train", "images", "test tube"} & set(names)


@settings(max_examples=300)
@given(generate_layouts())
def test_random_layout_yields_expected_labels_or_raises(layout):
    specs, must_load = layout
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            assert_expected_labels(create_tree(Path(temporary_directory), *specs))
        except ValueError:
            assert not must_load


def test_only_external_symlinks_are_followed(tmp_path):
    root = write_photos(tmp_path / "photos", ["a", "b"], 20)
    write_photos(tmp_path / "elsewhere", ["c"], 10, seed=1)
    (root / "c").symlink_to(tmp_path / "elsewhere" / "c")
    for name, target in {"up": root, "further": tmp_path, "beside": root / "b"}.items():
        (root / "a" / name).symlink_to(target)
    labels = [
        label
        for _, label in split_detection.detect_splits(directory_scan.scan_directory(root))["train"]
    ]
    assert labels == ["a"] * 10 + ["b"] * 10 + ["c"] * 10


@pytest.mark.parametrize("manifest", ["run.json", "search.json", "compare.json"])
def test_output_directory_inside_data_is_not_a_class(manifest, tmp_path):
    create_tree(tmp_path, *list_class_specs(".", "train"), "runs/first", "runs/first/saved_model")
    file = tmp_path / "runs/first" / manifest
    file.write_text('{"versions": {"keras_mcvsvm": "0.4.0"}, "shared_directory": false}')
    assert_expected_labels(tmp_path)
    # An earlier manifest has no `shared_directory`, so outputs are detected by name.
    file.write_text('{"versions": {"keras_mcvsvm": "0.2.0"}}')
    for image in list(file.parent.glob("*.jpg")):
        image.replace(file.parent / "features.png")
    assert_expected_labels(tmp_path)


def test_numbered_classes_are_sorted_numerically(tmp_path):
    assert km.load_data(write_photos(tmp_path, ["10", "2", "1"])).class_names == ["1", "2", "10"]
