"""Faults on the real engine, as the command shows them. `test_life` has those that a script can play."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.support.checkpoints import save_tiny
from tests.support.lanes import needs_native
from tests.support.serving import eventually, free_port, launched

FLAGS = ("--device", "cpu", "--pool-memory", "4MiB")
BODY = {"prompt": list(range(12)), "max_tokens": 5, "ignore_eos": True}


@pytest.fixture
def folder(tmp_path):
    save_tiny("qwen3_moe", tmp_path)
    return tmp_path


@pytest.fixture
def full_disk(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # what stays in a buffer fails again at exit
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    with open("/dev/full", "w") as file:
        yield file


def test_a_log_on_a_full_disk_harms_no_request(folder, full_disk):
    port = free_port()
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)

    def is_healthy():
        assert server.process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").status_code == 200

    flags = [*FLAGS, "--port", port, "--swap-space", 1]  # the last is logged before the engine starts
    with client, launched(folder, *flags, stderr=full_disk, module="tests.support.faulty") as server:
        eventually(is_healthy, 120)
        assert client.post("/v1/completions", json=BODY).json()["usage"]["completion_tokens"] == 5
        server.process.terminate()
        assert server.ends_with(server.children()) == 0


def test_results_on_a_full_disk_are_one_message(full_disk):
    command = [sys.executable, "-m", "rimuru", "plan", "standin:qwen3-30b-a3b", "--json"]
    result = subprocess.run(command, stdout=full_disk, stderr=subprocess.PIPE, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "No space left on device): make room" in line) == (1, True)


def test_a_closed_log_is_no_failure():
    command = ["sh", "-c", '"$0" -m rimuru plan standin:tiny 2>&-', sys.executable]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert (result.returncode, "standin:tiny fits" in result.stdout) == (0, True)


def test_a_truncated_shard_is_one_message(folder):
    os.truncate(folder / "model.safetensors", 900_000)
    with launched(folder, *FLAGS) as server:
        assert server.process.wait(120) == 1
        _, line = server.log.splitlines()
        assert "model.safetensors is truncated: it has 900,000 of" in line


@needs_native
def test_a_stalled_cpu_worker_harms_neither_the_request_nor_the_server(folder):
    flags = [*FLAGS, "--cpu-threads", 1, "--memory-policy", "fixed", "--resident-experts", 8]
    with launched(folder, *flags, module="tests.support.faulty") as server:
        children = server.wait_until_healthy().children()
        response = httpx.post(f"{server.url}/v1/completions", json=BODY, trust_env=False, timeout=30)
        assert response.status_code == 200, response.text
        assert response.json()["usage"]["completion_tokens"] == 5
        assert "open requests are computed again" in server.log
        server.process.terminate()
        assert server.ends_with(children) == 0
        assert "Traceback" not in server.log
