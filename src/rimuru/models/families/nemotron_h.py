"""Nemotron-H: each layer is Mamba2, attention without positions, or an MLP or experts without a gate."""

from collections.abc import Callable
from typing import Any

from rimuru.blocks.block import Block
from rimuru.blocks.mlp import MlpBlock, MlpNames
from rimuru.blocks.moe import ExpertNames, LatentMoEBlock, MoEBlock
from rimuru.blocks.recurrent import Mamba2Block
from rimuru.models import wiring
from rimuru.models.config_values import (
    MAX_CONV_TAPS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    ConfigValues,
)
from rimuru.models.families import granitemoehybrid
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import RELU2

_UNSUPPORTED = ("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias", "residual_in_fp32")
DEFAULTS = dict.fromkeys(_UNSUPPORTED, False) | {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "hybrid_override_pattern": "ME*-",
    "tie_word_embeddings": False,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "mamba_hidden_act": "silu",
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "mlp_hidden_act": "relu2",
    "intermediate_size": 21_504,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "n_shared_experts": 1,
    "moe_shared_expert_intermediate_size": 7688,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), "M"),
    **dict.fromkeys(("attention", "full_attention"), "*"),
    "moe": "E",
    "mlp": "-",
}
_RESPELLINGS = (
    ("embed_tokens.", "embeddings."),
    ("norm.", "norm_f."),
    *((norm, "norm.") for norm in ("input_layernorm.", "post_attention_layernorm.")),
    *((module, "mixer.") for module in ("self_attn.", "mamba.", "mlp.")),
)


def wire(config: ConfigValues) -> ModelSpec:
    for key in _UNSUPPORTED:
        if config.switch(key):
            raise config.invalid(key, "false, the only value supported")
    pattern = _pattern(config)
    blocks = {letter: build(config) for letter, build in _BLOCKS.items() if letter in pattern}
    return wiring.decoder(
        config.under({"rms_norm_eps": config.scale("layer_norm_epsilon")}),
        ((blocks[letter],) for letter in pattern),
        windowed=True,
        activation=("mlp_hidden_act", "relu2"),
        respellings=_RESPELLINGS,
    )


def _pattern(config: ConfigValues) -> str:
    """A letter for each layer. As in transformers, this gives their number, whatever else does."""
    listed = config.is_set("layers_block_type")
    key, letters = ("layers_block_type", _LETTERS) if listed else ("hybrid_override_pattern", _SAME_LETTERS)
    kinds = config.get(key)
    known = isinstance(kinds, list if listed else str) and all(kind in tuple(letters) for kind in kinds)
    if (
        not known
        or len(kinds) > MAX_LAYERS
        or "*" not in (pattern := "".join(map(letters.__getitem__, kinds)))
    ):
        raise config.invalid(
            key, f"up to {MAX_LAYERS} of {' '.join(letters)}, with some attention among them"
        )
    return pattern


def _mamba2(config: ConfigValues) -> Mamba2Block:
    """`time_step_min` only bounds the first weights of training, though transformers 5.17 applies it."""

    def spelled(key: str, older: str) -> str:
        return older if config.is_set(older) else key

    granitemoehybrid.require_no_step_limit(config, spelled("time_step_limit", "mamba_dt_limit"))
    if config.get("mamba_hidden_act") not in wiring.SILU_KEY[1:]:
        raise config.invalid("mamba_hidden_act", "'silu', the only activation supported")
    heads = config.count("mamba_num_heads", MAX_HEADS)
    return Mamba2Block(
        key_heads=config.divisor(spelled("n_groups", "mamba_n_groups"), heads, "mamba_num_heads"),
        value_heads=heads,
        key_size=config.count("ssm_state_size", MAX_HEAD_SIZE),
        value_size=config.count("mamba_head_dim", MAX_HEAD_SIZE),
        conv_taps=config.count(spelled("conv_kernel", "mamba_d_conv"), MAX_CONV_TAPS, least=2),
        conv_bias=config.switch(spelled("use_conv_bias", "mamba_conv_bias")),
    )


def _names(module: str, ending: str = ".weight") -> MlpNames:
    return MlpNames((f"{module}.up_proj{ending}",), f"{module}.down_proj{ending}")


def _mlp(config: ConfigValues, key: str = "intermediate_size", module: str = "mlp") -> MlpBlock:
    return MlpBlock(config.count(key, MAX_WIDTH), _names(module), RELU2)


def _moe(config: ConfigValues) -> MoEBlock:
    if config.get("n_shared_experts") != 1:
        raise config.invalid("n_shared_experts", "1, the only value supported")
    latent: dict[str, Any] = {}
    if config.is_set("moe_latent_size"):
        latent = {"kind": LatentMoEBlock, "latent": config.count("moe_latent_size", MAX_WIDTH)}
    return wiring.sigmoid_moe(
        config,
        activation=RELU2,
        stored_as=(
            ExpertNames("separate", _names("mixer.experts.{}")),
            ExpertNames("stacked", _names("mixer.experts", ending="")),
        ),
        shared=_mlp(config, "moe_shared_expert_intermediate_size", "mlp.shared_experts"),
        **latent,
    )


_BLOCKS: dict[str, Callable[[ConfigValues], Block]] = {
    "M": _mamba2,
    "*": lambda config: wiring.attention(config, "none"),
    "E": _moe,
    "-": _mlp,
}
_SAME_LETTERS = {letter: letter for letter in _BLOCKS}
