"""Hyperparameter search: parts for KerasTuner, and the `tune` command as a function."""

from keras_mcvsvm.commands.tune import tune
from keras_mcvsvm.search.hypermodel import MCVSVMHyperModel
from keras_mcvsvm.search.hyperparameters import declare_penalty, declare_schedule
from keras_mcvsvm.search.pruning import TrialPruner

__all__ = ["MCVSVMHyperModel", "TrialPruner", "declare_penalty", "declare_schedule", "tune"]
