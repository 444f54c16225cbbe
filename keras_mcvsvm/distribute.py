"""`tf.distribute` strategies that work with Keras 3's `fit`. Use them in place of TensorFlow's.

Keras passes `reduce` values that it does not support: nested values, scalars along axis 0, uint8
tensors, and, to learn the shape of a batch, shards of unequal size. And in float16 it looks for an
overflow in the first replica's gradients only.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]


class _KerasCompatMixin:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        run = self.extended.call_for_each_replica

        def call_for_each_replica(fn: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(fn, "__func__", None) is keras.optimizers.LossScaleOptimizer.check_finite:
                fn = functools.partial(_check_finite_on_all_replicas, fn)
            return run(fn, args, kwargs)

        self.extended.call_for_each_replica = call_for_each_replica

    def reduce(self: Any, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        """As `tf.distribute.Strategy.reduce`, also for the cases above.

        Nested shards of unequal size have no mean. They are concatenated instead.
        """
        base_reduce = super().reduce  # type: ignore[misc]
        may_be_batch = tf.nest.is_nested(value) and axis is None and tf.executing_eagerly()

        def reduce_leaf(leaf: Any) -> Any:
            shards = [tf.convert_to_tensor(s) for s in self.experimental_local_results(leaf)]
            if shards[0].shape.rank == 0:
                return base_reduce(reduce_op, leaf, axis=None)
            if not may_be_batch:
                return base_reduce(reduce_op, leaf, axis=axis)
            if isinstance(self, tf.distribute.MirroredStrategy):
                is_even = len({shard.shape[0] for shard in shards}) == 1
                return base_reduce(reduce_op, leaf, axis=None) if is_even else tf.concat(shards, 0)
            if shards[0].dtype not in (tf.float32, tf.float64, tf.int32, tf.int64):
                float_shards = self.run(lambda shard: tf.cast(shard, tf.float32), (leaf,))
                return tf.cast(reduce_leaf(float_shards), shards[0].dtype)
            sizes = self.gather(self.run(lambda shard: tf.shape(shard, tf.int64)[:1], (leaf,)), 0)
            is_even = len(set(sizes.numpy())) == 1
            return base_reduce(reduce_op, leaf, axis=None) if is_even else self.gather(leaf, 0)

        return tf.nest.map_structure(reduce_leaf, value)


def _check_finite_on_all_replicas(check_finite: Any, gradients: Any) -> tf.Tensor:
    """Makes all replicas skip a step if any has overflowed, since their gradients get summed."""
    overflows = tf.cast(tf.logical_not(check_finite(gradients)), tf.float32)
    return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", overflows), 0)


class MirroredStrategy(_KerasCompatMixin, tf.distribute.MirroredStrategy):
    """Trains on several devices of one machine, with any batch size.

    It takes the arguments of `tf.distribute.MirroredStrategy`.

    Example:
        ```python
        with km.distribute.MirroredStrategy().scope():
            model = build_and_compile_model()
        ```
    """


class MultiWorkerMirroredStrategy(_KerasCompatMixin, tf.distribute.MultiWorkerMirroredStrategy):
    """Trains on the machines that `TF_CONFIG` names. Create it before any other TensorFlow call.

    It takes the arguments of TensorFlow's class of this name, and is used like `MirroredStrategy`.
    """
