"""GLM-4.5 to 4.7: dense first layers, then experts under a sigmoid router, beside a shared one."""

from dataclasses import replace

from rimuru.blocks.mlp import MlpBlock, mlp_names
from rimuru.blocks.moe import SigmoidRouting
from rimuru.models import wiring
from rimuru.models.config_values import MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 151_552,
    "hidden_size": 4096,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 10_944,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}
_MAX_GROUPS = 32


def wire(config: ConfigValues) -> ModelSpec:
    attention = wiring.attention(
        config, rope="part", qkv_bias=config.switch("attention_bias"), qk_norm=config.switch("use_qk_norm")
    )
    moe = wiring.moe(config, "n_routed_experts", "moe_intermediate_size", routing=_routing(config))
    group, rest = divmod(moe.experts, config.get("n_group"))
    if rest or group < 2 or group * config.get("topk_group") < moe.top_k:
        wanted = "a divisor of the experts that leaves two in a group, and num_experts_per_tok in topk_group"
        raise config.invalid("n_group", wanted)
    if count := config.count("n_shared_experts", MAX_WIDTH // moe.width, least=0):
        moe = replace(moe, shared=MlpBlock(count * moe.width, mlp_names("mlp.shared_experts")))
    dense = config.count("first_k_dense_replace", MAX_LAYERS, least=0)
    layers = [
        (attention, wiring.mlp(config) if index < dense else moe) for index in wiring.layer_numbers(config)
    ]
    # Conversions often keep the draft layer's tensors and set its count to 0.
    drafts = max(config.count("num_nextn_predict_layers", MAX_LAYERS, least=0), 1)
    return wiring.decoder(config, layers, draft_layers=drafts)


def _routing(config: ConfigValues) -> SigmoidRouting:
    groups = config.count("n_group", _MAX_GROUPS)
    return SigmoidRouting(
        groups=groups,
        kept_groups=config.count("topk_group", groups),
        renormalise=config.switch("norm_topk_prob"),
        scale=config.scale("routed_scaling_factor"),
    )
