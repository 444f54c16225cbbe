"""Groups from options, columns and paths govern the splits."""

import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_mcvsvm as km
from keras_mcvsvm.data import LoadOptions, groups, summary
from keras_mcvsvm.data.readers import read_source
from keras_mcvsvm.formatting import compute_wilson_interval
from keras_mcvsvm.migrations.datasets import load_legacy_dataset


def make_images(count):
    return np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), "uint8")


def write_files(root, paths):
    for path, image in zip(paths, make_images(len(paths)), strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / path, "PNG")


def expand_template(template, group_count=4):
    """Returns the class and the group index of three files per group, by path."""
    return {
        template.format(
            c=name, k=k + 1, g=g + 1, u=k * group_count + g, i=i, n=99 * k + 3 * g + i
        ): (name, g)
        for k, name in enumerate(["apple", "car", "dog"])
        for g in range(group_count)
        for i in range(3)
    }


def write_table(root, header, template, row_count=48):
    """Each patient `p` has two lesions `lesion` of different classes, each with two images."""
    write_files(root, [f"images/{i}.png" for i in range(row_count)])
    rows = [
        template.format(i=i, p=i // 4, lesion=i // 2, c="ab"[i // 2 % 2], site=i % 6, b=i % 2)
        for i in range(row_count)
    ]
    (root / "labels.csv").write_text("\n".join([header, *rows]))
    return root / "labels.csv"


def partition(items, keys):
    parts = {}
    for item, key in zip(items, keys, strict=True):
        parts.setdefault(key, set()).add(item)
    return set(map(frozenset, parts.values()))


def assert_grouped(data, get_expected_key):
    origins = [origin for split in data.splits.values() for origin in split.origins]
    ids = np.concatenate([split.group_ids for split in data.splits.values()])
    assert partition(origins, ids) == partition(origins, map(get_expected_key, origins))
    assert not any(groups.find_shared_groups(data, name).any() for name in data.splits)


def get_row(origin):
    return int(origin.rsplit("/")[-1].removesuffix(".png"))


@pytest.mark.parametrize(
    "template",
    [
        "{c}/{c}_{g}/view{i}.png",
        "{c}/object{g}/{i}.png",
        "{c}/images/thing{u}/{i}.png",
        "{k}/{g}/{c}{g}-0{i}-090.png",
        "{c}/clip{g}_frame000{i}.png",
        "{c}/take{u}_mp4-{i}_jpg.rf.{n}abc.png",
        "{c}/IMG{g}_jpg.rf.{n}abc.png",
        "{c}/person{u}_bacteria_{i}.png",
        "{c}/{c}{g}-0{i}-090.png",
    ],
)
def test_groups_are_detected_from_paths(tmp_path, template):
    files = expand_template(template)
    write_files(tmp_path, list(files))
    assert_grouped(km.load_data(tmp_path), lambda f: files[f.removeprefix(f"{tmp_path}/")])
    assert not km.load_data(tmp_path, groups=False).group_source


@pytest.mark.parametrize("template", ["{c}/patient{g}/{i}.png", "{c}/clip{g}_frame{n}.png"])
def test_group_spans_classes(tmp_path, template):
    files = expand_template(template)
    write_files(tmp_path, list(files))
    assert_grouped(km.load_data(tmp_path), lambda f: files[f.removeprefix(f"{tmp_path}/")][1])


@pytest.mark.parametrize(
    "template",
    [
        "{c}/{c}{n}.png",
        "{c}/IMG_{n:04}.png",
        "{c}/IMG_2024010{g}_12000{i}.png",
        "{c}/Black_Footed_{c}_00{u}_{i}.png",
        "{c}/n0144076{k}_{n}.png",
        "{c}/{c}_part{g}/{i}.png",
        "{c}/10{g}CANON_{c}_batch{g}/{i}.png",
        "{c}/cam{g}_000{i}.png",
        "{c}/frame_{n}.png",
        "{c}/{c}_frame_{n}.png",
        "{c}/{c}{n}_jpg.rf.abc{n}.png",
    ],
)
def test_unrelated_files_are_not_grouped(tmp_path, template):
    write_files(tmp_path, list(expand_template(template)))
    assert read_source(tmp_path, LoadOptions()).group_source == ""


def test_words_for_views_and_classes_are_not_group_ids(tmp_path):
    views = [
        f"{c}/{side}_view{i}.png" for c in "ab" for side in ("top", "left", "rear") for i in "12"
    ]
    cases = [f"{s}/{c}_case/case_{i}.png" for s in ("train", "test") for c in "ab" for i in "123"]
    for name, files in (("views", views), ("cases", cases)):
        write_files(tmp_path / name, files)
        assert read_source(tmp_path / name, LoadOptions()).group_source == ""


def test_two_directories_per_class_are_not_groups(tmp_path, caplog):
    write_files(tmp_path, list(expand_template("{c}/{c}_day{g}/{i}.png", 2)))
    assert not km.load_data(tmp_path).group_source
    assert "Not grouping by the directories" in caplog.text


@pytest.mark.parametrize(
    "options", [{"group_pattern": "(.*)/"}, {"groups": lambda path: path.rsplit("/", 1)[0]}]
)
def test_requested_groups_resolve_an_ambiguous_layout(tmp_path, options):
    files = expand_template("{c}/{g}/{i}.png")
    write_files(tmp_path / "photos", list(files))
    with pytest.raises(ValueError, match="--group-pattern"):
        km.load_data(tmp_path / "photos")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for file in files:
            archive.write(tmp_path / "photos" / file, file)
    data = km.load_data(tmp_path / "photos.zip", **options)
    assert_grouped(data, lambda origin: files[origin.split(".zip/")[1]])


@pytest.mark.parametrize(
    ("header", "template", "options", "group_size"),
    [
        ("file,label,patient_id", "{i},{c},P{p}", {}, 4),
        ("file,label,lesion_id,Patient ID", "{i},{c},L{lesion},P{p}", {}, 4),
        ("file,label,group,subject", "{i},{c},{site},{p}", {}, 4),
        ("file,label,module", "{i},{c},{p}", {}, 4),
        ("file,grade,patient", "{i},{c},P{p}", {}, 4),
        ("file,grade,farm", "{i},{c},F{p}", {"group_column": "farm"}, 4),
        ("file,labels,patient", "{i},{c};x{b},{p}", {"multi_label": True}, 4),
        ("lesion_id,image_id,dx,dataset", "L{lesion},{i},{c},vidir", {"label_column": "dx"}, 2),
        ("file,label,group", "{i},{c},arm{b}", {}, 1),
        ("file,subject", "{i},s{site}", {}, 1),
        ("file,label,patient_id", "{i},{c},NA", {}, 1),
    ],
)
def test_groups_are_read_from_columns(tmp_path, header, template, options, group_size):
    data = km.load_data(write_table(tmp_path, header, template), **options)
    assert_grouped(data, lambda origin: get_row(origin) // group_size)
    assert bool(data.group_source) == (group_size > 1)


def test_table_beside_class_directories_supplies_groups(tmp_path):
    files = [f"{'ab'[i % 2]}/{i}.png" for i in range(24)]
    write_files(tmp_path, files)
    rows = [f"{file},{i // 4}" for i, file in enumerate(files)]
    (tmp_path / "patients.csv").write_text("\n".join(["file,patient", *rows]))
    assert_grouped(km.load_data(tmp_path), lambda origin: get_row(origin) // 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'patient', the column 'slide'. Select one with --group-column"),
        ({"group_column": "farm"}, "group_column"),
        ({"group_pattern": "("}, "valid regular expression"),
        ({"group_pattern": "clip"}, "images/0.png"),
        ({"group_pattern": "images"}, "Too few groups.*--no-groups"),
        ({"group_column": "slide", "groups": False}, "group_column and groups"),
        ({"groups": [1, 2]}, "a function"),
    ],
)
def test_invalid_group_options_raise(tmp_path, options, message):
    table = write_table(tmp_path, "file,label,patient,slide", "{i},{c},{p},{site}")
    with pytest.raises(ValueError, match=message):
        km.load_data(table, **options)


def test_array_groups_are_aligned_with_labelled_samples():
    x, y, ids = make_images(40), np.arange(40) % 2, np.arange(40) // 4
    data = km.load_data((x, y), groups=ids)
    assert_grouped(data, lambda origin: ids[int(origin[6:-1])])
    arrays = {"x": x[:36], "y": y[:36], "x_test": x[36:], "y_test": [-1, 0, 1, 0]}
    test = km.load_data(arrays, groups={"train": ids[:36], "test": ["a", "b", None, "c"]}).test
    assert test.group_names.tolist() == ["b", "", "c"]
    assert data.fingerprint != km.load_data((x, y), groups=np.arange(40) // 8).fingerprint
    with pytest.raises(ValueError, match=r"groups\.shape"):
        km.load_data((x, y), groups=ids[1:])
    with pytest.raises(ValueError, match="a boolean unless"):
        km.load_data(groups=ids)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=30), st.booleans())
