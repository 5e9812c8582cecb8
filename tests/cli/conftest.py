import os
import shlex

import pytest

from rimuru.cli import serve
from rimuru.cli.main import main


@pytest.fixture
def launch(monkeypatch):
    """Runs a command line up to where the server would start, and gives what it would start with."""
    started = []
    monkeypatch.setattr("rimuru.server.run.serve", lambda *arguments: started.append(arguments))
    monkeypatch.setattr(serve, "keep_torch_out", lambda: None)
    monkeypatch.setattr(os, "environ", {})

    def launch(line):
        if main(["serve", *shlex.split(line)]) != 0:
            return None
        engine, settings, _, _ = started.pop()
        return engine.config, settings

    return launch
