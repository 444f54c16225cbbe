"""`evaluate`, `predictions.csv` and the report."""

import html.parser
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import (
    assert_close,
    build_small_network,
    make_striped_images,
    read_csv_rows,
    write_photos,
)

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.commands import artifacts
from keras_mcvsvm.data import Split
from keras_mcvsvm.data.dataset import RawSplit
from keras_mcvsvm.evaluation.metrics import compute_classification_metrics
from keras_mcvsvm.evaluation.predictions import Predictions
from keras_mcvsvm.evaluation.report import Report

NAMES = ["<script>alert(1)<", "=1+1", 'a"&猫']
pytestmark = pytest.mark.xdist_group("evaluate")


class ReportParser(html.parser.HTMLParser):
    """Collects a report's tags, its URLs, and the text of each section."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text, self.section = set(), [], {}, None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]
        self.section = dict(attributes)["id"] if tag == "section" else self.section

    def handle_data(self, data):
        self.text.setdefault(self.section, []).extend([data.strip()] if data.strip() else [])

    def list_files(self, section):
        return [text for text in self.text[section] if text.endswith(".png")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Contains 90 `photos` (four mislabeled) plus one duplicate, and a `run` trained on them."""
    root = tmp_path_factory.mktemp("evaluate")
    photos = write_photos(root / "photos", NAMES, count=90, side=16)
    for index in (0, 3, 6, 9):
        shutil.move(photos / NAMES[0] / f"{index:03}.png", photos / NAMES[1])
    shutil.copy(photos / NAMES[2] / "002.png", photos / NAMES[2] / "duplicate.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(artifacts, "export_run_saved_model", lambda *_: None)
        km.train(photos, root / "run", km.Settings(backbone=build_small_network()))
    return root


def test_report_is_self_contained_escapes_names_and_lists_label_issues(root):
    page = ReportParser(root / "run/report.html")
    assert "script" not in page.tags and set(NAMES) <= set(page.text["classes"])
    assert all(url.startswith(("data:image/", "#")) for url in page.urls)
    assert sorted(page.list_files("labels")) == [f"=1+1/{index:03}.png" for index in (0, 3, 6, 9)]
    assert sorted(page.list_files("copies")) == [f"{NAMES[2]}/002.png", f"{NAMES[2]}/duplicate.png"]
    assert str(root) not in (root / "run/report.html").read_text(encoding="utf-8")

    test = [row for row in read_csv_rows(root / "run/predictions.csv") if row["split"] == "test"]
    accuracy = json.loads((root / "run/metrics.json").read_text())["test_accuracy"]
    assert np.mean([row["label"] == row["predicted"] for row in test]) == accuracy
    assert "'=1+1" in {row["label"] for row in test}
    expected_rows = km.predict(root / "run", [row["file"] for row in test])
    for row, expected in zip(test, expected_rows, strict=True):
        for name in ("probability", "unknown_score"):
            assert float(row[name]) == pytest.approx(expected[name], abs=1e-3)


def test_evaluate_counts_images_seen_in_training(root, capsys):
    assert cli.main(["evaluate", str(root / "run"), str(root / "photos")]) == 0
    seen_count = sum(row["split"] != "test" for row in read_csv_rows(root / "run/splits.csv"))
    output = capsys.readouterr().out
    assert "Accuracy 95.6% of 91 images" in output and f"trained on {seen_count} of these" in output
    assert len(ReportParser(root / "run/evaluation-1/report.html").list_files("mistakes")) == 4
    assert km.evaluate(root / "run", root / "photos")["out"].endswith("evaluation-2")


def test_class_subset_unknown_class_and_reencoded_duplicate(root, no_rendering, tmp_path):
    new = write_photos(tmp_path / "new", ["x", "y", NAMES[2].upper()], count=12, side=16, seed=1)
    shutil.rmtree(new / "x")
    shutil.rmtree(new / "y")
    rows = read_csv_rows(root / "run/splits.csv")
    seen_file = next(row["file"] for row in rows if row["class_name"] == NAMES[2])
    Image.open(seen_file).save(new / NAMES[2].upper() / "duplicate.bmp")
    metrics = km.evaluate(root / "run", new, tmp_path / "out")
    assert (metrics["accuracy"], metrics["images"], metrics["trained_on"]) == (1, 5, 1)

    (new / "blank").mkdir()
    Image.new("RGB", (30, 20), "grey").save(new / "blank/grey.png")
    with pytest.raises(FileExistsError, match="finished"):
        km.evaluate(root / "run", new, tmp_path / "out")
    metrics = km.evaluate(root / "run", new, tmp_path / "out", overwrite=True)
    assert (metrics["images"], metrics["images_of_other_classes"]) == (5, 1)
    assert metrics["unknown_share_of_other_classes"] == 1
    shutil.rmtree(new / NAMES[2].upper())
    with pytest.raises(ValueError, match="one of the model's classes .* Received: blank"):
        km.evaluate(root / "run", new)
    with pytest.raises(FileExistsError, match="was not written by"):
        km.evaluate(root / "run", root / "photos", root / "run", overwrite=True)


def test_arrays_are_converted_to_pixel_range_and_size_of_run(root, no_rendering, tmp_path):
    x, y = make_striped_images(12, 16, seed=2)
    margins = []
    for name, images in (("same", x), ("scaled", x / 255), ("larger", x.repeat(2, axis=2))):
        metrics = km.evaluate(root / "run", {"x_test": images, "y_test": y}, tmp_path / name)
        assert metrics["accuracy"] == 1
        rows = read_csv_rows(tmp_path / name / "predictions.csv")
        margins.append([float(row["margin"]) for row in rows])
    assert_close(margins[1], margins[0], 1e-4)
    arrays = {"x": x[:9], "y": y[:9], "x_test": x[9:], "y_test": y[9:]}
    for split, count in (("auto", 3), ("all", 12)):
        assert km.evaluate(root / "run", arrays, tmp_path / split, split=split)["images"] == count
    with pytest.raises(ValueError, match="standardi[sz]ed"):
        km.evaluate(root / "run", ((x - x.mean()) / x.std(), y))


def test_predict_ranks_top_classes_by_probability(root, capsys):
    file = next((root / "photos" / NAMES[2]).iterdir())
    (row,) = km.predict(root / "run", file, top=5)
    probabilities = [row["probability"], row["probability_2"], row["probability_3"]]
    assert row["class_name"] == NAMES[2] and probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1) and "class_name_4" not in row
    assert cli.main(["predict", str(root / "run"), str(file), "--top", "2"]) == 0
    assert capsys.readouterr().out.split("\t")[3] == row["class_name_2"]


