"""TFDS's real builders, on small files in the original formats."""

import gzip
import http.server
import io
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import threading

import keras
import numpy as np
import pytest
import scipy.io
import tensorflow as tf
import tensorflow_datasets as tfds
from support import make_striped_images

import keras_mcvsvm as km
from keras_mcvsvm.data import LoadOptions
from keras_mcvsvm.data.readers import tfds as tfds_reader
from keras_mcvsvm.data.readers.tfds import (
    _STORED_TRANSPOSED,
    find_builder,
    list_required_files,
    read_tfds,
)

X, Y = make_striped_images(30, 32)


def write_tar(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def encode_records(count, label_bytes):
    planes = X[:count].transpose(0, 3, 1, 2).reshape(count, -1)
    return np.column_stack([*[Y[:count]] * label_bytes, planes]).astype("uint8").tobytes()


def encode_names(count):
    return "\n".join(f"name{i}" for i in range(count)).encode()


def write_cifar10(path):
    files = {f"data_batch_{i}.bin": encode_records(6, 1) for i in range(1, 6)}
    files |= {"data_batch_1.bin": encode_records(30, 1), "test_batch.bin": encode_records(6, 1)}
    files["batches.meta.txt"] = encode_names(10)
    write_tar(path, {f"cifar-10-batches-bin/{name}": content for name, content in files.items()})


def write_cifar100(path):
    files = {"train.bin": encode_records(30, 2), "test.bin": encode_records(6, 2)}
    files |= {"coarse_label_names.txt": encode_names(20), "fine_label_names.txt": encode_names(100)}
    write_tar(path, {f"cifar-100-binary/{name}": content for name, content in files.items()})


def write_mnist(path):
    count = 30 if "train" in path.name else 6
    header, array = (16, X[:count, :28, :28, 0]) if "images" in path.name else (8, Y[:count])
    path.write_bytes(gzip.compress(bytes(header) + array.astype("uint8").tobytes()))


def write_svhn(path):
    count = 30 if "train" in path.name else 6
    labels = np.where(Y == 0, 10, Y)[:count, None].astype("uint8")
    scipy.io.savemat(path, {"X": np.moveaxis(X[:count], 0, 3), "y": labels})


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))


WRITERS = {
    "cifar10": write_cifar10,
    "cifar100": write_cifar100,
    "mnist": write_mnist,
    "svhn_cropped": write_svhn,
}


@pytest.mark.parametrize("name", WRITERS)
def test_benchmark_datasets_load_from_manual_downloads(name, tmp_path, monkeypatch):
    cls, manual = tfds.builder_cls(name), tmp_path / "downloads" / "manual"
    manual.mkdir(parents=True)
    infos = {}
    for url, info in cls.url_infos.items():
        WRITERS[name](manual / info.filename)
        infos[url] = tfds.download.checksums.compute_url_info(manual / info.filename)
    monkeypatch.setattr(cls, "url_infos", infos)
    if name == "mnist":
        monkeypatch.setattr(sys.modules[cls.__module__], "_TRAIN_EXAMPLES", 30)
        monkeypatch.setattr(sys.modules[cls.__module__], "_TEST_EXAMPLES", 6)

    data = km.load_data(name)
    expected = X[:6, :28, :28, :1] if name == "mnist" else X[:6]
    actual = {(x.tobytes(), y) for x, y in zip(data.test.images(), data.test.labels, strict=True)}
    assert actual == {(x.tobytes(), y) for x, y in zip(expected, Y, strict=False)}
    assert len(data.class_names) == (100 if name == "cifar100" else 10)
    assert data.preprocessing.may_flip == (name in ("cifar10", "cifar100"))
    assert km.load_data(name).fingerprint == data.fingerprint


