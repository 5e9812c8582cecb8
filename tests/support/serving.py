"""Runs `rimuru serve` as a user does, on a free loopback port."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        """Both processes' output so far."""
        return self._log_path.read_text(errors="replace")

    @property
    def url(self):
        return self._wait_for(r"to serve at (http://\S+)\n", 60)[1]

    def wait_until_healthy(self, timeout=600):
        self._wait_for("Ready: serving", timeout)
        httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
        return self

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engine(self):
        (engine,) = (child for child in self.children() if "spawn_main" in " ".join(child.cmdline()))
        return engine

    def ends_with(self, children):
        """The exit status, once none of these processes is left."""
        status = self.process.wait(30)
        eventually(lambda: not any(map(_is_alive, children)))
        return status

    def _wait_for(self, pattern, timeout):
        deadline = time.monotonic() + timeout
        while not (match := re.search(pattern, self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"The server did not start (status {self.process.poll()}):\n{self.log}")
            time.sleep(0.02)
        return match


@contextmanager
def launched(model, *flags, module="rimuru", **options):
    """Yields the `Server` at once, in a process group of its own. `options` are for `Popen`."""
    command = [sys.executable, "-m", module, "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
        process = subprocess.Popen(command, cwd=ROOT, process_group=0, **options)
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                print(server.log)  # pytest shows it when the test fails


@contextmanager
def serving(model, *flags, timeout=600):
    """Yields the base URL, without /v1, of a healthy server."""
    with launched(model, *flags) as server:
        yield server.wait_until_healthy(timeout).url


def metric(url, name, key="none", **labels):
    """The one sample of /metrics with this name and at least these labels."""
    # With `verify`, each call would spend most of its time loading certificates.
    text = httpx.get(f"{url}/metrics", headers={"x-api-key": key}, trust_env=False, verify=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    (value,) = (each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
    return value


def held(server, key="none"):
    """The requests in the engine."""
    return sum(metric(server.url, f"vllm:num_requests_{state}", key) for state in ("running", "waiting"))


def open_request(server, path, body, key="none", missing_bytes=0):
    """A connection that has sent a request, and reads nothing."""
    url, data = httpx.URL(server.url), json.dumps(body).encode()
    headers = f"Host: localhost\r\nX-Api-Key: {key}\r\nContent-Length: {len(data) + missing_bytes}"
    connection = socket.create_connection((url.host, url.port))
    connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
    return connection


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
