"""Calls each command's function, and prints its result."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras_mcvsvm as km
from keras_mcvsvm.cli.arguments import LABEL_SOURCE_OPTIONS
from keras_mcvsvm.formatting import escape_text

_TRAINING_OPTIONS = ("overwrite", "strategy", "precision")


def needs_keras(args: argparse.Namespace) -> bool:
    from keras_mcvsvm.inference.runtime import is_exported_file

    return not (args.command == "predict" and is_exported_file(args.run))


def check_paths(args: argparse.Namespace) -> None:
    """Rejects an invalid path now, not after TensorFlow's import or hours into a comparison."""
    from keras_mcvsvm.data.readers import locate_source
    from keras_mcvsvm.runs import output_directory
    from keras_mcvsvm.runs.manifest import RUN

    if "run" in args and needs_keras(args):
        RUN.read(args.run)
    if getattr(args, "data", None) is not None:
        for source in args.data if args.command == "compare" else [args.data]:
            locate_source(source)
    # In multi-worker training, only the chief owns the output directory.
    if args.command == "train" and "TF_CONFIG" not in os.environ:
        output_directory.check_output_directory(args.out, RUN, args.overwrite)


def _run_train(args: argparse.Namespace) -> None:
    options = _get_options(args, "tensorboard", *_TRAINING_OPTIONS)
    _print_run_summary(km.train(args.data, args.out, args.settings, **options), args.out)


def _run_tune(args: argparse.Namespace) -> None:
    options = _get_options(args, "trials", "search", *_TRAINING_OPTIONS)
    _print_run_summary(km.tuning.tune(args.data, args.out, args.settings, **options), args.out)


def _run_compare(args: argparse.Namespace) -> None:
    from keras_mcvsvm.commands.compare import compare
    from keras_mcvsvm.evaluation.comparison import format_comparison

    options = _get_options(args, "losses", "backbones", "seeds", "trials", *_TRAINING_OPTIONS)
    print(format_comparison(compare(args.data or [None], args.out, args.settings, **options)))
    print(f"Wrote {args.out}")


def _run_export(args: argparse.Namespace) -> None:
    from keras_mcvsvm.commands.export import export_run

    print(f"Wrote {escape_text(export_run(args.run, args.format, args.quantize, args.data))}")


def _run_evaluate(args: argparse.Namespace) -> None:
    from keras_mcvsvm.evaluation import text_summary

    options = _get_options(args, "split", "skip_unreadable", "overwrite", *LABEL_SOURCE_OPTIONS)
    metrics = km.evaluate(args.run, args.data, args.out, **options)
    print(*text_summary.summarize_evaluation(metrics), sep="\n")
    print(f"Wrote {escape_text(Path(metrics['out'], 'report.html'))}")


def _run_predict(args: argparse.Namespace) -> int:
    from keras_mcvsvm.progress import write_above_bars
    from keras_mcvsvm.runs.file_io import print_csv

    rows, status = [], 0
    for row in km.predict(args.run, args.paths, args.top):
        if "error" in row:
            print(f"error: {escape_text(row['error'])}", file=sys.stderr)
            status = 1
        elif args.format == "text":
            write_above_bars(_format_prediction(row))
        else:
            rows.append(row)
    if args.format == "json":
        print(json.dumps(rows, indent=2))
    elif rows:
        print_csv([_flatten_row(row) for row in rows], sys.stdout)
    return status


def _get_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _flatten_row(row: dict[str, Any]) -> dict[str, Any]:
    """Gives each class of a multi-label model a column."""
    probabilities = row.pop("probabilities", {})
    return row | {f"probability_{escape_text(name)}": p for name, p in probabilities.items()}


def _format_prediction(row: dict[str, Any]) -> str:
    if "class_names" in row:
        pairs = (f"{escape_text(n)}\t{row['probabilities'][n]:.4f}" for n in row["class_names"])
        return "\t".join([escape_text(row["file"]), *pairs])
    fields = [
        f"{value:.4f}" if key.startswith("probability") else escape_text(value)
        for key, value in row.items()
        if key.startswith(("file", "class_name", "probability"))
    ]
    return "\t".join([*fields, "unknown"] if row.get("unknown") else fields)


def _print_run_summary(metrics: dict[str, Any] | None, out: Path) -> None:
    from keras_mcvsvm.evaluation import text_summary

    if metrics:  # A worker other than the chief has none.
        print(*text_summary.summarize_run(metrics), sep="\n")
        print(escape_text(f"Wrote {out}. Open {out / 'report.html'} to see the mistakes."))


# Each handler returns an exit status, or None for success.
COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "train": _run_train,
    "tune": _run_tune,
    "evaluate": _run_evaluate,
    "predict": _run_predict,
    "export": _run_export,
    "compare": _run_compare,
}
