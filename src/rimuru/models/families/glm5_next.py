"""GLM-5.3-Flash: Kimi delta attention between layers of sparse latent attention, on four residual streams."""

from dataclasses import replace

from rimuru.blocks.draft_head import DraftHead
from rimuru.blocks.indexer import GatedIndexer
from rimuru.blocks.recurrent import KimiDeltaBlock
from rimuru.models import wiring
from rimuru.models.config_values import MAX_CONV_TAPS, MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH, ConfigValues
from rimuru.models.families import deepseek_v3, glm4_moe
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import Activation

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154_880,
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "num_attention_heads": 64,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "max_position_embeddings": 1_048_576,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 12_288,
    "n_routed_experts": 288,
    "n_group": 1,
    "topk_group": 1,
    "swiglu_limit": 10.0,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_kpool": 16,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
}
_FIXED = deepseek_v3.FIXED | {
    "mhc": True,
    "mla_use_nope": True,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
    "index_topk_freq": 1,
    "moe_router_dtype": "float32",
}
_ATTENDS_AS = "deepseek_sparse_attention", "indexed_attention", "full_attention"
# The releases keep KDA's settings in `linear_attn_config`, and transformers under the keys on the right.
_NESTED_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_LOWEST_DECAY = -5  # of a token, as a logarithm. With less, a chunk's factors would overflow float32
_MAX_INDEX_HEADS, _MAX_ENTRY_TOKENS = 64, 16


def wire(config: ConfigValues) -> ModelSpec:
    config.require(_FIXED)
    if config.is_set("layer_types"):
        attends = wiring.layer_types(config, _ATTENDS_AS, ("linear_attention",))
    else:
        attends = [index % 4 == 3 for index in wiring.layer_numbers(config)]
    if not config.is_set("q_lora_rank"):
        raise config.invalid("q_lora_rank", "a whole number, since the indexer reads the queries' latent")
    attention = deepseek_v3.attention(config, rotates=False, eps=config.scale("rms_norm_eps"))
    sparse, delta = replace(attention, indexer=_indexer(config)), _kimi_delta(config)
    mlps = glm4_moe.feed_forwards(config, Activation("clamped_silu", config.scale("swiglu_limit")))
    residual = wiring.sinkhorn_streams(config, weighs_final=False)
    layers = ((sparse if own else delta, mlp) for own, mlp in zip(attends, mlps, strict=True))
    head = DraftHead((attention, mlps[-1]))  # with one stream, and like Flash-Next's without its indexer
    return wiring.decoder(
        config, layers, residual=residual, draft_layers=glm4_moe.draft_layers(config), draft_head=head
    )


def _kimi_delta(config: ConfigValues) -> KimiDeltaBlock:
    nested = config.mapping("linear_attn_config")
    config = config.under({key: nested[own] for own, key in _NESTED_KEYS.items() if own in nested})
    bound = config.get("linear_lower_bound")
    if type(bound) not in (int, float) or not _LOWEST_DECAY <= bound < 0:
        raise config.invalid(
            "linear_lower_bound", f"(as gate_lower_bound) below 0 and at least {_LOWEST_DECAY}"
        )
    heads, size = config.count("linear_num_heads", MAX_HEADS), config.count("linear_head_dim", MAX_HEAD_SIZE)
    return KimiDeltaBlock(
        key_heads=heads,
        value_heads=heads,
        key_size=size,
        value_size=size,
        conv_taps=config.count("linear_conv_kernel_dim", MAX_CONV_TAPS, least=2),
        sigmoid_gate=True,
        decay_floor=float(bound),
    )


def _indexer(config: ConfigValues) -> GatedIndexer:
    if config.is_set("indexer_types"):
        wiring.layer_types(config, ("full",), (), "indexer_types")
    elif config.is_set("index_topk_pattern"):
        raise config.invalid("index_topk_pattern", "absent, since every layer must have its own indexer")
    entry_tokens = config.count("index_kpool", _MAX_ENTRY_TOKENS, least=2)
    most_chosen, rest = divmod(config.count("index_topk", MAX_WIDTH), entry_tokens)
    if rest:
        raise config.invalid("index_topk", f"a multiple of index_kpool ({entry_tokens})")
    return GatedIndexer(
        heads=config.count("index_n_heads", _MAX_INDEX_HEADS),
        size=config.count("index_head_dim", MAX_HEAD_SIZE),
        entry_tokens=entry_tokens,
        most_chosen=most_chosen,
    )
