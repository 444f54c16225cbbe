"""Times a Dense head's forward and backward pass under MCVSVM, cross-entropy and the matrix form.

python examples/benchmarks/loss_speed.py time|xla|memory|step|classes

`xla` compiles both losses with XLA, as Keras does on a GPU. Every step gets fresh labels.
`step` and `classes` time whole training steps: of a QuickNet, and of an MLP with many classes.
"""

import argparse
import ctypes
import itertools

import keras
import numpy as np
from harness import measure_peak_memory, time_interleaved, write_results
from keras import ops

import keras_mcvsvm as km

SHAPES = [(250, 512, 10), (250, 4096, 10), (256, 2048, 1000), (256, 512, 100_000)]
STEP_CLASSES = (10, 1000, 3000, 10_000)


def build_crossentropy(one_hot):
    if one_hot:
        return keras.losses.CategoricalCrossentropy(from_logits=True)
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compile_value_and_grad(loss, xla):
    """Compiles a loss's value and its gradients for the features, the kernel and the bias."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    import tensorflow as tf

    def compute_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs[:3])
            value = loss(*inputs)
        return value, tape.gradient(value, inputs[:3])

    return tf.function(compute_gradients, autograph=False, jit_compile=xla)


def build_head_passes(size, width, classes, one_hot, xla):
    """Returns a forward and backward pass for each loss, and the size of their inputs in MB."""
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal((size, width), "float32"),
        rng.standard_normal((width, classes), "float32") / width**0.5,
        np.zeros(classes, "float32"),
    ]
    tensors = [ops.convert_to_tensor(array) for array in arrays]
    # As many batches of labels as fit into 100 MB are precomputed, outside the timing.
    label_bytes = 4 * size * (classes if one_hot else 1)
    batches = rng.integers(classes, size=(min(10**8 // label_bytes + 1, 500), size), dtype="int32")
    labels = [ops.one_hot(each, classes) if one_hot else ops.array(each) for each in batches]
    energy, hinge = km.losses.MCVSVM(), km.losses.MulticlassSquaredHinge()
    scatter = km.layers.WithinClassScatter(classes, unbiased=True)

    def wrap_loss(loss):
        return lambda x, kernel, bias, y: loss(y, ops.matmul(x, kernel) + bias)

    def compute_matrix_form(x, kernel, bias, y):
        term = 0.5 * ops.sum(kernel * ops.matmul(scatter([x, y]), kernel))
        return term + wrap_loss(hinge)(x, kernel, bias, y)

    def build_pass(loss):
        step, label_cycle = compile_value_and_grad(loss, xla), itertools.cycle(labels)
        return lambda: ops.convert_to_numpy(step(*tensors, next(label_cycle))[1][2])

    losses = {"mcvsvm": wrap_loss(energy), "crossentropy": wrap_loss(build_crossentropy(one_hot))}
    passes = {
        name: build_pass(loss) for name, loss in {**losses, "matrix": compute_matrix_form}.items()
    }
    return passes, (label_bytes + sum(array.nbytes for array in arrays)) / 1e6


def measure_milliseconds(passes, _):
    matrix = time_interleaved({"matrix": passes.pop("matrix")}, seconds=0.5, min_rounds=3)
    return {**time_interleaved(passes), **matrix}


def measure_megabytes(passes, inputs):
    for function in passes.values():
        function()
    return {name: inputs + measure_peak_memory(function) for name, function in passes.items()}


def benchmark_heads(measure, xla):
    for shape in SHAPES:
        for labels in ("integer", "one-hot"):
            cost = measure(*build_head_passes(*shape, labels == "one-hot", xla))
            yield {
                **dict(zip("BDK", shape, strict=True)),
                "labels": labels,
                **cost,
                "mcvsvm/crossentropy": cost["mcvsvm"] / cost["crossentropy"],
                "matrix/mcvsvm": cost["matrix"] / cost["mcvsvm"],
            }


def benchmark_steps():
    """Times a QuickNet step with cross-entropy, with MCVSVM, and with MCVSVM and `SVMHead`."""
    rng = np.random.default_rng(0)
    images, labels = rng.uniform(0, 255, (250, 32, 32, 3)), rng.integers(10, size=250)

    def build_step(loss, svm_head=False):
        model = km.applications.QuickNet(classes=10, classifier_activation=None)
        model = km.with_svm_head(model) if svm_head else model
        model.compile("adam", loss)
        return lambda: model.train_on_batch(images.astype("float32"), labels)

    steps = {
        "crossentropy": build_step(keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
        "mcvsvm": build_step(km.losses.MCVSVM()),
        "mcvsvm+SVMHead": build_step(km.losses.MCVSVM(), svm_head=True),
    }
    cost = time_interleaved(steps, seconds=30)
    return [{"step": k, "ms": v, "ratio": v / cost["crossentropy"]} for k, v in cost.items()]


def build_mlp_step(loss, labels, classes, xla):
    """Returns a function that runs one Adam step of a 512-512-`classes` MLP on 256 samples."""
    layers = [keras.layers.Dense(512, "relu"), keras.layers.Dense(classes)]
    model = keras.Sequential([keras.Input((512,)), *layers])
    model.compile("adam", loss, jit_compile=xla)
    features = np.random.default_rng(0).standard_normal((256, 512), "float32")
    batch = [ops.convert_to_tensor(array) for array in (features, labels)]
    return lambda: model.train_on_batch(*batch)


def benchmark_classes():
    for classes, one_hot, xla in itertools.product(STEP_CLASSES, [False, True], [False, True]):
        labels = np.random.default_rng(0).integers(classes, size=256, dtype="int32")
        labels = ops.one_hot(labels, classes) if one_hot else labels
        losses = {"mcvsvm": km.losses.MCVSVM(), "crossentropy": build_crossentropy(one_hot)}
        steps = {name: build_mlp_step(loss, labels, classes, xla) for name, loss in losses.items()}
        cost = time_interleaved(steps, min_rounds=15)
        row = {"K": classes, "labels": "one-hot" if one_hot else "integer", "xla": xla}
        yield row | cost | {"mcvsvm/crossentropy": cost["mcvsvm"] / cost["crossentropy"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["time", "xla", "memory", "step", "classes"])
    benchmark = parser.parse_args().benchmark
    if benchmark == "memory":
        # M_MMAP_THRESHOLD: glibc unmaps freed tensors, so that the peaks are independent.
        ctypes.CDLL(None).mallopt(-3, 2**15)
    measure = {
        "time": measure_milliseconds,
        "xla": measure_milliseconds,
        "memory": measure_megabytes,
    }.get(benchmark)
    whole_steps = {"step": benchmark_steps, "classes": benchmark_classes}
    rows = benchmark_heads(measure, xla=benchmark == "xla") if measure else whole_steps[benchmark]()
    write_results(f"loss_{benchmark}_{keras.backend.backend()}", rows)
