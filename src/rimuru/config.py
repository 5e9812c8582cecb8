"""The engine's settings. Each field is a flag of `rimuru serve` and an argument of `LLM`."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.dataclasses import dataclass

from rimuru.errors import StartupError
from rimuru.speculative import SpeculativeConfig

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
MEMORY_POLICIES = ("auto", "threshold", "fixed", "resident")
EXPERT_LOADINGS = ("auto", "demand", "stream")

_MAX_TIER_GIB = 512
_MAX_TPOT_MS = 60_000


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


# A field's description is the remedy for a bad value.
def _choice(*choices: str) -> Any:
    return Field(
        default=choices[0], pattern=f"^({'|'.join(choices)})$", description=f"use one of {', '.join(choices)}"
    )


def _whole(low: int, high: int, default: int | None = None) -> Any:
    return Field(default=default, ge=low, le=high, description=f"use a whole number from {low} to {high}")


def _file_name(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    if not isinstance(text := os.fspath(name), str) or not text or "\0" in text:
        raise ValueError(name)
    return name


_FileName = Annotated[str | InstanceOf[os.PathLike], AfterValidator(_file_name)]
_Speculative = Annotated[
    InstanceOf[SpeculativeConfig] | None,
    BeforeValidator(lambda given: SpeculativeConfig.read(given) if isinstance(given, dict) else given),
]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))
class EngineConfig:
    """`None` and "auto" leave a choice to the engine. Sizes are in bytes."""

    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|cuda(:[0-9]{1,3})?)$",
        description="use auto, cpu, cuda or cuda:N",
    )
    tensor_parallel_size: int = _whole(1, 64, default=1)
    dtype: str = _choice("auto", *DTYPE_BYTES)
    quantization: str | None = Field(default=None, description="give a format's name")
    dense_quantization: str | None = Field(
        default=None, pattern="^(int8|fp8)$", description="use int8 or fp8"
    )
    kv_cache_dtype: str = _choice("auto", "fp8", "fp8_e4m3")
    host_memory: int | None = _whole(1, 1 << 44)
    expert_host_memory: int | None = _whole(1, 1 << 44)
    repack_dir: _FileName | None = Field(default=None, description="give a folder's name")
    device_memory: int | None = _whole(1, 1 << 39)
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="use a share above 0, up to 1"
    )
    pool_memory: int | None = _whole(1, 1 << 39)
    max_model_len: int | None = _whole(2, 1 << 24)
    max_num_seqs: int | None = _whole(1, 1 << 16)
    max_num_batched_tokens: int | None = _whole(1, 1 << 16)
    memory_policy: str = _choice(*MEMORY_POLICIES)
    resident_experts: int | None = _whole(1, 1 << 24)
    expert_offload_limit: int | None = _whole(0, 1 << 24)
    target_tpot_ms: float | None = Field(
        default=None, gt=0, le=_MAX_TPOT_MS, description=f"use milliseconds above 0, up to {_MAX_TPOT_MS}"
    )
    expert_loading: str = _choice(*EXPERT_LOADINGS)
    expert_packing: str = _choice("auto", "on", "off")
    expert_cache: str = _choice("auto", "adaptive", "static")
    expert_profile: _FileName | None = Field(default=None, description="give a file's name")
    save_expert_profile: _FileName | None = Field(default=None, description="give a file's name")
    cpu_threads: int | None = _whole(0, 1024)
    enable_prefix_caching: bool = Field(default=True, description="use True or False")
    kv_offloading_size: float | None = Field(
        default=None,
        ge=0,
        le=_MAX_TIER_GIB,
        description=f"use a number of GiB from 0 (no tier) to {_MAX_TIER_GIB}",
    )
    mmproj: _FileName | None = Field(default=None, description="give a file's name")
    language_model_only: bool = Field(default=False, description="use True or False")
    speculation: bool | None = Field(default=None, description="use True or False")
    speculative_config: _Speculative = Field(default=None, description="give a JSON object, as for vLLM")
    enforce_eager: bool = Field(default=False, description="use True or False")
    enable_sleep_mode: bool = Field(default=False, description="use True or False")
    seed: int | None = _whole(-(1 << 63), (1 << 64) - 1)

    @field_validator("*", mode="wrap")
    @classmethod
    def _name_the_flag(cls, value: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return check(value)
        except ValidationError:
            name = str(info.field_name)
            remedy = vars(cls)["__pydantic_fields__"][name].description
            raise StartupError(f"{flag(name)} is {value!r}: {remedy}") from None

    @property
    def keeps_scores(self) -> bool:
        """Otherwise the resident experts are always the first of the order that they started in."""
        if self.expert_cache == "auto":
            return self.memory_policy != "threshold"
        return self.expert_cache == "adaptive"

    @property
    def speculates(self) -> bool:
        """If the model can."""
        return self.speculation is not False

    @property
    def asks_for_drafts(self) -> bool:
        """Drafts that are only the default must not cost a download, or slow the reading of a disk."""
        return bool(self.speculation) or self.speculative_config is not None

    def dtype_for(self, stored: str) -> str:
        """Of a model whose checkpoint names that one."""
        return stored if self.dtype == "auto" else self.dtype

    def __post_init__(self) -> None:
        if not self.keeps_scores and self.save_expert_profile is not None:
            cause = "--expert-cache static" if self.expert_cache == "static" else "--memory-policy threshold"
            raise StartupError(
                f"{cause} keeps no scores, so it learns nothing: "
                "drop --save-expert-profile, or give --expert-cache adaptive"
            )
        if self.enable_sleep_mode and self.tensor_parallel_size > 1:
            raise StartupError(
                "A model on several GPUs cannot sleep: drop --enable-sleep-mode and --sleep-idle-seconds, "
                "or --tensor-parallel-size"
            )
        if self.language_model_only and self.mmproj is not None:
            raise StartupError("--language-model-only leaves out the tower in --mmproj: drop one of the two")
        if self.speculative_config is not None and self.speculation is False:
            raise StartupError(
                "--speculative-config asks for drafts, and --no-speculation for none: give one"
            )
        if self.target_tpot_ms is not None and self.memory_policy != "auto":
            raise StartupError("--target-tpot-ms steers --memory-policy auto: drop one of the two")
        if self.gpu_memory_utilization is not None and self.device_memory is not None:
            raise StartupError("--gpu-memory-utilization and --device-memory set the same cap: give one")
        if (self.memory_policy == "fixed") != (self.resident_experts is not None):
            raise StartupError(
                "--memory-policy fixed and --resident-experts go together: give both or neither"
            )
        if self.memory_policy == "resident" and self.expert_offload_limit:
            raise StartupError(
                "--memory-policy resident offloads nothing: drop --expert-offload-limit, or change the policy"
            )
