"""`tune` and `compare`."""

import io
import json

import pytest
from support import assert_close, make_striped_images, read_csv_rows
from tqdm import tqdm

import keras_mcvsvm as km
from keras_mcvsvm import cli
from keras_mcvsvm.evaluation.comparison import format_significance
from keras_mcvsvm.inference import features
from keras_mcvsvm.training import fit_loop
from keras_mcvsvm.training.errors import TrainingError

LINEAR = km.Settings(backbone="linear")
LINEAR_ADAM = LINEAR.replace(optimizer="adam", epochs=1, steps_per_epoch=2)


def record_calls(monkeypatch, owner, name):
    """Wraps a function, and returns the list to which each call appends its first argument."""
    arguments, function = [], getattr(owner, name)

    def record_call(first, *args):
        arguments.append(first)
        return function(first, *args)

    monkeypatch.setattr(owner, name, record_call)
    return arguments


def run_comparison(output_directory, options):
    """Runs `compare` with the linear backbone on the digits, and returns the results."""
    command = ["compare", "--out", str(output_directory), "--backbones", "linear"]
    assert cli.main([*command, *options.split()]) == 0
    return read_csv_rows(output_directory / "results.csv")


def read_trial_column(directory, name):
    return [trial[name] for trial in read_csv_rows(directory / "trials.csv")]


def test_interrupted_search_keeps_its_trials_and_ends_as_a_run(tmp_path, monkeypatch, capsys):
    configs, fit_model = [], fit_loop.fit_model

    def interrupt_third_fit(config, *args):
        configs.append(config)
        if len(configs) == 3:
            raise KeyboardInterrupt
        return fit_model(config, *args)

    monkeypatch.setattr(fit_loop, "fit_model", interrupt_third_fit)
    command = ["tune", "--out", str(tmp_path), "--backbone", "linear", "--trials", "4"]
    command += ["--optimizer", "adam", "--steps-per-epoch", "2", "--epochs"]
    assert cli.main([*command, "2"]) == 130
    assert cli.main([*command, "3"]) == 1
    assert "epochs=2, not 3" in capsys.readouterr().err
    assert cli.main([*command, "2"]) == 0
    assert configs[3] == configs[2] and len(configs) == 6  # Four trials, a retry and the final run.

    trials = read_csv_rows(tmp_path / "trials.csv")
    defaults = {"penalty": "4", "learning_rate": "0.001", "schedule": "cosine"}
    assert {name: trials[0][name] for name in defaults} == defaults
    best = max(trials, key=lambda trial: float(trial["val_accuracy"]))
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert_close(manifest["settings"]["learning_rate"], float(best["learning_rate"]))
    for name in ("saved_model", "search_curves.png", "search_best.png", "metrics.json"):
        assert (tmp_path / name).exists()
    assert cli.main([*command, "2"]) == 1


def test_hyperband_trains_best_trial_for_all_epochs(no_rendering, no_artifacts, tmp_path):
    settings = LINEAR.replace(epochs=3, loss="hinge")
    metrics = km.tuning.tune(make_striped_images(), tmp_path, settings, search="hyperband")
    assert set(read_trial_column(tmp_path, "epochs")) == {"1", "3"}
    assert len(metrics["history"]["loss"]) == 3


def test_search_raises_if_every_trial_diverges(tmp_path):
    settings = LINEAR.replace(optimizer="sgd", learning_rate=1e9, epochs=1)
    with pytest.raises(TrainingError, match="Every trial failed"):
        km.tuning.tune(None, tmp_path, settings, trials=4, search="random")
    assert read_trial_column(tmp_path, "status") == ["failed"] * 4


def test_extended_comparison_repeats_no_run(
    no_tracing, no_rendering, tmp_path, monkeypatch, capsys
):
    configs = record_calls(monkeypatch, fit_loop, "fit_model")
    batched_splits = record_calls(monkeypatch, fit_loop, "TrainingBatches")
    options = "--optimizer adam --epochs 1 --steps-per-epoch 2 --losses"
    run_comparison(tmp_path, f"{options} crossentropy mcvsvm --seeds 1")
    output = capsys.readouterr()
    assert "needs 2 or more seeds" in output.out and "[2/2] digits, linear, mcvsvm" in output.err
    rows = run_comparison(tmp_path, f"{options} crossentropy mcvsvm --seeds 2")
    assert len(configs) == len(set(configs)) == len(rows) == 4
    assert (tmp_path / "comparison.png").exists()
    run_comparison(tmp_path, f"{options} svm --seeds 1 --trials 2")
    assert [config.loss for config in configs[4:]] == ["svm"] * 3  # Two trials and one run.
    assert len(batched_splits) == 6  # That run reuses the best trial, and takes no further step.


