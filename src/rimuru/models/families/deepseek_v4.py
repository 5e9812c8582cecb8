"""DeepSeek-V4: compressed attention, Sinkhorn streams, and experts that the first layers look up by token."""

from dataclasses import replace
from typing import Any

from rimuru.blocks.attention import Rope, Yarn
from rimuru.blocks.compressed_attention import CompressedAttentionBlock, Compressor, WeightedIndexer
from rimuru.blocks.mlp import MlpBlock, mlp_names
from rimuru.blocks.moe import HashRouting, MoEBlock, SigmoidRouting, separate, stacked
from rimuru.models import positions, wiring
from rimuru.models.config_values import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import Activation

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}
# Keys for which no other value is implemented.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "attention_bias": False,
    "mlp_bias": False,
}
DEFAULTS = {
    **wiring.COMMON_DEFAULTS,
    "vocab_size": 129_280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 1_048_576,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_rope_theta": 160_000.0,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_hash_layers": 3,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
_MAX_HEAD_SIZE, _MAX_INDEX_HEADS, _MAX_INDEX_SIZE, _MAX_ENTRY_TOKENS, _MAX_WINDOW = 512, 64, 128, 256, 4096


def _compressor_names(module: str, stored: str) -> dict[str, str]:
    parts = {"kv_proj": "wkv", "gate_proj": "wgate", "kv_norm": "norm", "position_bias": "ape"}
    return {f"{module}.{own}": f"{stored}.{part}" for own, part in parts.items()}


# The releases' names. transformers saves a mix of those and its own, and misspells the latent's norm.
_RESPELLINGS = (
    *{
        "embed_tokens": "embed",
        "lm_head": "head",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        **{f"self_attn.{name}_proj": f"attn.w{name}" for name in ("q_a", "q_b", "kv", "o_a", "o_b")},
        "self_attn.q_a_norm": "attn.q_norm",
        "self_attn.kv_norm": "attn.kv_norm",
        "self_attn.sinks": "attn.attn_sink",
        **_compressor_names("self_attn.compressor", "attn.compressor"),
        **_compressor_names("self_attn.compressor.indexer", "attn.indexer.compressor"),
        "self_attn.compressor.indexer.q_b_proj": "attn.indexer.wq_b",
        "self_attn.compressor.indexer.scorer": "attn.indexer",
        "mlp.gate.e_score_correction_bias": "ffn.gate.bias",
        "mlp.gate": "ffn.gate",
        "mlp.shared_experts.gate_proj": "ffn.shared_experts.w1",
        "mlp.shared_experts.up_proj": "ffn.shared_experts.w3",
        "mlp.shared_experts.down_proj": "ffn.shared_experts.w2",
    }.items(),
    ("self_attn.kv_norm", "attn.norm"),
)


def wire(config: ConfigValues) -> ModelSpec:
    config.require(_FIXED)
    moe = _moe(config)
    by_token = replace(moe, routing=HashRouting(wiring.vocab_size(config), moe.top_k, _scale(config)))
    layers = [
        (_attention(config, kind), by_token if hashed else moe)
        for kind, hashed in zip(_layer_types(config), _hashed(config), strict=True)
    ]
    residual = wiring.sinkhorn_streams(config, weighs_final=True)
    return wiring.decoder(config, layers, residual=residual, respellings=_RESPELLINGS)


def _scale(config: ConfigValues) -> float:
    return config.scale("routed_scaling_factor")


def _moe(config: ConfigValues) -> MoEBlock:
    moe = wiring.moe(
        config,
        "n_routed_experts",
        "moe_intermediate_size",
        routing=SigmoidRouting(
            groups=1, kept_groups=1, renormalise=True, scale=_scale(config), scoring="sqrtsoftplus"
        ),
        stored_as=(separate("ffn", "w1", "w3", "w2"), separate("mlp"), stacked("mlp")),
        activation=Activation("clamped_silu", config.scale("swiglu_limit")),
    )
    return replace(moe, shared=MlpBlock(moe.width, mlp_names("mlp.shared_experts"), moe.activation))


def _by_layer(config: ConfigValues, key: str, known: tuple[Any, ...]) -> list[Any]:
    """The list may go on for the layers that draft."""
    listed, count = config.get(key), len(wiring.layer_numbers(config))
    if (
        not isinstance(listed, list)
        or len(listed) < count
        or any(each not in known for each in listed[:count])
    ):
        wanted = f"a list of at least {count} (num_hidden_layers) from {', '.join(map(str, known))}"
        raise config.invalid(key, wanted)
    return listed[:count]


def _layer_types(config: ConfigValues) -> list[str]:
    if config.is_set(key := "layer_types"):
        kinds = _by_layer(config, key, tuple(_BY_RATIO.values()))
    elif config.is_set(key := "compress_ratios"):
        kinds = [_BY_RATIO[ratio] for ratio in _by_layer(config, key, tuple(_BY_RATIO))]
    else:
        kinds = [_SPARSE if layer > 1 and layer % 2 else _HEAVY for layer in wiring.layer_numbers(config)]
    if set(kinds) == {_SLIDING}:
        raise config.invalid(key, "a list in which some layer compresses")
    return kinds


def _hashed(config: ConfigValues) -> list[bool]:
    if config.is_set("mlp_layer_types"):
        return [kind == "hash_moe" for kind in _by_layer(config, "mlp_layer_types", ("hash_moe", "moe"))]
    count = config.count("num_hash_layers", MAX_LAYERS, least=0)
    return [layer < count for layer in wiring.layer_numbers(config)]


def _attention(config: ConfigValues, kind: str) -> CompressedAttentionBlock:
    heads, size = config.count("num_attention_heads", MAX_HEADS), _even(config, "head_dim", _MAX_HEAD_SIZE, 2)
    block = CompressedAttentionBlock(
        heads=heads,
        head_size=size,
        query_rank=config.count("q_lora_rank", MAX_WIDTH),
        groups=config.divisor("o_groups", heads, "num_attention_heads"),
        group_rank=config.count("o_lora_rank", MAX_WIDTH),
        window=config.count("sliding_window", _MAX_WINDOW, least=2),
        rope=_rope(config, size, compresses=kind != _SLIDING),
    )
    if kind == _SLIDING:
        return block
    rates = ConfigValues(config.mapping("compress_rates"), {name: ratio for ratio, name in _BY_RATIO.items()})
    older = "compress_rate_csa" if kind == _SPARSE else "compress_rate_hca"
    values, key = (config, older) if config.is_set(older) else (rates, kind)
    block = replace(block, compressor=Compressor(values.count(key, _MAX_ENTRY_TOKENS, 2), kind == _SPARSE))
    if kind == _HEAVY:
        return block
    index_size = _even(config, "index_head_dim", _MAX_INDEX_SIZE, block.rope.rotated)
    index_heads, most = config.count("index_n_heads", _MAX_INDEX_HEADS), config.count("index_topk", MAX_WIDTH)
    return replace(block, indexer=WeightedIndexer(index_heads, index_size, most))


def _even(config: ConfigValues, key: str, most: int, least: int) -> int:
    if config.count(key, most, least) % 2:
        raise config.invalid(key, "even")
    return config.get(key)


def _rope(config: ConfigValues, size: int, compresses: bool) -> Rope:
    """Only layers that compress have any scaling, and YaRN leaves their cosines and sines as they are."""
    if not config.is_set("partial_rotary_factor"):
        stated = config.is_set("qk_rope_head_dim")
        part = _even(config, "qk_rope_head_dim", size, 2) / size if stated else 1 / 8
        config = config.under({"partial_rotary_factor": part})
    config, by_kind = config.over({"attention_factor": 1.0}), ConfigValues(config.mapping("rope_parameters"))
    if by_kind.is_set("main") and by_kind.is_set("compress"):
        if config.is_set("rope_scaling"):
            raise config.invalid(
                "rope_scaling", "absent, since rope_parameters has each layer type's settings"
            )
        own = by_kind.mapping("compress" if compresses else "main")
        rope = positions.read_rope(config.under({"rope_parameters": own}), size, "part")
    elif compresses:
        rope = positions.read_rope(config, size, "part")._replace(theta=config.scale("compress_rope_theta"))
    else:
        rope = positions.read_rope(config, size, "part")._replace(scaling=None)
    if isinstance(yarn := rope.scaling, Yarn):
        if yarn.attention_factor != 1:
            raise ConfigValues(yarn._asdict()).invalid("attention_factor", "1 in this family")
        if rope.theta <= 1:
            raise config.invalid("compress_rope_theta", "above 1 for YaRN")
    return rope._replace(tabled=False)
