"""Near-duplicates are found, and images that only share a template stay distinct."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import make_striped_images, write_photos

import keras_mcvsvm as km
from keras_mcvsvm.data import Split, neighbors, training_index
from keras_mcvsvm.data.duplicates import assign_duplicate_groups
from keras_mcvsvm.data.eval_data import load_evaluation_data
from keras_mcvsvm.data.preprocessing import UINT8_RANGE
from keras_mcvsvm.migrations.duplicates import assign_legacy_groups


def make_form(seed, label):
    rng, image = np.random.default_rng(seed), Image.new("L", (400, 500), 255)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 40 * label, 400, 40 * label + 40), fill=30)
    for top in range(150, 450, 60):
        draw.rectangle((40, top, 360, top + 30), outline=0)
        draw.text((50, top + 8), "".join(rng.choice([*"abcdefghijklmnopqrstuvwxyz"], 12)), fill=0)
    return np.asarray(image)


def make_spectrogram(seed, label):
    frequencies = np.linspace(0, 1, 128)[:, None]
    power = 180 - 150 * frequencies + 60 * np.exp(-np.square(40 * (frequencies - 0.3 * label)))
    noise = 20 * np.log10(np.random.default_rng(seed).exponential(size=(128, 256)))
    return (power + noise).clip(0, 255).astype("uint8")


def make_part(seed, label):
    """Returns a noisy shot of one product, with a scratch if `label` is 1."""
    rng, image = np.random.default_rng(seed), Image.new("L", (256, 256), 40)
    draw = ImageDraw.Draw(image)
    draw.ellipse((30, 30, 226, 226), fill=180)
    if label:
        draw.line(rng.uniform(70, 186, 4).tolist(), fill=110)
    return (np.asarray(image) + rng.normal(0, 3, (256, 256))).clip(0, 255).astype("uint8")


def make_photo(seed, side=96):
    tiles = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype="uint8")
    return np.asarray(Image.fromarray(tiles).resize((side, side), Image.Resampling.BICUBIC))


def reencode_image(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.asarray(Image.open(file))


def make_split(images, labels=None):
    images, indices = np.atleast_3d(np.stack(images)), np.arange(len(images))
    store = images if images.ndim == 4 else images[..., None]
    return Split(store, indices, indices % 2 if labels is None else np.array(labels))


def assign_groups(images, labels=None):
    return assign_duplicate_groups([make_split(images, labels)], UINT8_RANGE)


@pytest.mark.parametrize("count", [8, 24])
@pytest.mark.parametrize("make_image", [make_form, make_spectrogram, make_part])
def test_images_of_one_template_are_distinct(make_image, count):
    images = [make_image(seed, seed % 2) for seed in range(count + 10)]
    train, new = images[:count], images[count:]
    if count == 8:  # Thumbnails alone cannot tell these apart.
        assert len(set(assign_legacy_groups([make_split(train)], UINT8_RANGE))) < count
    # The copies are of class 1, as nothing but sensor noise identifies a shot of a good part.
    copies = [reencode_image(train[1]), reencode_image(train[3])]
    groups = assign_groups([*train, *copies], [*np.arange(count) % 2, 1, 1])
    assert len(set(groups)) == count and list(groups[-2:]) == [groups[1], groups[3]]
    index = training_index.build_training_index([make_split(train)], UINT8_RANGE)
    queries = make_split([*new, *copies, train[0]])
    is_known = training_index.find_training_images(queries, index, UINT8_RANGE)
    assert is_known.tolist() == [False] * 10 + [True] * 3


def test_detail_separates_forms_that_are_a_small_part_of_their_class():
    assert len(set(assign_groups([make_form(0, 0), make_form(1, 0)]))) == 2


def test_local_or_color_difference_is_not_a_near_duplicate():
    original = make_photo(0)
    spotted = original.copy()
    spotted[48:54, 48:54] = 255 * (original[48:54, 48:54].mean() < 128)
    recoloured = original + np.array([0, 0, 1], "uint8") * (255 - original) // 2
    groups = assign_groups([original, original ^ 1, spotted, recoloured])
    assert groups[0] == groups[1] and len(set(groups)) == 3


def test_gradual_change_forms_no_chain():
    first, last = make_photo(0).astype(float), make_photo(1).astype(float)
    frames = [np.rint(first + t * (last - first)).astype("uint8") for t in np.arange(30) / 100]
    images = [*frames, *map(make_photo, range(2, 50))]
    assert len(set(assign_legacy_groups([make_split(images)], UINT8_RANGE)[:30])) == 1
    sizes = np.bincount(assign_groups(images))
    assert 1 < sizes.max() < 12


def test_files_match_independently_of_image_size(tmp_path):
    for seed in range(12):
        (directory := tmp_path / "train" / str(seed % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_form(seed, seed % 2)).save(directory / f"{seed:02}.png")
        (directory := tmp_path / "new" / str(seed % 2)).mkdir(parents=True, exist_ok=True)
        form = make_form(seed + 100 * (seed > 3), seed % 2)
        Image.fromarray(form).resize((300, 375)).save(directory / f"{seed:02}.jpg", quality=90)
    large = Image.fromarray(make_photo(0)).resize((1400, 900))
    large.save(tmp_path / "train/0/large.jpg")
    large.resize((350, 225)).save(tmp_path / "train/0/small.jpg")
    datasets = [km.load_data(tmp_path / "train", size) for size in (2, 224, 600)]
    for data in datasets:
        assert list(data.test.origins) == list(datasets[0].test.origins)
        groups = np.concatenate([split.duplicate_group_ids for split in data.splits.values()])
        assert len(set(groups)) == 13

    data = datasets[0]
    index = training_index.build_training_index(list(data.splits.values()), UINT8_RANGE)
    new = load_evaluation_data(tmp_path / "new", data.preprocessing, data.class_names).splits["all"]
    is_known = training_index.find_training_images(new, index, UINT8_RANGE)
    assert sorted(origin[-6:-4] for origin in new.origins[is_known]) == ["00", "01", "02", "03"]


@pytest.mark.parametrize("side", [8, 28, 48, 100])
def test_files_and_arrays_of_the_same_images_match(side, tmp_path):
    sources = [write_photos(tmp_path, "012", side=side), make_striped_images(30, side)]
    for train_source, eval_source in (sources, sources[::-1]):
        data = km.load_data(train_source)
        index = training_index.build_training_index([data.train], UINT8_RANGE)
        splits = load_evaluation_data(eval_source, data.preprocessing, data.class_names).splits
        is_known = training_index.find_training_images(splits["all"], index, UINT8_RANGE)
        assert is_known.sum() == len(data.train)


def test_index_keeps_no_detail_of_ordinary_photos_and_accepts_format_3():
    photos = [make_photo(seed) for seed in range(8)]
    index = training_index.build_training_index([make_split(photos[:6])], UINT8_RANGE)
    assert sum(array.nbytes for array in index) < 6 * 16 * 16 * 4
    queries = make_split([reencode_image(photo) for photo in photos[4:]])
    for arrays in (index, index[:1]):
        is_known = training_index.find_training_images(queries, arrays, UINT8_RANGE)
        assert is_known.tolist() == [True, True, False, False]


@pytest.mark.parametrize("count", [700, 7000])
def test_neighbor_search_finds_planted_pairs_with_linear_work(count, monkeypatch):
    rng, comparisons, search_leaf = np.random.default_rng(0), [], neighbors._search_leaf

    def count_comparisons(points, radii, queries, others):
        comparisons.append(len(queries) * len(others))
        return search_leaf(points, radii, queries, others)

    monkeypatch.setattr(neighbors, "_search_leaf", count_comparisons)
    points = rng.standard_normal((count, 64), "float32")
    points[:100] = points[-100:] + 0.1 * rng.standard_normal((100, 64))
    pairs = neighbors.find_neighbors(points, np.full(count, 2.0), query_count=100)
    assert pairs.tolist() == [[index, count - 100 + index] for index in range(100)]
    comparisons.clear()
    pairs = neighbors.find_neighbors(points, np.full(count, np.inf))
    assert len(pairs) == neighbors.NEIGHBOR_COUNT * count and sum(comparisons) <= 2048 * count
