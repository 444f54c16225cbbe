"""Downloading weights, against a stub of the hub on 127.0.0.1."""

import hashlib
import http.server
import threading

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import save

from keras_mcvsvm.applications import hub

CONTENT = save({"weight": np.ones(2, "float32")})
DIGEST = hashlib.sha256(CONTENT).hexdigest()
REVISION = "a" * 40


class HubHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # The client then reuses its connection.

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", f'"{DIGEST}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_stub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        yield
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("timeout", [1_500_000_000, 10**12])
def test_repeated_downloads_succeed_with_huge_timeout(variable, timeout, hub_stub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, variable, timeout)
    for repository in ("stub/first", "stub/second"):
        tensors = hub.PretrainedWeights(repository, REVISION, DIGEST, 1).read()
        assert tensors["weight"].tolist() == [1, 1]


def test_download_error_includes_text_of_each_cause(tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise FileNotFoundError("not in the cache") from OSError("certificate verify failed")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(ConnectionError, match="not in the cache\n.*certificate verify failed"):
        hub.PretrainedWeights("stub/first", REVISION, DIGEST, 1).read()