def test_groups_stay_whole_and_every_class_is_trained(pairs, multi_label):
    labels, ids = np.array([*((i % 2, 10 + i // 2) for i in range(12)), *pairs]).T
    data = km.load_data((make_images(len(ids)), labels), groups=ids, multi_label=multi_label)
    assert_grouped(data, lambda origin: ids[int(origin[6:-1])])
    assert groups.count_class_groups(data.train.labels, data.train.group_ids).all()
    assert len(np.unique(data.train.labels, axis=0)) == len(set(labels))


def test_summary_names_the_source_and_the_untested_class():
    labels = np.repeat(["a", "b", "rare"], [20, 20, 6])
    ids = np.r_[np.arange(40) // 2, [99] * 6]
    data = km.load_data((make_images(46), labels), groups=ids)
    lines = summary.describe_dataset(data)
    assert "15 training, 2 validation and 4 test groups" in lines[-2]
    assert lines[-1] == "These classes have too few groups to be tested: rare"
    records = summary.list_split_assignments(data, data.train)
    assert all(record["group"] == str(ids[int(record["file"][6:-1])]) for record in records)


def test_group_with_most_of_a_class_stays_in_training():
    ids = np.r_[[0] * 30, 1, 2, [3] * 30, 4, 5]
    data = km.load_data((make_images(64), np.arange(64) // 32), groups=ids)
    assert len(data.train) == 60


def test_supplied_splits_are_kept_and_shared_groups_are_counted():
    x, y, ids = make_images(30), np.arange(30) % 2, np.arange(30) // 4
    arrays = {"x_train": x[:22], "y_train": y[:22], "x_test": x[22:], "y_test": y[22:]}
    data = km.load_data(arrays, groups={"train": ids[:22], "test": ids[22:]})
    assert len(data.test) == 8
    assert "2 test images share a group" in "".join(summary.describe_groups(data))


def test_near_duplicates_merge_groups_unless_that_joins_most_images():
    names, duplicate_ids = np.repeat(list("abcdef"), 2).astype(object), np.arange(12)
    duplicate_ids[2] = 0
    assert groups.merge_duplicate_groups(names, duplicate_ids).tolist()[:6] == [0, 0, 0, 0, 1, 1]
    duplicate_ids[::2] = 0
    assert len(set(groups.merge_duplicate_groups(names, duplicate_ids))) == 6


def test_earlier_methods_ignore_groups(tmp_path):
    write_files(tmp_path, list(expand_template("{c}/clip{g}_frame{i}.png")))
    expected = km.load_data(tmp_path, groups=False).fingerprint
    assert load_legacy_dataset(tmp_path, LoadOptions(), 3).fingerprint == expected
    assert km.load_data(tmp_path).fingerprint != expected
    assert not load_legacy_dataset(tmp_path, LoadOptions(), 2).group_source


@pytest.mark.parametrize("concentration", [0.2, 2, 50])
def test_interval_covers_the_accuracy_of_correlated_groups(concentration):
    rng, ids, is_covered = np.random.default_rng(0), np.arange(320) // 20, []
    for _ in range(300):
        is_correct = rng.random(320) < rng.beta(9 * concentration, concentration, 16)[ids]
        sample_size = 320 * groups.compute_sampling_efficiency(ids, is_correct)
        low, high = compute_wilson_interval(is_correct.mean(), sample_size)
        is_covered.append(low <= 0.9 <= high)
    assert np.mean(is_covered) >= 0.95
    assert groups.compute_sampling_efficiency(np.arange(320), is_correct) == pytest.approx(1)
