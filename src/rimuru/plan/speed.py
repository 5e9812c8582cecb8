"""How long the server's steps should take, for one model, pool and machine."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from rimuru.blocks.compressed_attention import CompressedAttentionBlock
from rimuru.blocks.latent_attention import LatentAttentionBlock
from rimuru.engine.sizing.governing import make_governor, with_disk
from rimuru.models.spec import ModelSpec
from rimuru.plan.fit import Fit
from rimuru.plan.machines import Machine
from rimuru.plan.routing import ACCEPTANCE, SampledRouting
from rimuru.scheduler.policy.costs import CostModel, LayerTraffic, Rates
from rimuru.scheduler.policy.governor import BatchStats, Governor
from rimuru.scheduler.policy.popularity import REQUESTS_PER_PROMPT_TOKEN

_REQUEST_SECONDS, _SECONDS_PER_PROMPT_TOKEN = 3e-3, 1e-6  # HTTP and scheduling, before the first pass
_MOST_SAMPLED_REQUESTS = 512  # more are too many to gain by staying on a topic
# The lanes start anew in each layer and seldom end together, so misses take longer than plain rates allow.
_MISS_SLOWDOWN = 1.11
# A layer that misses starts the lanes, multiplies what they bring and joins them. The others skip all that.
_MISSING_LAYER_SECONDS = 47e-6
_ONE_TOKEN_SAVING = 6e-6  # seconds in each layer, whose kernels then hold their rows in registers
# More small kernels: the latents' projections and norms; or compressors, an indexer and the streams' mixers.
_BLOCK_SECONDS = {LatentAttentionBlock: 24e-6, CompressedAttentionBlock: 56e-6}
_DECODED_WEIGHT_RATE = 4e12  # of quantised dense matrices, a second: Q4_K's in docs/performance.md
# In each layer of a step with drafts, whose kernels keep and replay their updates' inputs.
_VERIFYING_LAYER_SECONDS = 25e-6


class Decode(NamedTuple):
    running: int  # fewer than were asked for, if the pool holds no more or more would be slower
    resident_experts: int
    misses: float  # in a step
    step_seconds: float
    collective_seconds: float  # of that


class Step(NamedTuple):
    seconds: float
    misses: float


class Speeds:
    LONG_PROMPT = 2048  # tokens; estimates for shorter ones are too rough to be shown alone
    # Cold rows of an n-gram table a second, on the default machine. It does not follow from a disk's GB/s.
    TABLE_ROW_RATE = 100_000

    def __init__(self, fit: Fit, rates: Rates) -> None:
        self._spec, self._fit, self.rates = fit.spec, fit, rates
        self._untaught = self.new_governor()
        self._costs = _as_launched(self._untaught.forecast.costs, fit.spec)
        self._fixed_seconds = _fixed_seconds(fit.spec, fit.needs.dtype)
        permanent = fit.needs.experts.permanent
        sample = cache(lambda requests: SampledRouting(fit.spec, requests, permanent))
        self._sampled = cache(lambda requests, slots: sample(requests).traffic(permanent + slots))

    @classmethod
    def on(cls, machine: Machine, fit: Fit) -> "Speeds":
        rates = machine.rates(machine.lane_threads(fit.config.cpu_threads, fit.ranks), fit.ranks)
        return cls(fit, with_disk(rates, fit.needs, fit.uncached_bytes, machine.disk.rate / fit.ranks))

    def decode(self, requests: int) -> Decode | None:
        """The benchmark's case. `None` if not even one such request fits."""
        fit = self._fit
        context = _context(requests)
        running = bisect_left(range(1, requests + 1), True, key=lambda n: not self._runs_together(n, context))
        if not running or context > fit.longest_context:
            return None
        slots = fit.slots_beside(running, context)
        step = self.step(running, context, [], slots)
        collectives = self._costs.collective_seconds(running)
        return Decode(running, fit.needs.experts.permanent + slots, step.misses, step.seconds, collectives)

    def drafted_speed(self, plain: Decode, drafts: int) -> float:
        """Tokens a second of those requests, if the model's head gives each so many drafts in every step."""
        requests, spec, costs = plain.running, self._spec, self._costs
        if not drafts:
            return requests / plain.step_seconds
        traffic = LayerTraffic(0.0, 0.0)
        if spec.expert_layers:
            routing = SampledRouting(spec, requests, self._fit.needs.experts.permanent, drafts)
            traffic = routing.traffic(plain.resident_experts)
        step = self._decode_seconds(requests * (1 + drafts), traffic)
        # Every row reads its request's keys and values. States are read to verify, and again to be replayed.
        step += costs.state_seconds(requests, (1 + drafts) * _context(requests))
        step += costs.state_seconds(requests, 0) + self._fixed_seconds
        # The head's layer is among those of a step. Each of its passes also reads the whole output head.
        logits = spec.dense_bytes(self._fit.needs.dtype)["embedding" if spec.tied_head else "head"]
        head_pass = plain.step_seconds / spec.num_layers + logits / self.rates.gpu_read
        seconds = step + spec.own_layers * _VERIFYING_LAYER_SECONDS + drafts * head_pass
        return requests * sum(ACCEPTANCE**depth for depth in range(1 + drafts)) / seconds

    def first_token_seconds(self, prompt: int) -> float:
        slots, most = self._fit.slots_beside(1, prompt), self._fit.pass_tokens
        chunks = [(min(most, prompt - before), before) for before in range(0, prompt, most)]
        seconds, last_pass = _REQUEST_SECONDS + _SECONDS_PER_PROMPT_TOKEN * prompt, 0.0
        for tokens, before in chunks:
            waited = self.table_seconds(tokens, read_ahead=last_pass)
            streams = self._untaught.streams(0, tokens, slots)
            last_pass = self.step(0, 0, [(tokens, before)], slots, streams).seconds
            seconds += waited + last_pass
        return seconds

    def table_seconds(self, prompt: int, read_ahead: float = 0.0) -> float:
        """A pass's wait for the n-gram rows of so many tokens, once they have been read for some seconds."""
        rows = prompt * sum(len(block.sizes) for block in self._spec.ngram_blocks.values())
        return max(rows / self.TABLE_ROW_RATE - read_ahead, 0.0)

    def step(
        self,
        decoding: int,
        context: float,
        chunks: Sequence[tuple[int, int]],
        slots: int,
        streams: bool = False,
    ) -> Step:
        """`decoding` requests of a mean `context`, and chunks of prompts as (tokens, tokens before them).

        It leaves out `table_seconds`.
        """
        spec, forecast = self._spec, self._untaught.forecast
        costs, layers, prompt = self._costs, len(spec.expert_layers), sum(tokens for tokens, _ in chunks)
        rows = decoding + prompt
        requests = max(decoding + REQUESTS_PER_PROMPT_TOKEN * prompt, 1)
        if streams:
            traffic = forecast.streamed_traffic(slots)
        elif requests > _MOST_SAMPLED_REQUESTS or not layers:
            traffic = forecast.popularity.traffic(decoding, prompt, slots)
        else:
            traffic = self._traffic(requests, slots)
            traffic = traffic._replace(tokens_per_miss=traffic.tokens_per_miss * rows / requests)
        if chunks:
            pairs = sum(tokens * (before + tokens / 2) for tokens, before in chunks)
            seconds = costs.state_seconds(decoding, context) + costs.prompt_seconds(
                rows, pairs, traffic, streams
            )
        else:
            seconds = self._decode_seconds(decoding, traffic) + costs.state_seconds(decoding, context)
        return Step(seconds + self._fixed_seconds, traffic.missed * layers)

    def new_governor(self) -> Governor:
        return make_governor(self._spec, self._fit.needs, self._fit.config, self.rates, on_gpu=True)

    def _decode_seconds(self, rows: int, traffic: LayerTraffic) -> float:
        """Without the requests' state."""
        model = self._costs.model
        # The cost model charges every layer for the lanes once any may miss. The second time shows how much.
        resident, ready, missing = (
            self._costs.decode_seconds(rows, 0, traffic._replace(missed=share * traffic.missed))
            for share in (0.0, 1e-9, 1.0)
        )
        missing_layers = model.expert_layers * -math.expm1(-traffic.missed)  # Poisson's law
        lanes = missing_layers * _MISSING_LAYER_SECONDS + _MISS_SLOWDOWN * (missing - ready)
        return resident + lanes - (rows == 1) * model.layers * _ONE_TOKEN_SAVING

    def _runs_together(self, requests: int, context: int) -> bool:
        fit = self._fit
        slots, each = fit.slots_beside(requests, context), fit.expert_pages_taken(context)
        batch_stats = BatchStats(
            requests, requests * context, slots, requests * each, each, slots < fit.slots.most
        )
        return fit.holds(requests, context) and (
            requests == 1 or self._untaught.admits(batch_stats, resuming=False)
        )

    def _traffic(self, requests: float, slots: int) -> LayerTraffic:
        """Between the samples at the nearest powers of two."""
        fewer = 1 << int(math.log2(requests))
        low: LayerTraffic = self._sampled(fewer, slots)
        if requests == fewer:
            return low
        high, weight = self._sampled(2 * fewer, slots), math.log2(requests / fewer)
        return LayerTraffic(*(a + (b - a) * weight for a, b in zip(low, high, strict=True)))


def _context(requests: int) -> int:
    """Halfway through a reply of the benchmark's."""
    return 256 + (256 if requests <= 16 else 48) // 2


def _fixed_seconds(spec: ModelSpec, dtype: str) -> float:
    """What the cost model leaves out of every step, whatever its size."""
    stored = spec.dense_bytes(dtype)
    quantised = sum(
        weight.size
        for name, weight in spec.weights.items()
        if stored[name] < 2 * weight.size and (name != "embedding" or spec.tied_head)
    )
    kernels = sum(_BLOCK_SECONDS.get(type(block), 0.0) for _, block in spec.blocks())
    return kernels + quantised / _DECODED_WEIGHT_RATE


def _as_launched(costs: CostModel, spec: ModelSpec) -> CostModel:
    """The cost model's layer has two blocks, so one that has a single block counts as half.

    A shared expert's launches overlap the routed experts', so it costs only its bytes and its arithmetic.
    """
    layers = math.ceil(sum(min(len(layer), 2) for layer in spec.layers) / 2)
    return replace(costs, model=replace(costs.model, layers=layers, shared_expert=False))
