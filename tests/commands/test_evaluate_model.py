"""`evaluate` and `calibrate` on a user's Keras model."""

import shutil

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score
from support import (
    assert_close,
    build_small_network,
    make_blobs,
    make_striped_images,
    needs_tensorflow,
    read_csv_rows,
    to_numpy,
    write_photos,
)

import keras_mcvsvm as km
from keras_mcvsvm.data import keras_decoding
from keras_mcvsvm.evaluation.metrics import compute_calibration_error
from keras_mcvsvm.inference.model_graph import has_pixel_scaling

pytestmark = pytest.mark.usefixtures("no_rendering", "no_tracing")
X, Y = make_blobs(70)
SHAPE = (8, 8, 3)


class Subclassed(keras.Model):
    def __init__(self, steps, function=lambda x: x):
        super().__init__()
        self.steps, self.function = steps, function

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return self.function(x)


def build_subclassed(steps, example, function=lambda x: x):
    model = Subclassed(steps, function)
    model(example[:1])
    return model


def create_dense(kernel, bias=0.0, activation=None):
    layer = layers.Dense(kernel.shape[1], activation)
    layer.build((None, len(kernel)))
    layer.set_weights([kernel, np.broadcast_to(bias, kernel.shape[1:])])
    return layer


def build_color_model(*preprocessing, shape=SHAPE):
    """Classifies `make_striped_images` from 0 to 1. On 0 to 255, it always predicts class 0."""
    head = create_dense(np.diag([80.0, 10, 10]), [-24, 0, 0])
    pooling = layers.GlobalAveragePooling2D()
    return keras.Sequential([keras.Input(shape), *preprocessing, pooling, head])


def read_column(directory, name):
    return np.array([row[name] for row in read_csv_rows(directory / "predictions.csv")])


def build_model(kind, kernel):
    inputs, is_binary = keras.Input((8,)), kernel.shape[1] == 1
    activation = "sigmoid" if is_binary else "softmax"
    match kind:
        case "scores":
            return keras.Sequential([inputs, layers.Dropout(0.5), create_dense(kernel)])
        case "activation":
            return keras.Model(inputs, create_dense(kernel, activation=activation)(inputs))
        case "nested":
            top = keras.Sequential([create_dense(kernel), layers.Activation(activation)])
            return keras.Model(inputs, top(layers.GaussianNoise(0.9)(inputs)))
        case "subclassed":
            return build_subclassed([create_dense(kernel)], X, keras.activations.get(activation))
        case "hidden":  # The multiplication hides the activation from the graph and the backend.
            output = create_dense(kernel, activation=activation)(inputs)
            return keras.Model(inputs, output * 1.0)


@pytest.mark.parametrize("units", [1, 3])
@pytest.mark.parametrize("kind", ["scores", "activation", "nested", "subclassed", "hidden"])
def test_metrics_and_calibration_follow_from_the_logits(kind, units, tmp_path):
    kernel = np.random.default_rng(1).normal(0, 0.2, (8, units))
    model, labels, scores = build_model(kind, kernel), Y % max(units, 2), X @ kernel
    probabilities = softmax(scores, axis=1) if units > 1 else expit(np.c_[-scores, scores])
    is_correct = probabilities.argmax(axis=1) == labels
    metrics = km.evaluate(model, (X, labels))
    assert metrics["accuracy"] == is_correct.mean() and metrics["out"] is None
    expected_error = compute_calibration_error(probabilities.max(axis=1), is_correct)
    assert metrics["calibration_error"] == pytest.approx(expected_error, abs=1e-4)

    labels = np.where(np.arange(70) % 7, probabilities.argmax(axis=1), labels)
    classifier = km.calibrate(model, (X[:40], labels[:40]), (X[40:], labels[40:]))
    expected = km.Calibration.fit(scores[:40], labels[:40], None).probabilities(scores)
    assert_close(classifier.predict(X)["probabilities"], expected, 1e-3)
    outputs, unknown_scores = classifier.model.predict_on_batch(X)
    assert_close(classifier.calibration.probabilities(outputs), expected, 1e-3)
    layer = km.layers.UnknownScore()
    raw = model.predict_on_batch(X)
    layer.adapt(X[40:], labels[40:], X[:40], raw[:40])
    assert_close(unknown_scores, to_numpy(layer([X, raw])), 1e-3)
    metrics = km.evaluate(classifier, (X, labels))
    assert metrics["unknown_share"] == np.mean(unknown_scores > classifier.unknown.threshold)
    is_correct = expected.argmax(axis=1) == labels
    expected_error = compute_calibration_error(expected.max(axis=1), is_correct)
    assert metrics["calibration_error"] == pytest.approx(expected_error, abs=1e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_compiled_mixed_precision_model_matches_keras(policy, monkeypatch):
    monkeypatch.undo()  # Restores tracing.
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((8,)), layers.Dense(16), layers.Dense(3)])
    model.compile(jit_compile=True)
    predicted = model.predict_on_batch(X[:32]).astype("float32").argmax(axis=1)
    classifier = km.calibrate(model, (X[:32], predicted), (X[32:64], Y[32:64]))
    assert km.evaluate(classifier, (X[:32], predicted))["accuracy"] == 1


