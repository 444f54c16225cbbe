import sys
from pathlib import Path

import numpy as np
import pytest
from image_files import encode_image
from PIL import Image, ImageCms
from support import write_photos

import keras_mcvsvm as km
from keras_mcvsvm import limits
from keras_mcvsvm.data import LoadOptions, image_io, image_loader
from keras_mcvsvm.data.preprocessing import PreprocessingConfig

RED = (200, 30, 30)


def load_pixels(source, shape, **options):
    return image_io.decode_image(source, PreprocessingConfig(shape, **options)).pixels


def make_red_image(mode="RGB"):
    return Image.new("RGB", (8, 8), RED).convert(mode, palette=Image.Palette.ADAPTIVE)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
FILES = {
    "palette bmp": (encode_image(make_red_image("P"), "BMP"), RED),
    "palette png": (encode_image(make_red_image("P"), "PNG"), RED),
    "cmyk jpeg": (encode_image(make_red_image("CMYK"), "JPEG"), RED),
    "webp": (encode_image(make_red_image(), "WEBP"), RED),
    "heic": (encode_image(make_red_image(), "HEIF"), RED),
    "32 bit": (encode_image(Image.new("I", (8, 8), 77), "TIFF"), (77,) * 3),
    "tiff": (encode_image(make_red_image(), "TIFF"), RED),
    "profile": (encode_image(make_red_image(), "JPEG", icc_profile=SRGB), RED),
    "corrupt profile": (encode_image(make_red_image(), "JPEG", icc_profile=b"nonsense"), RED),
    "grey": (encode_image(Image.new("L", (8, 8), 77), "JPEG"), (77,) * 3),
    "16 bit": (encode_image(Image.new("I;16", (8, 8), 32768), "PNG"), (128,) * 3),
    "transparent": (encode_image(Image.new("RGBA", (8, 8), (*RED, 0)), "PNG"), (255,) * 3),
    "semi-transparent": (encode_image(Image.new("LA", (8, 8), (0, 128)), "PNG"), (127,) * 3),
    "transparent palette": (encode_image(make_red_image("P"), "GIF", transparency=0), (255,) * 3),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_mode_decodes_to_expected_rgb(kind):
    content, expected = FILES[kind]
    assert np.abs(load_pixels(content, (4, 4, 3)) - np.array(expected)).max() <= 3


def test_icc_profile_is_applied():
    red_offset, green_offset = SRGB.index(b"rXYZ"), SRGB.index(b"gXYZ")
    swapped = bytearray(SRGB.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be")))
    swapped[red_offset], swapped[green_offset] = b"gr"
    pixels = load_pixels(
        encode_image(make_red_image(), "PNG", icc_profile=bytes(swapped)), (1, 1, 3)
    )
    assert np.abs(pixels - np.array([30, 200, 30])).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "HEIF", "TIFF", "WEBP", "JPEG with a mistyped tag"])
def test_exif_orientation_is_applied(format):
    upright = np.zeros((64, 32, 3), "uint8")
    upright[:32] = 255
    exif = Image.Exif()
    exif[0x0112], exif[0x011A] = 6, 72.0
    content = encode_image(
        Image.fromarray(np.rot90(upright)), format.split()[0], exif=exif.tobytes()
    )
    if "mistyped" in format:  # Declares the RATIONAL resolution tag as ASCII.
        assert content.count(b"\x01\x1a\x00\x05") == 1
        content = content.replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02")
    assert image_io.read_upright_size(content) == (32, 64)
    assert np.abs(load_pixels(content, upright.shape) - upright.astype(int)).max() < 20


def get_split_sizes(data):
    return [len(split) for split in (data.train, data.val, data.test)]


