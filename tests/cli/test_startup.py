"""The command line's behaviour before it imports Keras."""

import io
import re
import sys

import pytest
from support import ROOT, run_python

import keras_mcvsvm as km
from keras_mcvsvm import cli


def run_and_list_imports(*arguments, **env):
    command = ("-X", "importtime", "-m", "keras_mcvsvm", *arguments)
    result = run_python(*command, env=env, check=False, cwd=ROOT)
    lines = (result.stdout + result.stderr).splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    assert "keras_mcvsvm.cli" in imported
    return result.returncode, [line for line in lines if "import time:" not in line], imported


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), ([], 2)])
def test_help_lists_commands_without_importing_frameworks(arguments, status):
    code, lines, imported = run_and_list_imports(*arguments)
    assert code == status and not imported & {"keras", "numpy"}
    assert "classify image files" in " ".join(lines)


@pytest.mark.parametrize("arguments", [["train"], ["train", "--out", "x", "--epochs", "0"]])
def test_usage_error_is_short_and_imports_no_framework(arguments):
    code, lines, imported = run_and_list_imports(*arguments)
    assert code == 2 and not imported & {"keras", "numpy"}
    assert len(lines) == 2 and lines[0].startswith("usage: keras-mcvsvm")


@pytest.mark.parametrize(
    ("command", "expected"), [("trian", "train"), ("train --loss mcsvm", "mcvsvm")]
)
def test_mistyped_choice_prints_suggestion(command, expected, capsys):
    with pytest.raises(SystemExit):
        cli.main(command.split())
    assert f"maybe you meant '{expected}'" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["tune", "./missing", "--out", "x"], "no file or .*missing"),
        (["compare", "cifar10", "missing.npz"], "missing.npz"),
        (["compare", "tests/photso"], "no file or .* tests/photso"),
        (["predict", "one.jpg", "run"], "one.jpg .* has no run.json"),
        (["train", "--out", ROOT / "tests/stored/run"], "finished work"),
    ],
)
def test_invalid_path_is_rejected_before_importing_keras(arguments, pattern):
    code, lines, imported = run_and_list_imports(*arguments)
    assert code == 1 and "keras" not in imported
    assert len(lines) == 1 and re.search(pattern, lines[0])


def run_predict_with_windows_streams(output_format, monkeypatch, is_terminal=False):
    """Returns stdout and stderr, from streams that default to cp1252 and translate newlines."""
    rows = [{"file": "a.png", "class_name": "żubr"}, {"file": "łoś.png", "error": "łoś.png"}]
    monkeypatch.setattr(km, "predict", lambda *_: rows)
    buffers = [io.BytesIO(), io.BytesIO()]
    for name, buffer in zip(("stdout", "stderr"), buffers, strict=True):
        buffer.isatty = lambda: is_terminal
        stream = io.TextIOWrapper(buffer, "cp1252", newline="\r\n", write_through=True)
        monkeypatch.setattr(sys, name, stream)
    cli.main(["predict", "model.onnx", "a.png", "--format", output_format])
    return [buffer.getvalue() for buffer in buffers]


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [("text", "a.png\tżubr\n"), ("csv", "file,class_name\r\na.png,żubr\r\n")],
)
def test_piped_output_is_utf8_without_newline_translation(output_format, expected, monkeypatch):
    stdout, stderr = run_predict_with_windows_streams(output_format, monkeypatch)
    assert (stdout.decode(), stderr.decode()) == (expected, "error: łoś.png\n")


def test_terminal_output_escapes_unencodable_characters(monkeypatch):
    stdout, _ = run_predict_with_windows_streams("text", monkeypatch, is_terminal=True)
    assert stdout == b"a.png\t\\u017cubr\r\n"


def test_pythonioencoding_does_not_apply_to_pipes():
    _, lines, _ = run_and_list_imports("predict", "żubr", "a.png", PYTHONIOENCODING="cp1252")
    assert "żubr" in lines[0]


def test_garbage_collection_is_enabled_after_keras_import():
    script = """
import gc
from keras_mcvsvm.cli.startup import start_keras
start_keras(debug=False)
print(gc.isenabled(), gc.get_freeze_count() > 10 * len(gc.get_objects()))
"""
    assert run_python("-c", script).stdout.split() == ["True", "True"]
