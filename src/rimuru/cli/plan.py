"""`rimuru plan`: which models fit and how fast they would run, before any weights are downloaded."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rimuru.cli import engine_flags
from rimuru.cli.values import byte_size
from rimuru.config import EngineConfig, flag
from rimuru.errors import StartupError
from rimuru.plan import machines
from rimuru.plan.machines import Machine
from rimuru.utils.logs import log_to_stderr
from rimuru.utils.plotting import PLOT_SUFFIXES

if TYPE_CHECKING:
    from rimuru.plan.report import Phase

_LEAST_RATE, _MOST_RATE = 0.1, 100_000
_PROBE_SECONDS = 120  # longer than doctor's, since this is often the first command that reads torch from disk
_MOST_TRACE_TOKENS = 200_000_000  # every prompt may be waiting at once, at four bytes a token
# Among them is every flag that a plan which does not fit may advise.
_AS_FOR_SERVE = (
    "dtype",
    "quantization",
    "dense_quantization",
    "kv_cache_dtype",
    "pool_memory",
    "max_model_len",
    "max_num_batched_tokens",
    "memory_policy",
    "resident_experts",
    "expert_offload_limit",
    "expert_host_memory",
    "expert_packing",
    "kv_offloading_size",
    "target_tpot_ms",
    "cpu_threads",
    "mmproj",
)

Part = TypeVar("Part")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="as for `rimuru serve` (default: list known models)",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--workload", metavar="tide|FILE", help="simulate that case, or a file of arrivals")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the workload's memory over time")

    engine = parser.add_argument_group("as for `rimuru serve`")
    engine_flags.add_source_arguments(engine)
    engine.add_argument("--device-memory", type=byte_size, metavar="SIZE", help="default: the whole card")
    engine.add_argument("--host-memory", type=byte_size, metavar="SIZE", help="default: as much as is needed")
    engine_flags.add_engine_values(engine, only=_AS_FOR_SERVE)
    engine.add_argument("--language-model-only", action="store_true", help="leave out the vision tower")
    engine.add_argument(
        "--speculation", action=argparse.BooleanOptionalAction, help="count any draft head (default: on)"
    )
    engine.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        default=1,
        metavar="N",
        help="cards of this kind, on one host",
    )

    machine = parser.add_argument_group("the machine to plan for")
    machine.add_argument(
        "--this-machine",
        action="store_true",
        help="measure it (the default with no MODEL and none of the flags below)",
    )
    _add_part(machine, "--card", machines.CARDS, machines.given_card, "GB/s,TFLOP/s")
    _add_part(machine, "--bus", machines.BUSES, machines.given_bus, "GB/s")
    _add_part(machine, "--cpu", machines.CPUS, machines.given_cpu, "GB/s")
    _add_part(machine, "--disk", machines.DISKS, machines.given_disk, "GB/s")


def run(args: argparse.Namespace) -> int:
    from rimuru.engine.sizing.estimate import head_obstacle
    from rimuru.engine.speculation import settle_head
    from rimuru.plan.fit import described_memory
    from rimuru.plan.known import Edition
    from rimuru.plan.report import as_text, make_plan, make_survey

    fields = (
        "device_memory",
        "host_memory",
        "tensor_parallel_size",
        "language_model_only",
        "speculation",
        *_AS_FOR_SERVE,
    )
    config = EngineConfig(**{name: value for name in fields if (value := getattr(args, name)) is not None})
    if args.card and args.card.usable_bytes is None and config.device_memory is None:
        raise StartupError("--card gives rates but no size: add --device-memory")
    if args.plot is not None:
        _check_plot(args.plot, args.workload)
    phases = [] if args.workload is None else _phases(args.workload)
    log_to_stderr()
    if args.model is None:
        for name in ("workload", "quantization", "revision", "hf_overrides"):
            if getattr(args, name) is not None:
                raise StartupError(f"{flag(name)} is for one model: name it")
        plan = make_survey(config, _machine(args))
    else:
        source = engine_flags.open_source(args.model, args.revision, args.hf_overrides)
        machine = _machine(args)
        memory = described_memory(config, machine.card, machine.memory)
        served, config = settle_head(source, config, partial(head_obstacle, config=config, machine=memory))
        edition = Edition(args.model, config.quantization, served.spec(), source.spec())
        plan = make_plan(edition, config, machine, phases)
    print(json.dumps(plan, indent=2) if args.json else as_text(plan))
    if plan["fits"] and args.plot is not None:
        from rimuru.plan.plot import write_plot

        write_plot(plan, args.plot)
    return 0 if plan["fits"] else 1


def _machine(args: argparse.Namespace) -> Machine:
    given = {part: value for part in ("card", "bus", "cpu", "disk") if (value := getattr(args, part))}
    if not args.this_machine and (args.model is not None or given):
        if args.card:
            given.setdefault("bus", machines.BUSES[args.card.bus])
        return Machine(**given)

    from rimuru.doctor.checks import examine
    from rimuru.doctor.machine import measured_machine
    from rimuru.engine.sizing.machine import this_machine

    print("Measuring this machine, which takes some seconds.", file=sys.stderr)
    found = examine("auto", _PROBE_SECONDS)
    machine = replace(measured_machine(found, this_machine()), **given)
    if args.tensor_parallel_size > max(len(found.cards), 1) and args.card is None:
        raise StartupError(
            f"-tp is {args.tensor_parallel_size}, but this machine has {len(found.cards)} GPUs: "
            "lower it, or name a --card"
        )
    if machine.card is None and (args.workload or args.device_memory):
        raise StartupError("--workload and --device-memory need a GPU, and none was found: name a --card")
    return machine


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
    given: Callable[..., Part],
    units: str,
) -> None:
    choices = f"{', '.join(presets)}, or figures as {units}"

    def parse(text: str) -> Part:
        if named := [part for name, part in presets.items() if _bare(name) == _bare(text)]:
            return named[0]
        figures = [part.strip() for part in text.split(",")]
        if len(figures) == len(units.split(",")) and all(map(_is_rate, figures)):
            return given(*map(float, figures))
        raise argparse.ArgumentTypeError(
            f"{text[:100]!r} is not known: use {choices}, from {_LEAST_RATE} to {_MOST_RATE}"
        )

    default = "the card's" if flag == "--bus" else "the first"
    group.add_argument(flag, type=parse, help=f"{choices} (default: {default})")


def _bare(name: str) -> str:
    """So that `4090` and `NVIDIA GeForce RTX 4090` both name `rtx-4090`."""
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())


def _is_rate(text: str) -> bool:
    return bool(re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII)) and _LEAST_RATE <= float(text) <= _MOST_RATE
