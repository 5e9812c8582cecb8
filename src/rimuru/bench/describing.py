"""A run's results as printed lines."""

from dataclasses import asdict

from rimuru.bench.cases import PrefixUse
from rimuru.bench.footprint import Peaks
from rimuru.bench.latency import PhaseResult
from rimuru.bench.rates import ProbedRates
from rimuru.bench.report import SECONDS, CaseFailure, CaseResult
from rimuru.utils.units import format_size

_REFERENCE_BUS_AND_CPU = 150e9  # the host that the project's targets were set on
_INDENT = " " * 15
_LATE_SECONDS = 0.5  # of a request, from which the report warns


def describe_rates(rates: ProbedRates) -> str:
    parts = [
        f"{name} {rate / 1e9:,.1f}"
        for name, rate in (
            ("GPU memory", rates.device_memory),
            ("bus", rates.bus),
            (f"CPU ({rates.cpu_threads} threads)", rates.cpu),
        )
        if rate
    ]
    if (both := rates.bus_and_cpu) and rates.bus_beside_cpu:
        parts.append(
            f"bus and CPU at once {both / 1e9:.1f} (bus {rates.bus_beside_cpu / 1e9:.1f}), which is "
            f"{both / _REFERENCE_BUS_AND_CPU:.2f} of the reference host's {_REFERENCE_BUS_AND_CPU / 1e9:.0f}"
        )
    return f"Plain rates in GB/s, {rates.gpu or 'no GPU'}: {', '.join(parts) or 'none measured'}"


def describe_case(result: CaseResult | CaseFailure) -> str:
    name = result.case.ljust(len(_INDENT) - 1)
    if isinstance(result, CaseFailure):
        return f"{name} FAILED: {result.error}"
    if result.phases:
        lines = [line for phase in result.phases for line in _describe_phase(phase, result.case)]
        lines[0] = f"{name} {lines[0]}"
    elif result.prefix is None:
        lines = [f"{name} {_describe_figure(result)}"]
    else:
        lines = [
            f"{name} {result.figure:.3f} s to the first token",
            *map(_describe_prefix, result.runs, result.prefix),
        ]
    if step := result.step:
        misses = {lane: uses for lane, uses in step.expert_uses.items() if lane != "resident"}
        lines += [
            f"step {step.wall_ms:.2f} ms = experts {step.experts_ms:.2f} + other {step.other_ms:.2f} "
            f"+ host gaps {step.host_ms:.2f} | bus {step.bus_busy:.0%} busy, CPU {step.cpu_busy:.0%} "
            f"| {step.count:.0f} steps",
            f"misses {sum(misses.values()):,.1f} of {sum(step.expert_uses.values()):,.1f} uses a step: "
            + ", ".join(f"{lane} {uses:,.1f}" for lane, uses in misses.items())
            + _describe_pool(result.pool_bytes or {}),
        ]
    return f"\n{_INDENT}".join(lines)


def _describe_figure(result: CaseResult) -> str:
    figure = f"{result.figure:.3f} s longest gap" if result.unit == SECONDS else f"{result.figure:,.1f} tok/s"
    parts = [figure, f"TTFT {result.ttft_seconds:.3f} s"]
    if limit := result.limit:
        parts.insert(
            1, f"{result.figure / limit.figure:.0%} of the limit {limit.figure:,.0f} ({limit.set_by})"
        )
    if len(result.runs) > 1:
        parts.append(f"{len(result.runs)} runs, {min(result.runs):,.1f} to {max(result.runs):,.1f}")
    return " | ".join(parts)


def _describe_phase(phase: PhaseResult, case: str) -> list[str]:
    lines = [
        ("" if phase.name == case else f"{phase.name}: ")
        + f"{phase.output_throughput:,.1f} output tok/s | {phase.request_throughput:,.2f} requests/s "
        f"| {phase.completed:,} requests in {phase.seconds:,.1f} s "
        f"| {phase.prompt_tokens:,} tokens in, {phase.output_tokens:,} out",
        "  ms  " + "".join(f"{name:>11}" for name in asdict(phase.ttft)),
    ]
    for name, spread in (
        ("TTFT", phase.ttft),
        ("TPOT", phase.tpot),
        ("ITL", phase.itl),
        ("E2EL", phase.e2el),
    ):
        if spread:
            lines.append(
                f"  {name:4}" + "".join(f" {1000 * value:10,.1f}" for value in asdict(spread).values())
            )
    if server := phase.server:
        counts = {"preemptions": server.preemptions, "steps": server.steps}
        lines.append(
            f"  running requests: mean {server.mean_running:,.1f}, peak {server.peak_running:,.0f}"
            + "".join(f" | {count:,.0f} {name}" for name, count in counts.items() if count is not None)
        )
    if phase.failed:
        first = next(request["error"] for request in phase.requests if request["error"])
        lines.append(
            f"  FAILED: {phase.failed:,} more requests, which count in no figure. The first: {first}"
        )
    if phase.short:
        lines.append(f"  {phase.short:,} replies ended early: the server does not honour ignore_eos")
    if phase.cut:
        lines.append(f"  {phase.cut:,} replies were cut by --duration, and count as far as they came")
    if not phase.counted_by_server:
        lines.append("  The server sent no usage, so output tokens were counted from the text")
    if phase.late_seconds > _LATE_SECONDS:
        lines.append(
            f"  Requests left up to {phase.late_seconds:.1f} s late: the load was lighter than asked for"
        )
    return lines


def _describe_prefix(seconds: float, use: PrefixUse) -> str:
    cached = "not reported" if use.cached_tokens is None else f"{use.cached_tokens:,}"
    held = "not reported" if use.pool_bytes is None else format_size(use.pool_bytes)
    return f"{seconds:.3f} s | cached tokens {cached} | prefixes in the pool just before: {held}"


def _describe_pool(pool_bytes: dict[str, float]) -> str:
    held = ", ".join(f"{holder} {format_size(size)}" for holder, size in pool_bytes.items() if size)
    return f" | pool: {held}" if held else ""


def describe_peaks(peaks: Peaks, expert_bytes: int) -> str:
    gpu = (
        "none seen" if peaks.gpu_bytes is None else f"{format_size(peaks.gpu_bytes)} (by {peaks.gpu_method})"
    )
    return (
        f"Peak GPU memory {gpu}, peak host RAM {format_size(peaks.host_bytes)}; "
        f"the experts take {format_size(expert_bytes)}"
    )
