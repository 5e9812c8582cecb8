"""The most GPU memory and host RAM that a server's processes held."""

import itertools
import threading
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pynvml

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_LISTING = 10  # finding a process's children reads all of /proc


@dataclass(frozen=True)
class Peaks:
    host_bytes: int
    gpu_bytes: int | None
    gpu_method: str | None  # "process", or "card" for the rise in the cards' whole usage


class Footprint:
    """Make it before the server starts: what the cards hold at that moment is somebody else's."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            self._cards = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
            self._baseline = self._card_usage()
        except pynvml.NVMLError:
            self._cards, self._baseline = [], 0
        self._host = self._by_process = self._by_card = 0
        self._stopped = threading.Event()

    def watch(self, pid: int) -> None:
        threading.Thread(target=self._sample_until_stopped, args=(psutil.Process(pid),), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def peaks(self) -> Peaks:
        if self._by_process:
            return Peaks(self._host, self._by_process, "process")
        if self._by_card:  # in a container, NVML knows processes by other ids or not at all
            return Peaks(self._host, self._by_card, "card")
        return Peaks(self._host, None, None)

    def _sample_until_stopped(self, root: psutil.Process) -> None:
        processes = [root]
        for count in itertools.count():
            if count % _SAMPLES_PER_LISTING == 0:
                with suppress(psutil.Error):
                    processes = [root, *root.children(recursive=True)]
            self._sample(processes)
            if self._stopped.wait(_SAMPLE_SECONDS):
                return

    def _sample(self, processes: list[psutil.Process]) -> None:
        self._host = max(self._host, sum(map(_resident_bytes, processes)))
        with suppress(pynvml.NVMLError):
            self._by_card = max(self._by_card, self._card_usage() - self._baseline)
            pids = {process.pid for process in processes}
            users = (
                user for card in self._cards for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            )
            ours = sum(user.usedGpuMemory or 0 for user in users if user.pid in pids)
            self._by_process = max(self._by_process, ours)

    def _card_usage(self) -> int:
        return sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in self._cards)


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:  # it has ended
        return 0
