"""Where a step's time went, and the least that its transfers alone would take."""

from dataclasses import dataclass

from rimuru.bench.counters import Activity
from rimuru.bench.rates import ProbedRates
from rimuru.blocks.caches import CacheLayout
from rimuru.blocks.recurrent import RecurrentBlock
from rimuru.models.spec import ModelSpec


@dataclass(frozen=True)
class WeightSizes:
    """In bytes."""

    expert: int  # the mean over layers
    all_experts: int
    dense: int  # what every step reads besides routed experts
    state: int = 0  # one request's, in all recurrent layers

    @classmethod
    def of(cls, spec: ModelSpec, dtype: str) -> "WeightSizes":
        dense = spec.dense_bytes(dtype)
        experts = spec.num_experts * sum(page.nbytes for page in spec.page_layouts(dtype))
        if not spec.tied_head:
            del dense["embedding"]  # a step reads only its own tokens' rows
        recurrent = (block.caches() for _, block in spec.blocks() if isinstance(block, RecurrentBlock))
        caches = CacheLayout.of(recurrent, dtype, "auto")
        state = caches.state_layers * (caches.ssm_bytes + caches.conv_bytes)
        return cls(experts // max(spec.total_experts, 1), experts, sum(dense.values()), state)


@dataclass(frozen=True)
class MeanStep:
    """The mean step. `experts_ms`, `other_ms` and `host_ms` sum to `wall_ms`."""

    count: float
    expert_uses: dict[str, float]  # by lane
    wall_ms: float
    experts_ms: float
    other_ms: float
    host_ms: float
    bus_busy: float  # shares of the wall time
    cpu_busy: float


def mean_step(activity: Activity, seconds: float) -> MeanStep:
    busy, to_ms = activity.busy_seconds, 1000 / activity.steps
    return MeanStep(
        count=activity.steps,
        expert_uses={lane: uses / activity.steps for lane, uses in activity.expert_uses.items()},
        wall_ms=seconds * to_ms,
        experts_ms=busy["experts"] * to_ms,
        other_ms=(busy["step"] - busy["experts"]) * to_ms,
        host_ms=(seconds - busy["step"]) * to_ms,
        bus_busy=busy["bus"] / seconds,
        cpu_busy=busy["cpu"] / seconds,
    )


@dataclass(frozen=True)
class Limit:
    figure: float  # tokens a second
    set_by: str


def limit(
    activity: Activity, tokens: float, sizes: WeightSizes, rates: ProbedRates, requests: int = 1
) -> Limit | None:
    """None where a rate that it needs was not measured. A step reads and writes `requests` states."""
    uses, expert = activity.expert_uses, activity.expert_bytes or sizes.expert  # the server may pack them
    used = sum(uses.values()) * expert
    dense = activity.steps * (sizes.dense + 2 * requests * sizes.state)
    if rates.bus is None or rates.device_memory is None:
        return Limit(tokens * rates.cpu / (dense + used), "host memory") if rates.cpu else None
    path, rate = ("bus and CPU", rates.bus_and_cpu) if uses["cpu"] else ("bus", rates.bus)
    if rate is None:
        return None
    seconds, set_by = max(
        ((used - uses["resident"] * expert) / rate, path),
        ((dense + used - uses["cpu"] * expert) / rates.device_memory, "GPU memory"),
    )
    return Limit(tokens / seconds, set_by)
