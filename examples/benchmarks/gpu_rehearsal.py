"""Runs `train` and `tune` on a CPU in each configuration that GPUs would be given.

    python examples/benchmarks/gpu_rehearsal.py cifar10.npz

Only the list of GPUs is simulated. The choice of strategy, precision and XLA that follows from it
is the package's own. XLA is slow for convolutions on a CPU, so the network and the data are small.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from harness import write_results

from keras_mcvsvm.runs.file_io import read_json

# The compute capability of each simulated GPU, and further options.
CONFIGURATIONS = {
    "float32": ([], ["--precision", "float32"]),
    "one A100": ([8], []),
    "one T4": ([7], []),
    "two A100s": ([8, 8], []),
    "two T4s": ([7, 7], []),
}
SIMULATION_SCRIPT = """
import sys
import tensorflow as tf
from keras_mcvsvm import cli
from keras_mcvsvm.training import devices
gpus = {}
logical = [tf.config.LogicalDeviceConfiguration()] * max(len(gpus), 1)
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
devices._get_gpu_capabilities = lambda: gpus
sys.exit(cli.main(sys.argv[1:]))
"""


def run_simulated(configuration, arguments, output_directory):
    """Runs a command, unless it has finished before, and returns its metrics."""
    gpus, options = CONFIGURATIONS[configuration]
    if not (output_directory / "metrics.json").exists():
        command = [
            sys.executable,
            "-c",
            SIMULATION_SCRIPT.format(gpus),
            *arguments,
            *options,
            "--out",
            output_directory,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    assert (output_directory / "saved_model" / "saved_model.pb").exists()
    return read_json(output_directory / "metrics.json")


def iter_rows(data, work_directory):
    common_arguments = [
        data,
        "--width",
        "0.25",
        "--image-size",
        "16",
        "--flip",
        "--batch-size",
        "100",
    ]
    commands = {
        "train": ["train", *common_arguments, "--limit", "10000", "--epochs", "3"],
        "tune": ["tune", *common_arguments, "--limit", "5000", "--epochs", "2", "--trials", "2"],
    }
    for configuration in CONFIGURATIONS:
        row = {"configuration": configuration}
        for name, arguments in commands.items():
            metrics = run_simulated(
                configuration, arguments, work_directory / f"{configuration} {name}"
            )
            row |= {"chosen": metrics["devices"].partition("; ")[2], name: metrics["test_accuracy"]}
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--work", type=Path, default="runs/gpu_rehearsal", help="holds the runs")
    args = parser.parse_args()
    write_results("gpu_rehearsal", iter_rows(args.data, args.work))