def test_evaluation_changes_no_variable_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    normalization = layers.BatchNormalization()
    model = Subclassed([layers.Dense(3)], lambda x: normalization(x, training=True))
    model.normalization = normalization
    model(X)
    before = model.get_weights()
    km.evaluate(model, (X, Y))
    assert all(map(np.array_equal, model.get_weights(), before, strict=True))
    assert not list(tmp_path.iterdir())


def test_arrays_reach_the_model_unchanged_and_the_report_lists_wrong_labels(tmp_path):
    x, y = make_striped_images(40)
    y[[4, 35]] = 0
    images, model = (x - 100.0) / 7, build_color_model(layers.Rescaling(7 / 255, 100 / 255))
    images[1] = images[7]
    metrics = km.evaluate(model, (images, np.eye(3)[y]), tmp_path, class_names=["r", "g", "b"])
    assert metrics["accuracy"] == 38 / 40 and list(metrics["per_class_images"]) == ["r", "g", "b"]
    scores = model.predict_on_batch(images)
    others = np.where(np.eye(3)[y], -np.inf, scores).max(axis=1)
    assert_close(read_column(tmp_path, "margin").astype(float), scores[range(40), y] - others, 1e-4)
    label_issues, duplicates = (
        (tmp_path / "report.html").read_text().split('id="labels"')[1].split('id="copies"')
    )
    assert (
        label_issues.count("<img") == 2 and "all[4]" in label_issues and "all[35]" in label_issues
    )
    assert duplicates.count("<img") == 2 and "all[1]" in duplicates and "all[7]" in duplicates


@pytest.mark.parametrize("container", [list, dict])
def test_several_inputs_get_a_report_without_images(container, tmp_path):
    inputs = {"b": keras.Input((3,), name="b"), "a": keras.Input((5,), name="a")}
    values = {"b": X[:, :3], "a": X[:, 3:]}
    scores = layers.Dense(3)(layers.Concatenate()(list(inputs.values())))
    if container is list:
        inputs, values = list(inputs.values()), list(values.values())
    model = keras.Model(inputs, scores)
    is_correct = model.predict_on_batch(values).argmax(axis=1) == Y
    classifier = km.calibrate(model, (values, Y), (values, Y))
    assert km.evaluate(classifier, (values, Y), tmp_path)["accuracy"] == is_correct.mean()
    page = (tmp_path / "report.html").read_text()
    assert "image/jpeg" not in page and f"all[{np.flatnonzero(~is_correct)[0]}]" in page


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (Y + 1, {}, "labels from 0 to 2. Received: 1 to 3"),
        (np.eye(4)[Y], {}, "label rows of width 3"),
        (Y[:-1], {}, "each of 70 samples"),
        (np.array(["a", "b", "c"])[Y], {}, "Pass `class_names`"),
        (Y, {"class_names": ["a", "b"]}, "3 distinct names"),
        (Y, {"pixel_range": (0, 1)}, "reach the model unchanged"),
    ],
)
def test_labels_that_do_not_fit_the_model_are_rejected(labels, options, message):
    with pytest.raises(ValueError, match=message):
        km.evaluate(build_model("scores", np.eye(8, 3)), (X, labels), **options)


