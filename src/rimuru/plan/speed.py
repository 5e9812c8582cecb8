"""The expected figures of the benchmark's decode and prefill cases."""

import math
from bisect import bisect_left
from typing import NamedTuple

from rimuru.models.spec import ModelSpec
from rimuru.plan.fit import Fit
from rimuru.plan.routing import decode_traffic
from rimuru.scheduler.costs import CostModel, ModelSizes, Rates, Traffic

# When the runner streams a pass, and when it gives up the CPU lane.
STREAM_TOKENS_PER_EXPERT = 128
CPU_LANE_TOKENS = 4096
_REQUEST_SECONDS, _SECONDS_PER_PROMPT_TOKEN = 3e-3, 1e-6  # HTTP and scheduling, before the first pass


class Decode(NamedTuple):
    running: int  # fewer than were asked for, if the pool holds no more
    resident_experts: int
    misses: float  # in a step
    step_seconds: float


class Speeds:
    LONG_PROMPT = 2048  # tokens; a shorter one leaves many experts unused, which is not modelled

    def __init__(self, spec: ModelSpec, fit: Fit, rates: Rates) -> None:
        self._spec, self._fit = spec, fit
        self._costs = CostModel(_sizes(spec, fit), rates)

    def decode(self, requests: int) -> Decode | None:
        """`None` if not even one such request fits."""
        fit, spec, experts = self._fit, self._spec, self._fit.needs.experts
        context = 256 + (256 if requests <= 16 else 48) // 2  # halfway through the reply
        running = bisect_left(range(1, requests + 1), True, key=lambda count: not fit.holds(count, context))
        if not running or context > fit.longest_context:
            return None
        resident = experts.permanent + fit.slots_beside(running, context)
        traffic = decode_traffic(spec, running, resident, experts.permanent)
        seconds = self._costs.decode_seconds(running, context, traffic)
        return Decode(running, resident, traffic.missed * len(spec.expert_layers), seconds)

    def first_token_seconds(self, prompt: int) -> float:
        """For a prompt of at least `LONG_PROMPT` tokens."""
        fit, spec = self._fit, self._spec
        slots, layers = fit.slots_beside(1, prompt), len(spec.expert_layers)
        missing = (fit.needs.experts.offloadable - slots) / layers
        # The two loading buffers are slots, so their experts are missing too.
        buffer = min(missing * layers / max(layers - 2, 1), fit.needs.experts.floor)
        seconds = _REQUEST_SECONDS + _SECONDS_PER_PROMPT_TOKEN * prompt
        for before in range(0, prompt, fit.pass_tokens):
            tokens = min(fit.pass_tokens, prompt - before)
            each = tokens * spec.top_k / spec.num_experts
            with_cpu = self._costs.rates.cpu_read > 0 and tokens <= CPU_LANE_TOKENS
            streamed = each >= STREAM_TOKENS_PER_EXPERT * (1 + with_cpu) and 0 < 2 * buffer <= slots
            touched = min(each, 1.0)
            missed = buffer if streamed else missing * touched
            traffic = Traffic(spec.num_experts * touched, missed, max(each, 1.0))
            seconds += self._costs.prompt_seconds(tokens, before, traffic, streamed)
        return seconds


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