def test_scan_finds_all_images_and_ignores_other_files(tmp_path):
    write_photos(tmp_path, ["ünï 猫", "b", "train"])
    extra = ["x.webp", "x.tif", "x.jfif", "X.JPG", "png.jpg", "ß.png", "bare", "deep/er.png"]
    for i, name in enumerate(extra):
        (tmp_path / "b" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "b" / name).write_bytes(encode_image(Image.new("L", (9 + i, 20), 9 * i), "PNG"))
    ignored = [
        ".DS_Store",
        "b/._a.jpg",
        "b/Thumbs.db",
        "b/_DS_Store",
        "__MACOSX/b/a.jpg",
        "b/notes.txt",
        "b/Icon\r",
    ]
    for name in [*ignored, ".ipynb_checkpoints/a.png", "b/.ipynb_checkpoints/a.png", "README.md"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("not an image")
    (tmp_path / "empty").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    data = km.load_data(tmp_path)
    assert data.class_names == ["b", "train", "ünï 猫"]
    assert sum(get_split_sizes(data)) == 30 + len(extra) and data.image_shape == (8, 8, 3)


def test_all_unreadable_files_are_reported_together(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 10_000)
    noise = Image.effect_noise((64, 64), 50)
    unreadable = {
        "empty.jpg": b"",
        "truncated.jpg": encode_image(noise, "JPEG")[:900],
        "page.jpg": b"<html>404</html>",
        "phone.heic": b"\0\0\0\x18ftypheic",
        "script.eps": encode_image(noise, "EPS"),
        "huge.png": encode_image(Image.new("1", (200, 200)), "PNG"),
    }
    write_photos(tmp_path)
    for name, content in unreadable.items():
        (tmp_path / "a" / name).write_bytes(content)
    with pytest.raises(ValueError, match="huge.png: more than 10,000 pixels") as error:
        km.load_data(tmp_path)
    assert all(name in str(error.value) for name in unreadable)


def test_splits_share_one_class_mapping(tmp_path):
    write_photos(tmp_path / "Train", ["a", "b", "\u00e9"])
    write_photos(tmp_path / "valid", ["e\u0301"], 2, seed=1)
    write_photos(tmp_path / "test", ["b", "\u00e9"], 4, seed=2)
    data = km.load_data(tmp_path, image_size=5)
    assert data.class_names == ["a", "b", "\u00e9"] and data.image_shape == (5, 5, 3)
    assert list(data.val.labels) == [2, 2] and list(data.test.labels) == [1, 1, 2, 2]


def test_unlabelled_test_directory_is_logged_and_test_split_held_out(tmp_path, caplog):
    write_photos(tmp_path / "train")
    (tmp_path / "test").mkdir()
    make_red_image().save(tmp_path / "test" / "unknown.png")
    assert get_split_sizes(km.load_data(tmp_path)) == [21, 3, 6]
    assert "unknown.png" in caplog.text


def test_large_images_are_downscaled_with_same_aspect_ratio():
    sample = [encode_image(Image.new("L", (1000, 500)), "PNG")]
    assert image_loader.resolve_image_shape(sample, LoadOptions()) == (112, 224, 3)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((1800, 500), (112, 224)),
        ((1600, 256), (112, 224)),
        ((256, 1600), (224, 112)),
        ((640, 480), (168, 224)),
        ((448, 60), (30, 224)),
        ((48, 48), (48, 48)),
    ],
)
def test_standard_shape_depends_on_size_before_scaling(size, expected):
    sample = [encode_image(Image.new("L", size), "PNG")]
    shape = image_loader.resolve_image_shape(sample, LoadOptions(standard_shape=True))
    assert shape == (*expected, 3)


def test_reduced_decoding_approximates_full_decoding(monkeypatch):
    content = encode_image(
        Image.effect_mandelbrot((1600, 1200), (-2, -1, 1, 1), 30).convert("RGB"), "JPEG"
    )
    full_size = load_pixels(content, (60, 80, 3))
    decoded_sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda i, *a: decoded_sizes.append(i.size) or resize(i, *a)
    )
    errors = np.abs(
        load_pixels(content, (60, 80, 3), reduced_decoding=True) - full_size.astype(int)
    )
    assert decoded_sizes == [(200, 150)] and errors.mean() < 0.5


@pytest.mark.parametrize(
    ("mode", "low", "high", "suffix"),
    [
        ("uint16", 7400, 8330, "png"),
        ("uint16", 0, 4095, "tif"),
        ("int32", 0, 255, "tif"),
        ("float32", -5, 40, "tif"),
    ],
)
def test_high_bit_depth_images_share_one_range(mode, low, high, suffix, tmp_path):
    ramp = np.linspace(0, 1, 64 * 64).reshape(64, 64)
    for index in range(8):
        directory, fraction = tmp_path / str(index % 2), 1 - index / 10
        directory.mkdir(exist_ok=True)
        Image.fromarray((low + (high - low) * fraction * ramp).astype(mode)).save(
            directory / f"{index}.{suffix}"
        )
    data = km.load_data(tmp_path)
    for split in data.splits.values():
        for origin, image in zip(split.origins, split.images(), strict=True):
            fraction = 1 - int(Path(origin).stem) / 10
            assert np.abs(image[..., 0] - 255 * fraction * ramp).max() <= 2


def test_single_16_bit_image_among_photos_uses_full_range(tmp_path):
    pixels = np.linspace(30_000, 35_000, 64).reshape(8, 8).astype("uint16")
    Image.fromarray(pixels).save(write_photos(tmp_path) / "a" / "16_bit.png")
    assert km.load_data(tmp_path).preprocessing.deep_range is None


def test_unreadable_files_can_be_skipped_and_are_logged(tmp_path, caplog):
    (write_photos(tmp_path) / "a" / "0\x1b.jpg").write_text("<html>")
    with pytest.raises(ValueError, match="--skip-unreadable"):
        km.load_data(tmp_path)
    data = km.load_data(tmp_path, skip_unreadable=True)
    assert sum(get_split_sizes(data)) == 30 and "0\\x1b.jpg" in caplog.text
    assert (data.train.images().mean(axis=(1, 2)).argmax(axis=1) == data.train.labels).all()


def test_progress_bar_appears_only_on_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_mcvsvm.progress._SECONDS_BEFORE_PROGRESS", 0)
    km.load_data(write_photos(tmp_path))
    assert "/30" not in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    km.load_data(tmp_path)
    assert "/30" in capsys.readouterr().err
