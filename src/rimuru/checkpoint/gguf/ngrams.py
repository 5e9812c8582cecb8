"""An n-gram table in a GGUF file, and the keys of the family that has one."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rimuru.blocks.ngrams import NgramBlock
from rimuru.checkpoint.gguf.header import GgufTensor
from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_HEADS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec
from rimuru.quant.tables import ROW_TYPES

logger = logging.getLogger(__name__)

TABLE, TABLE_SCALE = "per_layer_token_embd.weight", "per_layer_token_embd.scale"
_PUBLISHED_RATIO = 4


def ngram_config(values: ConfigValues, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    """The keys of a config.json that no single key of the file gives."""
    ratios = set(_numbers(values, "attention.compress_ratios")) - {0}
    if not ratios:  # the converter writes zeros where transformers has renamed the layers' types
        logger.info(
            "The file gives no attention.compress_ratios: assuming Qwen3.8-Flash-Next's %d, unless "
            "--hf-overrides gives another indexer_compress_ratio",
            _PUBLISHED_RATIO,
        )
    if len(ratios) > 1:
        raise values.invalid("attention.compress_ratios", "the same for all attention layers")
    config: dict[str, Any] = {"indexer_compress_ratio": max(ratios, default=_PUBLISHED_RATIO)}
    if not values.is_set("ple.layers"):
        return config
    layer, *others = _numbers(values, "ple.layers")
    if others:
        raise values.invalid("ple.layers", "one layer, since a file has one table")
    heads = (values.count("ple.ngram_size", MAX_HEADS) - 1) * values.count("ple.heads_per_ngram", MAX_HEADS)
    return config | {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": heads * values.count("embedding_length_per_layer_input", MAX_WIDTH),
        "ngram_vocab_size_base": _numbers(values, "ple.head_vocab_sizes")[0],
        # Padding to a multiple of the table's own rows gives that many, if they suffice.
        "make_ngram_vocab_size_divisible_by": tensors[TABLE].shape[0] if TABLE in tensors else 1,
    }


def with_stored_hashes(spec: ModelSpec, values: ConfigValues) -> ModelSpec:
    """A file has the multipliers, and not their seed."""

    def stored(_: int, block: NgramBlock) -> NgramBlock:
        for key, derived in (("ple.head_vocab_sizes", block.sizes), ("ple.head_offsets", block.offsets)):
            if _numbers(values, key) != derived:
                raise values.invalid(key, f"those of {len(derived)} heads whose sizes are successive primes")
        multipliers = _numbers(values, "ple.layer_multipliers")
        if len(multipliers) != len(block.multipliers) or max(multipliers) * spec.vocab_size >= 1 << 63:
            wanted = f"{len(block.multipliers)} numbers whose products with a token fit 63 bits"
            raise values.invalid("ple.layer_multipliers", wanted)
        return replace(block, multipliers=multipliers)

    return spec.with_blocks(NgramBlock, stored)


def check_table(block: NgramBlock, tensors: Mapping[str, GgufTensor], model: str) -> None:
    table, scale, shape = tensors.get(TABLE), tensors.get(TABLE_SCALE), (block.table_rows, block.row_values)
    if table is None or table.shape != shape or table.type.name not in ROW_TYPES:
        found = "missing" if table is None else f"{list(table.shape)} in {table.type.name}"
        raise StartupError(
            f"{TABLE!r} of {model} is {found}, but must be {list(shape)} in one of {', '.join(ROW_TYPES)}: "
            "use another release or quantisation of the model"
        )
    if scale is not None and (scale.type.name, scale.shape) != ("F32", (1,)):
        raise StartupError(f"{TABLE_SCALE!r} of {model} is not one F32: use another release of the model")


def _numbers(values: ConfigValues, key: str) -> tuple[int, ...]:
    found = values.get(key)
    if not isinstance(found, list) or not found or any(type(each) is not int or each < 0 for each in found):
        raise values.invalid(key, "a list of whole numbers")
    return tuple(found)
