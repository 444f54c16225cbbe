import gc

import pytest


@pytest.fixture
def no_garbage_collection(monkeypatch):
    """KerasTuner collects twice before each trial, which takes longer than a tiny trial."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
