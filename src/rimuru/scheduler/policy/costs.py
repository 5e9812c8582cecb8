"""How long a step takes, from a model's sizes, a machine's rates and the experts that the step misses.

Plain numbers only. Sizes are in bytes, times in seconds, and rates per second. The constants were fitted
on an H100; docs/planning.md says on which runs, and how well they carry over to others.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rimuru.quant.formats import KernelSpeeds

# How a step works, which the engine and the planner both follow.
CPU_LANE_TOKENS = 4096  # in a step; larger ones do without that lane
SLICE_TOKENS = 8192  # an expert layer takes no more at once, which bounds its activations
ROUND_TOKENS = 4096  # likewise for a layer with a state
SCORE_DECAY = 0.5 ** (1 / 16)  # of the cache's scores, each step

# Small kernels, whose time does not follow their size.
_STEP_SECONDS = 60e-6
_LAYER_SECONDS = 14e-6
_SHARED_EXPERT_SECONDS = 11e-6
_MULTIPLY_SECONDS = 8e-6
_MISS_PLAN_SECONDS = 10e-6  # in each layer, unless every expert is resident
_HANDSHAKE_SECONDS = 30e-6  # in each layer that gives the CPU work
_COPY_SECONDS = 4e-6  # for each streamed expert

# Assumed, since no two real GPUs have been timed: a ring all-reduce that passes through host memory.
_COLLECTIVE_SECONDS, _HOP_SECONDS = 10e-6, 4e-6
_COLLECTIVE_SHARE = 0.5  # of the bus's rate, as each piece crosses two buses

_FETCH_SHARE = 0.955  # of a plain copy's rate
# In a long pass, fetches evict experts that later layers need, and take longer beside its large products.
_LONG_PASS_TOKENS, _LONG_PASS_FETCH_SHARE = 2048, 0.42
DENSE_SHARE, _ATTENTION_SHARE = 0.71, 0.40  # of the card's peak arithmetic
_BYTES_PER_ACTIVATION = 38  # that norms, RoPE and residuals move in a layer, for each hidden value
_BYTES_PER_ASSIGNED_VALUE = 12  # likewise for each of a token's experts; this bounds a rank's narrow slices
_FLOPS_PER_STATE_BYTE = 44  # the dense arithmetic that takes as long as a prompt token's recurrence
# The CPU takes the misses with fewest tokens: beyond their first, about half as many as the mean miss.
_CPU_TOKEN_SHARE = 0.5
_MANY_MISSES = 24  # in a layer; beyond this their number's spread no longer changes the mean time


@dataclass(frozen=True, kw_only=True)
class Rates:
    gpu_read: float
    gpu_flops: float  # the maker's peak for dense 16-bit products
    bus: float  # of a plain copy
    cpu_read: float  # of a plain read by the CPU lane's threads; 0 without that lane
    cpu_flops: float
    host_read: float  # the most that bus and CPU get of RAM together
    disk: float = math.inf  # of missed bytes: the disk's rate, over the share of them that RAM lacks


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """Of one rank's slice."""

    ranks: int
    layers: int
    hidden_size: int
    dense_bytes: int  # that every step reads
    dense_weights: int  # that multiply every token
    head_weights: int  # that multiply only a sampled token
    kv_token_bytes: int  # that a decode step reads for each token of a context
    attention_width: int  # heads times their size, summed over the layers that see every token
    state_bytes: int  # that a decode step moves for one request
    recurrent_bytes: int  # of one request's SSM state
    expert_layers: int
    shared_expert: bool
    top_k: int
    expert_bytes: int  # the mean over layers
    slot_bytes: int  # the mean of those that can be missing
    expert_weights: int
    expert_speeds: KernelSpeeds
    state_tokens: int = 0  # if the state grows, the length at which it comes to `state_bytes`


class LayerTraffic(NamedTuple):
    """Means for one expert layer in one step."""

    used: float
    missed: float
    tokens_per_miss: float = 1.0


