"""`rimuru bench`: times a server on fixed workloads."""

import argparse
import os
import signal
import sys
from pathlib import Path

from rimuru.bench.errors import BenchError
from rimuru.cli import serve
from rimuru.cli.api_flags import KEY_VARIABLE
from rimuru.config import EngineConfig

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
        help="decode-N, prefill-L, pause-L and prefix-L, separated by commas (default: %(default)s)",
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
    server, config = _check_serve_flags(args, serve_flags)

    from rimuru.bench.suite import Settings, Suite

    settings = Settings(
        cases=args.cases,
        serve_flags=serve_flags,
        config=config,
        url=args.url,
        output=args.output,
        measure_rates=not args.no_rates,
        decode_steps=args.decode_steps,
        timeout=args.timeout,
    )
    suite = Suite(serve.open_source(args.model, server.revision, server.hf_overrides), settings)
    # Unwinding stops the server, which would otherwise outlive us and keep the GPU.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return 0 if suite.run() else 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_serve_flags(args: argparse.Namespace, flags: list[str]) -> tuple[argparse.Namespace, EngineConfig]:
    parser = argparse.ArgumentParser(prog="rimuru serve", allow_abbrev=False)
    serve.add_arguments(parser)
    parser.set_defaults(host=None, port=None)
    server = parser.parse_args([args.model, *flags])
    config = serve.engine_config(server)
    if server.host is not None or server.port is not None:
        raise BenchError("The benchmark picks its own address: drop --host and --port, or give --url instead")
    if server.api_key:
        raise BenchError("The benchmark sends no key: drop --api-key")
    os.environ.pop(KEY_VARIABLE, None)  # or the server that it starts would want one
    only_describes = config == EngineConfig(device=config.device, dtype=config.dtype)
    if args.url is not None and (server.served_model_name or not only_describes):
        raise BenchError(
            "With --url no server is started: drop all its flags but --device, --dtype and --revision"
        )
    return server, config