def test_string_and_signed_labels_and_npz_splits(tmp_path):
    model, names = build_model("scores", np.eye(8, 3)), ["z", "a", "m"]
    labels = np.array(names)[X[:, :3].argmax(axis=1)]
    assert km.evaluate(model, (X, labels), class_names=names)["accuracy"] == 1
    assert km.evaluate(build_model("scores", np.eye(8, 1)), (X, np.sign(X[:, 0])))["accuracy"] == 1
    np.savez(
        tmp_path / "data.npz",
        x_val=X,
        y_val=labels,
        x_test=X[:9],
        y_test=labels[:9],
        class_names=names,
    )
    metrics = km.evaluate(model, tmp_path / "data.npz")
    assert (metrics["accuracy"], metrics["images"]) == (1, 9)


def test_files_get_the_pixel_range_of_the_model_or_an_error(tmp_path):
    photos = write_photos(tmp_path / "photos", side=12)
    assert km.evaluate(build_color_model(layers.Rescaling(1 / 255)), photos)["accuracy"] == 1
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    assert km.evaluate(build_color_model(), archive, pixel_range=(0, 1))["accuracy"] == 1
    always_wrong = build_color_model(layers.Rescaling(1 / 255))
    assert km.evaluate(always_wrong, photos, class_names=["b", "c", "a"])["accuracy"] == 0
    with pytest.raises(ValueError, match="pixel range of the model is unknown"):
        km.evaluate(build_color_model(), photos)
    scaled_twice = build_color_model(layers.Rescaling(1 / 255))
    scaled_twice.layers[-1].kernel.assign(255 * scaled_twice.layers[-1].kernel)
    with pytest.raises(ValueError, match="30 of 30 images correctly with pixels from 0 to 1"):
        km.evaluate(scaled_twice, photos)
    with pytest.raises(ValueError, match="one image input of a fixed size"):
        km.evaluate(build_color_model(shape=(None, None, 3)), photos)


def test_pixel_scaling_is_found_in_any_form():
    applications, example = keras.applications, np.zeros((1, *SHAPE), "float32")
    for preprocess, expected in [
        (applications.resnet.preprocess_input, True),
        (applications.mobilenet.preprocess_input, True),
        (layers.Normalization(mean=120, variance=3600), True),
        (layers.Normalization(mean=0.5, variance=0.001), False),
        (layers.Rescaling(2, -1), False),
        (layers.ReLU(max_value=1), False),
    ]:
        inputs = keras.Input(SHAPE)
        model = keras.Model(inputs, build_color_model()(preprocess(inputs)))
        assert has_pixel_scaling(model, SHAPE) == expected, preprocess
    subclassed = build_subclassed(build_color_model(layers.Rescaling(1 / 255)).layers, example)
    assert has_pixel_scaling(subclassed, SHAPE)
    backbone = keras.Sequential([keras.Input(SHAPE), keras.layers.Conv2D(2, 1)])
    nested = keras.Sequential([keras.Input(SHAPE), keras.layers.Rescaling(1 / 255), backbone])
    assert has_pixel_scaling(nested, SHAPE)


