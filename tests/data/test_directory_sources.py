"""Directories with tables, split lists or labels in file names, and zip archives."""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import make_striped_images, write_photos

import keras_mcvsvm as km
from keras_mcvsvm import limits
from keras_mcvsvm.data import LoadOptions
from keras_mcvsvm.data.preprocessing import PreprocessingConfig
from keras_mcvsvm.data.readers import archives, read_source

X, Y = make_striped_images(12, classes=2)
NAMES = ["cat", "dog"]
SPLITS = ["train"] * 8 + ["test"] * 4
FIELDS = [
    {"i": i, "shard": i // 2 % 2, "label": NAMES[Y[i]], "split": SPLITS[i]} for i in range(12)
]


def write_images(root, template):
    for image, fields in zip(X, FIELDS, strict=True):
        (path := root / template.format(**fields)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def write_lines(root, path_template, header, line_template):
    """Appends a line for each image to the file that `path_template` gives for it."""
    for fields in FIELDS:
        (path := root / path_template.format(**fields)).parent.mkdir(parents=True, exist_ok=True)
        text = path.read_text() if path.exists() else header + "\n"
        path.write_text(text + line_template.format(**fields) + "\n")


def assert_expected_samples(source, has_splits=True, **options):
    raw, actual = read_source(source, LoadOptions(**options)), []
    for name, split in raw.splits.items():
        for image, label in zip(
            split.images[np.arange(len(split.labels))], split.labels, strict=True
        ):
            actual.append((image.tobytes(), raw.class_names[label], name))
    splits = SPLITS if has_splits else ["train"] * 12
    expected = [(x.tobytes(), NAMES[y], split) for x, y, split in zip(X, Y, splits, strict=True)]
    assert sorted(actual) == sorted(expected)
    assert raw.class_names == NAMES


JSON_LINE = '{{"file_name": "part_{shard}/{i}.png", "label": "{label}"}}'
# The images' paths, and the arguments of `write_lines`.
LAYOUTS_WITH_SPLITS = {
    "shards with csv": (
        "{split}/part_{shard}/{i}.png",
        ("{split}/metadata.csv", "file_name,label", "part_{shard}/{i}.png,{label}"),
    ),
    "shards with jsonl": (
        "{split}/part_{shard}/{i}.png",
        ("{split}/metadata.jsonl", "", JSON_LINE),
    ),
    "shards with any name": (
        "{split}/site{shard}/{i}.png",
        ("{split}/metadata.csv", "file_name,label", "site{shard}/{i}.png,{label}"),
    ),
    "a table per split": ("images/{i}.png", ("meta/{split}.csv", "id,label", "{i},{label}")),
    "food-101": ("food/images/{label}/{i}.png", ("food/meta/{split}.txt", "", "{label}/{i}")),
    "lists with labels": ("{label}/{i}.png", ("{split}.txt", "# Files", "{label}/{i}.png 0")),
    "splits in a table": ("{label}/{i}.png", ("info.csv", "file,split", "{i}.png,{split}")),
    "captions": ("{split}/{label}/{i}.png", ("metadata.csv", "file_name,text", "{i}.png,No. {i}")),
    "class indices": (
        "{split}/{label}/{i}.png",
        ("metadata.csv", "file_name,label", "{i}.png,id_{label}"),
    ),
    "malformed table": ("{split}/{label}/{i}.png", ("notes.csv", "file,notes", '{i}.png,"x')),
}


@pytest.mark.parametrize("name", LAYOUTS_WITH_SPLITS)
def test_layout_yields_expected_labels_and_splits(name, tmp_path):
    template, lines = LAYOUTS_WITH_SPLITS[name]
    write_images(tmp_path, template)
    write_lines(tmp_path, *lines)
    assert_expected_samples(tmp_path)


def test_split_lists_can_be_ignored(tmp_path):
    write_images(tmp_path, "images/{label}/{i}.png")
    write_lines(tmp_path, "meta/{split}.txt", "", "{label}/{i}")
    assert_expected_samples(tmp_path, has_splits=False, split_column="none")
    shutil.copytree(tmp_path / "meta", tmp_path / "fold2")
    with pytest.raises(ValueError, match="Several sets of lists"):
        km.load_data(tmp_path)


def test_kaggle_competition_uses_only_its_labelled_table(tmp_path):
    write_images(tmp_path, "train/{i}.png")
    write_images(tmp_path, "test/{i}.png")
    write_lines(tmp_path, "train.csv", "id,label", "{i},{label}")
    write_lines(tmp_path, "test.csv", "id,width", "{i},8")
    write_lines(tmp_path, "sample_submission.csv", "id,label", "{i},cat")
    assert_expected_samples(tmp_path, has_splits=False)
    write_lines(tmp_path, "relabelled.csv", "id,label", "{i},dog")
    with pytest.raises(ValueError, match="Several tables.*relabelled.csv.*train.csv"):
        km.load_data(tmp_path)


def test_table_and_directories_with_different_classes_raise(tmp_path):
    write_images(tmp_path, "site{shard}/{i}.png")
    write_lines(tmp_path, "labels.csv", "file,label", "{i}.png,{label}")
    with pytest.raises(ValueError, match=r"Both .*labels.csv and the directories") as error:
        km.load_data(tmp_path)
    assert_expected_samples(tmp_path, has_splits=False, label_column="label")
    pattern = str(error.value).split("'")[-2]
    assert km.load_data(tmp_path, label_pattern=pattern).class_names == ["site0", "site1"]


def test_table_may_disagree_with_few_directories(tmp_path):
    write_images(tmp_path, "{label}/{i}.png")
    write_lines(tmp_path, "labels.csv", "file,label", "{i}.png,{label}")
    text = (tmp_path / "labels.csv").read_text()
    (tmp_path / "labels.csv").write_text(text.replace("cat", "dog", 1))
    (tmp_path / "sample.csv").write_text("file,split\n0.png,train\n1.png,test\n")
    assert_expected_samples(tmp_path, has_splits=False)
    (tmp_path / "labels.csv").write_text(text.replace("cat", "dog", 4))
    with pytest.raises(ValueError, match="Both .*labels.csv and the directories"):
        km.load_data(tmp_path)


def test_table_in_one_class_directory_raises(tmp_path):
    write_images(tmp_path, "{label}/{i}.png")
    (tmp_path / "cat/_classes.csv").write_text("filename,tabby,black\n0.png,1,0\n2.png,0,1\n")
    with pytest.raises(ValueError, match="not those of the images in .*dog"):
        km.load_data(tmp_path)


def test_tables_of_a_run_inside_the_data_are_ignored(tmp_path):
    write_images(tmp_path, "{label}/{i}.png")
    write_lines(tmp_path, "splits.csv", "file,class_name,split", "{i}.png,{label},{split}")
    manifest = {"versions": {"keras_mcvsvm": "0.4.0"}, "files": ["splits.csv"]}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert_expected_samples(tmp_path, has_splits=False)


@pytest.mark.parametrize("template", ["images/{label}_{i}.png", "train/{label}.{i}.png"])
def test_labels_in_file_names_need_the_suggested_pattern(template, tmp_path):
    write_images(tmp_path, template)
    is_kaggle = template.startswith("train")
    write_images(tmp_path, "test1/{i}.png" if is_kaggle else "annotations/trimaps/{label}_{i}.png")
    with pytest.raises(ValueError, match="--label-pattern") as error:
        km.load_data(tmp_path)
    pattern = str(error.value).split("'")[-2]
    assert_expected_samples(tmp_path, has_splits=False, label_pattern=pattern)


def test_label_pattern_keeps_splits(tmp_path):
    write_images(tmp_path, "{split}/{i}-{label}.png")
    assert_expected_samples(tmp_path, label_pattern=r"-(\w+)")
    write_lines(tmp_path, "files.csv", "file,split", "{i}-{label}.png,{split}")
    assert_expected_samples(tmp_path / "files.csv", label_pattern=r"-(\w+)")
    for pattern, message in {"(": "valid regular", "cat": "parentheses", "(x)": "matches"}.items():
        with pytest.raises(ValueError, match=f"label_pattern.*{message}"):
            km.load_data(tmp_path, label_pattern=pattern)


def test_masks_and_unlabelled_directories_are_not_classes(tmp_path, caplog):
    write_images(tmp_path, "{label}/images/{i}.png")
    for template in ("{label}/masks/{i}.png", "no_label/{i}.png", "unlabeled/{i}.png"):
        write_images(tmp_path, template)
    assert_expected_samples(tmp_path, has_splits=False)
    assert "Skipped 24 unlabelled image(s) marked 'no_label', 'unlabeled'" in caplog.text
    assert "Skipped 12 file(s)" in caplog.text


@pytest.mark.parametrize("source", [".", "a"])
def test_evaluation_reads_one_class_with_subdirectories(source, tmp_path):
    write_photos(tmp_path / "a", ["1", "2"], 4)
    config = PreprocessingConfig((8, 8, 3))
    options = LoadOptions(eval_preprocessing=config, eval_class_names=["a", "b"])
    raw = read_source(tmp_path / source, options)
    assert raw.class_names == ["a"] and len(raw.splits["train"].labels) == 4


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_zip_loads_as_its_directory(tmp_path, temporary_root):
    write_images(tmp_path / "data", "pets/{split}/{label}/{i}.png")
    write_images(tmp_path / "data", "__MACOSX/pets/._{i}.png")
    path = Path(shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "data"))
    assert_expected_samples(path)
    data = km.load_data(path)
    assert data.fingerprint == km.load_data(tmp_path / "data").fingerprint
    assert data.test.origins[0] == str(path / "pets/test/cat/10.png")
    content = (tmp_path / "data/pets/test/cat/10.png").read_bytes()
    assert archives.read_file_bytes(Path(data.test.origins[0])) == content
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("pets/test/cat/empty.png", b"")
    with pytest.raises(ValueError, match="empty.png") as error:
        km.load_data(path)
    assert str(path / "pets/test/cat/empty.png") in str(error.value)
    assert not list(temporary_root.glob("keras-mcvsvm-*"))


def test_zip_of_one_data_file_loads(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.write(tmp_path / "data.npz", "archive/data.npz")
    assert km.load_data(tmp_path / "data.zip").fingerprint == km.load_data((X, Y)).fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../../escaped.png", "outside its own directory"),
        ("a\\..\\..\\..\\escaped.png", "outside its own directory"),
        ("{}/escaped.png", "outside its own directory"),
        ("C:/escaped.png", "outside its own directory"),
        ("a/" * 70 + "1.png", "more than 64 deep"),
        ("train.zip", "Extract it.*train.zip"),
    ],
)
def test_invalid_zip_member_raises(name, message, tmp_path, temporary_root):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), b"content")
    with pytest.raises(ValueError, match=message):
        km.load_data(tmp_path / "data.zip")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "data.zip", temporary_root]


def test_zip_limits_and_corruption(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.bmp", bytes(2**20))
    monkeypatch.setattr(limits, "SMALL_ARCHIVE_BYTES", 2**19)
    with pytest.raises(ValueError, match="more than 100 times its size"):
        km.load_data(path)
    monkeypatch.setattr(limits, "MAX_ARCHIVE_FILES", 0)
    with pytest.raises(ValueError, match="more than 0 files"):
        km.load_data(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="Cannot extract"):
        km.load_data(path)
