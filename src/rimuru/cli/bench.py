"""`rimuru bench`: times a server on fixed workloads, datasets and recorded arrivals."""

import argparse
import dataclasses
import functools
import os
import signal
import sys
from pathlib import Path

from rimuru.bench.errors import BenchError
from rimuru.cli import engine_flags, serve, vllm_flags
from rimuru.cli.api_flags import KEY_VARIABLE
from rimuru.cli.config_file import ConfigFileParser
from rimuru.cli.values import ExactParser
from rimuru.config import EngineConfig

_DEFAULT_CASES = "decode-1,decode-4,decode-16,decode-64,decode-256,prefill-8192"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="as for `rimuru serve`, or a stand-in such as standin:qwen3-30b-a3b")
    _add_options(parser)
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, metavar="FLAGS", help="any other flag goes to `rimuru serve`"
    )


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases",
        help="decode-N, prefill-L, pause-L, prefix-L, context-L, agent, sharegpt, trace, burst and tide, "
        f"separated by commas (default: sharegpt or trace if their file is given, or else {_DEFAULT_CASES})",
    )
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="rewritten after each case")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the results: .png, .svg or .pdf")
    parser.add_argument("--url", help="time the server that runs there, instead of starting one")
    parser.add_argument("--api-key", metavar="KEY", help=f"that server's key (default: ${KEY_VARIABLE})")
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
    load = parser.add_argument_group("sharegpt, trace, burst and tide")
    for name, parse, metavar, text in (
        ("--dataset-path", _name, "FILE", "conversations in ShareGPT's format, for sharegpt and burst"),
        ("--trace-path", _name, "FILE", "recorded arrivals in Azure's or Mooncake's format, for trace"),
        ("--num-prompts", int, "N", "requests to send (default: 1000 for sharegpt, and all of a trace)"),
        ("--request-rate", _name, "R[,R...]", "requests a second (default: all at once, or as recorded)"),
        ("--burstiness", float, "B", "1 gives Poisson arrivals (the default), and less gives bursts"),
        ("--duration", float, "SECONDS", "end each case then, and count open replies as far as they came"),
        ("--tokenizer", _name, "NAME", "a hub name, a folder or a tokenizer.json (default: the model's)"),
    ):
        load.add_argument(name, type=parse, metavar=metavar, help=text)
    load.add_argument(
        "--endpoint",
        choices=("/v1/completions", "/v1/chat/completions"),
        help="the route (default: the first)",
    )


def _name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("this is empty: give a value, or drop the flag")
    return text


def run(args: argparse.Namespace) -> int:
    # Everything after the model arrives in `flags`, our own options among the server's.
    options = ExactParser(prog="rimuru bench MODEL")
    _add_options(options)
    args, serve_flags = options.parse_known_args(args.flags, args)
    server, config = _check_serve_flags(args, serve_flags)
    vllm_flags.set_hub_variables(server)  # this process reads the model's config and tokenizer too

    from rimuru.bench.suite import Settings, Suite
    from rimuru.bench.workloads import LoadOptions

    if args.tokenizer == args.model:
        args.tokenizer = None
    with_files = [
        kind for kind, path in (("sharegpt", args.dataset_path), ("trace", args.trace_path)) if path
    ]
    settings = Settings(
        model=args.model,
        revision=server.revision,
        cases=(",".join(with_files) or _DEFAULT_CASES) if args.cases is None else args.cases,
        load=LoadOptions(
            **{field.name: getattr(args, field.name) for field in dataclasses.fields(LoadOptions)}
        ),
        serve_flags=serve_flags,
        hf_token=getattr(server, "hf_token", None),
        config=config,
        url=args.url,
        served_model=server.served_model_name[0] if server.served_model_name else None,
        api_key=(os.environ.get(KEY_VARIABLE) or None) if args.api_key is None else args.api_key,
        output=args.output,
        plot=args.plot,
        measure_rates=not args.no_rates,
        decode_steps=args.decode_steps,
        timeout=args.timeout,
    )
    suite = Suite(
        functools.partial(engine_flags.open_source, args.model, server.revision, server.hf_overrides),
        settings,
    )
    serve.allow_many_connections()
    # Unwinding stops the server, which would otherwise outlive us and keep the GPU.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return 0 if suite.run() else 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_serve_flags(args: argparse.Namespace, flags: list[str]) -> tuple[argparse.Namespace, EngineConfig]:
    parser = ConfigFileParser(prog="rimuru serve")
    serve.add_arguments(parser)
    parser.set_defaults(host=None, port=None)
    server = parser.parse_args([args.model, *flags])
    config = engine_flags.engine_config(server)
    if server.host is not None or server.port is not None:
        raise BenchError("The benchmark picks its own address: drop --host and --port, or give --url instead")
    if args.url is None:
        if args.api_key is not None:
            raise BenchError("A server that the benchmark starts needs no key: drop --api-key, or give --url")
        os.environ.pop(KEY_VARIABLE, None)  # or that server would want one
    only_describes = config == EngineConfig(device=config.device, dtype=config.dtype)
    if args.url is not None and not only_describes:
        raise BenchError(
            "With --url no server is started: drop all its flags but --device, --dtype, --revision "
            "and --served-model-name"
        )
    return server, config
