import numpy as np
import pytest

import keras_mcvsvm as km

FACES = np.random.default_rng(0).integers(256, size=(14, 48 * 48))
USAGE = ["Training"] * 10 + ["PublicTest"] + ["PrivateTest"] * 3


def write_fer2013(path, header, separator=",", preamble="", encoding="utf-8"):
    cells = {
        "emotion": [str(i % 2 * 6) for i in range(14)],
        "pixels": [" ".join(map(str, face)) for face in FACES],
        "usage": USAGE,
    }
    rows = [header, *zip(*(cells[name.lower()] for name in header), strict=True)]
    path.write_text(preamble + "\r\n".join(map(separator.join, rows)) + "\r\n\r\n", encoding)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"header": ["emotion", "pixels", "Usage"]},
        {"header": ["USAGE", "Emotion", "Pixels"], "separator": ", "},
        {"header": ["emotion", "pixels", "Usage"], "separator": ";", "encoding": "utf-8-sig"},
        {"header": ["emotion", "pixels", "Usage"], "preamble": "My faces\n\n"},
    ],
)
def test_usage_column_defines_splits(tmp_path, options):
    data = km.load_data(write_fer2013(tmp_path / "fer.csv", **options))
    assert [len(data.train), len(data.val)] == [10, 1] and data.preprocessing.may_flip
    np.testing.assert_array_equal(data.test.images(), FACES[11:].reshape(3, 48, 48, 1))
    assert [data.class_names[k] for k in data.test.labels] == ["neutral", "angry", "neutral"]


def test_splits_are_held_out_without_usage_column(tmp_path):
    data = km.load_data(write_fer2013(tmp_path / "fer.csv", ["emotion", "pixels"]))
    assert [len(data.train), len(data.val), len(data.test)] == [10, 2, 2]


def test_missing_emotion_column_raises(tmp_path):
    with pytest.raises(ValueError, match="no labels"):
        km.load_data(write_fer2013(tmp_path / "fer.csv", ["pixels"]))


@pytest.mark.parametrize(
    ("row", "message"),
    [("7,1 2,Training", "emotion"), ("1,1 2,Training", "2304 pixels"), ("1,1 2,Other", "Usage")],
)
def test_invalid_row_error_reports_line_number(tmp_path, row, message):
    (tmp_path / "fer.csv").write_text(f"emotion,pixels,Usage\n\n{row}\n")
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        km.load_data(tmp_path / "fer.csv")
