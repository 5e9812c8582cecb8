"""What an operator would see of the server: its metrics, and the memory of its two processes."""

import statistics
from collections import deque

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.clients import Failure
from rimuru.records import HOLDERS, LANES
from rimuru.utils.units import MIB

GROWTH_LIMIT_MIB = 16  # of a process's resident memory, over its peak during the warm-up
_RECENT = 20  # samples


class Watch:
    def __init__(self, server):
        self._processes = {"http": psutil.Process(server.process.pid), "engine": server.engine()}
        self._warm_peak = dict.fromkeys(self._processes, 0.0)
        self._recent = {name: deque(maxlen=_RECENT) for name in self._processes}
        self._warm = {}
        self._metrics = {}
        self._pool_bytes = self._expert_bytes = None
        self._shrinks = self._growths = 0

    def read_metrics(self, text):
        self._metrics = {
            (sample.name, sample.labels.get("holder") or sample.labels.get("lane")): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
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
        return {holder: int(self._metrics["rimuru:pool_bytes", holder]) for holder in HOLDERS}

    def is_idle(self):
        """Whether no request is left, and none holds a page."""
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        held = (self.pool()[holder] for holder in ("kv", "ssm", "conv", "staging"))
        return not any(self._metrics[name, None] for name in gauges) and not any(held)

    def events(self):
        """Resizes are those seen between samples, so there were at least as many."""
        return {
            "steps": int(self._metrics["rimuru:steps_total", None]),
            "preemptions": int(self._metrics["vllm:num_preemptions_total", None]),
            "cached_tokens": int(self._metrics["vllm:prefix_cache_hits_total", None]),
            "expert_shrinks": self._shrinks,
            "expert_growths": self._growths,
            **{f"{lane}_experts": int(self._metrics["rimuru:expert_uses_total", lane]) for lane in LANES},
        }

    def memory(self):
        return {
            f"{name}_{moment}": round(size, 1)
            for name, recent in self._recent.items()
            for moment, size in (("warm", self._warm[name]), ("end", statistics.median(recent)))
        }
