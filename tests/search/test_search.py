"""The default search: its initial design, its pruning, and its model reuse."""

import keras
import numpy as np
import pytest
from support import assert_close, make_striped_images, read_csv_rows, resolve_test_config

import keras_mcvsvm as km
from keras_mcvsvm.search.pruning import AccuracyPruner
from keras_mcvsvm.search.trials import Trial, TrialStore
from keras_mcvsvm.search.tuner import get_best_trial, run_trials
from keras_mcvsvm.training import fit_loop, model_factory
from keras_mcvsvm.training.checkpoint import Checkpoint
from keras_mcvsvm.training.devices import Devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.trainer import Trainer

LINEAR = km.Settings(backbone="linear", optimizer="adam", epochs=3, learning_rate=0.01, penalty=4)


class FakeTrainer(Trainer):
    """Trains nothing. Its accuracy peaks at `learning_rate=0.005` and `penalty=1`."""

    def fit_trial(self, config, options, epochs):
        distance = abs(np.log(config.learning_rate / 0.005)) + abs(np.log(config.penalty))
        return [0.9 - 0.01 * distance] * epochs


@pytest.fixture(scope="module")
def digits():
    return km.load_data()


def run_search(data, directory, search, count, trainer_class=FakeTrainer, settings=LINEAR):
    store, config = TrialStore(directory), resolve_test_config(settings, data)
    run_trials(config, trainer_class(data, Devices("CPU")), store, search, count)
    return store


def test_initial_design_brackets_defaults_and_continues_from_best_trial(digits, tmp_path):
    run_search(digits, tmp_path, "bayesian", 2)
    store = run_search(digits, tmp_path, "bayesian", 7)  # This resumes the initial design.
    points = [(t.values["learning_rate"], t.values["penalty"]) for t in store.list_trials()]
    assert points[:4] == [(0.01, 4), (0.005, 4), (0.02, 4), (0.01 / 3, 4)]
    assert points[4:6] == [(0.005, 1), (0.005, 16)] and get_best_trial(store).number == 4


def test_random_search_is_seeded_by_dataset(tmp_path):
    values = []
    for index, source in enumerate([None, None, make_striped_images()]):
        store = run_search(km.load_data(source), tmp_path / str(index), "random", 2)
        values.append(store.list_trials()[1].values)
    assert values[0] == values[1] != values[2]


def test_pruning_threshold_allows_for_late_gain_and_sampling_noise():
    curves = {2: [0.80, 0.85, 0.90], 4: [0.50, 0.80, 0.88], 1: [0.85, 0.86, 0.86]}
    finished = [Trial(0, {"learning_rate": rate}, curve) for rate, curve in curves.items()]
    # On 10,000 images the noise is 0.6 points, so a trial must be able to reach 0.894.
    cases = [(3, 0, 0.52), (6, 0, 0.52), (3, 1, 0.82), (2, 0, 0.8), (1, 0, 0.89)]
    for rate, epoch, min_accuracy in cases:
        pruner = AccuracyPruner(finished, rate, images=10_000)
        assert pruner.should_prune(epoch, min_accuracy - 0.01)
        assert not pruner.should_prune(epoch, min_accuracy)
    assert not AccuracyPruner(finished, 3, images=10).should_prune(1, 0.81)
    assert not AccuracyPruner(finished[:2], 3, images=10_000).should_prune(1, 0.1)


def test_pruned_trial_stops_and_is_not_resumed(digits, tmp_path, monkeypatch):
    store, settings = TrialStore(tmp_path), LINEAR.replace(learning_rate=1e-6)
    for number, rate in enumerate((1e-6, 5e-7, 2e-6)):
        values = {"penalty": 4.0, "learning_rate": rate, "schedule": "cosine", "warmup": 0.03}
        trial = store.open_trial(number, values)
        trial.val_accuracy = [0.9, 0.95, 0.99]
        store.save_trial(trial)
    run_search(digits, tmp_path, "bayesian", 4, Trainer, settings)
    row = store.list_trials()[-1].to_row()
    assert (row["trial"], row["status"], row["epochs"]) == (3, "stopped", 1)

    monkeypatch.delattr(fit_loop, "fit_model")
    run_search(digits, tmp_path, "bayesian", 4, Trainer, settings)
    assert get_best_trial(store).number == 0


def test_multi_label_search_ranks_by_mean_average_precision(no_artifacts, no_rendering, tmp_path):
    labels = np.random.default_rng(0).integers(2, size=(80, 4), dtype="uint8")
    images = 200 * labels.reshape(-1, 2, 2, 1).repeat(2, 1).repeat(2, 2)
    images += np.random.default_rng(1).integers(50, size=images.shape, dtype="uint8")
    km.tuning.tune((images, labels), tmp_path, LINEAR.replace(multi_label=True), trials=1)
    (row,) = read_csv_rows(tmp_path / "trials.csv")
    assert float(row["val_mean_average_precision"]) > 0.9


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (km.Settings(width=0.1), {"penalty": 0.25, "learning_rate": 0.01, "warmup": 0.25}),
        (LINEAR.replace(loss="svm"), {"l2": 0.1, "schedule": "steps", "first_drop": 0.5}),
        (LINEAR.replace(loss="center"), {"label_smoothing": 0.4}),
    ],
    ids=["mcvsvm", "svm", "center"],
)
def test_reused_model_matches_new_model(
    shallow_quicknet, settings, changes, digits, tmp_path, monkeypatch
):
    first = resolve_test_config(settings.replace(epochs=2, steps_per_epoch=2), digits)
    second = first.replace(**changes)
    expected = fit_loop.fit_model(second, digits, Devices("CPU"), FitOptions(tmp_path / "new.npz"))

    models, build_phase_model = [], model_factory.build_phase_model

    def record_model(*args):
        models.append(build_phase_model(*args))
        return models[-1]

    monkeypatch.setattr(model_factory, "build_phase_model", record_model)
    trainer, paths = Trainer(digits, Devices("CPU")), [tmp_path / "1.npz", tmp_path / "2.npz"]
    for config, path in zip((first, second), paths, strict=True):
        trainer.fit_trial(config, FitOptions(path), 2)
    assert len(models) == (1 if keras.backend.backend() == "tensorflow" else 2)
    previous, actual = map(Checkpoint.load, paths)
    assert_close(actual.history["loss"], expected.history["loss"], 1e-4)
    assert abs(previous.history["loss"][-1] - expected.history["loss"][-1]) > 1e-3
    for variable, expected_variable in zip(actual.model, expected.model, strict=True):
        assert_close(variable, expected_variable, 1e-3)
