"""What an operator would see of the server: its metrics, and the memory of its two processes."""

import statistics
from collections import deque

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.clients import KEYS, Failure
from benchmarks.soak.server import DRAFT_COUNTS
from rimuru.records import HOLDERS, LANES
from rimuru.utils.units import MIB

GROWTH_LIMIT_MIB = 16  # of a process's resident memory, over its peak during the warm-up
_RECENT = 20  # samples
_LABELS = ("holder", "lane", "key", "kind")


class Watch:
    def __init__(self, server, tally):
        self._tally = tally
        self._processes = {"http": psutil.Process(server.process.pid), "engine": server.engine()}
        self._read_before = self._processes["engine"].io_counters().read_bytes
        self._device_bytes = 0
        self._warm_peak = dict.fromkeys(self._processes, 0.0)
        self._recent = {name: deque(maxlen=_RECENT) for name in self._processes}
        self._warm = {}
        self._metrics = {}
        self._pool_bytes = self._expert_bytes = None
        self._shrinks = self._growths = 0

    def read_metrics(self, text):
        self._metrics = {
            (sample.name, *(sample.labels[name] for name in _LABELS if name in sample.labels)): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
        self._device_bytes = self._processes["engine"].io_counters().read_bytes - self._read_before
        pool = self.pool()
        self._pool_bytes = self._pool_bytes or sum(pool.values())
        if sum(pool.values()) != self._pool_bytes or min(pool.values()) < 0:
            raise Failure(f"A pool of {self._pool_bytes} bytes is held as {pool}")
        before, self._expert_bytes = self._expert_bytes, pool["experts"] + pool["staging"]
        if before is not None:
            self._shrinks += self._expert_bytes < before
            self._growths += self._expert_bytes > before

    def read_memory(self, warming_up):
        for name, process in self._processes.items():
            recent = self._recent[name]
            recent.append(process.memory_info().rss / MIB)
            if warming_up:
                self._warm_peak[name] = max(self._warm_peak[name], recent[-1])
                self._warm[name] = statistics.median(recent)
            elif (growth := min(recent) - self._warm_peak[name]) > GROWTH_LIMIT_MIB:
                raise Failure(f"The {name} process has grown by {growth:.0f} MiB since the warm-up")

    def pool(self):
        return {holder: self._count("rimuru:pool_bytes", holder) for holder in HOLDERS}

    def is_idle(self):
        """Whether no request is left, and none holds a page."""
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        held = (self.pool()[holder] for holder in ("kv", "ssm", "conv", "staging"))
        return not any(self._count(name) for name in gauges) and not any(held)

    def events(self):
        """Resizes are those seen between samples, so there were at least as many."""
        return {
            "steps": self._count("rimuru:steps_total"),
            "preemptions": self._count("vllm:num_preemptions_total"),
            "cached_tokens": self._count("vllm:prefix_cache_hits_total"),
            "expert_shrinks": self._shrinks,
            "expert_growths": self._growths,
            **{f"{lane}_experts": self._count("rimuru:expert_uses_total", lane) for lane in LANES},
            **dict(zip(DRAFT_COUNTS, np.fromfile(self._tally, np.int64).tolist(), strict=True)),
            **{
                f"{name}_tokens": int(self._metrics.get(("rimuru:tokens_total", name, "reply"), 0))
                for name in KEYS
            },
            "disk_bytes": self._count("rimuru:expert_disk_read_bytes_total"),
            "device_bytes": self._device_bytes,  # by the system's count, which leaves out the page cache
        }

    def memory(self):
        return {
            f"{name}_{moment}": round(size, 1)
            for name, recent in self._recent.items()
            for moment, size in (("warm", self._warm[name]), ("end", statistics.median(recent)))
        }

    def _count(self, *name_and_labels):
        return int(self._metrics[name_and_labels])
