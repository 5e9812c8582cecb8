"""`rimuru plan`: whether a model fits and how fast it would run, before its weights are downloaded."""

import argparse
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rimuru.checkpoint.quantise import with_quantization
from rimuru.cli import engine_flags
from rimuru.cli.values import byte_size
from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.plan import machines
from rimuru.plan.machines import Machine
from rimuru.utils.logs import log_to_stderr
from rimuru.utils.plotting import PLOT_SUFFIXES

if TYPE_CHECKING:
    from rimuru.plan.report import Phase

_LEAST_RATE, _MOST_RATE = 0.1, 100_000
_MOST_TRACE_TOKENS = 200_000_000  # every prompt may be waiting at once, at four bytes a token
# Among them is every flag that a plan which does not fit may advise.
_AS_FOR_SERVE = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "pool_memory",
    "max_model_len",
    "max_num_batched_tokens",
    "memory_policy",
    "resident_experts",
    "expert_offload_limit",
    "kv_offloading_size",
    "target_tpot_ms",
    "cpu_threads",
)

Part = TypeVar("Part")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--workload", metavar="tide|FILE", help="simulate that case, or a file of arrivals")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the workload's memory over time")

    engine = parser.add_argument_group("as for `rimuru serve`")
    engine.add_argument("--device-memory", type=byte_size, metavar="SIZE", help="default: the whole card")
    engine.add_argument("--host-memory", type=byte_size, metavar="SIZE", help="default: as much as is needed")
    engine_flags.add_engine_values(engine, only=_AS_FOR_SERVE)
    engine.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        default=1,
        metavar="N",
        help="cards of this kind, on one host",
    )

    machine, default = parser.add_argument_group("the machine to plan for"), Machine()
    _add_part(machine, "--card", machines.CARDS, default.card, machines.given_card, "GB/s,TFLOP/s")
    _add_part(machine, "--bus", machines.BUSES, default.bus, machines.given_bus, "GB/s")
    _add_part(machine, "--cpu", machines.CPUS, default.cpu, machines.given_cpu, "GB/s")


def run(args: argparse.Namespace) -> int:
    from rimuru.plan.report import as_text, make_plan

    fields = ("device_memory", "host_memory", "tensor_parallel_size", *_AS_FOR_SERVE)
    config = EngineConfig(**{name: value for name in fields if (value := getattr(args, name)) is not None})
    if args.card.usable_bytes is None and config.device_memory is None:
        raise StartupError("--card gives rates but no size: add --device-memory")
    if args.plot is not None:
        _check_plot(args.plot, args.workload)
    phases = [] if args.workload is None else _phases(args.workload)
    log_to_stderr()
    source = with_quantization(engine_flags.open_source(args.model, None), config.quantization)
    plan = make_plan(args.model, source.spec(), config, Machine(args.card, args.bus, args.cpu), phases)
    print(json.dumps(plan, indent=2) if args.json else as_text(plan))
    if plan["fits"] and args.plot is not None:
        from rimuru.plan.plot import write_plot

        write_plot(plan, args.plot)
    return 0 if plan["fits"] else 1


def _check_plot(path: Path, workload: str | None) -> None:
    if workload is None:
        raise StartupError("--plot draws a workload: add --workload")
    if path.suffix.lower() not in PLOT_SUFFIXES or not os.path.isdir(path.parent):
        raise StartupError(
            f"--plot is {path}: name a {', '.join(PLOT_SUFFIXES)} file in a folder that exists"
        )


def _phases(workload: str) -> "list[Phase]":
    from rimuru.bench.traces import read_trace
    from rimuru.bench.workloads import LoadOptions, Workloads

    if workload.lower() == "tide":
        return [phase[:3] for phase in Workloads(LoadOptions(), len).cases("tide")[0].phases]
    if not os.path.lexists(workload):
        raise StartupError(f"--workload is {workload!r}: give tide, or an Azure or Mooncake trace file")
    arrivals = read_trace(Path(workload))
    if (tokens := sum(each.prompt_tokens + each.output_tokens for each in arrivals)) > _MOST_TRACE_TOKENS:
        raise StartupError(
            f"{workload} has {tokens:,} tokens, over the limit of {_MOST_TRACE_TOKENS:,}: give a part of it"
        )
    return [("trace", arrivals, False)]


def _add_part(
    group: "argparse._ArgumentGroup",
    flag: str,
    presets: Mapping[str, Part],
    default: Part,
    given: Callable[..., Part],
    units: str,
) -> None:
    choices = f"{', '.join(presets)}, or figures as {units}"

    def parse(text: str) -> Part:
        if (name := text.strip().lower()) in presets:
            return presets[name]
        figures = [part.strip() for part in name.split(",")]
        if len(figures) == len(units.split(",")) and all(map(_is_rate, figures)):
            return given(*map(float, figures))
        raise argparse.ArgumentTypeError(
            f"{text[:100]!r} is not known: use {choices}, from {_LEAST_RATE} to {_MOST_RATE}"
        )

    group.add_argument(flag, type=parse, default=default, help=f"{choices} (default: the first)")


def _is_rate(text: str) -> bool:
    return bool(re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII)) and _LEAST_RATE <= float(text) <= _MOST_RATE
