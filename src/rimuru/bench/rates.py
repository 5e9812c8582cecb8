"""This machine's plain transfer rates."""

import json
import subprocess
import sys
from dataclasses import dataclass

from rimuru.bench.errors import BenchError

_PROBE_SECONDS = 180


@dataclass(frozen=True)
class ProbedRates:
    """Bytes a second. None: there is no GPU, or no native code to read with."""

    gpu: str | None = None
    cpu_threads: int | None = None
    bus: float | None = None
    cpu: float | None = None
    bus_beside_cpu: float | None = None
    cpu_beside_bus: float | None = None
    device_memory: float | None = None

    @property
    def bus_and_cpu(self) -> float | None:
        if self.bus_beside_cpu is None or self.cpu_beside_bus is None:
            return None
        return self.bus_beside_cpu + self.cpu_beside_bus


def measure_rates(device: str) -> ProbedRates:
    """Runs the probe in a process of its own, so that no CUDA context is left to take the server's memory."""
    command = [sys.executable, "-P", "-m", "rimuru.bench.rate_probe", device]
    try:
        probe = subprocess.run(command, stdout=subprocess.PIPE, timeout=_PROBE_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        raise BenchError(f"The rates could not be measured: {error}") from None
    return ProbedRates(**json.loads(probe.stdout.splitlines()[-1]))
