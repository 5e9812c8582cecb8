import pytest

from rimuru.scheduler import snapshots


@pytest.fixture
def small_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
