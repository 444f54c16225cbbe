"""Tables of file and label."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import make_striped_images

import keras_mcvsvm as km

X, Y = make_striped_images(15)
NAMES = ["golden retriever", "pug", "shiba"]


def write_table(
    directory, header, format_row, name="labels.csv", image_directory="train", indices=range(15)
):
    (directory / image_directory).mkdir(parents=True, exist_ok=True)
    for i in indices:
        Image.fromarray(X[i]).save(directory / image_directory / f"{i:02}.png")
    lines = [header, *(format_row(f"{i:02}", NAMES[Y[i]]) for i in indices)]
    (directory / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory / name


def format_one_hot_row(file, label):
    return ", ".join([f"{file}.png", *(str(int(label == name)) for name in NAMES)])


def assert_expected_dataset(data):
    assert data.class_names == NAMES and sum(map(len, data.splits.values())) == 15
    for split in data.splits.values():
        indices = [int(Path(origin).stem) for origin in split.origins]
        np.testing.assert_array_equal(split.labels, Y[indices])
        np.testing.assert_array_equal(split.images(), X[indices])


TABLE_FORMATS = {
    "kaggle": ("id,breed", "{},{}".format),
    "names": ("\ufeffImage Name;Class", "{}.png;{}".format),
    "paths": ("label,width,file_path", "{1},8,train/{0}.png".format),
    "windows paths": ("My dogs\n\nfile\tlabel", "data\\train\\{}.png\t{}".format),
    "pandas index": (",image_id,label", '0,{},"{}"'.format),
    "padded": ("file , label ,notes", '"{}.png"  , "{}" ,"two\nlines, or so" '.format),
    "spreadsheet numbers": ("Photos,\nID,Label", lambda file, label: f"{int(file)}.0,{label}"),
    "other letter case": ("Name:,Pets\nfile,label", "{}.PNG,{}".format),
    "index and name": ("file,label,class", lambda f, label: f"{f},{NAMES.index(label)},{label}"),
    "url beside id": ("id,image_url,label", "{},https://example.com/a.png,{}".format),
    "absolute paths": ("file,label", "C:\\Users\\me\\train\\{}.png,{}".format),
    "lists of one": ("file,labels", "{}.png,['{}']".format),
    "one-hot": (", ".join(["filename", *NAMES]), format_one_hot_row),
}


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_each_format_yields_expected_labels(table_format, tmp_path):
    (tmp_path / "test").mkdir()
    Image.fromarray(X[1]).save(tmp_path / "test" / "00.png")  # Same name as a training image.
    assert_expected_dataset(km.load_data(write_table(tmp_path, *TABLE_FORMATS[table_format])))


def test_split_column_defines_splits(tmp_path):
    def format_row(file, label):
        return f"{file},{label},{['TRAIN', 'train', 'train', 'validation', 'test'][int(file) // 3]}"

    data = km.load_data(
        write_table(tmp_path, "id,label,split", format_row, image_directory="images")
    )
    assert_expected_dataset(data)
    assert [Path(origin).stem for origin in data.test.origins] == ["12", "13", "14"]


def test_roboflow_export_has_one_table_per_split(tmp_path):
    for split, indices in {"train": range(9), "valid": range(9, 12), "test": range(12, 15)}.items():
        write_table(tmp_path / split, *TABLE_FORMATS["one-hot"], "_classes.csv", ".", indices)
    data = km.load_data(tmp_path)
    assert_expected_dataset(data)
    assert [len(split) for split in data.splits.values()] == [9, 3, 3]


def test_missing_files_are_reported_and_can_be_skipped(tmp_path):
    path = write_table(tmp_path, *TABLE_FORMATS["kaggle"])
    path.write_text(path.read_text() + "lost,pug\ngone,pug\nunlabelled,\n")
    with pytest.raises(ValueError, match="(?s)2 file.*gone: no such file.*lost"):
        km.load_data(path)
    assert_expected_dataset(km.load_data(path, skip_unreadable=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n00,pug,shiba", "line 2: .*more cells"),
        ("id,age,colour\n00,3,red", "has no labels"),
        ("id,label,split\n00,pug,fold3", "line 2: expected a split"),
        ("00,pug\n01,shiba", "header"),
        ("id,label\n", "has no rows"),
        ("id,label,width\n00,,8\n01,,9", "has no labelled training images"),
        ("id,a,b\n00,0,1\n01,1,0\n02,-1,1\n03,0,1\n04,0,1", "line 4: expected 0 or 1"),
        ("id,label\n00,pug\n,shiba", "line 3: the file column is empty"),
        ('id,label,notes\n00,pug,\n01,pug,"blurred\n02,shiba,\n03,shiba,', "line 3: .*quote"),
        ('id,label,notes\n00,pug,"blurred\n01,pug,\n02,shiba,"dark\n', "line 2: .*quote"),
        ('id,label,notes\n00,pug,"blurred\n01,pug,\n02,shiba,5"\n', "line 2: .*quote"),
        ("id,category,label\n00,dog,pug\n01,toy,shiba", "'category'.*'label'.*--label-column"),
        ("id,label,label\n00,dog,pug\n01,toy,shiba", "--label-column"),
        ("image,file,label\n00.png,01.png,pug", "'image'.*'file'.*--file-column"),
        ("id,label,split,is_test\n00,pug,train,1", "'split'.*'is_test'.*--split-column"),
        ("id,label,is_val,is_test\n00,pug,1,1", "line 2: expected one split"),
        ("id,label,is_valid\n00,pug,1\n01,pug,1\n02,shiba,0", "marks valid rows"),
    ],
)
def test_invalid_table_raises(text, message, tmp_path):
    path = write_table(tmp_path, *TABLE_FORMATS["kaggle"])
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        km.load_data(path)


def test_ambiguous_file_name_raises(tmp_path):
    write_table(tmp_path, *TABLE_FORMATS["kaggle"], image_directory="small")
    with pytest.raises(ValueError, match="matches several files"):
        km.load_data(write_table(tmp_path, *TABLE_FORMATS["kaggle"], image_directory="large"))


def get_stems(split):
    return sorted(int(Path(origin).stem) for origin in split.origins)


def test_file_names_take_precedence_over_row_numbers(tmp_path, caplog):
    def format_row(file, label):
        return f"{(int(file) + 1) % 15:02},{file}.png,{label}"

    path = write_table(tmp_path, "id,picture,label", format_row)
    with caplog.at_level(logging.INFO, "keras_mcvsvm"):
        assert_expected_dataset(km.load_data(path))
    assert "file column 'picture'; label column 'label'" in caplog.text


def test_options_select_columns_with_any_name(tmp_path):
    def format_row(file, label):
        return f"{file};{label};dog;{'test' if int(file) > 11 else 'train'};train"

    path = write_table(tmp_path, "Bild;Rasse;label;Teil;split", format_row)
    options = {"file_column": "bild", "label_column": "Rasse"}
    data = km.load_data(path, **options, split_column="Teil")
    assert_expected_dataset(data)
    assert get_stems(data.test) == [12, 13, 14]
    assert get_stems(km.load_data(path, **options, split_column="none").test) != [12, 13, 14]
    with pytest.raises(ValueError, match="--split-column.*Bild, Rasse, label, Teil, split.*'x'"):
        km.load_data(path, **options, split_column="x")


@pytest.mark.parametrize("source", [".", "HAM10000_metadata.csv"])
def test_ham10000_needs_only_its_label_column(source, tmp_path):
    header = "lesion_id,image_id,dx,dx_type,age,sex,localization,dataset"
    format_row = "HAM_{0},{0},{1},histo,80.0,male,scalp,vidir_modern".format
    write_table(tmp_path, header, format_row, "HAM10000_metadata.csv", "HAM10000_images_part_1")
    (tmp_path / "HAM10000_images_part_2").mkdir()
    for file in sorted(tmp_path.glob("*/*.png"))[8:]:
        file.move_into(tmp_path / "HAM10000_images_part_2")
    (tmp_path / "hmnist_8_8_L.csv").write_text("pixel0000,pixel0001,label\n0,0,1\n")
    with pytest.raises(ValueError, match="--label-column: lesion_id, image_id, dx, "):
        km.load_data(tmp_path / source)
    assert_expected_dataset(km.load_data(tmp_path / source, label_column="dx"))


@pytest.mark.parametrize("prefix", ["/data/upload/1/", "/data/local-files/?d=upload%5C../1/"])
def test_label_studio_export_is_resolved_by_path_suffix(prefix, tmp_path):
    write_table(tmp_path, "", "".format, image_directory="media/upload/2", indices=[0])
    format_row = (prefix + "{0}.png,1{0},{1},1").format
    path = write_table(
        tmp_path, "image,id,choice,annotator", format_row, image_directory="media/upload/1"
    )
    assert_expected_dataset(km.load_data(path))


@pytest.mark.parametrize("cell", ["/data/test/a/00.png", "/data/2020/a/00.png", "2021/a/00.png"])
def test_missing_file_is_not_replaced_by_one_in_another_directory(cell, tmp_path):
    (tmp_path / "2020").mkdir()
    path = write_table(tmp_path, *TABLE_FORMATS["kaggle"], image_directory="2019/a")
    path.write_text(path.read_text().replace("00,", f"{cell},"))
    with pytest.raises(ValueError, match="00.png: no such file"):
        km.load_data(path)


@pytest.mark.parametrize(
    ("header", "cells", "split"),
    [
        ("is_valid", ("False", "True"), "val"),
        ("is_test", ("0", "1"), "test"),
        ("isTrain", ("1.0", "0.0"), "test"),
        ("is_val,is_test", ("no,no", "no,yes"), "test"),
        ("data_split", ("train", "valid"), "val"),
        ("phase", ("train", "test"), "test"),
    ],
)
def test_split_column_variants_are_honoured(header, cells, split, tmp_path):
    def format_row(file, label):
        return f"{file},{label},{cells[int(file) > 11]}"

    data = km.load_data(write_table(tmp_path, f"id,label,{header}", format_row))
    assert_expected_dataset(data)
    assert get_stems(data.splits[split]) == [12, 13, 14]


def test_row_split_selects_among_files_of_one_name(tmp_path):
    rows = ["file,label,split"]
    for index in range(15):
        directory, name = ("test", index - 12) if index > 11 else ("train", index)
        (tmp_path / directory).mkdir(exist_ok=True)
        Image.fromarray(X[index]).save(tmp_path / directory / f"{name}.png")
        rows.append(f"{name}.png,{NAMES[Y[index]]},{'val' if index < 3 else directory}")
    (tmp_path / "train.csv").write_text("\n".join(rows))
    data = km.load_data(tmp_path / "train.csv")
    np.testing.assert_array_equal(data.test.images(), X[12:])
    np.testing.assert_array_equal(data.val.images(), X[:3])
    (tmp_path / "test/1.png").unlink()
    with pytest.raises(ValueError, match="1.png: no such file"):
        km.load_data(tmp_path / "train.csv")


def test_directories_of_the_files_define_splits(tmp_path):
    write_table(tmp_path, "", "".format, image_directory="test", indices=range(12, 15))
    path = write_table(tmp_path, *TABLE_FORMATS["kaggle"], indices=range(12))
    path.write_text(path.read_text() + "".join(f"{i},{NAMES[Y[i]]}\n" for i in range(12, 15)))
    assert get_stems(km.load_data(path).test) == [12, 13, 14]


def test_json_lines_table(tmp_path):
    def format_row(file, label):
        return json.dumps({"file_name": f"train/{file}.png", "size": [8, 8], "label": label})

    path = write_table(tmp_path, "", format_row, "labels.jsonl")
    assert_expected_dataset(km.load_data(path))
    path.write_text(path.read_text() + '{"file_name": \n')
    with pytest.raises(ValueError, match="line 17: invalid JSON"):
        km.load_data(path)


def test_invalid_label_options_raise(tmp_path):
    with pytest.raises(ValueError, match="`label_column` to be unset unless the source is a table"):
        km.load_data((X, Y), label_column="dx")
    with pytest.raises(ValueError, match="`file_column` to be a string"):
        km.load_data(tmp_path, file_column=0)
    write_table(tmp_path, "", "".format)
    with pytest.raises(ValueError, match="no table in .* lists its images"):
        km.load_data(tmp_path, label_column="dx")
