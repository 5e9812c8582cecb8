"""Times one rank's slice of a stand-in on one card, with no peers: a step's time without its collectives.

The rank is rank 0, which also samples. It runs every kernel that it would among others.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path

import torch

from rimuru.bench.token_runs import TokenRuns
from rimuru.checkpoint.source import Shard
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.engine import Engine
from rimuru.sampling import SamplingParams
from rimuru.utils.logs import log_to_stderr
from rimuru.utils.units import parse_size

DECODE_PROMPT, PREFILL_RUNS = 256, 3
SPARE_TOKENS = 1024  # that the first request may decode before the last one's prompt is read


class AbsentPeers:
    """Nothing is added. A stand-in routes by its embedding, so it still routes as the whole model does."""

    def __init__(self, size):
        self.size, self.sums = size, 0

    def all_reduce_sum(self, values):
        self.sums += 1

    def all_reduce_max(self, values):
        pass

    def make_identical(self, values):
        pass


class Timer:
    def __init__(self, engine, peers):
        self._engine, self._peers = engine, peers
        self._runs = TokenRuns(engine.limits.vocab_size, fresh=True)

    def decode(self, requests, steps):
        """From the step in which the last request gets its second token."""
        self._runs.begin(f"decode-{requests}")
        counts = self._start(requests, DECODE_PROMPT, max_tokens=steps + SPARE_TOKENS)
        self._step_until(lambda: min(counts.values()) >= 2)
        before, tokens, started = self._engine.stats(), counts.total(), time.perf_counter()
        self._step_until(lambda: self._engine.stats().steps - before.steps >= steps)
        seconds, after = time.perf_counter() - started, self._engine.stats()
        if counts.total() - tokens != requests * steps:
            raise SystemExit(f"{requests} requests did not all decode at once: give the slice more memory")
        self._drain()
        figures = {"step_ms": 1e3 * seconds / steps, "tokens_per_second": requests * steps / seconds}
        return figures | _per_step(before, after)

    def prefill(self, length):
        self._runs.begin(f"prefill-{length}")
        seconds, before, sums = [], self._engine.stats(), self._peers.sums
        for _ in range(PREFILL_RUNS):
            started, counts = time.perf_counter(), self._start(1, length, max_tokens=1)
            self._step_until(counts.total)
            seconds.append(time.perf_counter() - started)
            self._drain()
        after, middle = self._engine.stats(), statistics.median(seconds)
        figures = {"seconds": middle, "runs": seconds, "tokens_per_second": length / middle}
        sums = (self._peers.sums - sums) / (after.steps - before.steps)
        return figures | {"all_reduces_per_step": sums} | _per_step(before, after)

    def _start(self, requests, length, max_tokens):
        prompts = {str(index): self._runs.new_prompt(length) for index in range(requests)}
        self._last = {key: prompt[-1] for key, prompt in prompts.items()}
        self._counts = Counter(dict.fromkeys(prompts, 0))
        for key, prompt in prompts.items():
            self._engine.add(key, prompt, SamplingParams(temperature=0, max_tokens=max_tokens))
        return self._counts

    def _take(self, events):
        for event in events:
            if event.token != (self._last[event.request_id] + 1) % self._engine.limits.vocab_size:
                raise SystemExit(f"Token {event.token} followed {self._last[event.request_id]}: a fault")
            self._last[event.request_id] = event.token
            self._counts[event.request_id] += 1

    def _step_until(self, condition):
        while not condition():
            if not self._engine.step(self._take):
                raise SystemExit("The requests ended before they were timed: give the slice more memory")

    def _drain(self):
        for key in self._counts:
            self._engine.abort(key)
        while self._engine.step(self._take):
            pass


def _per_step(before, after):
    steps = after.steps - before.steps

    def rise(field, unit):
        return {
            key: unit * (now - getattr(before, field)[key]) / steps
            for key, now in getattr(after, field).items()
        }

    return {
        "steps": steps,
        "experts_per_step": rise("expert_uses", 1),
        "busy_ms_per_step": rise("busy_seconds", 1e3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="standin:qwen3.5-122b-a10b-int4")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=8)
    parser.add_argument("--device-memory", type=parse_size, default="32GiB", help="ignored without a GPU")
    parser.add_argument("--cpu-threads", type=int, default=2)
    parser.add_argument("--decode", type=int, nargs="*", default=[1, 16, 64], help="numbers of requests")
    parser.add_argument("--prefill", type=int, nargs="*", default=[8192], help="lengths of prompts")
    parser.add_argument("--steps", type=int, default=96, help="that each decode case times")
    parser.add_argument("--output", type=Path, help="a JSON file, written anew after each case")
    args = parser.parse_args()
    log_to_stderr()

    size, on_gpu = args.tensor_parallel_size, torch.cuda.is_available()
    longest = max([*args.prefill, DECODE_PROMPT])
    config = EngineConfig(
        tensor_parallel_size=size,
        device_memory=args.device_memory if on_gpu else None,
        cpu_threads=args.cpu_threads,
        max_num_seqs=max(args.decode, default=1),
        max_num_batched_tokens=longest,
        max_model_len=longest + args.steps + SPARE_TOKENS,
        kv_offloading_size=0,
        speculation=False,
    )
    peers, started = AbsentPeers(size), time.perf_counter()
    ranks = nullcontext(Ranks(shard=Shard(0, size), peers=peers))
    with closing(Engine(StandIn(args.model), config, ranks=ranks)) as engine:
        report = {
            "model": args.model,
            "tensor_parallel_size": size,
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "device_memory": config.device_memory,
            "cpu_threads": args.cpu_threads,
            "start_seconds": time.perf_counter() - started,
            "idle_pool_bytes": engine.stats().pool_bytes,
            "cases": {},
        }
        timer = Timer(engine, peers)
        cases = {f"decode-{count}": (timer.decode, count, args.steps) for count in args.decode}
        cases |= {f"prefill-{length}": (timer.prefill, length) for length in args.prefill}
        for name, (measure, *arguments) in cases.items():
            report["cases"][name] = measure(*arguments)
            print(name, json.dumps(report["cases"][name]), flush=True)
            if args.output:
                args.output.parent.mkdir(parents=True, exist_ok=True)
                args.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
