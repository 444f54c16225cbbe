"""Runs the examples in the manual, the docstrings and examples/, and imports the benchmarks."""

import doctest
import importlib
import json
import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image
from support import ROOT, run_python, slow

from keras_mcvsvm import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "keras_mcvsvm").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
BENCHMARKS = ROOT / "examples/benchmarks"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_commands_and_links(page, tmp_path, monkeypatch, request):
    if page.name == "command-line.md":  # Its examples read neither the report nor the SavedModel.
        request.getfixturevalue("no_artifacts")
    if page.name == "tuning.md":  # Its trials have a few steps each.
        request.getfixturevalue("no_tracing")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, namespace)
    for command in re.findall(r"^(?:\.venv/bin/)?keras-mcvsvm (.*)$", text, re.MULTILINE):
        cli.build_parser().parse_args(shlex.split(command, comments=True))
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), f"{link}#{anchor}"


@pytest.mark.slow
def test_documented_extensions_work_on_package_copy(tmp_path):
    text = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    shutil.copytree(ROOT / "keras_mcvsvm", tmp_path / "keras_mcvsvm")
    additions = re.findall(r"Add to (?:`(\w+)` in )?`(.*?)`.*?```py\n(.*?)```", text, re.DOTALL)
    assert len(additions) == 6
    for registry, name, code in additions:
        source = (tmp_path / name).read_text(encoding="utf-8")
        pattern = rf"^{registry}\b.* = {{\n" if registry else r"\Z"
        index = re.search(pattern, source, re.MULTILINE).end()
        (tmp_path / name).write_text(source[:index] + code + source[index:], encoding="utf-8")
    digits = load_digits()
    np.c_[digits.target, 15 * digits.data].astype("uint8").tofile(tmp_path / "digits.records")
    command = re.search(r"\$ keras-mcvsvm (.*)", text)[1].split()
    run_python("-m", "keras_mcvsvm", *command, cwd=tmp_path)
    assert json.loads((tmp_path / "runs/new/metrics.json").read_text())["test_accuracy"] > 0.9


@pytest.mark.parametrize("module", DOCTEST_MODULES)
def test_docstring_examples(module):
    result = doctest.testmod(importlib.import_module(module))
    assert result.attempted and not result.failed


@pytest.mark.parametrize(
    ("script", "expected_output"),
    [
        ("compile_argument.py", "'accuracy': 0.9"),
        pytest.param("convert_model.py", "solved 0.9", marks=slow),
        pytest.param("search.py", "best validation accuracy 0.9", marks=slow),
        ("export.py", "3 of 3 names are correct"),
        pytest.param("tutorial.py --trials 1", r"test accuracy: [2-9]\d\.", marks=slow),
    ],
)
def test_example_script(script, expected_output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", script.split())
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert re.search(expected_output, capsys.readouterr().out)


def write_photo_crops(directory, count, rng):
    """Writes JPEG crops of mixed sizes, from one photo per class."""
    for name in ("china", "flower"):
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        (directory / name).mkdir(parents=True)
        for index in range(count):
            box = rng.integers((0, 0, 350, 250), (250, 150, 640, 427)).tolist()
            photo.crop(box).save(directory / name / f"{index}.jpg")


@slow
def test_own_model_example_serves_keras_predictions(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    write_photo_crops(tmp_path / "train", 20, rng)
    write_photo_crops(tmp_path / "test", 5, rng)
    options = "--weights random --image-size 32 --trials 2 --epochs 3"
    arguments = [str(tmp_path), "--out", str(tmp_path / "out"), *options.split()]
    # `cli.main` enables oneDNN for subprocesses. It is very slow on VGG's 2x2 feature maps.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    monkeypatch.setattr(sys, "argv", ["own_model.py", *arguments])
    runpy.run_path(str(ROOT / "examples/own_model.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "10 of 10 served classes" in output
    assert float(re.search("largest difference.*: (.*)", output)[1]) < 1e-4
    assert json.loads((tmp_path / "out/report/metrics.json").read_text())["accuracy"] >= 0.8
    assert "flower" in (tmp_path / "out/report/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_benchmark_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    runpy.run_path(str(BENCHMARKS / f"{name}.py"))