def test_report_lists_1000_classes_and_limits_its_images(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 1000
    names, scores = [f"class {k}" for k in range(1000)], rng.normal(size=(2000, 1000))
    scores[np.arange(2000), labels] += 4
    split = Split.from_raw("test", RawSplit(make_striped_images(2000)[0], labels))
    outputs = {"scores": scores, "probabilities": scores}
    scored = [Predictions.from_outputs("test", split, outputs, held_out=True)]
    metrics = compute_classification_metrics(scored, names)
    Report("many", [], metrics, names, (0, 255), scored).write(tmp_path.joinpath, [])
    page = ReportParser(tmp_path / "report.html")
    assert set(names) <= set(page.text["classes"])
    assert "The other 970 classes" in page.text["classes"]
    assert page.text["classes"][7] == "0.0%" and len(page.urls) == 4 + 36 + 60


def test_predict_and_compare_show_progress_on_a_terminal(
    no_tracing, root, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("keras_mcvsvm.progress._SECONDS_BEFORE_PROGRESS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert len(list(km.predict(root / "run", root / "photos"))) == 91
    assert "Predicting" in capsys.readouterr().err
    options = "--backbones linear --optimizer adam --epochs 2 --steps-per-epoch 7 --losses svm"
    assert cli.main(["compare", "--out", str(tmp_path), "--seeds", "1", *options.split()]) == 0
    assert "/14" in capsys.readouterr().err
