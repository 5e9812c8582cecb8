import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from rimuru.bench.footprint import Footprint
from rimuru.utils.units import GIB, MIB

HOLDER = "import sys; block = b'x' * (100 << 20); print(flush=True); sys.stdin.read()"
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HOLDER!r}])"


@pytest.mark.parametrize(
    ("visible", "peak", "method"), [(True, 2 * GIB, "process"), (False, 3 * GIB, "card")]
)
def test_peaks_cover_the_servers_children_and_nobody_else(monkeypatch, visible, peak, method):
    card = SimpleNamespace(used=5 * GIB, users=[SimpleNamespace(pid=-1, usedGpuMemory=5 * GIB)])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda _: card)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card: card)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda card: card.users)
    footprint = Footprint()
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        card.used += 3 * GIB
        card.users.append(SimpleNamespace(pid=server.pid, usedGpuMemory=2 * GIB if visible else None))
        footprint.watch(server.pid)
        while footprint.peaks().gpu_method != method:
            time.sleep(0.01)
    card.used, card.users = 5 * GIB, []
    footprint.stop()
    assert footprint.peaks().gpu_bytes == peak
    assert 100 * MIB < footprint.peaks().host_bytes < 200 * MIB
