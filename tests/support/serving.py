"""Runs `rimuru serve` as a user does, on a free loopback port."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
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

    def _wait_for(self, pattern, timeout):
        deadline = time.monotonic() + timeout
        while not (match := re.search(pattern, self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"The server did not start (status {self.process.poll()}):\n{self.log}")
            time.sleep(0.02)
        return match


@contextmanager
def launched(model, *flags, module="rimuru"):
    """Yields the `Server` at once, in a process group of its own."""
    command = [sys.executable, "-m", module, "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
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
    text = httpx.get(f"{url}/metrics", headers={"x-api-key": key}, trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    (value,) = (each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
    return value


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
