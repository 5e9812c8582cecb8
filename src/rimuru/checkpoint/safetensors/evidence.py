"""What the names of a checkpoint's tensors tell that its config does not, or tells wrongly."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import product

from rimuru.blocks.attention import AttentionBlock
from rimuru.blocks.recurrent import KimiDeltaBlock
from rimuru.checkpoint.safetensors.layout import model_prefix
from rimuru.models.spec import EMBEDDING_TENSOR, HEAD_TENSOR, ModelSpec

_BITSANDBYTES = re.compile(r"\.(absmax|SCB|quant_state\.\w+)\Z")
# As llm-compressor, ModelOpt and two generations of AutoFP8 store them, with `k` or `v` for the braces.
_KV_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def lacks_bitsandbytes(names: Collection[str]) -> bool:
    """Merging a QLoRA adapter leaves plain tensors under the config of the quantised base."""
    return bool(names) and not any(map(_BITSANDBYTES.search, names))


def with_stored_extras(spec: ModelSpec, names: Collection[str]) -> ModelSpec:
    prefix = model_prefix(names, spec)
    embedding = tuple(prefix + name for name in spec.spellings(EMBEDDING_TENSOR))
    if HEAD_TENSOR in names and any(name.startswith(embedding) for name in names):
        spec = replace(spec, tied_head=False)  # training may have parted them, whatever the config says

    if any(name.endswith(".self_attn.conv1d.weight") for name in names):
        spec = spec.with_blocks(KimiDeltaBlock, lambda _, block: replace(block, joined_conv=True))

    def with_kv_scales(layer: int, block: AttentionBlock) -> AttentionBlock:
        for module, pattern in product(spec.spellings("self_attn."), _KV_SCALES):
            pair = tuple(f"{module}{pattern.format(letter)}" for letter in "kv")
            if block.window is None and all(f"{prefix}layers.{layer}.{name}" in names for name in pair):
                return replace(block, kv_scales=pair)
        return block

    return spec.with_blocks(AttentionBlock, with_kv_scales)
