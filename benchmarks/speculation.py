"""Decoding with and without a stand-in's draft head, whose acceptance is set and not measured.

One engine serves every row: the model's name gives each part of the vocabulary its rate, and the mode changes
between rows. "off" still has the head loaded, and writes its KV, unless --no-speculation is given.
"""

import argparse
import itertools
import time
from contextlib import closing

from rimuru import SamplingParams
from rimuru.checkpoint.opening import open_model
from rimuru.cli.engine_flags import engine_config
from rimuru.cli.serve import add_engine_arguments
from rimuru.engine.engine import Engine
from rimuru.speculative import SpeculativeConfig
from rimuru.utils.gc import calm_collector

PROMPT_TOKENS = 32
AGENT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.0}


class Streams:
    """Requests that decode until they are aborted. Every token is checked."""

    def __init__(self, engine, firsts, params):
        self._engine, self.tokens = engine, 0
        self._expected = {str(number): first + PROMPT_TOKENS for number, first in enumerate(firsts)}
        for number, first in enumerate(firsts):
            engine.add(str(number), list(range(first, first + PROMPT_TOKENS)), params)
        waiting = len(firsts) + 1
        while 0 < engine.stats().waiting < waiting:  # where the pool is short, some go on waiting
            waiting = engine.stats().waiting
            self.run(steps=3)

    def run(self, steps=0, seconds=0.0):
        end = time.perf_counter() + seconds
        while steps > 0 or time.perf_counter() < end:
            self._engine.step(self._take)
            steps -= 1

    def close(self):
        for request_id in self._expected:
            self._engine.abort(request_id)
        while self._engine.step(self._take):
            pass

    def _take(self, events):
        for event in events:
            assert event.token == self._expected[event.request_id] % self._engine.limits.vocab_size, event
            self._expected[event.request_id] += 1
        self.tokens += len(events)


def settings_of(mode):
    return (
        None
        if mode == "off"
        else SpeculativeConfig()
        if mode == "auto"
        else SpeculativeConfig("mtp", int(mode))
    )


def measure(engine, streams, mode, seconds):
    if engine.speculator is not None:
        engine.speculator.settings = settings_of(mode)
    streams.run(steps=3, seconds=seconds * (0.5 if mode == "auto" else 0.1))
    before, tokens, started = engine.stats(), streams.tokens, time.perf_counter()
    streams.run(steps=3, seconds=seconds)
    after, tokens, taken = engine.stats(), streams.tokens - tokens, time.perf_counter() - started
    steps, drafts = after.steps - before.steps, after.drafts and after.drafts.tokens - before.drafts.tokens
    misses = sum(after.expert_uses[lane] - before.expert_uses[lane] for lane in ("fetch", "cpu"))
    verifying = (after.busy_seconds["step"] - before.busy_seconds["step"]) / steps
    return (
        f"{tokens / taken:7.1f} tokens/s; a step has {after.running} requests, {(drafts or 0) / steps:.1f} "
        f"drafts and {misses / steps:.0f} misses, and takes {1000 * taken / steps:.2f} ms, "
        f"{1000 * verifying:.2f} of them in its pass"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as standin:qwen3.5-35b-a3b-int4+mtp80,30")
    parser.add_argument(
        "rows",
        nargs="+",
        metavar="RATE:REQUESTS:MODES:SECONDS",
        help="as in 80:1:off,auto,3:2, where a number fixes the drafts. 'agent' is one request with sampling",
    )
    add_engine_arguments(parser)
    args = parser.parse_args()
    source, started = open_model(args.model), time.perf_counter()
    with closing(Engine(source, engine_config(args))) as engine:
        print(f"{args.model}: ready in {time.perf_counter() - started:.1f} s", flush=True)
        calm_collector()
        part = engine.limits.vocab_size // len(source.acceptances)
        offsets = itertools.count(0, round(0.618 * (reach := 3 * part // 4)))  # each far from those before
        for row in args.rows:
            rate, requests, modes, seconds = row.split(":")
            first = part * source.acceptances.index(int(rate) / 100)
            fields, count = (AGENT, 1) if requests == "agent" else ({"temperature": 0}, int(requests))
            firsts = [first + next(offsets) % reach for _ in range(count)]
            with closing(Streams(engine, firsts, SamplingParams(max_tokens=None, **fields))) as streams:
                streams.run(seconds=0.2 * float(seconds))
                for mode in modes.split(","):
                    figures = measure(engine, streams, mode, float(seconds))
                    print(f"{rate:>3}% {requests:>5} {mode:>4}: {figures}", flush=True)


if __name__ == "__main__":
    main()
