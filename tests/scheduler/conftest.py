import pytest

from rimuru.scheduler import prefixes, snapshots


@pytest.fixture
def small_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    monkeypatch.setattr(prefixes, "MIN_AWAITED_TOKENS", 8)
