import argparse
import json

import pytest

from rimuru.cli import bench as command


@pytest.fixture
def output(tmp_path):
    return tmp_path / "result.json"


@pytest.fixture
def bench(output, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*flags, model="standin:tiny"):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        words = ["--no-rates", model, "--output", output, *flags]
        status = command.run(parser.parse_args([*map(str, words)]))
        return status, json.loads(output.read_text())

    return run