@dataclass(frozen=True)
class CostModel:
    model: ModelSizes
    rates: Rates

    def decode_seconds(self, requests: float, context: float, traffic: LayerTraffic) -> float:
        """One token for each request, whose mean length is `context`."""
        experts = self.model.expert_layers * self._demand_seconds(requests, traffic)
        return self._dense_seconds(requests, requests) + self.state_seconds(requests, context) + experts

    def state_seconds(self, requests: float, context: float) -> float:
        """The part of decoding that reads the requests' keys, values and states."""
        model = self.model
        filled = context / model.state_tokens if context < model.state_tokens else 1
        return requests * (context * model.kv_token_bytes + filled * model.state_bytes) / self.rates.gpu_read

    def collective_seconds(self, tokens: float) -> float:
        """The part of a step that adds up the ranks' outputs, twice in each layer."""
        if (ranks := self.model.ranks) == 1:
            return 0.0
        hops, piece = 2 * (ranks - 1), 2 * tokens * self.model.hidden_size / ranks
        hop = _HOP_SECONDS + piece / (_COLLECTIVE_SHARE * min(self.rates.bus, self.rates.host_read))
        return 2 * self.model.layers * (_COLLECTIVE_SECONDS + hops * hop)

    def prompt_seconds(self, tokens: int, pairs: float, traffic: LayerTraffic, streamed: bool) -> float:
        """One pass over prompts' `tokens`, in which attention meets so many `pairs` of query and key."""
        model, rates = self.model, self.rates
        attention = 4 * model.attention_width * pairs / _ATTENTION_SHARE
        recurrence = _FLOPS_PER_STATE_BYTE * model.recurrent_bytes * tokens / DENSE_SHARE
        other = self._dense_seconds(tokens, sampled=1) + (attention + recurrence) / rates.gpu_flops
        if not (streamed and model.expert_layers):
            return other + model.expert_layers * self._demand_seconds(tokens, traffic)
        compute = other / model.expert_layers + self._multiply_seconds(traffic.used, tokens * model.top_k)
        copies = traffic.missed * (model.slot_bytes / min(rates.bus, rates.host_read) + _COPY_SECONDS)
        copies = max(copies, self._disk_seconds(traffic))
        # Each layer's copies run beside the layer before.
        return model.expert_layers * max(compute, copies) + min(compute, copies)

    def _dense_seconds(self, tokens: float, sampled: float) -> float:
        model, rates = self.model, self.rates
        small = _STEP_SECONDS + model.layers * (_LAYER_SECONDS + model.shared_expert * _SHARED_EXPERT_SECONDS)
        moved = model.dense_bytes + _BYTES_PER_ACTIVATION * model.layers * model.hidden_size * tokens
        flops = 2 * (tokens * model.dense_weights + sampled * model.head_weights)
        arithmetic = flops / (DENSE_SHARE * rates.gpu_flops)
        return small + moved / rates.gpu_read + arithmetic + self.collective_seconds(tokens)

    def _multiply_seconds(self, experts: float, assignments: float) -> float:
        model, kernel = self.model, self.model.expert_speeds
        read = experts * model.expert_bytes / (kernel.gpu_read * self.rates.gpu_read)
        arithmetic = 2 * assignments * model.expert_weights / (kernel.gpu_arithmetic * self.rates.gpu_flops)
        activations = _BYTES_PER_ASSIGNED_VALUE * assignments * model.hidden_size / self.rates.gpu_read
        return _MULTIPLY_SECONDS + max(read, arithmetic, activations)

    def _disk_seconds(self, traffic: LayerTraffic) -> float:
        return traffic.missed * self.model.slot_bytes / self.rates.disk

    def _demand_seconds(self, tokens: float, traffic: LayerTraffic) -> float:
        """One layer, whose lanes start once RAM has all that it misses."""
        return self._disk_seconds(traffic) + self._lane_seconds(tokens, traffic)

    def _lane_seconds(self, tokens: float, traffic: LayerTraffic) -> float:
        """A lone miss cannot be shared by two lanes, so few misses cost more than their bytes."""
        assignments, mean = tokens * self.model.top_k, traffic.missed
        if not mean:
            return self._multiply_seconds(traffic.used, assignments)
        resident = self._multiply_seconds(traffic.used - mean, assignments - mean * traffic.tokens_per_miss)
        if mean > _MANY_MISSES:
            serving = self._serve_seconds(math.ceil(mean), traffic.tokens_per_miss, resident, tokens)
            return _MISS_PLAN_SECONDS + serving * mean / math.ceil(mean)
        spread = 4 * math.sqrt(mean) + 3
        return _MISS_PLAN_SECONDS + sum(
            math.exp(misses * math.log(mean) - mean - math.lgamma(misses + 1))  # Poisson's law
            * self._serve_seconds(misses, traffic.tokens_per_miss, resident, tokens)
            for misses in range(max(int(mean - spread), 0), int(mean + spread) + 1)
        )

    def _serve_seconds(self, misses: int, tokens_each: float, resident: float, tokens: float) -> float:
        """With the best split. Resident experts are multiplied during the fetch, and fetched ones after."""
        size, rates = self.model.slot_bytes, self.rates

        def on_gpu(fetched: int, rate: float) -> float:
            after = self._multiply_seconds(fetched, fetched * tokens_each) if fetched else 0.0
            return max(resident, fetched * size / rate) + after

        fetch_share = _LONG_PASS_FETCH_SHARE if tokens > _LONG_PASS_TOKENS else _FETCH_SHARE
        bus = min(fetch_share * rates.bus, rates.host_read)
        alone = on_gpu(misses, bus)
        if not (tokens <= CPU_LANE_TOKENS and rates.cpu_read and misses):
            return alone
        cpu = self._cpu_rate(1 + (tokens_each - 1) * _CPU_TOKEN_SHARE)
        share = min(rates.host_read / (bus + cpu), 1.0)
        even = misses * bus / (bus + cpu)
        together = (
            max(on_gpu(fetched, share * bus), _HANDSHAKE_SECONDS + (misses - fetched) * size / (share * cpu))
            for fetched in (math.floor(even), math.ceil(even))
        )
        return min(alone, *together)

    def _cpu_rate(self, tokens: float) -> float:
        """Bytes of experts a second. The time is linear in the tokens, between the measured points."""
        model, rates = self.model, self.rates
        one, four, sixteen = (1 / share for share in model.expert_speeds[2:])
        if tokens <= 4:
            slowdown = one + (four - one) * (tokens - 1) / 3
        else:
            slowdown = four + (sixteen - four) * (tokens - 4) / 12
        arithmetic = rates.cpu_flops * model.slot_bytes / (2 * tokens * model.expert_weights)
        return min(rates.cpu_read / slowdown, arithmetic)
