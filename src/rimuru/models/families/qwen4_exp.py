"""Qwen3.8-Flash-Next: Qwen3.5 with gated residual streams, sparse attention and an n-gram table."""

from dataclasses import replace

from rimuru.blocks.attention import AttentionBlock
from rimuru.blocks.indexer import MeanIndexer
from rimuru.blocks.recurrent import GatedDeltaBlock
from rimuru.blocks.residual import GatedStreamsResidual
from rimuru.models import ngram_wiring
from rimuru.models.config_values import MAX_WIDTH, ConfigValues
from rimuru.models.families import qwen3_5_moe, qwen3_next
from rimuru.models.spec import ModelSpec

DEFAULTS = {
    **qwen3_5_moe.DEFAULTS,
    **ngram_wiring.DEFAULTS,
    "partial_rotary_factor": 1.0,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_MAX_STREAMS, _MAX_INDEX_HEADS, _MAX_INDEX_SIZE, _MAX_ENTRY_TOKENS = 16, 64, 256, 16
_SAVED_AS = "qwen_sparse_attention", "indexed_attention"  # by transformers 5.17 and 5.27


def wire(config: ConfigValues) -> ModelSpec:
    qwen3_5_moe.require_output_gate(config)
    if config.get("output_gate_type") not in (None, "silu", "sigmoid"):
        raise config.invalid("output_gate_type", "'sigmoid' or 'silu'")
    sigmoid = config.get("output_gate_type") == "sigmoid"
    streams = config.count("hc_count", _MAX_STREAMS, least=2)
    with_experts = config.under({"decoder_sparse_step": 1, "mlp_only_layers": None})
    spec = qwen3_next.wire(with_experts, grouped=False, attends_as=_SAVED_AS)
    spec = spec.with_blocks(GatedDeltaBlock, lambda _, block: replace(block, sigmoid_gate=sigmoid))
    spec = spec.with_blocks(AttentionBlock, lambda _, block: replace(block, indexer=_indexer(config, block)))
    residual = GatedStreamsResidual(streams=streams, rank=config.count("hc_lowrank", MAX_WIDTH))
    # The head has no indexer, whose state its passes would have to roll back. So it sees every token.
    head = spec.draft_head and replace(spec.draft_head, residual=residual, split=True)
    return ngram_wiring.with_ngrams(replace(spec, residual=residual, draft_head=head), config, streams)


def _indexer(config: ConfigValues, attention: AttentionBlock) -> MeanIndexer:
    config.count("indexer_kv_heads", 1)
    size = config.count("indexer_head_dim", _MAX_INDEX_SIZE, least=attention.rope.rotated)
    if size % 2:
        raise config.invalid("indexer_head_dim", "even")
    entry_tokens = config.count("indexer_compress_ratio", _MAX_ENTRY_TOKENS)
    most_chosen, rest = divmod(config.count("indexer_budget", MAX_WIDTH), entry_tokens)
    if rest:
        raise config.invalid("indexer_budget", f"a multiple of indexer_compress_ratio ({entry_tokens})")
    heads = config.count("indexer_n_heads", _MAX_INDEX_HEADS)
    return MeanIndexer(heads=heads, size=size, entry_tokens=entry_tokens, most_chosen=most_chosen)
