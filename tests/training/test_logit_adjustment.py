"""The logit adjustment, and its application in every training mode."""

import numpy as np
import pytest
from support import assert_close, build_small_network, make_striped_images, resolve_test_config

import keras_mcvsvm as km
from keras_mcvsvm.training import logit_adjustment, trainer
from keras_mcvsvm.training.devices import Devices
from keras_mcvsvm.training.fit_loop import FitOptions
from keras_mcvsvm.training.logit_adjustment import fit_logit_adjustment


def run_trainer(config, data, checkpoint):
    return trainer.Trainer(data, Devices("CPU")).fit(config, FitOptions(checkpoint))


def test_adjustment_removes_known_prior():
    rng, sizes = np.random.default_rng(0), np.array([1000, 100, 10])
    labels, train_labels = np.arange(9000) % 3, np.repeat([0, 1, 2], sizes)
    log_likelihoods = 2 * (2 * np.eye(3)[labels] + rng.normal(size=(9000, 3)))
    scores = 0.5 * (log_likelihoods + np.log(sizes))
    offsets = fit_logit_adjustment("balanced", train_labels, scores, labels, weighted=True)
    assert_close(offsets, 0.5 * np.log(1000 / sizes), 0.05)
    assert not fit_logit_adjustment("balanced", labels, scores, labels, weighted=True).any()


@pytest.mark.parametrize(
    "settings",
    [km.Settings(backbone="linear"), km.Settings(width=0.125, epochs=2, refit=False)],
    ids=["linear", "gradient"],
)
def test_default_prior_predicts_rare_classes_from_scratch(shallow_quicknet, settings, tmp_path):
    x, y = make_striped_images(1500)
    noise = np.random.default_rng(1).integers(230, size=x.shape, dtype="uint8")
    data, rare_fractions = km.load_data((x // 12 + noise, y)), {}
    for prior in ("training", None):
        config = resolve_test_config(settings.replace(imbalance=30, prior=prior), data)
        scores = run_trainer(config, data, tmp_path / f"{prior}.npz").compute_scores(data.test)
        rare_fractions[prior] = np.mean(scores.argmax(axis=1) == 2)
    assert rare_fractions["training"] < 0.05 and rare_fractions[None] > 0.15


@pytest.mark.parametrize(
    ("mode", "options", "is_fine_tuned"),
    [
        ("gradient", {"backbone": "linear", "optimizer": "adam", "epochs": 1}, None),
        ("gradient", {"backbone": "linear", "optimizer": "adam", "epochs": 1, "refit": True}, None),
        ("linear", {"backbone": "linear"}, None),
        ("linear_probe", {}, False),
        ("fine_tuning", {"fine_tune": True, "epochs": 1}, False),
        ("fine_tuning", {"fine_tune": True, "epochs": 1}, True),
    ],
    ids=["gradient", "refit", "linear", "linear_probe", "probe_kept", "fine_tuned_kept"],
)
def test_each_mode_adds_adjustment_once(mode, options, is_fine_tuned, tmp_path, monkeypatch):
    """Compares the heads of two runs whose adjustments are fixed at zero and at `offsets`."""
    build_small_network().save(tmp_path / "backbone.keras")
    settings = km.Settings(**{"backbone": str(tmp_path / "backbone.keras"), **options})
    data = km.load_data(make_striped_images(60, 16))
    config = resolve_test_config(settings.replace(imbalance=3), data)
    assert config.mode == mode

    def fit_with_offsets(offsets):
        monkeypatch.setattr(logit_adjustment, "fit_logit_adjustment", lambda *_: offsets)
        if (
            mode == "fine_tuning"
        ):  # The validation accuracies of the fine-tuned model and the probe.
            accuracies = iter([float(is_fine_tuned), 0.5])
            monkeypatch.setattr(logit_adjustment, "compute_accuracy", lambda *_: next(accuracies))
        # The second run restores the first one's checkpoint, so both have the same trained weights.
        return run_trainer(config, data, tmp_path / "checkpoint.npz")

    # An equal offset for every class changes no prediction, and so no model selection.
    offsets = np.full(3, 0.5, "float32")
    baseline, adjusted = fit_with_offsets(0 * offsets), fit_with_offsets(offsets)
    assert adjusted.selection.get("fine_tuned") is is_fine_tuned
    scores = [result.compute_scores(data.test) for result in (adjusted, baseline)]
    assert_close(scores[0] - scores[1], np.broadcast_to(offsets, scores[0].shape), 1e-3)
    scores = [result.get_held_out_scores(data.val)[0] for result in (adjusted, baseline)]
    assert_close(scores[0] - scores[1], np.broadcast_to(offsets, scores[0].shape), 1e-3)