def test_comparison_shows_progress_bar_for_each_run(
    no_tracing, no_rendering, tmp_path, monkeypatch
):
    bars = []

    def create_visible_bar(title, total):
        bars.append(tqdm(None, title, total, file=io.StringIO()))
        return bars[-1]

    monkeypatch.setattr(fit_loop, "create_progress_bar", create_visible_bar)
    options = "--optimizer adam --epochs 2 --steps-per-epoch 3 --seeds 1 --losses svm mcvsvm"
    run_comparison(tmp_path, options)
    assert [(bar.desc, bar.n, bar.total) for bar in bars] == [("svm", 6, 6), ("mcvsvm", 6, 6)]


def test_comparison_continues_after_diverged_run(tmp_path, capsys):
    options = "--optimizer sgd --learning-rate 1e9 --epochs 1 --seeds 1 --losses mcvsvm"
    assert run_comparison(tmp_path, options)[0]["test_accuracy"] == ""
    assert "diverged with 1 of 1 seeds" in capsys.readouterr().out


def test_comparison_reuses_run_only_if_its_effective_settings_are_unchanged(
    no_tracing, no_rendering, tmp_path
):
    options = "--optimizer adam --epochs 1 --steps-per-epoch 1 --seeds 1"
    options += " --losses mcvsvm crossentropy --precision"
    result_counts = []
    for suffix in ["float32", "float32 --label-smoothing 0.2", "mixed_bfloat16"]:
        run_comparison(tmp_path, f"{options} {suffix}")
        result_counts.append(len(list(tmp_path.glob("cells/*/result.json"))))
    assert result_counts == [2, 3, 5]


def test_compare_and_tune_extract_fixed_features_once_and_match_train(
    no_rendering, no_artifacts, tmp_path, monkeypatch
):
    expected = km.train(None, tmp_path / "run", LINEAR)
    jobs = record_calls(monkeypatch, features._ExtractionJob, "run")
    monkeypatch.delattr(fit_loop, "fit_model")

    rows = run_comparison(tmp_path / "comparison", "--seeds 2")
    assert len(rows) == 3 and len(jobs) == 3
    assert_close(float(rows[-1]["test_accuracy"]), expected["test_accuracy"])

    metrics = km.tuning.tune(None, tmp_path / "search", LINEAR, trials=3)
    assert read_trial_column(tmp_path / "search", "penalty") == ["4", "1", "16"] and len(jobs) == 7
    accuracies = list(map(float, read_trial_column(tmp_path / "search", "val_accuracy")))
    assert_close(accuracies[0], expected["val_accuracy"])
    assert_close(metrics["val_accuracy"], max(accuracies))


def test_exact_svm_needs_one_trial_because_solver_selects_l2(no_rendering, no_artifacts, tmp_path):
    metrics = km.tuning.tune(make_striped_images(), tmp_path, LINEAR.replace(loss="svm"))
    assert len(read_csv_rows(tmp_path / "trials.csv")) == 1 and len(metrics["history"]["l2"]) > 1


@pytest.mark.parametrize(("loss", "name"), [("svm", "l2"), ("crossentropy", "label_smoothing")])
def test_bayesian_search_accepts_initial_value_of_zero(
    no_tracing, no_rendering, no_artifacts, loss, name, tmp_path
):
    settings = LINEAR_ADAM.replace(loss=loss, **{name: 0})
    km.tuning.tune(make_striped_images(), tmp_path, settings, trials=4)
    assert float(read_trial_column(tmp_path, name)[0]) == 0
    assert read_trial_column(tmp_path, "status") == ["completed"] * 4


def test_out_of_memory_trial_fails_and_is_retried_on_resume(
    no_tracing, no_rendering, no_artifacts, tmp_path, monkeypatch
):
    def raise_memory_error(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="out of memory"):
        patch.setattr(fit_loop, "fit_model", raise_memory_error)
        km.tuning.tune(make_striped_images(), tmp_path, LINEAR_ADAM, trials=2)
    assert read_trial_column(tmp_path, "status") == ["failed"] * 2
    km.tuning.tune(make_striped_images(), tmp_path, LINEAR_ADAM, trials=2)
    assert read_trial_column(tmp_path, "status") == ["completed"] * 2


@pytest.mark.parametrize(
    ("accuracies", "baseline", "image_count", "expected"),
    [
        ([0.92, 0.921, 0.922], [0.9, 0.9, 0.901], 10_000, "better"),
        ([0.9, 0.9, 0.901], [0.92, 0.921, 0.922], 10_000, "worse"),
        ([0.95, 0.89, 0.92], [0.9] * 3, 10_000, "within the noise"),
        ([0.92] * 3, [0.9] * 3, 100, "within the noise"),
    ],
)
def test_significance_accounts_for_seeds_and_test_size(accuracies, baseline, image_count, expected):
    assert format_significance(accuracies, baseline, image_count).endswith(expected)
