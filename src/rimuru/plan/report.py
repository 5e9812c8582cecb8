"""A plan as the JSON that docs/planning.md lists, and the same as text."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import check_disk
from rimuru.engine.sizing.machine import SYSTEM_RESERVE
from rimuru.errors import StartupError
from rimuru.plan.fit import Fit, fit
from rimuru.plan.known import Edition, smaller_editions
from rimuru.plan.machines import GB, GIVEN, MEASURED, SPECIFIED, TFLOP, THIS_MACHINE, Machine
from rimuru.plan.routing import ACCEPTANCE
from rimuru.plan.simulation import SimulatedArrival, Simulation
from rimuru.plan.speed import Speeds
from rimuru.plan.survey import appraise, fitting, survey, table_lines, without_disk
from rimuru.quant.formats import page_classes
from rimuru.speculative import MAX_DRAFTS
from rimuru.utils.units import GIB, format_size

_REQUESTS = (1, 4, 16, 64, 256)
_PROMPTS = (8192, 32768)
_ROUTING = "assumed to follow the benchmark's stand-in recipe, which is fitted to Qwen3-30B-A3B only"
_SOURCES = {
    MEASURED: "measured",
    SPECIFIED: "from the maker's specification, not measured",
    GIVEN: "as given",
}

# A name, the requests, and whether each waits for the one before.
Phase = tuple[str, Sequence[SimulatedArrival], bool]


def make_plan(
    edition: Edition, config: EngineConfig, machine: Machine, phases: Sequence[Phase]
) -> dict[str, Any]:
    plan = {"version": 1, "model": edition.model} | _setting(config, machine)
    try:
        if machine.card is None:
            return plan | {"fits": True, "models": [appraise(edition, config, machine, may_use_disk=True)]}
        fitted = fit(edition.spec, config, machine.card, machine.memory)
        if fitted.needs.uses_disk and config.expert_host_memory is None:
            check_disk(machine.disk.rate, "the disk")
    except StartupError as error:
        smaller = smaller_editions(edition.model, edition.stored, edition.spec)
        return plan | {"fits": False, "reason": str(error), "models": [*fitting(smaller, config, machine)]}
    speeds = Speeds.on(machine, fitted)
    plan |= {"fits": True} | _memory(fitted) | _speed(fitted, speeds)
    plan["disk"] = _disk(edition, config, machine, fitted) if fitted.needs.uses_disk else None
    return plan | {"workload": _workload(Simulation(fitted, speeds), phases)} if phases else plan


def make_survey(config: EngineConfig, machine: Machine) -> dict[str, Any]:
    return {"version": 1} | _setting(config, machine) | survey(config, machine)


def _setting(config: EngineConfig, machine: Machine) -> dict[str, Any]:
    card, bus, cpu, ranks = machine.card, machine.bus, machine.cpu, config.tensor_parallel_size
    threads = machine.lane_threads(config.cpu_threads, ranks)
    rate = machine.rates(threads, ranks).cpu_read if card else cpu.read
    parts = {
        "card": card and {"name": card.name, "source": card.source, "rate": card.read, "flops": card.flops},
        "bus": card and {"name": bus.name, "source": bus.source, "rate": bus.rate},
        "cpu": {"name": cpu.name, "source": cpu.source, "rate": rate, "threads": threads},
        "disk": asdict(machine.disk),
    }
    ram = machine.memory.ram if machine.memory else None
    sizes = {
        "device_bytes": card and min(filter(None, (card.usable_bytes, config.device_memory))),
        "ram_bytes": min(filter(None, (ram, config.host_memory)), default=None),
    }
    return {"tensor_parallel_size": ranks, "machine": parts} | sizes


def _memory(fitted: Fit) -> dict[str, Any]:
    needs = fitted.needs
    slots = Counter(slot.page_class for slot in fitted.slots.slots)
    classes: list[dict[str, Any]] = [
        {
            "format": str(page.formats),
            "bytes": needs.geometry.expert_bytes[number],
            "total": needs.experts.classes[number].total,
            "resident": needs.experts.classes[number].permanent + slots[number],
        }
        for number, page in enumerate(page_classes(fitted.spec.page_layouts(needs.dtype)))
    ]
    return {
        "gpu_bytes": {"dense": needs.dense_bytes, "working": fitted.working_bytes, "pool": fitted.pool_bytes},
        "host_bytes": {
            "experts": fitted.ranks * needs.store_bytes,
            "tier": fitted.ranks * fitted.tier_bytes,
            "tower": needs.tower_bytes,
            "server": fitted.host_bytes,
            "machine": min(fitted.host_bytes + SYSTEM_RESERVE, fitted.config.host_memory or sys.maxsize),
        },
        "pages": asdict(needs.geometry) | {"expert_bytes": classes[0]["bytes"] if classes else 0},
        "page_classes": classes,
        "experts": {
            "total": needs.experts.total,
            "resident": needs.experts.permanent + len(fitted.slots.slots),
            "permanent": needs.experts.permanent,
        },
        "prefix_bytes": fitted.prefix_bytes,
        "table_bytes": fitted.spec.table_bytes,
        "longest_context": fitted.longest_context,
        "pool_tokens": fitted.pool_tokens,
    }


def _disk(edition: Edition, config: EngineConfig, machine: Machine, fitted: Fit) -> dict[str, Any]:
    needs, smaller = fitted.needs, smaller_editions(edition.model, edition.stored, edition.spec)
    return {
        "experts_in_ram": sum(needs.store_pages),
        "share_of_misses": needs.disk_share(fitted.uncached_bytes),
        "with_more_ram": without_disk(edition, config, machine),
        "models": [*fitting(smaller, config, machine)],
    }


def _speed(fitted: Fit, speeds: Speeds) -> dict[str, Any]:
    prompts = sorted({min(tokens, fitted.longest_context - 1) for tokens in _PROMPTS})
    return {
        "routing": _ROUTING,
        "decode": [
            {
                "requests": requests,
                "running": decode.running,
                "resident_experts": decode.resident_experts,
                "tokens_per_second": decode.running / decode.step_seconds,
                "collectives_share": decode.collective_seconds / decode.step_seconds,
            }
            for requests in _REQUESTS
            if (decode := speeds.decode(requests))
        ],
        "speculation": _speculation(speeds) if fitted.spec.drafts else None,
        "prefill": [
            {"tokens": tokens, "ttft_seconds": speeds.first_token_seconds(tokens)}
            for tokens in prompts
            if tokens >= Speeds.LONG_PROMPT
        ],
    }


def _speculation(speeds: Speeds) -> dict[str, Any] | None:
    if (plain := speeds.decode(1)) is None:
        return None
    by_drafts = [speeds.drafted_speed(plain, drafts) for drafts in range(MAX_DRAFTS + 1)]
    best = max(by_drafts)
    return {
        "acceptance": ACCEPTANCE,
        "drafts": by_drafts.index(best),
        "tokens_per_second": best,
        "speedup": best / by_drafts[0],
    }


def _workload(simulation: Simulation, phases: Sequence[Phase]) -> dict[str, Any]:
    total = sum(len(arrivals) for _, arrivals, _ in phases)
    with tqdm(desc="Simulating", total=total, unit=" requests", mininterval=1, delay=3, leave=False) as bar:
        outcomes = [
            {"name": name} | asdict(simulation.run(arrivals, in_turn, bar.update))
            for name, arrivals, in_turn in phases
        ]
    return {"phases": outcomes, "timeline": [point._asdict() for point in simulation.timeline]}


def as_text(plan: dict[str, Any]) -> str:
    if "models" in plan:
        return "\n\n".join("\n".join(lines) for lines in _listing_parts(plan) if lines)
    verdict = f"{plan['model']} fits, on a machine with {format_size(plan['host_bytes']['machine'])} of RAM."
    parts = [[verdict], _memory_lines(plan), _machine_lines(plan), _speed_lines(plan)]
    if plan["disk"]:
        parts[0].append("RAM cannot hold its experts, so some are read from the disk.")
        parts += _disk_parts(plan["disk"], plan["machine"]["disk"])
    if "workload" in plan:
        parts.append([_phase_line(phase) for phase in plan["workload"]["phases"]])
    parts.append(["Speeds are estimates."])
    if plan["experts"]["total"]:
        parts[-1].append(f"Routing is {plan['routing']}.")
    if (ranks := plan["tensor_parallel_size"]) > 1:
        parts[0].append(f"It is spread over {ranks} GPUs. GPU memory, pages and rates are for each one.")
        parts[-1].append(
            "Speed on several GPUs has never been measured, and the collectives' cost is assumed."
        )
    return "\n\n".join("\n".join(lines) for lines in parts)


def _listing_parts(plan: dict[str, Any]) -> list[list[str]]:
    """Of a survey, of a model that does not fit, or of one without a GPU."""
    table = table_lines(plan["models"]) if plan["models"] else []
    if "reason" in plan:
        advice = "It fits in a smaller format:" if table else "No smaller format of it fits."
        return [[f"{plan['model']} does not fit: {plan['reason']}"], [advice], table, _machine_lines(plan)]
    if "model" in plan:
        return [[f"{plan['model']} fits, on the CPU."], table, _machine_lines(plan)]
    too_large = [f"Too large: {', '.join(plan['too_large'])}."] if plan["too_large"] else []
    ram = f"{format_size(plan['ram_bytes'])} of RAM" if plan["ram_bytes"] else "as much RAM as they need"
    gpus = f"{plan['tensor_parallel_size']} x {format_size(plan['device_bytes'] or 0)}".removeprefix("1 x ")
    memory = f"{gpus} of GPU memory and {ram}" if plan["device_bytes"] else f"{ram} and no GPU"
    verdict = f"{'These models fit' if table else 'No known model fits'}, with {memory}."
    more = f"`rimuru plan MODEL{' --this-machine' * _is_measured_here(plan)}`, with the same flags"
    return [[verdict], table, too_large, _machine_lines(plan), [f"For any one model: {more}."]]


def _disk_parts(tier: dict[str, Any], disk: dict[str, Any]) -> list[list[str]]:
    lines = [
        f"--disk      {disk['name']}: {disk['rate'] / GB:,.1f} GB/s, {_SOURCES[disk['source']]}",
        f"RAM holds {tier['experts_in_ram']:,} experts, and about {tier['share_of_misses']:.0%} of the "
        "misses read the disk. The speeds above are with --repack-dir.",
    ]
    if (row := tier["with_more_ram"]) and row["tokens_per_second"]:
        lines.append(
            f"With {format_size(row['ram_bytes'])} of RAM it needs no disk, and one request gets "
            f"{row['tokens_per_second']:,.0f} tok/s."
        )
    if not tier["models"]:
        return [[*lines, "No smaller format of it fits without the disk."]]
    return [[*lines, "A smaller format needs no disk:"], table_lines(tier["models"])]


def _is_measured_here(plan: dict[str, Any]) -> bool:
    return any(part and part["name"] == THIS_MACHINE for part in plan["machine"].values())


def _memory_lines(plan: dict[str, Any]) -> list[str]:
    gpu, host, pages = (
        {key: format_size(size) for key, size in plan[part].items() if size}
        for part in ("gpu_bytes", "host_bytes", "pages")
    )
    experts, longest, table = plan["experts"], plan["longest_context"], plan["table_bytes"]
    kinds = {"huge": "huge", "expert": "expert", "ssm": "SSM", "conv": "conv", "kv": "KV"}
    sizes = [f"{title} {pages[key]}" for kind, title in kinds.items() if (key := f"{kind}_bytes") in pages]
    classes = [
        f"            {each['resident']:,} of {each['total']:,} in {each['format']}, "
        f"{format_size(each['bytes'])} each"
        for each in plan["page_classes"]
    ]
    alone = (
        f"; {experts['permanent']:,} never leave it and have no copy in RAM" if experts["permanent"] else ""
    )
    tight = ", which is short: --language-model-only leaves more for experts" * bool(
        experts["permanent"] or plan["disk"]
    )
    ngrams = [
        f"N-grams     a table of up to {format_size(table)} stays on disk, which must be an SSD",
        f"            prompts are assumed to read it cold, at {Speeds.TABLE_ROW_RATE:,} rows a second",
    ]
    prefixes = (
        f"Prefixes    the host tier is too small for them, so the speeds leave them "
        f"{format_size(plan['prefix_bytes'])} of the pool"
    )
    per_gib = GIB * plan["pages"]["kv_tokens"] // plan["pages"]["kv_bytes"]
    if longest < plan["pool_tokens"]:
        limit = f"the model's limit; the pool could hold {plan['pool_tokens']:,}"
    else:
        limit = f"as many as the pool holds; {per_gib:,} fewer for each GiB less"
    return [
        f"GPU memory  pool {gpu['pool']}, dense weights {gpu['dense']}, "
        f"CUDA and activations about {gpu['working']}",
        f"Host RAM    {host['server']} for the server (experts {host.get('experts', 'none')}, host tier "
        f"{host.get('tier', 'none')}), and {format_size(SYSTEM_RESERVE)} for the system",
        f"Pages       {', '.join(sizes)} ({plan['pages']['kv_tokens']} tokens)",
        f"Experts     {experts['resident']:,} of {experts['total']:,} "
        f"({experts['resident'] / experts['total']:.0%}) on the GPU when idle{alone}"
        if experts["total"]
        else "Experts     none: the model is dense",
        *(classes if len(classes) > 1 else ()),
        *[prefixes] * bool(plan["prefix_bytes"] and experts["permanent"] < experts["total"]),
        *(ngrams if table else ()),
        *[f"Images      a vision tower of {host.get('tower')} waits in RAM{tight}"] * ("tower" in host),
        f"Context     {longest:,} tokens, {limit}",
    ]


def _machine_lines(plan: dict[str, Any]) -> list[str]:
    card, bus, cpu = (plan["machine"][part] for part in ("card", "bus", "cpu"))

    def rate(part: dict[str, Any]) -> str:
        return f"{part['name']}: {part['rate'] / GB:,.0f} GB/s"

    cpu_line = f"--cpu       {rate(cpu)} with {cpu['threads']} threads, {_SOURCES[cpu['source']]}"
    if card is None:
        return ["--card      none was found: `rimuru doctor` says why", cpu_line]
    return [
        f"--card      {rate(card)}, {_SOURCES[card['source']]}; {card['flops'] / TFLOP:,.0f} TFLOP/s",
        f"--bus       {rate(bus)}, {_SOURCES[bus['source']]}",
        cpu_line,
    ]


def _speed_lines(plan: dict[str, Any]) -> list[str]:
    total = plan["experts"]["total"]
    heading = f"{'Requests':>8}{'tok/s':>10}{'each':>8}" + f"{'experts on the GPU':>21}" * bool(total)
    lines = [heading] if plan["decode"] else []
    for row in plan["decode"]:
        speed, share = row["tokens_per_second"], f"{row['resident_experts'] / total:21.0%}" if total else ""
        notes = f"   only {row['running']} run at once" if row["running"] < row["requests"] else ""
        if row["collectives_share"]:
            notes += f"   collectives take {row['collectives_share']:.0%}"
        lines.append(f"{row['requests']:8}{speed:10,.0f}{speed / row['running']:8,.1f}{share}{notes}")
    if plan["speculation"]:
        lines.append(_speculation_line(plan["speculation"]))
    lines += (
        f"A prompt of {row['tokens']:,} tokens: {row['ttft_seconds']:.2f} s to the first token "
        f"({row['tokens'] / row['ttft_seconds']:,.0f} tok/s)"
        for row in plan["prefill"]
    )
    return lines or ["The context is too short for the requests whose speed is estimated."]


def _speculation_line(best: dict[str, Any]) -> str:
    gain = f"{best['tokens_per_second']:,.0f} tok/s ({best['speedup']:.1f}x) with {best['drafts']} a step"
    outcome = gain if best["drafts"] else "no faster, so none is best"
    return f"One request with drafts, at an assumed acceptance of {best['acceptance']:.0%}: {outcome}"


def _phase_line(phase: dict[str, Any]) -> str:
    figures = [f"{phase['requests']:,} requests in {phase['seconds']:,.1f} s"]
    if phase["refused"]:
        figures.append(f"{phase['refused']:,} refused as too long")
    if phase["output_tokens"]:
        figures.append(f"{phase['output_tokens'] / phase['seconds']:,.0f} output tok/s")
        figures.append(f"mean TTFT {phase['mean_ttft_seconds']:,.2f} s")
    if phase["mean_tpot_seconds"]:
        figures.append(f"mean TPOT {1000 * phase['mean_tpot_seconds']:,.1f} ms")
    figures += [f"up to {phase['peak_running']:,} running", f"{phase['preemptions']:,} preemptions"]
    return f"Simulated {phase['name']}: {', '.join(figures)}"
