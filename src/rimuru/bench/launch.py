"""`rimuru serve` as a child process, on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from rimuru.bench.client import Endpoint
from rimuru.bench.errors import BenchError

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 20
_STDERR = 2


class Server:
    def __init__(self, model: str, flags: list[str], timeout: float) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        self.endpoint = Endpoint(f"http://{_HOST}:{port}", timeout)
        self._launched = time.perf_counter()
        flags = ["--no-enable-log-requests", *flags]  # thousands of lines would bury the report
        command = [sys.executable, "-P", "-m", "rimuru", "serve", model]
        # Its whole log goes to our stderr, which leaves stdout to the report.
        self._process = subprocess.Popen(
            [*command, *flags, "--host", _HOST, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
        )
        self.pid = self._process.pid

    def wait_until_ready(self) -> float:
        """Seconds from the launch. There is no time limit, since the server may be downloading a model."""
        while (status := self._process.poll()) is None:
            with suppress(BenchError):  # it is not listening yet
                if self.endpoint.get("/health") is not None:
                    return time.perf_counter() - self._launched
            time.sleep(_POLL_SECONDS)
        raise BenchError(f"The server ended with status {status} before it was ready: its log is above")

    def stop(self) -> None:
        """Asks it to end, then kills whatever is left of it."""
        if self._process.poll() is not None:
            return
        children = psutil.Process(self.pid).children(recursive=True)
        self._process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
        finally:
            self._process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.wait()
