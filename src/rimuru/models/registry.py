"""The model families, by their config's `model_type`."""

import reprlib
from collections.abc import Mapping
from typing import Any, Protocol

from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues, text_config
from rimuru.models.families import (
    deepseek_v3,
    deepseek_v4,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm5_next,
    gpt_oss,
    granitemoe,
    granitemoehybrid,
    llama,
    minimax_m2,
    mixtral,
    nemotron_h,
    qwen2_moe,
    qwen3,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen4_exp,
)
from rimuru.models.spec import ModelSpec


class Family(Protocol):
    @property
    def DEFAULTS(self) -> Mapping[str, Any]:
        """transformers' values for the keys that a config leaves out."""

    def wire(self, config: ConfigValues) -> ModelSpec: ...


FAMILIES: dict[str, Family] = {
    "qwen3_moe": qwen3_moe,
    "qwen2_moe": qwen2_moe,
    "mixtral": mixtral,
    "granitemoe": granitemoe,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_next": qwen3_next,
    "qwen4_exp": qwen4_exp,
    "granitemoehybrid": granitemoehybrid,
    "gpt_oss": gpt_oss,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "deepseek_v3": deepseek_v3,
    "glm5_next": glm5_next,
    "gemma4": gemma4,
    "minimax_m2": minimax_m2,
    "nemotron_h": nemotron_h,
    "deepseek_v4": deepseek_v4,
    "qwen3": qwen3,
    "llama": llama,
}


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """`config` is a parsed config.json. Raises `StartupError` for a model that cannot be served exactly."""
    config = text_config(config)
    name = ConfigValues(config).get("model_type")
    # The language model, saved without the vision tower.
    if name in ("qwen3_5_moe_text", "qwen4_exp_text", "gemma4_text", "glm5_next_text"):
        name = name.removesuffix("_text")
    if not isinstance(name, str) or name not in FAMILIES:
        cause = (
            "config.json has no model_type"
            if name is None
            else f"the architecture {reprlib.repr(name)} (model_type in config.json) is not supported"
        )
        raise StartupError(f"{cause}: use a checkpoint of one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    return family.wire(ConfigValues({"model_type": name}, config, family.DEFAULTS))
