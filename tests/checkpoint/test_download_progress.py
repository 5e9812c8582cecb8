import os

from rimuru.checkpoint.download_progress import tracking_download
from rimuru.utils import progress
from rimuru.utils.progress import STARTING, Stage
from tests.support.serving import eventually


def test_a_download_is_as_far_as_the_bytes_that_it_has_written(tmp_path, monkeypatch):
    stages = []
    monkeypatch.setattr(progress, "stage_listeners", [stages.append])
    (tmp_path / "earlier").write_bytes(os.urandom(5000))
    with tracking_download(tmp_path, 40_000):
        (tmp_path / "new.incomplete").write_bytes(os.urandom(10_000))
        eventually(lambda: stages[-1] == Stage("Downloading", 10_000, 40_000))
    assert stages[-1] == STARTING
