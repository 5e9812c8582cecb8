"""Keeps the split true while serving: other programs come and go, and take memory bandwidth with them."""

from collections.abc import Sequence

from rimuru.kernels.operands import FIXED_ONE, Counters

HANDSHAKE_SECONDS = 10e-6  # the flags' round trip and the payload, which the workers' clock does not see

_LEAST_WORK = 32  # planned for the CPU, in fetch times, before its pace is judged
_LEAST_COPIES = 16
_PATIENCE = 512  # copies without enough work for the CPU, after which it is given another chance
_LIMITS = (1 / 64, 8.0)  # costs are many times too high if other programs had the cores during the start


class Pace:
    """How many times longer the CPU takes than its costs say, relative to the bus."""

    def __init__(self, counters: Sequence[int], cpu_seconds: float) -> None:
        self.value = 1.0
        self._counters, self._cpu_seconds = counters, cpu_seconds

    def observe(self, counters: Sequence[int], cpu_seconds: float) -> bool:
        """Takes the counters after a step. Returns whether `value` may have changed."""
        since = [now - before for now, before in zip(counters, self._counters, strict=True)]
        planned, copies = since[Counters.CPU_PLANNED] / FIXED_ONE, since[Counters.COPIES_DONE]
        if planned >= _LEAST_WORK and copies >= _LEAST_COPIES:
            taken = cpu_seconds - self._cpu_seconds + since[Counters.CPU_SENT] * HANDSHAKE_SECONDS
            seen = taken / planned / (max(since[Counters.BUS_NS], 1) / 1e9 / copies)
        elif copies >= _PATIENCE:
            seen = min(self.value, 1.0)
        else:
            return False
        # A descheduled worker makes one window look terrible, so no single one counts for much.
        change = min(max(seen / self.value, 0.5), 2.0) ** 0.3
        self.value = min(max(self.value * change, _LIMITS[0]), _LIMITS[1])
        self._counters, self._cpu_seconds = counters, cpu_seconds
        return True
