"""What `keras.ops` cannot do: sum over replicas, raise in a graph, differentiate and compile.

Each function imports only the backend that Keras has already loaded.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

type Tensor = Any


def _get_replica_context() -> Any:
    """The `tf.distribute` replica context, or None unless several replicas run this code."""
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def get_replica_count() -> int:
    """The number of replicas that share the current batch."""
    context = _get_replica_context()
    return context.num_replicas_in_sync if context else 1


def sum_over_replicas(*values: Tensor) -> list[Tensor]:
    """Gives every replica the sum of each value over all replicas. Differentiable."""
    context = _get_replica_context()
    return context.all_reduce("SUM", list(values)) if context else list(values)


def gather_from_replicas(value: Tensor) -> Tensor:
    """Gives every replica all replicas' values, stacked. Differentiable, with one all-reduce."""
    context = _get_replica_context()
    if context is None:
        return value[None]
    import tensorflow as tf

    replica_mask = tf.one_hot(
        context.replica_id_in_sync_group, get_replica_count(), dtype=value.dtype
    )
    return context.all_reduce("SUM", tf.einsum("r,...->r...", replica_mask, value))


def get_torch_device_type() -> str:
    """Where Keras' torch backend allocates tensors, such as `"cpu"`, `"cuda"` or `"mps"`."""
    return ops.zeros(()).device.type


def supports_float64() -> bool:
    """JAX disables float64 by default, and Apple's MPS does not implement it."""
    if keras.backend.backend() == "torch":
        return get_torch_device_type() != "mps"
    return keras.backend.backend() != "jax"


def has_fused_normalization() -> bool:
    """Whether TensorFlow's fused kernel is usable, which requires a single replica."""
    return keras.backend.backend() == "tensorflow" and get_replica_count() == 1


def apply_fused_normalization(
    feature_maps: Tensor, scale: Tensor, offset: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised float32 feature maps, their mean, and their variance over n - 1."""
    import tensorflow as tf

    return tf.compat.v1.nn.fused_batch_norm(feature_maps, scale, offset, epsilon=epsilon)


def assert_valid(invalid: Tensor, values: Tensor, message: str) -> Tensor:
    """Raises `message`, followed by the first of `values` that is `invalid`, if there is one.

    Compiled code (XLA, `jax.jit`) cannot raise, so the caller must also set its result to NaN.

    Returns:
        `invalid`. In a TensorFlow graph, whatever uses it waits for the check.
    """
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        if not tf.executing_eagerly():
            # The extra entry keeps `argmax` defined on an empty shard. A slice instead
            # of `gather` would make XLA compile the step again for every batch of labels.
            first = tf.argmax(tf.pad(tf.cast(invalid, "float32"), [[0, 1]]))
            padded = tf.pad(values, [[0, 1]] + [[0, 0]] * (len(values.shape) - 1))
            data = [tf.constant(message), tf.gather(padded, first)]
            check = tf.raw_ops.Assert(condition=~tf.reduce_any(invalid), data=data, summarize=20)
            with tf.control_dependencies([check]):
                return tf.identity(invalid)
    elif backend == "jax":
        import jax

        if isinstance(invalid, jax.core.Tracer):
            return invalid
    elif backend == "torch" and invalid.is_meta:
        return invalid
    if ops.any(invalid):
        first_invalid = ops.convert_to_numpy(values)[ops.convert_to_numpy(invalid).argmax()]
        raise ValueError(f"{message} {first_invalid}")
    return invalid


def make_value_and_gradient(
    function: Callable[..., Tensor],
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Makes a scalar function also return its gradient with respect to its first argument."""
    backend = keras.backend.backend()
    if backend == "jax":
        import jax

        return jax.value_and_grad(function)

    def differentiate_tensorflow(point: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(point)
            value = function(point, *args)
        return value, tf.convert_to_tensor(tape.gradient(value, point))

    def differentiate_torch(point: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
        import torch

        with torch.enable_grad():
            point = point.detach().requires_grad_()
            value = function(point, *args)
            return value.detach(), torch.autograd.grad(value, point)[0]

    return differentiate_tensorflow if backend == "tensorflow" else differentiate_torch


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of tensors the way `Model.fit` would on a CPU."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.function(function, autograph=False, reduce_retracing=True)
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(function)
    return function
