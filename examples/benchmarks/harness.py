"""Utilities of the benchmarks: interleaved timing, peak memory, and writing results."""

import csv
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import filelock

from keras_mcvsvm.runs.file_io import compute_content_key, read_json, write_json

RESULTS = Path(__file__).parent / "results"


def time_interleaved(functions, seconds=2.0, min_rounds=5):
    """Returns each function's median milliseconds. Interleaving the calls cancels drift."""
    for function in functions.values():
        function()
        function()
    times: dict[str, list[float]] = {name: [] for name in functions}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def get_resident_memory(field="VmRSS:"):
    """Returns this process's memory in MB. Linux only."""
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024 / 1e6


def measure_peak_memory(function):
    """Calls `function`, and returns the peak increase in resident memory, in MB."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = get_resident_memory()
    function()
    return get_resident_memory("VmHWM:") - before


def evaluate_accuracy(model, split):
    from keras_mcvsvm.inference.features import FeatureExtractor

    return float(
        (FeatureExtractor(model).get_features(split).argmax(axis=1) == split.labels).mean()
    )


def write_results(name, rows):
    """Prints the rows, and writes them to results/NAME.csv."""
    rows = [{k: f"{v:.4g}" if isinstance(v, float) else v for k, v in r.items()} for r in rows]
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(path.read_text())


def run_command(*arguments):
    """Runs `keras-mcvsvm` in a new process, and returns its seconds and its peak memory in MB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "keras_mcvsvm", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def get_or_compute(directory, key, function):
    """Returns the JSON result of `function`, cached by `key`. Processes can share `directory`."""
    path = Path(directory) / f"{compute_content_key(key, 16)}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_json(path, function())
            print(key, path.read_text(), flush=True)
    return read_json(path)