def set_cifar10_url(monkeypatch, url, url_info=None):
    builder_class = tfds.builder_cls("cifar10")
    cifar_info = tfds.builder("cifar10")._cifar_info._replace(url=url)
    monkeypatch.setattr(builder_class, "_cifar_info", cifar_info)
    monkeypatch.setattr(builder_class, "url_infos", {url: url_info} if url_info else {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("scheme", ["https", "ftp"])
def test_unreachable_server_raises_connection_error(scheme, monkeypatch):
    with socket.socket() as reserved:  # Bound but not listening, so connections are refused.
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        set_cifar10_url(monkeypatch, f"{scheme}://127.0.0.1:{port}/cifar-10-binary.tar.gz")
        with pytest.raises(ConnectionError, match="cannot be downloaded.*cifar-10-binary"):
            km.load_data("cifar10")


@pytest.fixture
def https_server(tmp_path):
    """Serves `tmp_path` with a self-signed certificate. Yields the URL and the certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to create a certificate")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    arguments = [*command.split(), "-out", certificate, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def handle_request(*args):
        return http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handle_request) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_download_trusts_requests_ca_bundle(https_server, tmp_path, monkeypatch):
    url, certificate = https_server
    archive = tmp_path / "cifar-10-binary.tar.gz"
    write_cifar10(archive)
    url_info = tfds.download.checksums.compute_url_info(archive)
    set_cifar10_url(monkeypatch, f"{url}/{archive.name}", url_info)
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        km.load_data("cifar10")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert len(km.load_data("cifar10").test) == 6


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_gpus_are_hidden_from_tensorflow_on_other_backends(backend, monkeypatch):
    calls = []

    def set_visible_devices(*args):
        calls.append(args)
        raise RuntimeError("Visible devices cannot be modified after being initialized")

    monkeypatch.setattr(keras.backend, "backend", lambda: backend)
    monkeypatch.setattr(tf.config, "set_visible_devices", set_visible_devices)
    assert find_builder("mnist").name == "mnist"
    assert calls == ([] if backend == "tensorflow" else [([], "GPU")])


def test_unknown_or_non_image_dataset_raises():
    with pytest.raises(FileNotFoundError, match="no file or directory cifar11"):
        km.load_data("cifar11")
    with pytest.raises(ValueError, match="not an image classification data set"):
        km.load_data("iris")


def test_required_files_are_limited_to_selected_config():
    builder = tfds.builder("imagenette/160px-v2")
    assert len(builder.url_infos) > 1
    assert list(list_required_files(builder).values()) == ["imagenette2-160.tgz"]


def build_dataset(name, images, splits, tmp_path):
    """Returns a prepared builder. `splits` maps each split name to whether it is labelled."""

    def list_examples(labelled):
        return [(i, {"image": x, "label": i % 2 if labelled else -1}) for i, x in enumerate(images)]

    features = {
        "image": tfds.features.Image(shape=images.shape[1:]),
        "label": tfds.features.ClassLabel(num_classes=2),
    }
    return tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={split: list_examples(labelled) for split, labelled in splits.items()},
        data_dir=tmp_path,
        disable_shuffling=True,
    )


def test_large_fixed_size_is_resized_and_validation_replaces_unlabelled_test(tmp_path):
    builder = build_dataset(
        "large",
        make_striped_images(4, 300)[0],
        {"train": True, "validation": True, "test": False},
        tmp_path,
    )
    raw = read_tfds(builder, LoadOptions())
    assert raw.splits.keys() == {"train", "test"} and raw.preprocessing.photos
    assert raw.splits["test"].images.shape == (4, 224, 224, 3)


def test_emnist_is_transposed(tmp_path, monkeypatch):
    assert (tfds.builder("emnist").name,) == _STORED_TRANSPOSED
    monkeypatch.setattr(tfds_reader, "_STORED_TRANSPOSED", ("letters",))
    upright = X[:4, :, :, :1]
    builder = build_dataset("letters", upright.swapaxes(1, 2), {"train": True}, tmp_path)
    images = read_tfds(builder, LoadOptions()).splits["train"].images
    np.testing.assert_array_equal(images[np.arange(4)], upright)
