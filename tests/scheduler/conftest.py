import pytest

from rimuru.scheduler.prefix import cache, snapshots


@pytest.fixture
def small_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    monkeypatch.setattr(cache, "MIN_AWAITED_TOKENS", 8)