def test_class_order_is_alphabetical_and_a_subset_needs_class_names(tmp_path):
    photos = write_photos(tmp_path / "photos", ["1", "10", "2"], count=9)
    model = build_color_model(layers.Rescaling(1 / 255))
    assert km.evaluate(model, photos)["per_class_accuracy"] == {"1": 1, "10": 1, "2": 1}
    with pytest.raises(ValueError, match="the data's own names"):
        km.evaluate(model, photos, class_names=["r", "g", "b"])
    rows = [f"{file.parent.name}/{file.name},{file.parent.name}" for file in photos.glob("*/*")]
    (photos / "labels.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(ValueError, match="Pass `class_names`"):
        km.evaluate(model, photos / "labels.csv")
    names = ["1", "10", "2"]
    assert km.evaluate(model, photos / "labels.csv", class_names=names)["accuracy"] == 1
    (photos / "labels.csv").unlink()
    shutil.rmtree(photos / "1")
    with pytest.raises(ValueError, match="Pass `class_names`"):
        km.evaluate(model, photos)
    assert km.evaluate(model, photos, class_names=names)["accuracy"] == 1


def test_pillow_fallback_interpolates_without_antialiasing(tmp_path):
    pixels = make_striped_images(1, 24)[0][0]
    Image.fromarray(pixels).save(tmp_path / "image.tiff")
    actual = keras_decoding.decode_like_keras(str(tmp_path / "image.tiff"), SHAPE)
    assert_close(actual, pixels[1::3, 1::3], 1e-4)


@needs_tensorflow
@pytest.mark.parametrize("color_mode", ["rgb", "grayscale"])
def test_directory_and_shuffled_loader_give_the_scores_of_keras(color_mode, tmp_path):
    photos = write_photos(tmp_path / "photos", count=12, side=29)
    exif = Image.Exif()
    exif[0x0112] = 6  # Keras ignores the orientation.
    Image.open(photos / "a/000.png").save(photos / "a/rotated.jpg", exif=exif)
    shutil.copy(photos / "a/003.png", photos / "b/copy.png")
    shape = (8, 10, 3 if color_mode == "rgb" else 1)
    steps = [layers.RandomFlip(), layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(3)]
    model = keras.Sequential([keras.Input(shape), *steps])
    options = {"image_size": shape[:2], "color_mode": color_mode, "verbose": False}
    ordered = keras.utils.image_dataset_from_directory(photos, shuffle=False, **options)
    shuffled = keras.utils.image_dataset_from_directory(photos, batch_size=5, **options)
    ((images, labels),) = ordered.as_numpy_iterator()
    scores = model.predict_on_batch(images)
    margins = scores[range(14), labels] - np.where(np.eye(3)[labels], -np.inf, scores).max(axis=1)
    for name, source in {
        "directory": photos,
        "ordered": ordered.cache(),
        "shuffled": shuffled,
    }.items():
        km.evaluate(model, source, tmp_path / name)
        files = read_column(tmp_path / name, "file").tolist()
        actual = read_column(tmp_path / name, "margin").astype(float)
        assert_close(actual[[files.index(path) for path in ordered.file_paths]], margins, 1e-5)


@needs_tensorflow
def test_datasets_of_strings_dicts_and_mixed_sizes(tmp_path):
    import tensorflow as tf

    texts = np.array(["good", "bad", "good day"])
    vectorizer = layers.TextVectorization(output_mode="multi_hot", vocabulary=["bad", "good"])
    head = create_dense(np.eye(3, 2, -1))
    model = keras.Sequential([keras.Input((), dtype="string"), vectorizer, head])
    dataset = tf.data.Dataset.from_tensor_slices((texts, [1, 0, 1]))
    for source in ((texts, [1, 0, 1]), dataset, dataset.batch(3, drop_remainder=True)):
        assert km.evaluate(km.calibrate(model, source, source), source)["accuracy"] == 1

    x, y = make_striped_images(9)
    examples = tf.data.Dataset.from_tensor_slices({"id": y, "image": x / 255, "label": y})
    cropped = examples.map(lambda e: {**e, "image": e["image"][: 4 + 2 * e["label"]]}).shuffle(9)
    model = build_color_model(shape=(None, None, 3))
    metrics = km.evaluate(model, {"train": examples.take(2), "test": cropped}, tmp_path)
    assert (metrics["accuracy"], metrics["images"]) == (1, 9)


def test_calibrate_uses_the_validation_split_and_keeps_class_names():
    x, y = make_striped_images(90)
    x, model = x / 255, build_color_model(layers.Conv2D(3, 1))
    splits = {"x_train": x[:30], "y_train": y[:30], "x_test": x[60:], "y_test": y[60:]}
    with pytest.raises(ValueError, match="one split or a validation split"):
        km.calibrate(model, splits)
    splits |= {"x_val": x[30:60], "y_val": y[30:60], "class_names": ["r", "g", "b"]}
    classifier = km.calibrate(model, splits, pass_rate=0.8)
    assert classifier.calibration == km.calibrate(model, (x[30:60], y[30:60])).calibration
    metrics = km.evaluate(classifier, (x[30:60], y[30:60]))
    assert list(metrics["per_class_images"]) == ["r", "g", "b"]
    assert 4 / 30 <= metrics["unknown_share"] <= 6 / 30
    assert classifier.predict(np.zeros((1, *SHAPE), "float32"))["unknown"].all()
    recalibrated = km.calibrate(classifier.model, (x[60:], y[60:]))
    assert recalibrated.unknown is classifier.unknown


def test_untraceable_model_gets_a_temperature_but_no_unknown_score():
    def apply_backend_operation(scores):
        if isinstance(scores, keras.KerasTensor):
            raise TypeError("A backend's own operation does not accept a KerasTensor.")
        return scores

    model = build_subclassed([create_dense(np.eye(8, 3))], X, apply_backend_operation)
    expected = km.Calibration.fit(X[:, :3], Y).temperature
    assert km.calibrate(model, (X, Y)).calibration.temperature == pytest.approx(expected, 1e-3)
    with pytest.raises(ValueError, match="Cannot find the features"):
        km.calibrate(model, (X, Y), (X, Y))


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_multi_label_model_is_scored_and_calibrated_per_label(activation, tmp_path):
    scores = X[:, :3] / 3
    rows = (scores + np.random.default_rng(0).normal(size=scores.shape) > 0).astype("uint8")
    model = build_subclassed([create_dense(np.eye(8, 3) / 3, activation=activation)], X)
    metrics = km.evaluate(model, (X, rows), tmp_path)
    assert metrics["mean_average_precision"] == pytest.approx(average_precision_score(rows, scores))
    assert metrics["exact_match"] == ((scores > 0) == rows).all(axis=1).mean()
    classifier = km.calibrate(model, (X, rows), (X, rows))
    expected = km.MultiLabelCalibration.fit(scores, rows, None)
    assert_close(classifier.predict(X)["probabilities"], expected.probabilities(scores), 1e-3)
    is_exact = ((scores > expected.score_thresholds) == np.eye(3)[Y]).all(axis=1)
    assert km.evaluate(classifier, (X, Y))["exact_match"] == is_exact.mean()
    with pytest.raises(ValueError, match="one label per sample"):
        km.evaluate(build_model("activation", np.eye(8, 3)), (X, rows))


def test_multi_label_run_matches_columns_by_name(tmp_path):
    (first, y), (second, _) = make_striped_images(60, 16), make_striped_images(60, 16, seed=1)
    order = np.random.default_rng(0).permutation(60)
    x, rows = np.concatenate([first[:, :8], second[order, :8]], axis=1), np.eye(3)[y]
    rows = np.maximum(rows, rows[order])
    settings = km.Settings(backbone=build_small_network())
    km.train({"x": x, "y": rows, "class_names": ["r", "g", "b"]}, tmp_path, settings)
    source = {"x": x, "y": rows[:, [2, 0, 1]], "class_names": ["b", "r", "g"]}
    metrics = km.evaluate(tmp_path, source)
    assert metrics["per_class_images"] == dict(zip("rgb", rows.sum(axis=0), strict=True))
    assert (
        metrics["mean_average_precision"] > 0.95 and metrics["mean_average_precision_on_new"] > 0.95
    )
