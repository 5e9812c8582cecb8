"""Granite 3's MoE models, which scale the embedding, the attention, the residual and the logits."""

from typing import Any

from rimuru.blocks.attention import AttentionBlock
from rimuru.blocks.mlp import MlpBlock, MlpNames
from rimuru.blocks.moe import ExpertNames, MoEBlock, SoftmaxRouting, separate, stacked
from rimuru.blocks.residual import PreNormResidual
from rimuru.models import positions, wiring
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def names(module: str) -> MlpNames:
    return MlpNames((f"{module}.input_linear.weight",), f"{module}.output_linear.weight")


def attention(config: ConfigValues, rope: positions.Extent = "whole") -> AttentionBlock:
    scale = config.scale("attention_multiplier")
    return wiring.attention(config, rope, scale=scale, **wiring.attention_biases(config))


def moe(config: ConfigValues, shared: MlpBlock | None = None) -> MoEBlock:
    module = "block_sparse_moe"
    # Granite takes the softmax of the top logits, which equals the renormalised softmax of all.
    routing = SoftmaxRouting(renormalise=True, modules=(f"{module}.router.layer", f"{module}.router"))
    stored_as = ExpertNames("stacked", names(module)), stacked(module), separate(module)
    return wiring.moe(
        config, "num_local_experts", "intermediate_size", routing=routing, stored_as=stored_as, shared=shared
    )


def multipliers(config: ConfigValues) -> dict[str, Any]:
    return {
        "embedding_scale": config.scale("embedding_multiplier"),
        "residual": PreNormResidual(config.scale("residual_multiplier")),
        "logit_scale": 1 / config.scale("logits_scaling"),
    }


def wire(config: ConfigValues) -> ModelSpec:
    layer = attention(config), moe(config)
    return wiring.decoder(config, (layer for _ in wiring.layer_numbers(config)), **multipliers(config))
