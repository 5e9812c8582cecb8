"""`rimuru serve`."""

import argparse
import contextlib
import dataclasses
import functools
import os
import resource
import sys

from rimuru.cli import api_flags, config_file, vllm_flags
from rimuru.cli.engine_flags import (
    add_engine_values,
    add_model_arguments,
    add_speculation,
    engine_config,
    open_source,
)
from rimuru.config import EngineConfig, flag
from rimuru.engine.factory import lead_torchrun, open_engine
from rimuru.engine.ipc.wire import Launch
from rimuru.utils.logs import log_to_stderr

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(config_file.FLAG, metavar="FILE", help="these flags in YAML; typed ones come first")
    parser.add_argument(
        "--host", default=DEFAULT_HOST, help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=_port, default=DEFAULT_PORT, help="0 takes a free one (default: %(default)s)"
    )
    add_engine_arguments(parser)
    api_flags.add_arguments(parser)
    vllm_flags.add_arguments(parser)


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    # An absent flag leaves the default to `EngineConfig`, which also checks every value.
    engine = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    add_engine_values(engine)
    engine.add_argument(
        flag("enable_prefix_caching"),
        action=argparse.BooleanOptionalAction,
        help="reuse what earlier prompts have computed (default: on)",
    )
    engine.add_argument(
        flag("tensor_parallel_size"), "-tp", type=int, metavar="N", help="spread the model over N GPUs"
    )
    engine.add_argument(
        flag("language_model_only"),
        action=argparse.BooleanOptionalAction,
        help="leave out the vision tower, which saves its RAM",
    )
    add_speculation(engine)
    engine.add_argument(flag("enforce_eager"), action="store_true", help="use no CUDA graphs")
    engine.add_argument(
        flag("gpu_memory_utilization"),
        "--device-memory-utilization",
        type=float,
        metavar="SHARE",
        help="--device-memory as a share of the card, such as 0.9",
    )


def run(args: argparse.Namespace) -> int:
    config, settings = engine_config(args), api_flags.server_settings(args)
    if settings.sleep_idle_seconds is not None:
        config = dataclasses.replace(config, enable_sleep_mode=True)
    if (launch := lead_or_follow(args, config)) is None:
        return 0
    allow_many_connections()

    from rimuru.server.run import serve

    serve(launch, settings, args.host, args.port)
    return 0


def lead_or_follow(args: argparse.Namespace, config: EngineConfig) -> Launch | None:
    """How to start the engine. Any rank of torchrun but the first does its part here, and gets None."""
    from rimuru.distributed import torchrun
    from rimuru.engine.ranks import follower

    log_to_stderr(rank := torchrun.own_rank(config.tensor_parallel_size))
    vllm_flags.apply(args)
    source = functools.partial(open_source, args.model, args.revision, args.hf_overrides)
    if rank:
        follower.run_under_torchrun(rank, source, config)
        return None
    keep_torch_out()
    return Launch(source, open_engine if rank is None else lead_torchrun, config)


def keep_torch_out() -> None:
    """transformers imports torch wherever it finds it, at a cost of hundreds of MiB. This process needs none.

    The engine's process is a fresh interpreter, and is not affected.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would warn that torch is missing


def allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port: use a number from 0 to 65535")
    return int(text)
