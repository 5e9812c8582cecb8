"""Runs `rimuru serve` on a tiny random hybrid with a tight pool, under a load that never lets it settle.

Run it from the repository's root as `python -m benchmarks.soak --seconds 1800`. Lengths are mixed, prefixes
are shared, three keys send bursts, and a third of the clients disconnect. Experts come from the disk, and
drafts from a head and from lookup. It ends with status 1 as soon as a token or its log-probabilities are
wrong, a page is unaccounted for or a process grows, and at the end if anything that it counts never happened.
`--plant` shows that it would notice.
"""

import argparse
import json
import signal
import sys
from pathlib import Path

import torch

from benchmarks.soak.faults import FAULTS
from benchmarks.soak.reference import TOLERANCES
from benchmarks.soak.run import Settings, soak
from rimuru.utils.host_cpus import usable_cpus


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seconds", type=float, required=True, help="of load")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=TOLERANCES, default=Settings.dtype, help="float32 shows far smaller errors"
    )
    parser.add_argument("--cpu-threads", type=int, help="of the CPU lane (default: 1 on a GPU, or else 0)")
    parser.add_argument(
        "--checkers", type=int, default=1 if usable_cpus() < 8 else 3, help="cores that run the reference"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the load")
    parser.add_argument("--plant", choices=FAULTS, help="give the engine a fault")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the report as JSON")
    return parser.parse_args()


def main():
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    torch.set_num_threads(1)
    report = soak(
        Settings(
            seconds=args.seconds,
            device=args.device,
            dtype=args.dtype,
            cpu_threads=int(args.device != "cpu") if args.cpu_threads is None else args.cpu_threads,
            checkers=args.checkers,
            seed=args.seed,
            fault=args.plant,
        )
    )
    for line in report["log"]:
        print("server:", line)
    for part in ("load", "warm_up", "logprobs", "events", "pool_bytes", "memory_mib"):
        print(f"{part}:", ", ".join(f"{name} {value:,}" for name, value in report[part].items()))
    outcome = f"FAILED: {report['failure']}" if report["failure"] else "Everything held"
    print(f"After {report['seconds']} s on {args.device}: {outcome}")
    if args.output:
        args.output.write_text(json.dumps(report, indent=2) + "\n")
    return int(report["failure"] is not None)


if __name__ == "__main__":
    sys.exit(main())
