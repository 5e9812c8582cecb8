"""The engine's settings. Each field is a flag of `rimuru serve` and an argument of `LLM`."""

import os
import re
from dataclasses import dataclass

from rimuru.errors import StartupError

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
MEMORY_POLICIES = ("auto", "threshold", "fixed", "resident")
EXPERT_LOADINGS = ("auto", "demand", "stream")

_MAX_TIER_GIB = 512
_MAX_TPOT_MS = 60_000
_CHOICES = {
    "dtype": ("auto", *DTYPE_BYTES),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3"),
    "memory_policy": MEMORY_POLICIES,
    "expert_loading": EXPERT_LOADINGS,
    "expert_cache": ("auto", "adaptive", "static"),
}
_RANGES = {
    "tensor_parallel_size": (1, 64),
    "device_memory": (1, 1 << 39),
    "pool_memory": (1, 1 << 39),
    "host_memory": (1, 1 << 44),
    "max_model_len": (2, 1 << 24),
    "max_num_seqs": (1, 1 << 16),
    "max_num_batched_tokens": (1, 1 << 16),
    "resident_experts": (1, 1 << 24),
    "expert_offload_limit": (0, 1 << 24),
    "cpu_threads": (0, 1024),
    "seed": (-(1 << 63), (1 << 64) - 1),
}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _is_file_name(value: object) -> bool:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(name, str) and name != "" and "\0" not in name


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """`None` and "auto" leave a choice to the engine. Sizes are in bytes."""

    device: str = "auto"
    tensor_parallel_size: int = 1
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    host_memory: int | None = None
    device_memory: int | None = None
    gpu_memory_utilization: float | None = None  # `device_memory` as a share of the card
    pool_memory: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    memory_policy: str = "auto"
    resident_experts: int | None = None
    expert_offload_limit: int | None = None
    target_tpot_ms: float | None = None
    expert_loading: str = "auto"
    expert_cache: str = "auto"
    expert_profile: str | os.PathLike[str] | None = None
    save_expert_profile: str | os.PathLike[str] | None = None
    cpu_threads: int | None = None
    enable_prefix_caching: bool = True
    kv_offloading_size: float | None = None  # of the host tier, in GiB
    enforce_eager: bool = False
    seed: int | None = None

    @property
    def keeps_scores(self) -> bool:
        """Otherwise the resident experts are always the first of the order that they started in."""
        if self.expert_cache == "auto":
            return self.memory_policy != "threshold"
        return self.expert_cache == "adaptive"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", str(self.device)):
            raise StartupError(f"--device is {self.device!r}: use auto, cpu, cuda or cuda:N")
        for field, choices in _CHOICES.items():
            if (value := getattr(self, field)) not in choices:
                raise StartupError(f"{flag(field)} is {value!r}: use one of {', '.join(choices)}")
        for field, (low, high) in _RANGES.items():
            value = getattr(self, field)
            is_given = value is not None or field == "tensor_parallel_size"
            if is_given and (type(value) is not int or not low <= value <= high):
                raise StartupError(f"{flag(field)} is {value!r}: use a whole number from {low} to {high}")
        for field in ("enable_prefix_caching", "enforce_eager"):
            if type(value := getattr(self, field)) is not bool:
                raise StartupError(f"{field} is {value!r}: use True or False")
        for field in ("expert_profile", "save_expert_profile"):
            if (value := getattr(self, field)) is not None and not _is_file_name(value):
                raise StartupError(f"{flag(field)} is {value!r}: give a file's name")
        if not self.keeps_scores and self.save_expert_profile is not None:
            cause = "--expert-cache static" if self.expert_cache == "static" else "--memory-policy threshold"
            raise StartupError(
                f"{cause} keeps no scores, so it learns nothing: "
                "drop --save-expert-profile, or give --expert-cache adaptive"
            )
        if (target := self.target_tpot_ms) is not None:
            if type(target) not in (int, float) or not 0 < target <= _MAX_TPOT_MS:
                raise StartupError(
                    f"--target-tpot-ms is {target!r}: use milliseconds above 0, up to {_MAX_TPOT_MS}"
                )
            if self.memory_policy != "auto":
                raise StartupError("--target-tpot-ms steers --memory-policy auto: drop one of the two")
        tier = self.kv_offloading_size
        if tier is not None and (type(tier) not in (int, float) or not 0 <= tier <= _MAX_TIER_GIB):
            raise StartupError(
                f"--kv-offloading-size is {tier!r}: use a number of GiB from 0 (no tier) to {_MAX_TIER_GIB}"
            )
        if (share := self.gpu_memory_utilization) is not None:
            if type(share) not in (int, float) or not 0 < share <= 1:
                raise StartupError(f"--gpu-memory-utilization is {share!r}: use a share above 0, up to 1")
            if self.device_memory is not None:
                raise StartupError("--gpu-memory-utilization and --device-memory set the same cap: give one")
        if (self.memory_policy == "fixed") != (self.resident_experts is not None):
            raise StartupError(
                "--memory-policy fixed and --resident-experts go together: give both or neither"
            )
        if self.memory_policy == "resident" and self.expert_offload_limit:
            raise StartupError(
                "--memory-policy resident offloads nothing: drop --expert-offload-limit, or change the policy"
            )
