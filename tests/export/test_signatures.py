"""The inputs of a SavedModel's signatures: their names, structures and dtypes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from image_files import NOISE, encode_image
from keras import layers
from support import assert_close

import keras_mcvsvm as km

VECTORS = np.random.default_rng(0).normal(size=(4, 5)).astype("float32")


def export_and_load(model, path, **options):
    km.export_saved_model(model, path, **options)
    return tf.saved_model.load(str(path))


def call_signature(loaded, signature="serving_default", **inputs):
    return loaded.signatures[signature](**keras.tree.map_structure(tf.constant, inputs))["scores"]


@pytest.mark.parametrize(
    ("input_name", "expected_name"),
    [(None, "images"), ("class", "images"), ("Pixel values", "Pixel_values")],
)
def test_single_input_keeps_its_name_through_head_conversion(input_name, expected_name, tmp_path):
    model = km.with_svm_head(
        keras.Sequential([keras.Input((5,), name=input_name), layers.Dense(3)])
    )
    model.layers[-1].kernel.assign(np.eye(5, 3))
    loaded = export_and_load(model, tmp_path)
    assert_close(call_signature(loaded, **{expected_name: VECTORS}), model(VECTORS))


def test_list_inputs_are_named_by_position_if_unnamed(tmp_path):
    inputs = [keras.Input((5,), name="right"), keras.Input((5,)), keras.Input((2,), dtype="int32")]
    tokens = layers.Flatten()(layers.Embedding(7, 2)(inputs[2]))
    model = keras.Model(inputs, layers.Dense(3)(layers.concatenate([*inputs[:2], tokens])))
    batch = [VECTORS, VECTORS**2, np.arange(8, dtype="int32").reshape(4, 2) % 7]
    loaded = export_and_load(model, tmp_path, freeze=True)
    scores = call_signature(loaded, right=batch[0], input_1=batch[1], input_2=batch[2])
    assert_close(scores, model(batch))
    assert_close(loaded.serve(batch)["scores"], model(batch))
    for example in (batch[:2], [VECTORS] * 3, VECTORS):
        with pytest.raises(ValueError, match="Expected `example` to match"):
            km.export_saved_model(model, tmp_path, example=example)


def test_dict_of_image_and_string_inputs_is_served_from_pixels_and_files(tmp_path):
    inputs = {
        "photo": keras.Input((6, 6, 3), name="photo"),
        "caption": keras.Input((), dtype="string", name="caption"),
    }
    words = layers.TextVectorization(output_mode="count", vocabulary=["glass", "paper"])
    counts = keras.ops.cast(words(inputs["caption"]), "float32")
    features = layers.concatenate([layers.Flatten()(inputs["photo"] / 255), counts])
    model = keras.Model(inputs, layers.Dense(3)(features))
    loaded = export_and_load(model, tmp_path, resize=True)

    photos, captions = np.stack([NOISE, NOISE]), np.array(["glass glass", "paper cup"])
    expected = model({"photo": tf.image.resize(photos, (6, 6)), "caption": tf.constant(captions)})
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    assert_close(call_signature(loaded, photo=photos, caption=captions), expected)
    files = np.array([encode_image(NOISE, "PNG")] * 2, object)
    scores = call_signature(loaded, "serving_bytes", image_bytes=files, caption=captions)
    assert_close(scores, expected)
    with pytest.raises(ValueError, match="`freeze`.*lookup table"):
        km.export_saved_model(model, tmp_path, freeze=True)


def test_model_without_scaling_requires_pixel_range(tmp_path):
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(2)])
    with pytest.raises(ValueError, match=r"`pixel_range`.*\(0, 1\)"):
        km.export_saved_model(model, tmp_path, resize=True)
    assert not any(tmp_path.iterdir())


def test_each_image_input_has_its_own_bytes_input(tmp_path):
    inputs = [keras.Input((4, 4, 3), name="front"), keras.Input((2, 3, 1), name="side")]
    model = keras.Model(inputs, layers.concatenate([layers.Flatten()(x) for x in inputs]))
    loaded = export_and_load(model, tmp_path, resize=True)
    file = encode_image(NOISE, "JPEG")
    pixels = [tf.image.resize(tf.io.decode_image(file, x.shape[3]), x.shape[1:3]) for x in inputs]
    files = np.array([file], object)
    scores = call_signature(loaded, "serving_bytes", front_bytes=files, side_bytes=files)
    assert_close(scores, model([image[None] for image in pixels]))


def test_unnamed_string_input_is_served(tmp_path):
    lookup = layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0, output_mode="one_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), layers.Pipeline([lookup])])
    model.add(layers.Dense(3))
    with pytest.raises(ValueError, match="Pass a valid batch as `example`"):
        km.export_saved_model(model, tmp_path)
    loaded = export_and_load(model, tmp_path, example=[["a"], ["b"]])
    scores = call_signature(loaded, input_0=np.array([["b"], ["a"]]))
    assert_close(scores, model.layers[-1].kernel.numpy()[::-1])


def test_multi_label_model_serves_a_name_per_predicted_label(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Activation("sigmoid")])
    model.compile(loss=km.losses.MCVSVM(multi_label=True))
    loaded = export_and_load(model, tmp_path, class_names=["a", "b", "c"])
    outputs = loaded.serve([[1.0, -1.0, 2.0], [-1.0, -1.0, -1.0]])
    assert outputs["class_name"].numpy().tolist() == [[b"a", b"", b"c"], [b"", b"", b""]]


class TwoInputModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = layers.Embedding(4, 5), layers.Dense(3)

    def call(self, inputs):
        return self.head(inputs["vector"] + self.embedding(inputs["index"]))


def test_subclassed_model_takes_its_inputs_from_example(tmp_path):
    model, batch = TwoInputModel(), {"vector": VECTORS, "index": np.arange(4)}
    with pytest.raises(ValueError, match="`example`"):
        km.export_saved_model(model, tmp_path)
    loaded = export_and_load(model, tmp_path, example=batch)
    assert_close(call_signature(loaded, **batch), model(batch))
