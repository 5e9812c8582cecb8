"""How long the server's steps should take, for one model, pool and machine."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rimuru.models.spec import ModelSpec
from rimuru.plan.fit import Fit
from rimuru.plan.routing import SampledRouting
from rimuru.scheduler.costs import CostModel, ModelSizes, Rates, Traffic

# When the runner streams a pass, and when it gives up the CPU lane.
STREAM_TOKENS_PER_EXPERT = 128
CPU_LANE_TOKENS = 4096
_REQUEST_SECONDS, _SECONDS_PER_PROMPT_TOKEN = 3e-3, 1e-6  # HTTP and scheduling, before the first pass
# Neighbouring tokens route alike, so a prompt token touches as many experts as this share of a request.
_REQUESTS_PER_PROMPT_TOKEN = 0.3
_MOST_SAMPLED_REQUESTS = 512  # more are taken to use every expert


class Decode(NamedTuple):
    running: int  # fewer than were asked for, if the pool holds no more
    resident_experts: int
    misses: float  # in a step
    step_seconds: float


class Step(NamedTuple):
    seconds: float
    misses: float


class Speeds:
    LONG_PROMPT = 2048  # tokens; estimates for shorter ones are too rough to be shown alone

    def __init__(self, spec: ModelSpec, fit: Fit, rates: Rates) -> None:
        self._spec, self._fit, self.rates = spec, fit, rates
        self._costs = CostModel(_sizes(spec, fit), rates)
        permanent = fit.needs.experts.permanent
        sample = cache(lambda requests: SampledRouting(spec, requests, permanent))
        self._sampled = cache(lambda requests, slots: sample(requests).traffic(permanent + slots))

    def decode(self, requests: int) -> Decode | None:
        """The benchmark's case. `None` if not even one such request fits."""
        fit = self._fit
        context = 256 + (256 if requests <= 16 else 48) // 2  # halfway through the reply
        running = bisect_left(range(1, requests + 1), True, key=lambda count: not fit.holds(count, context))
        if not running or context > fit.longest_context:
            return None
        slots = fit.slots_beside(running, context)
        step = self.step(running, context, [], slots)
        return Decode(running, fit.needs.experts.permanent + slots, step.misses, step.seconds)

    def first_token_seconds(self, prompt: int) -> float:
        slots, most = self._fit.slots_beside(1, prompt), self._fit.pass_tokens
        chunks = [(min(most, prompt - before), before) for before in range(0, prompt, most)]
        passes = sum(self.step(0, 0, [chunk], slots).seconds for chunk in chunks)
        return _REQUEST_SECONDS + _SECONDS_PER_PROMPT_TOKEN * prompt + passes

    def step(self, decoding: int, context: float, chunks: Sequence[tuple[int, int]], slots: int) -> Step:
        """`decoding` requests of a mean `context`, and chunks of prompts as (tokens, tokens before them)."""
        spec, costs, experts = self._spec, self._costs, self._fit.needs.experts
        layers, prompt = len(spec.expert_layers), sum(tokens for tokens, _ in chunks)
        rows = decoding + prompt
        missing = (experts.offloadable - slots) / layers
        # The two loading buffers are slots, so their experts are missing too.
        buffer = min(missing * layers / max(layers - 2, 1), experts.floor)
        with_cpu = self.rates.cpu_read > 0 and rows <= CPU_LANE_TOKENS
        enough = STREAM_TOKENS_PER_EXPERT * (1 + with_cpu) * spec.num_experts
        streamed = prompt * spec.top_k >= enough and 0 < 2 * buffer <= slots
        requests = max(decoding + _REQUESTS_PER_PROMPT_TOKEN * prompt, 1)
        if streamed or requests > _MOST_SAMPLED_REQUESTS:
            each = max(rows * spec.top_k / spec.num_experts, 1)
            traffic = Traffic(spec.num_experts, buffer if streamed else missing, each)
        else:
            traffic = self._traffic(requests, slots)
            traffic = traffic._replace(tokens_per_miss=traffic.tokens_per_miss * rows / requests)
        if chunks:
            pairs = sum(tokens * (before + tokens / 2) for tokens, before in chunks)
            seconds = costs.state_seconds(decoding, context)
            seconds += costs.prompt_seconds(rows, pairs, traffic, streamed, with_cpu)
        else:
            seconds = costs.decode_seconds(decoding, context, traffic)
        return Step(seconds, traffic.missed * layers)

    def _traffic(self, requests: float, slots: int) -> Traffic:
        """Between the samples at the nearest powers of two."""
        fewer = 1 << int(math.log2(requests))
        low: Traffic = self._sampled(fewer, slots)
        if requests == fewer:
            return low
        high, weight = self._sampled(2 * fewer, slots), math.log2(requests / fewer)
        return Traffic(*(a + (b - a) * weight for a, b in zip(low, high, strict=True)))


def _sizes(spec: ModelSpec, fit: Fit) -> ModelSizes:
    needs = fit.needs
    geometry, stored = needs.geometry, spec.dense_bytes(needs.dtype)
    state = needs.recurrent_layers * sum(spec.state_bytes(needs.dtype))
    return ModelSizes(
        layers=spec.num_layers,
        hidden_size=spec.hidden_size,
        dense_bytes=sum(stored.values()) - (0 if spec.tied_head else stored["embedding"]),
        dense_weights=sum(
            math.prod(shape) for name, shape in spec.dense_shapes().items() if name.startswith("layers.")
        ),
        head_weights=spec.vocab_size * spec.hidden_size,
        kv_token_bytes=geometry.kv_bytes // geometry.kv_tokens,
        attention_width=len(spec.attention_layers) * spec.num_heads * spec.head_size,
        state_bytes=2 * state if spec.recurrent else state,  # a window is only read
        recurrent_bytes=needs.recurrent_layers * spec.recurrent.ssm_bytes if spec.recurrent else 0,
        expert_layers=len(spec.expert_layers),
        shared_expert=spec.shared_width > 0,
        top_k=spec.top_k,
        expert_bytes=spec.page_layout(needs.dtype).nbytes,
        expert_weights=3 * spec.hidden_size * spec.expert_width,
        expert_code=spec.expert_format.code,
    )
