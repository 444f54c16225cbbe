"""The options that select labels reach the readers from the command line."""

import json
import shutil
from pathlib import Path

from support import read_csv_rows, write_photos

from keras_mcvsvm import cli


def test_train_and_evaluate_use_the_selected_labels(no_rendering, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = ["Bild,label,Art,Teil"]
    Path("data").mkdir()
    for index, file in enumerate(sorted(write_photos(Path("photos")).glob("*/*.png"))):
        file.copy(f"data/{file.parent.name}_{file.name}")
        split = "test" if index % 10 < 2 else "train"
        rows.append(f"{file.parent.name}_{file.name},{index % 2},{file.parent.name},{split}")
    Path("data/table.csv").write_text("\n".join(rows))
    shutil.make_archive("data", "zip", "data")
    columns = ["--file-column", "Bild", "--label-column", "Art", "--split-column", "Teil"]

    assert cli.main(["train", "data.zip", "--out", "run", "--backbone", "linear", *columns]) == 0
    expected = "file column 'Bild'; split column 'Teil'; label column 'Art'"
    assert expected in capsys.readouterr().err
    test_rows = [row for row in read_csv_rows("run/splits.csv") if row["split"] == "test"]
    assert [row["class_name"] for row in test_rows] == [*"aabbcc"]
    assert test_rows[0]["file"] == str(Path("data.zip/a_000.png"))

    for index, file in enumerate(Path("photos/a").iterdir()):
        Path(f"one_class/a/{index % 2}").mkdir(parents=True, exist_ok=True)
        file.copy_into(f"one_class/a/{index % 2}")
    cases = [
        (["data/table.csv", *columns], 6),
        (["data", "--label-pattern", "^(.)_"], 30),
        (["one_class"], 10),
    ]
    for number, (arguments, image_count) in enumerate(cases, 1):
        assert cli.main(["evaluate", "run", *arguments]) == 0
        metrics = json.loads(Path(f"run/evaluation-{number}/metrics.json").read_text())
        assert (metrics["images"], metrics["accuracy"]) == (image_count, 1)
