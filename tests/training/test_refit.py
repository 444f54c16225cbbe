"""The exact refit of a head after gradient descent."""

import keras
import numpy as np
import pytest
from support import make_striped_images, resolve_test_config

import keras_mcvsvm as km
from keras_mcvsvm.inference.classifier import Classifier
from keras_mcvsvm.inference.features import FeatureExtractor
from keras_mcvsvm.linear import ConvergenceError, solver
from keras_mcvsvm.training import model_factory
from keras_mcvsvm.training.linear_probe import refit_head


@pytest.fixture(scope="module")
def digits():
    return km.load_data()


def build_untrained_classifier(data, **options):
    """Returns the leading arguments of `refit_head`: a config, a classifier and its extractor."""
    settings = km.Settings(backbone="linear", optimizer="adam", refit=True, **options)
    config = resolve_test_config(settings, data)
    model = model_factory.build_phase_model(config, data, range(1), jit=False)
    classifier = Classifier(model, data.class_names)
    return config, classifier, FeatureExtractor(classifier.backbone)


@pytest.mark.parametrize("loss", ["mcvsvm", "center", "mcvsvm_as_written"])
def test_refit_solves_untrained_head(digits, loss):
    config, classifier, extractor = build_untrained_classifier(digits, loss=loss)
    assert refit_head(config, classifier, extractor, digits.train, digits.val)
    scores = classifier.network(digits.test.images().astype("float32"))
    assert np.mean(np.argmax(scores, axis=1) == digits.test.labels) > 0.9


def test_refit_without_accuracy_gain_keeps_head(digits):
    config, classifier, extractor = build_untrained_classifier(digits, prior="training")
    val = digits.val.subset(digits.val.labels == 0)  # A zero kernel predicts class 0.
    assert not refit_head(config, classifier, extractor, digits.train, val)
    assert not keras.ops.any(classifier.head.kernel)


def test_refit_that_does_not_converge_keeps_head(digits, monkeypatch):
    def raise_convergence_error(*_):
        raise ConvergenceError

    monkeypatch.setattr(solver, "minimize_lbfgs", raise_convergence_error)
    config, classifier, extractor = build_untrained_classifier(digits)
    assert not refit_head(config, classifier, extractor, digits.train, digits.val)
    assert not keras.ops.any(classifier.head.kernel)


@pytest.mark.parametrize(("scale", "is_refitted"), [(1.0, True), (1e-4, False)])
def test_refit_skips_nearly_constant_features(scale, is_refitted):
    data = km.load_data(make_striped_images())
    inputs = keras.Input(data.image_shape)
    features = keras.layers.Flatten()(keras.layers.Rescaling(scale / 64, offset=1.0)(inputs))
    classifier = Classifier(keras.Model(inputs, km.layers.SVMHead(3)(features)), data.class_names)
    config = resolve_test_config(km.Settings(), data)
    refit_head(config, classifier, FeatureExtractor(classifier.backbone), data.train, data.val)
    assert classifier.head.kernel.numpy().any() == is_refitted
