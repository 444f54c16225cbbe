"""Downloads pretrained weights from the Hugging Face hub and verifies their SHA-256 digest."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np

from keras_mcvsvm.paths import compute_file_digest, expand_path

_log = logging.getLogger(__name__)
_FILENAME = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
type Tensors = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class PretrainedWeights:
    """A weights file, pinned by revision and digest."""

    repository: str
    revision: str
    sha256: str
    megabytes: int

    def read(self, local_path: str | os.PathLike[str] | None = None) -> Tensors:
        """Returns the tensors by name, from `local_path`, the hub's cache or the hub."""
        from safetensors.numpy import load_file

        path = expand_path(local_path or self._download_file())
        if compute_file_digest(path) != self.sha256:
            advice = f"Download it from {self.url}" if local_path else f"Delete {path.resolve()}"
            raise ValueError(
                f"{path} is corrupt, or is not the {_FILENAME} of {self.repository}. {advice}, and "
                "try again."
            )
        return load_file(path)

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{_FILENAME}"

    def _download_file(self) -> str:
        import huggingface_hub as hub
        from huggingface_hub import constants

        cached = hub.try_to_load_from_cache(self.repository, _FILENAME, revision=self.revision)
        if isinstance(cached, str):
            return cached
        # Another program may have cached the same file under a later revision.
        cached = hub.try_to_load_from_cache(self.repository, _FILENAME)
        if isinstance(cached, str) and compute_file_digest(Path(cached)) == self.sha256:
            return cached
        _log.info("Downloading %s (%d MB)", self.repository, self.megabytes)
        # The HTTP client raises OverflowError for very large timeouts. These constants hold the
        # environment's values, which take precedence over the arguments of `hf_hub_download`.
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
        try:
            return hub.hf_hub_download(self.repository, _FILENAME, revision=self.revision)
        except Exception as error:  # The hub's client passes on the errors of its HTTP library.
            raise ConnectionError(
                f"Cannot download the weights of {self.repository}. Get "
                f"{self.url} on another machine and give that file as the weights "
                "(--weights FILE), or train from scratch with --backbone quicknet.\n"
                + "\n".join(_describe_causes(error))
            ) from error


def _describe_causes(error: BaseException | None) -> list[str]:
    """One line per exception in the chain. The hub wraps proxy and TLS errors in a generic one."""
    if error is None:
        return []
    line = f"Caused by {type(error).__name__}: {error}"
    return list(dict.fromkeys([line, *_describe_causes(error.__cause__)]))


def is_safetensors_path(weights: object) -> bool:
    return isinstance(weights, str | os.PathLike) and os.fspath(weights).endswith(".safetensors")
