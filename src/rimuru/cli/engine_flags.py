"""The flags that name a model and make its `EngineConfig`, for every command that takes some of them."""

import argparse
import dataclasses
from collections.abc import Container
from typing import Any

from rimuru.checkpoint.source import ModelSource
from rimuru.cli.values import MergeObjects, byte_size, json_object, token_count
from rimuru.config import DTYPE_BYTES, EXPERT_LOADINGS, MEMORY_POLICIES, EngineConfig, flag
from rimuru.quant.codecs import ROUNDINGS
from rimuru.vllm_settings import SPECULATIVE_KEYS, with_own_values


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face hub, a folder or a GGUF file"
    )
    add_source_arguments(parser)


def add_source_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--hf-overrides",
        type=json_object,
        action=MergeObjects,
        metavar="JSON",
        help="changes to the model's config.json",
    )


def add_engine_values(engine: argparse._ArgumentGroup, only: Container[str] | None = None) -> None:
    for field, parse, metavar, text in (
        ("device", str, "DEVICE", "auto (the default), cpu, cuda or cuda:N"),
        ("dtype", str, "DTYPE", f"auto (the default), {', '.join(DTYPE_BYTES)}"),
        ("quantization", str, "FORMAT", f"round unquantised experts while loading: {', '.join(ROUNDINGS)}"),
        ("dense_quantization", str, "FORMAT", "round projections and the head while loading: int8 or fp8"),
        ("kv_cache_dtype", str, "DTYPE", "auto (the default: the model's) or fp8"),
        ("mmproj", str, "FILE", "a GGUF model's vision tower (default: the mmproj file beside it)"),
        ("host_memory", byte_size, "SIZE", "plan as if the machine had this much RAM"),
        ("expert_host_memory", byte_size, "SIZE", "the most RAM for experts; the others stay on the disk"),
        ("repack_dir", str, "DIR", "keep experts that RAM lacks here, ready to use, which is faster"),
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
        ("expert_packing", str, "MODE", "hold bfloat16 experts in 12 bits, losslessly: auto, on or off"),
        ("expert_profile", str, "PROFILE", "start from this file of `rimuru profile`"),
        ("save_expert_profile", str, "PROFILE", "keep the routing seen so far in this file"),
        ("cpu_threads", int, "N", "host threads that compute missing experts; 0 for none"),
        ("kv_offloading_size", float, "GIB", "host RAM for prefixes and preempted requests; 0 for none"),
        ("seed", int, "N", "seeds the requests that bring no seed of their own"),
    ):
        if only is None or field in only:
            spellings = [flag(field), "-q"] if field == "quantization" else [flag(field)]
            engine.add_argument(*spellings, type=parse, metavar=metavar, help=text)


def add_speculation(engine: argparse._ArgumentGroup) -> None:
    engine.add_argument(
        flag("speculation"),
        action=argparse.BooleanOptionalAction,
        help="draft tokens where that is faster, which changes no reply (default: on)",
    )
    engine.add_argument(
        flag("speculative_config"),
        "-sc",
        type=json_object,
        action=MergeObjects,
        metavar="JSON",
        help="fixes the method (mtp or ngram) or num_speculative_tokens",
    )
    for name, key in SPECULATIVE_KEYS.items():
        parse = int if key == "num_speculative_tokens" else str
        engine.add_argument(flag(name), type=parse, help=argparse.SUPPRESS)


def engine_config(args: argparse.Namespace) -> EngineConfig:
    fields = (field.name for field in dataclasses.fields(EngineConfig))
    values = with_own_values(vars(args))
    return EngineConfig(**{name: values[name] for name in fields if name in values})


def open_source(model: str, revision: str | None, overrides: dict[str, Any] | None = None) -> ModelSource:
    from rimuru.checkpoint.opening import open_model  # which takes seconds

    return open_model(model, revision, overrides)
