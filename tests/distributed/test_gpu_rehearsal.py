"""`train` and `tune` on the CPU, in the configuration that each set of GPUs would select."""

import importlib

import pytest
from support import ROOT, build_small_network, slow, write_photos

QUICKNET_SEARCH = "tune --trials 1 --width 0.25 --epochs 4"
LINEAR_RUN = "train --backbone linear --optimizer adam --learning-rate 0.02 --epochs 10 --shift 0"
# One stage has every layer type, and a third of the tracing time.
SHALLOW_QUICKNET = "from keras_mcvsvm.applications import quicknet; quicknet._FILTERS = (192,)"
# Each command runs with XLA and mirrored, and in both precisions. Tracing QuickNet is the main
# cost, so only one command uses it.
CASES = [
    ("one A100", QUICKNET_SEARCH, "GPU:0; tensorflow, mixed_bfloat16, XLA"),
    ("one T4", LINEAR_RUN, "GPU:0; tensorflow, mixed_float16, XLA"),
    ("two A100s", LINEAR_RUN, "CPU:1, mirrored; tensorflow, mixed_bfloat16"),
    ("two T4s", QUICKNET_SEARCH, "CPU:1, mirrored; tensorflow, mixed_float16"),
]


@pytest.fixture
def run_simulated(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/benchmarks")
    rehearsal = importlib.import_module("gpu_rehearsal")
    script = rehearsal.SIMULATION_SCRIPT.replace("sys.exit(", f"{SHALLOW_QUICKNET}\nsys.exit(")
    monkeypatch.setattr(rehearsal, "SIMULATION_SCRIPT", script)
    return rehearsal.run_simulated


@slow
@pytest.mark.parametrize(("gpus", "command", "devices"), CASES, ids=[case[0] for case in CASES])
def test_command_learns_digits_and_exports(gpus, command, devices, run_simulated, tmp_path):
    metrics = run_simulated(gpus, [*command.split(), "--seed", "1", "--no-refit"], tmp_path)
    assert metrics["devices"].endswith(devices)
    assert metrics["test_accuracy"] > (0.93 if command == LINEAR_RUN else 0.95)


@slow
def test_multiple_gpus_fine_tune_pretrained_backbone_by_default(run_simulated, tmp_path):
    build_small_network().save(tmp_path / "network.keras")
    images = write_photos(tmp_path / "images", count=90, side=16)
    command = ["train", images, "--backbone", tmp_path / "network.keras"]
    metrics = run_simulated("two T4s", command, tmp_path / "run")
    assert metrics["history"]["loss"][-1] < metrics["history"]["loss"][0]
    assert metrics["test_accuracy"] == metrics["chosen"]["frozen_val_accuracy"] == 1
