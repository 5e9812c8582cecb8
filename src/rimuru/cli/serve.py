"""`rimuru serve`."""

import argparse
import contextlib
import dataclasses
import functools
import os
import resource
import sys
from collections.abc import Container
from typing import Any

from rimuru.checkpoint.source import ModelSource
from rimuru.cli import api_flags, vllm_flags
from rimuru.cli.values import byte_size, json_object, token_count
from rimuru.config import DTYPE_BYTES, EXPERT_LOADINGS, MEMORY_POLICIES, EngineConfig, flag
from rimuru.engine.interface import lead_torchrun, open_engine
from rimuru.engine.logs import log_to_stderr
from rimuru.errors import StartupError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--host", default=DEFAULT_HOST, help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=_port, default=DEFAULT_PORT, help="0 takes a free one (default: %(default)s)"
    )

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
    engine.add_argument(flag("enforce_eager"), action="store_true", help="use no CUDA graphs")
    engine.add_argument(
        flag("gpu_memory_utilization"),
        "--device-memory-utilization",
        type=float,
        metavar="SHARE",
        help="--device-memory as a share of the card, such as 0.9",
    )
    api_flags.add_arguments(parser)
    vllm_flags.add_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--hf-overrides", type=json_object, metavar="JSON", help="changes to the model's config.json"
    )


def add_engine_values(engine: argparse._ArgumentGroup, only: Container[str] | None = None) -> None:
    for field, parse, metavar, text in (
        ("device", str, "DEVICE", "auto (the default), cpu, cuda or cuda:N"),
        ("dtype", str, "DTYPE", f"auto (the default), {', '.join(DTYPE_BYTES)}"),
        ("quantization", str, "FORMAT", "quantise the routed experts while loading: int8, fp8 or int4"),
        ("kv_cache_dtype", str, "DTYPE", "auto (the default: the model's) or fp8"),
        ("host_memory", byte_size, "SIZE", "plan as if the machine had this much RAM"),
        ("device_memory", byte_size, "SIZE", "the most GPU memory that the server may use, such as 24GiB"),
        ("pool_memory", byte_size, "SIZE", "the size of the pool that experts and requests share"),
        ("max_model_len", token_count, "N", "the most tokens in a prompt and its reply together"),
        ("max_num_seqs", int, "N", "the most requests that run at once (default: as the pool allows)"),
        ("max_num_batched_tokens", token_count, "N", "the most tokens in one step"),
        ("memory_policy", str, "POLICY", f"how the pool is divided: {', '.join(MEMORY_POLICIES)}"),
        ("resident_experts", int, "N", "the experts that the policy 'fixed' keeps on the device"),
        ("expert_offload_limit", int, "N", "the most experts that may be off the device (default: all)"),
        ("target_tpot_ms", float, "MS", "run fewer requests at once, so that each gets a token this often"),
        ("expert_cache", str, "MODE", "which experts stay: auto (the default), adaptive or static"),
        ("expert_loading", str, "MODE", f"how missing experts are loaded: {', '.join(EXPERT_LOADINGS)}"),
        ("expert_profile", str, "PROFILE", "start from this file of `rimuru profile`"),
        ("save_expert_profile", str, "PROFILE", "keep the routing seen so far in this file"),
        ("cpu_threads", int, "N", "host threads that compute missing experts; 0 for none"),
        ("kv_offloading_size", float, "GIB", "host RAM for prefixes and preempted requests; 0 for none"),
        ("seed", int, "N", "seeds the requests that bring no seed of their own"),
    ):
        if only is None or field in only:
            engine.add_argument(flag(field), type=parse, metavar=metavar, help=text)


def engine_config(args: argparse.Namespace) -> EngineConfig:
    fields = (field.name for field in dataclasses.fields(EngineConfig))
    values = vllm_flags.engine_values(args)
    return EngineConfig(**{name: values[name] for name in fields if name in values})


def open_source(model: str, revision: str | None, overrides: dict[str, Any] | None = None) -> ModelSource:
    if not model.startswith("standin:"):
        from rimuru.checkpoint.checkpoint import Checkpoint

        return Checkpoint(model, revision, overrides)
    if revision is not None:
        raise StartupError("A stand-in model has no revisions: drop --revision")
    if overrides:
        raise StartupError("A stand-in model has no config.json: drop --hf-overrides")
    from rimuru.bench.standin import StandIn

    return StandIn(model)


def run(args: argparse.Namespace) -> int:
    config, settings = engine_config(args), api_flags.server_settings(args)

    from rimuru.engine.ranks import follower, torchrun

    log_to_stderr(rank := torchrun.own_rank(config.tensor_parallel_size))
    vllm_flags.apply(args)
    source = functools.partial(open_source, args.model, args.revision, args.hf_overrides)
    if rank:
        follower.run_under_torchrun(rank, source, config)
        return 0
    _keep_torch_out()
    allow_many_connections()

    from rimuru.engine.wire import Launch
    from rimuru.server.run import serve

    serve(
        Launch(source, open_engine if rank is None else lead_torchrun, config), settings, args.host, args.port
    )
    return 0


def _keep_torch_out() -> None:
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
