"""The resolved configuration, the training split, and the model and devices that follow."""

import dataclasses

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, resolve_test_config, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.data import Split
from keras_mcvsvm.training import devices, model_factory
from keras_mcvsvm.training.config import TrainingConfig, get_training_split
from keras_mcvsvm.training.loss_specs import build_loss


@pytest.fixture(scope="module")
def digits():
    return km.load_data()


def resolve_options(data, **options):
    return resolve_test_config(km.Settings(**options), data)


def test_paper_recipe_has_published_hyperparameters(digits):
    config = resolve_options(digits, recipe="paper")
    steps = config.epochs * config.steps_per_epoch
    schedule = model_factory.build_schedule(config, steps)
    assert (steps, config.batch_size, config.shift) == (2000, 250, 0)
    assert (config.penalty, config.refit) == (1, False)
    rates = [float(schedule(step)) for step in (0, 499, 500, 1499, 1500)]
    np.testing.assert_allclose(rates, [1e-3, 1e-3, 1e-4, 1e-4, 1e-5], rtol=1e-5)


@pytest.mark.parametrize(
    ("backbone", "weights", "rate"),
    [("dinov2small", None, 2e-5), ("resnet18", "imagenet", 4e-4), ("vgg16", "imagenet", 1e-4)],
)
def test_fine_tuning_rate_depends_on_backbone(digits, backbone, weights, rate):
    config = resolve_options(digits, backbone=backbone, weights=weights, fine_tune=True)
    assert config.learning_rate == rate


@pytest.mark.parametrize(
    ("options", "penalty"),
    [
        ({}, 1),
        ({"epochs": 20}, 1),
        ({"epochs": 19}, 4),
        ({"epochs": 1, "steps_per_epoch": 300, "batch_size": 100}, 1),
        ({"epochs": 30, "steps_per_epoch": 2}, 4),
        ({"penalty": 16}, 16),
        ({"backbone": "linear"}, 4),
        ({"backbone": "resnet18", "weights": "imagenet", "epochs": 30, "freeze_epochs": 7}, 4),
    ],
)
def test_long_training_from_scratch_lowers_default_penalty(digits, options, penalty):
    assert resolve_options(digits, **options).penalty == penalty


@pytest.mark.parametrize(
    ("loss", "refit"),
    [("mcvsvm", True), ("crossentropy", True), ("center", True), ("hinge", False)],
)
def test_refit_is_default_for_smooth_losses(digits, loss, refit):
    assert resolve_options(digits, loss=loss).refit is refit


def test_refit_with_nonsmooth_loss_is_rejected(digits):
    with pytest.raises(ValueError, match="refit"):
        resolve_options(digits, loss="hinge", refit=True)


@given(st.integers(2, 12), st.integers(1, 60), st.floats(1, 200))
def test_long_tailed_class_sizes_decay_by_imbalance(class_count, class_size, imbalance):
    labels = np.arange(class_count * class_size) % class_count
    split = Split(np.zeros((len(labels), 1, 1, 1)), np.arange(len(labels)), labels)
    long_tailed = split.make_long_tailed(imbalance)
    sizes = np.bincount(long_tailed.labels)
    assert sizes[0] == class_size and abs(sizes[-1] - max(class_size / imbalance, 1)) <= 0.5 + 1e-9
    assert (np.diff(sizes) <= 0).all() and (labels[long_tailed.rows] == long_tailed.labels).all()


def test_whitening_sample_respects_limit_and_imbalance(digits):
    settings = km.Settings(limit=40, imbalance=10)
    train = get_training_split(settings, digits)
    assert len(train) == 40
    sample = model_factory.sample_images(resolve_test_config(settings, digits), digits)
    assert_close(sample, train.images())


@pytest.mark.parametrize("loss", ["mcvsvm", "svm", "crossentropy"])
def test_sgd_converges_at_default_rate(digits, loss):
    config = resolve_options(digits, backbone="linear", optimizer="sgd", loss=loss)
    model = model_factory.build_phase_model(config, digits, range(config.epochs), jit=False)
    history = model.fit(digits.train.images(), digits.train.labels, epochs=4, verbose=0).history
    assert history["accuracy"][-1] > 0.8


def test_center_loss_is_invariant_to_feature_scale_and_count(digits):
    config = resolve_options(digits, loss="center")

    def compute_distances(x):
        inputs = keras.Input(x.shape[1:])
        backbone = keras.Model(inputs, keras.layers.Identity()(inputs))
        return model_factory.add_head(config, backbone, 3)(x, training=True)[1]

    x = np.random.default_rng(0).normal(0, 10, (32, 4))
    expected = to_numpy(compute_distances(x))
    assert_close(compute_distances(x / 5), expected, 1e-3)
    assert_close(compute_distances(np.tile(x, 9)), expected, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "paper"},
        {"backbone": "linear"},
        {"backbone": "linear", "l2": 0.5, "limit": 99},
    ],
)
def test_config_is_fully_resolved_and_round_trips_through_settings(digits, options):
    config = resolve_options(digits, **options)
    assert None not in dataclasses.astuple(config) and config.optimizer != "exact"
    assert resolve_options(digits, **config.to_settings_dict()) == config


def test_effective_fields_exclude_unused_and_default_values(digits):
    def get_key(**options):
        return resolve_options(digits, **options).get_effective_fields()

    assert get_key() == get_key(label_smoothing=0.3, center_weight=1.0) != get_key(penalty=2.0)
    assert get_key(loss="crossentropy") != get_key(loss="crossentropy", label_smoothing=0.3)
    assert get_key() != get_key(seed=1)
    assert get_key(backbone="linear") == get_key(backbone="linear", seed=1)

    extended_class = dataclasses.make_dataclass(
        "ExtendedConfig", [("mixup", float, 0.0)], bases=(TrainingConfig,), frozen=True
    )
    extended = extended_class(**dataclasses.asdict(resolve_options(digits)))
    assert extended.get_effective_fields() == get_key()
    assert extended.replace(mixup=0.2).get_effective_fields() != get_key()


def test_label_smoothing_is_applied_by_loss(digits):
    loss = build_loss(resolve_options(digits, loss="crossentropy", label_smoothing=0.3))
    probabilities = np.array([0.5, 0.3, 0.2])
    expected = -np.log(probabilities) @ [0.1, 0.8, 0.1]
    assert_close(loss([1], np.log(probabilities)[None] + 5), expected)


@pytest.mark.parametrize(
    ("capabilities", "cpu_flags", "precision"),
    [
        ([], "avx2 avx512_bf16", "mixed_bfloat16"),
        ([], "avx2", "float32"),
        ([6], "avx512_bf16", "float32"),
        ([7], "", "mixed_float16"),
        ([9, 7], "", "mixed_float16"),
        ([8, 9], "", "mixed_bfloat16"),
    ],
)
def test_auto_precision_follows_oldest_device(capabilities, cpu_flags, precision, monkeypatch):
    monkeypatch.setattr(devices, "_get_gpu_capabilities", lambda: capabilities)
    monkeypatch.setattr(devices, "_read_cpu_info", lambda: cpu_flags)
    selected = devices._select_tensorflow_devices.__wrapped__("single")
    assert (selected.precision, selected.jit) == (precision, bool(capabilities))
