"""How the scheduler's time and memory grow with the queue, the prompts and the pool. It needs no GPU.

The real scheduler, prefix cache and governor run on the sizes of two stand-ins, with no device. Times are
this process's CPU time. It ends with status 1 if a limit is passed.
"""

import statistics
import sys
import time
import tracemalloc
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.governing import make_governor
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.plan.machines import Machine
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.scheduler import BatchLimits, Scheduler
from rimuru.utils.gc import calm_collector
from rimuru.utils.units import GIB

MODELS = "qwen3-30b-a3b", "qwen3.5-35b-a3b"
STEP_LIMIT_MS, GROWTH_LIMIT = 3, 1.3  # the latter leaves room for noise and for the processor's caches
_TOKENS = 2_700_000  # in each timing


class Load(NamedTuple):
    requests: int = 256
    prompt: int = 1000
    reply: int = 64
    pool_gib: int = 28
    most_running: int = 128


class Server:
    def __init__(self, model, load):
        spec = replace(StandIn(f"standin:{model}").spec(), max_positions=1 << 20)
        needs = budget.assess(spec, config := EngineConfig(), on_gpu=True)
        self.scheduler = Scheduler(
            Allocator(needs.geometry, budget.huge_pages(needs, load.pool_gib * GIB)),
            needs.experts,
            make_adjuster(config, needs.experts),
            BatchLimits(needs.max_model_len, 16384, load.most_running),
            state=needs.state,
            prefix_caching=True,
            host=Allocator(needs.geometry, budget.huge_pages(needs, 4 * GIB)),
            governor=make_governor(spec, needs, config, Machine().rates(14), on_gpu=True),
        )
        self._load, self._running, self._names = load, StepPlan(), count(1)

    def fill(self):
        params = SamplingParams(max_tokens=self._load.reply)
        for name in islice(self._names, self._load.requests):
            self.scheduler.add(str(name), [name] * self._load.prompt, params, 0, frozenset())

    def step(self):
        """Plans a step, and ends the one before it, as the engine does. Returns the new plan's spans."""
        scheduler, ended, self._running = self.scheduler, self._running, self.scheduler.schedule()
        if ended.spans:
            scheduler.governor.observe(ended, scheduler.slot_count, 0.05, 0)
            scheduler.commit(ended, [0] * sum(span.samples for span in ended.spans))
        return self._running.spans

    def serve(self):
        self.fill()
        while self.scheduler.busy:
            self.step()


def step_milliseconds(model, requests):
    """Of the steps in which all decode."""
    server, times = Server(model, Load(requests, 250, 200, 160, requests)), []
    server.fill()
    while server.scheduler.busy:
        started, spans = time.process_time(), server.step()
        taken = time.process_time() - started
        if len(spans) == requests and len(spans[-1].tokens) == 1:
            times.append(1000 * taken)
    return statistics.mean(times), statistics.median(times)


def cost_per_token(model, load):
    """Microseconds, and bytes at the peak. A small load is repeated, so that every cache is as full."""
    tokens = load.requests * (load.prompt + load.reply)
    rounds = max(round(_TOKENS / tokens), 1)
    server, started = Server(model, load), time.process_time()
    for _ in range(rounds):
        server.serve()
    seconds, server = time.process_time() - started, Server(model, load)
    tracemalloc.start()
    server.serve()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1e6 * seconds / (rounds * tokens), peak / tokens


def main():
    calm_collector()  # as the engine's process does
    usual, held = Load(), True
    for model in MODELS:
        mean, median = step_milliseconds(model, 1024)
        held &= mean < STEP_LIMIT_MS
        print(f"{model}: a step of 1,024 running requests takes {mean:.2f} ms (median {median:.2f})")
        first = cost_per_token(model, usual)
        print(f"  {'usual':18}{first[0]:6.2f} µs and {first[1]:5.1f} bytes a token")
        for field in ("requests", "prompt", "pool_gib"):
            cost = cost_per_token(model, usual._replace(**{field: 10 * getattr(usual, field)}))
            slower, larger = (now / before for now, before in zip(cost, first, strict=True))
            # A larger pool keeps prefixes that the usual one drops, and each has its record.
            held &= slower < GROWTH_LIMIT and larger < (10 if field == "pool_gib" else GROWTH_LIMIT)
            print(f"  10 x {field:13}{slower:6.2f} times the time, and {larger:.2f} times the memory")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
