"""`ConvMuon` against an independent NumPy implementation."""

import keras
import numpy as np
import pytest
import reference

import keras_mcvsvm as km

CUSTOM_OPTIONS = {
    "learning_rate": 0.05,
    "kernel_rate_factor": 4.0,
    "momentum": 0.9,
    "offset_rate_factor": 0.5,
    "dense_rate_factor": 6.0,
}


@pytest.mark.parametrize(
    ("options", "momentum", "rates"),
    [
        pytest.param({}, 0.6, (0.18, 0.0125, 0.06), marks=pytest.mark.backend),
        (CUSTOM_OPTIONS, 0.9, (0.2, 0.075, 0.025)),
    ],
)
def test_updates_match_reference(options, momentum, rates):
    rng = np.random.default_rng(0)
    # A tall kernel, a wide kernel, a matrix of 16 inputs and a vector.
    shapes = [(3, 3, 2, 4), (1, 1, 3, 5), (16, 3), (5,)]
    initial = [rng.normal(size=shape) for shape in shapes]
    gradients = [rng.normal(size=(4, *shape)) for shape in shapes]
    variables = [keras.Variable(value.astype("float32")) for value in initial]
    optimizer = km.optimizers.ConvMuon(**options)
    for step_gradients in zip(*gradients, strict=True):
        tensors = [keras.ops.convert_to_tensor(g.astype("float32")) for g in step_gradients]
        optimizer.apply(tensors, variables)

    kernel_rate, matrix_rate, vector_rate = rates
    expected = [
        reference.run_muon(initial[0], gradients[0], kernel_rate, momentum),
        reference.run_muon(initial[1], gradients[1], kernel_rate, momentum),
        reference.run_adam(initial[2], gradients[2], matrix_rate),
        reference.run_adam(initial[3], gradients[3], vector_rate),
    ]
    for variable, expected_value in zip(variables, expected, strict=True):
        np.testing.assert_allclose(variable.numpy(), expected_value, atol=2e-5)
