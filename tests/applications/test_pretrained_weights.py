"""Loading pretrained weights, and their outputs against those of transformers."""

import re
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from sklearn.datasets import load_sample_image
from support import assert_close, to_numpy

import keras_mcvsvm as km
from keras_mcvsvm.applications import dinov2, feature_extraction, resnet

download = pytest.mark.download


def make_images(height, width, channels=3):
    images = [load_sample_image(name)[:400:2, 100:600:2] for name in ("china.jpg", "flower.jpg")]
    return np.stack(images)[:, :height, :width, :channels].astype("float32")


def convert_to_torch(images):
    torch = pytest.importorskip("torch")
    scaled = (images / 255 - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225])
    return torch.tensor(scaled.transpose(0, 3, 1, 2), dtype=torch.float32)


@download
@pytest.mark.parametrize("shape", [(196, 196, 3), (75, 130, 1)])
def test_dinov2_features_match_transformers(shape):
    reference_model = pytest.importorskip("transformers").AutoModel.from_pretrained(
        "facebook/dinov2-small"
    )
    images = make_images(*shape)
    expected = reference_model.eval().requires_grad_(False)(
        convert_to_torch(images), output_hidden_states=True
    )
    model = km.applications.DINOv2Small(input_shape=shape)
    assert_close(model.predict_on_batch(images), expected.pooler_output.numpy(), 1e-4)

    blocks = [reference_model.layernorm(state).numpy() for state in expected.hidden_states]
    tokens = [blocks[n][:, 0] for n in (12, 11, 10, 9)] + [
        blocks[n][:, 1:].mean(1) for n in (12, 9, 6)
    ]
    expected_features = np.concatenate(
        [p / np.linalg.norm(p, axis=1, keepdims=True) for p in tokens], axis=1
    )
    assert_close(
        feature_extraction.build_feature_extractor(model, shape).predict_on_batch(images),
        expected_features,
        1e-4,
    )


def get_transformers_name(name):
    if name.startswith("fc"):
        return name.replace("fc", "classifier.1")
    name = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", name)
    name = re.sub(r"layer(\d)\.", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers.", name)
    name = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


@download
@pytest.mark.parametrize("shape", [(192, 224, 3), (45, 62, 3)])
def test_resnet18_matches_transformers(shape):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    reference_model = transformers.ResNetForImageClassification(config).eval().requires_grad_(False)
    tensors = resnet.PRETRAINED_WEIGHTS.read()
    reference_model.load_state_dict(
        {get_transformers_name(k): torch.tensor(v) for k, v in tensors.items()}
    )
    images = make_images(*shape)
    model = km.applications.ResNet18(
        True, "imagenet", input_shape=shape, classifier_activation=None
    )
    assert_close(
        model.predict_on_batch(images),
        reference_model(convert_to_torch(images)).logits.numpy(),
        1e-4,
    )


@download
def test_cached_and_local_weights_load_offline(tmp_path, monkeypatch):
    options = {"include_top": False, "input_shape": (32, 32, 3), "pooling": "avg"}
    expected = to_numpy(
        km.applications.ResNet18(weights="imagenet", **options)(make_images(32, 32))
    )
    shutil.copyfile(resnet.PRETRAINED_WEIGHTS._download_file(), tmp_path / "copy.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    for weights in ("imagenet", tmp_path / "copy.safetensors"):
        assert_close(
            km.applications.ResNet18(weights=weights, **options)(make_images(32, 32)), expected
        )


def test_offline_error_suggests_weights_file(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(
        ConnectionError, match="huggingface.co/facebook/dinov2-small.*--weights FILE"
    ):
        dinov2.PRETRAINED_WEIGHTS.read()


def test_digest_mismatch_raises(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ValueError, match="is not the model.safetensors of facebook/dinov2-small"):
        dinov2.PRETRAINED_WEIGHTS.read(tmp_path / "model.safetensors")
