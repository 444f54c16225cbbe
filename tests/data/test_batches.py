import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import make_striped_images

import keras_mcvsvm as km
from keras_mcvsvm.data import Split
from keras_mcvsvm.data.batches import TrainingBatches

X, Y = make_striped_images()


def test_batches_depend_only_on_step_and_flips_alternate():
    train = km.load_data((X, Y)).train
    uninterrupted = TrainingBatches(train, 7, 1, range(12), seed=0, flip=True, shift=1)
    resumed = TrainingBatches(train, 7, 1, range(8, 12), seed=0, flip=True, shift=1)
    np.testing.assert_array_equal(uninterrupted[9][0], resumed[1][0])

    flipped = TrainingBatches(train, 7, 1, range(12), seed=0, flip=True, shift=0)
    seen = {x.astype("uint8").tobytes() for step in range(12) for x in flipped[step][0]}
    assert seen == {x.tobytes() for x in [*train.images(), *train.images()[:, :, ::-1]]}


@given(
    st.integers(2, 9),
    st.integers(0, 99),
    st.sampled_from([1, 3]),
    st.sampled_from(["uint8", "float32"]),
)
def test_shift_is_crop_of_reflection_padded_image(height, seed, channels, dtype):
    rng, shift = np.random.default_rng(seed), 1 + seed % (height - 1)
    images = rng.integers(256, size=(5, height, height + 2, channels)).astype(dtype)
    batches = TrainingBatches(
        Split(images, np.arange(5), np.arange(5)), 5, 1, range(1), seed, False, shift
    )
    shifted, order = batches[0]
    offsets = np.random.default_rng([seed, 2, 0]).integers(2 * shift + 1, size=(2, 5))
    padded = np.pad(images[order], [(0, 0), (shift, shift), (shift, shift), (0, 0)], "reflect")
    for actual, padded_image, top, left in zip(shifted, padded, *offsets, strict=True):
        np.testing.assert_array_equal(
            actual, padded_image[top : top + height, left : left + height + 2]
        )


def test_fit_input_yields_same_uint8_batches_in_order():
    batches = TrainingBatches(km.load_data((X, Y)).train, 7, 2, range(30), 0, flip=True, shift=1)
    # Holding every batch checks that a referenced buffer is not reused.
    fit_batches = list(batches.to_fit_input())
    assert len(fit_batches) == 30
    for step, (images, (labels, _)) in enumerate(fit_batches):
        assert images.dtype == "uint8"
        np.testing.assert_array_equal(images, batches[step][0])
        np.testing.assert_array_equal(labels, batches[step][1][0])
