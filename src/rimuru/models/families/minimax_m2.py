"""MiniMax-M2: Mixtral's layout with a sigmoid router, and norms that span all of attention's heads."""

from rimuru.blocks.moe import SigmoidRouting
from rimuru.models import wiring
from rimuru.models.config_values import MAX_HEAD_SIZE, ConfigValues
from rimuru.models.families import mixtral
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 200_064,
    "hidden_size": 3072,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 1536,
    "max_position_embeddings": 196_608,
    "rope_theta": 5e6,
}
# The releases' own code reads these keys, and transformers takes these values for granted.
_FIXED = {
    "qk_norm_type": "per_layer",
    "use_qk_norm": True,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
}
_ROUTING = SigmoidRouting(
    groups=1,
    kept_groups=1,
    renormalise=True,
    scale=1.0,
    matrix=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
    bias=("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"),
)


def wire(config: ConfigValues) -> ModelSpec:
    config.require(_FIXED)
    if config.get("attn_type_list") not in (None, [1] * len(wiring.layer_numbers(config))):
        raise config.invalid("attn_type_list", "a 1 for each layer, since all must have full attention")
    if config.is_set("rotary_dim"):
        size = config.count("head_dim", MAX_HEAD_SIZE)
        config = config.over({"partial_rotary_factor": config.count("rotary_dim", size) / size})
    attention = wiring.attention(config, "part", joint_norm=True)
    if config.get("rotary_dim") not in (None, attention.rope.rotated):
        raise config.invalid("rotary_dim", f"{attention.rope.rotated}, as partial_rotary_factor has it")
    moe = wiring.moe(
        config, "num_local_experts", "intermediate_size", routing=_ROUTING, stored_as=mixtral.EXPERTS
    )
    return wiring.decoder(config, ((attention, moe) for _ in wiring.layer_numbers(config)), windowed=True)
