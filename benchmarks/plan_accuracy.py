"""Sets what `rimuru plan` expects beside results of `rimuru bench` or rank_slice.py.

python benchmarks/plan_accuracy.py RESULT.json ... [--rates GPU BUS CPU BOTH] [--disk RATE]
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from rimuru.bench.rates import ProbedRates
from rimuru.checkpoint.quantise import as_served
from rimuru.cli.main import build_parser
from rimuru.cli.serve import engine_config, open_source
from rimuru.config import EngineConfig
from rimuru.plan.fit import fit
from rimuru.plan.machines import GB, Machine, given_disk
from rimuru.plan.speed import Speeds
from rimuru.utils.units import GIB


def machine_with(gpu, bus, cpu, both):
    """The default one, with other rates in GB/s."""
    usual = Machine()
    return Machine(
        replace(usual.card, read=gpu * GB),
        replace(usual.bus, rate=bus * GB),
        replace(usual.cpu, read=cpu * GB, read_with_bus=both * GB),
    )


def machine_of(result):
    """With the rates that the benchmark measured, if it did."""
    rates = ProbedRates(**result.get("rates") or {})
    plain = rates.device_memory, rates.bus, rates.cpu, rates.bus_and_cpu
    if not all(plain):
        return Machine()
    machine = machine_with(*(rate / GB for rate in plain))
    return replace(machine, cpu=replace(machine.cpu, threads=rates.cpu_threads))


def show(what, expected, measured, note=""):
    print(f"  {what:14} {expected:10,.1f} {measured:10,.1f} {expected / measured - 1:+7.1%}  {note}")


def compare_slice(path, result, machine):
    """The slice ran alone, so it had no collectives, and the host to itself."""
    config = EngineConfig(**{name: result[name] for name in ("tensor_parallel_size", "device_memory")})
    fitted = fit(open_source(result["model"], None).spec(), config, machine.card)
    speeds = Speeds(fitted, machine.rates(result["cpu_threads"]))
    collectives = speeds.new_governor().forecast.costs.collective_seconds
    print(f"{path.stem}: one of {fitted.ranks} ranks of {result['model']} (expected, measured; ms)")
    for name, case in result["cases"].items():
        kind, size = name.split("-")
        if kind == "decode":
            expected, measured = speeds.decode(int(size)).step_seconds, case["step_ms"] / 1000
        else:
            expected, measured = speeds.first_token_seconds(int(size)), case["seconds"]
        added = collectives(int(size))
        show(name, 1000 * (expected - added), 1000 * measured, f"collectives would add {1000 * added:,.1f}")


def compare(path, result, machine):
    """Prefixes get what they held at the end of each case, since a short run need not fill their share."""
    config = engine_config(build_parser().parse_args(["serve", result["model"], *result["serve_flags"]]))
    spec = as_served(open_source(result["model"], None), config).spec()
    fitted = fit(spec, config, machine.card)

    print(f"{path.stem}: {result['model']} {' '.join(result['serve_flags'])} (expected, measured)")
    cases = [case for case in result["cases"] if case.get("step") and not case.get("phases")]
    show("pool, GiB", fitted.pool_bytes / GIB, sum(cases[0]["pool_bytes"].values()) / GIB)
    show("RAM, GiB", fitted.host_bytes / GIB, result["peaks"]["host_bytes"] / GIB)
    for case in cases:
        speeds = Speeds.on(machine, replace(fitted, prefix_bytes=int(case["pool_bytes"]["prefix"])))
        kind, _, size = case["case"].partition("-")
        if kind == "decode" and (decode := speeds.decode(int(size))):
            uses = case["step"]["expert_uses"]
            note = f"misses {decode.misses:,.1f} against {sum(uses.values()) - uses['resident']:,.1f}"
            show(case["case"], decode.running / decode.step_seconds, case["figure"], note)
        elif kind == "prefill" and int(size) >= Speeds.LONG_PROMPT:
            show(case["case"], int(size) / speeds.first_token_seconds(int(size)), case["figure"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--rates",
        nargs=4,
        type=float,
        metavar=("GPU", "BUS", "CPU", "BOTH"),
        help="the host's plain rates in GB/s; BOTH is bus and CPU at once (default: each result's own, "
        "or else the plan's machine)",
    )
    parser.add_argument("--disk", type=float, metavar="RATE", help="GB/s, where experts stayed on the disk")
    args = parser.parse_args()
    for result_file in args.results:
        loaded = json.loads(result_file.read_text())
        host = machine_with(*args.rates) if args.rates else machine_of(loaded)
        host = replace(host, disk=given_disk(args.disk)) if args.disk else host
        (compare if "serve_flags" in loaded else compare_slice)(result_file, loaded, host)
