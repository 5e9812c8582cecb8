"""`rimuru bench`: times a server on fixed workloads."""

import argparse
import signal
import sys
from pathlib import Path

_DEFAULT_CASES = "decode-1,decode-4,decode-16,decode-64,decode-256,prefill-8192"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a stand-in such as standin:qwen3-30b-a3b, a hub name or a folder")
    _add_options(parser)
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, metavar="FLAGS", help="any other flag goes to `rimuru serve`"
    )


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases",
        default=_DEFAULT_CASES,
        help="decode-N, prefill-L and pause-L, separated by commas (default: %(default)s)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="rewritten after each case")
    parser.add_argument("--url", help="time the server that runs there, instead of starting one")
    parser.add_argument(
        "--no-rates", action="store_true", help="do not measure this machine's rates, and show no limits"
    )
    parser.add_argument(
        "--decode-steps", type=int, metavar="N", help="cut decode cases to N steps, to time a slow baseline"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="give up on a request that stays silent for this long (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    # Everything after the model arrives in `flags`, our own options among the server's.
    options = argparse.ArgumentParser(prog="rimuru bench MODEL", allow_abbrev=False)
    _add_options(options)
    args, serve_flags = options.parse_known_args(args.flags, args)

    from rimuru.bench.standin import PREFIX, StandIn
    from rimuru.bench.suite import Settings, Suite
    from rimuru.checkpoint.checkpoint import Checkpoint

    settings = Settings(
        cases=args.cases,
        serve_flags=serve_flags,
        url=args.url,
        output=args.output,
        measure_rates=not args.no_rates,
        decode_steps=args.decode_steps,
        timeout=args.timeout,
    )
    source = StandIn(args.model) if args.model.startswith(PREFIX) else Checkpoint(args.model)
    # Unwinding stops the server, which would otherwise outlive us and keep the GPU.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return 0 if Suite(source, settings).run() else 1
    finally:
        signal.signal(signal.SIGTERM, previous)
