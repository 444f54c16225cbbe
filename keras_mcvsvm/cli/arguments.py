"""The commands and their options."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_mcvsvm.paths import expand_path
from keras_mcvsvm.training.loss_specs import LOSS_SPECS
from keras_mcvsvm.training.settings import PRECISIONS, SEARCHES, STRATEGIES, Settings
from keras_mcvsvm.version import VERSION

_DATA_HELP = (
    "a directory or .zip of images, a .csv or .jsonl of files and labels, an .npz, SVHN's .mat, "
    "FER2013's .csv, or a tensorflow-datasets name"
)
_OPTIONAL_DATA_HELP = f"{_DATA_HELP} (default: scikit-learn's digits)"
_OVERWRITE_HELP = "replace the contents of --out"
LABEL_SOURCE_OPTIONS = (
    *("file_column", "label_column", "split_column", "label_pattern"),
    *("groups", "group_column", "group_pattern"),
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-mcvsvm",
        description="Train and serve image classifiers with SVM losses.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, usage: str, summary: str) -> argparse.ArgumentParser:
        # The full usage text would obscure an error message.
        usage = f"%(prog)s {usage} [options; see --help]"
        command = commands.add_parser(
            name, usage=usage, help=summary, description=summary, suggest_on_error=True
        )
        command.set_defaults(command=name)
        command.add_argument(
            "--debug", action="store_true", help="show tracebacks and backend logs"
        )
        return command

    train = add_command("train", "[DATA] --out RUN", "train, evaluate and export a classifier")
    tune = add_command("tune", "[DATA] --out RUN", "search hyperparameters; keep the best trial")
    for command in (train, tune):
        command.add_argument("data", nargs="?", metavar="DATA", help=_OPTIONAL_DATA_HELP)
        command.add_argument(
            "--out", required=True, type=expand_path, metavar="RUN", help="the run directory"
        )
        command.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)
        _add_training_options(command)
    train.add_argument("--tensorboard", action="store_true", help="write logs to RUN/logs")
    tune.add_argument("--trials", type=int, default=8, help="number of trials (default: 8)")
    tune.add_argument("--search", choices=SEARCHES, default=SEARCHES[0], help="(default: bayesian)")

    predict = add_command("predict", "RUN PATH...", "classify image files with a run")
    predict.add_argument(
        "run", type=expand_path, metavar="RUN", help="a run directory, model.onnx or model.tflite"
    )
    predict.add_argument("paths", nargs="+", type=expand_path, metavar="PATH")
    predict.add_argument("--format", choices=("text", "csv", "json"), default="text")
    predict.add_argument("--top", type=int, default=1, metavar="N", help="print the top N classes")

    evaluate = add_command("evaluate", "RUN DATA", "evaluate a run on labelled images")
    evaluate.add_argument("run", type=expand_path, metavar="RUN")
    evaluate.add_argument("data", metavar="DATA", help=_DATA_HELP)
    evaluate.add_argument("--out", type=expand_path, help="(default: a new RUN/evaluation-N)")
    evaluate.add_argument(
        "--split",
        choices=("auto", "all", "train", "val", "test"),
        default="auto",
        help="auto selects DATA's test split if it has one, and otherwise all images",
    )
    evaluate.add_argument("--skip-unreadable", action="store_true", help="skip unreadable files")
    evaluate.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)
    _add_settings(evaluate, LABEL_SOURCE_OPTIONS)

    export = add_command("export", "RUN", "write saved_model, model.onnx or model.tflite to RUN")
    export.add_argument("run", type=expand_path, metavar="RUN")
    export.add_argument(
        "--format", choices=("saved_model", "onnx", "litert"), default="saved_model"
    )
    export.add_argument(
        "--quantize", action="store_true", help="litert: 8-bit weights; prints the accuracy change"
    )
    export.add_argument("--data", help="images to measure that change on (default: the test split)")

    compare = add_command("compare", "[DATA...]", "compare losses, with significance tests")
    compare.add_argument("data", nargs="*", metavar="DATA", help=_OPTIONAL_DATA_HELP)
    compare.add_argument(
        "--out", type=expand_path, default=Path("runs/compare"), help="(default: runs/compare)"
    )
    compare.add_argument(
        "--losses",
        nargs="+",
        choices=LOSS_SPECS,
        metavar="LOSS",
        help=f"of {', '.join(LOSS_SPECS)}; the first is the baseline "
        "(default: crossentropy center svm mcvsvm; no center on pretrained features)",
    )
    compare.add_argument(
        "--backbones", nargs="+", default=["auto"], metavar="NAME", help="(default: auto)"
    )
    compare.add_argument("--seeds", type=int, default=3, help="number of seeds (default: 3)")
    compare.add_argument(
        "--trials", type=int, default=0, help="number of search trials to run first for each loss"
    )
    compare.add_argument(
        "--overwrite",
        action="store_true",
        help="allow other files in --out, and retrain corrupt runs; finished runs are kept",
    )
    _add_training_options(compare, exclude=("loss", "backbone"))
    return parser


def _add_training_options(parser: argparse.ArgumentParser, exclude: Sequence[str] = ()) -> None:
    parser.add_argument(
        "--strategy",
        choices=STRATEGIES,
        default="auto",
        help="auto selects the workers of TF_CONFIG, or else all GPUs",
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="auto",
        help="auto selects mixed precision if the hardware supports it",
    )
    _add_settings(parser, [f.name for f in dataclasses.fields(Settings) if f.name not in exclude])


def _add_settings(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    group = parser.add_argument_group("settings")
    for field in dataclasses.fields(Settings):
        if field.name not in names:
            continue
        metadata = field.metadata
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if metadata["kind"] is not bool:
            options = {"type": metadata["kind"], "choices": metadata.get("choices")}
        default = "" if field.default is None else f" (default: {field.default})"
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, default=field.default, help=metadata["help"] + default, **options)
