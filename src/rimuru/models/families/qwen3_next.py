"""Qwen3-Next: Gated DeltaNet layers between layers of gated attention."""

from rimuru.blocks.draft_head import DraftHead
from rimuru.blocks.recurrent import GatedDeltaBlock
from rimuru.models import wiring
from rimuru.models.config_values import MAX_CONV_TAPS, MAX_HEAD_SIZE, MAX_HEADS, ConfigValues
from rimuru.models.families import qwen2_moe, qwen3
from rimuru.models.spec import ModelSpec

DEFAULTS = qwen2_moe.QWEN_DEFAULTS | {
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def wire(config: ConfigValues, grouped: bool = True, attends_as: tuple[str, ...] = ()) -> ModelSpec:
    """`attends_as` are further names that `layer_types` may give attention."""
    if config.is_set("layer_types"):
        full, recurrent = wiring.HYBRID_TYPES
        attends = wiring.layer_types(config, full + attends_as, recurrent)
    else:
        numbers = wiring.layer_numbers(config)
        interval = config.count("full_attention_interval", len(numbers))
        attends = [(index + 1) % interval == 0 for index in numbers]
    attention = qwen3.attention(config, rope="part", gated=True)
    mixers = [attention if own else _gated_delta(config, grouped) for own in attends]
    layers = list(zip(mixers, qwen2_moe.feed_forwards(config, shared_expert=True), strict=True))
    head = DraftHead((attention, layers[-1][1]))
    return wiring.decoder(config, layers, norms_add_one=True, draft_head=head)


def _gated_delta(config: ConfigValues, grouped: bool) -> GatedDeltaBlock:
    value_heads = config.count("linear_num_value_heads", MAX_HEADS)
    return GatedDeltaBlock(
        key_heads=config.divisor("linear_num_key_heads", value_heads, "linear_num_value_heads"),
        value_heads=value_heads,
        key_size=config.count("linear_key_head_dim", MAX_HEAD_SIZE),
        value_size=config.count("linear_value_head_dim", MAX_HEAD_SIZE),
        conv_taps=config.count("linear_conv_kernel_dim", MAX_CONV_TAPS, least=2),
        grouped=grouped,
    )
