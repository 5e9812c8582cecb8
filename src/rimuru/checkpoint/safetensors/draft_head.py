"""A draft head in safetensors files. Qwen's tensors are read as if they had DeepSeek's names."""

import re
from dataclasses import dataclass, replace

from rimuru.blocks.moe import MoEBlock
from rimuru.models.schemes import Scheme
from rimuru.models.spec import ModelSpec
from rimuru.quant.codecs import ROUNDINGS
from rimuru.quant.formats import ExpertFormats

_QWEN = re.compile(r"(?:model\.(?:language_model\.)*)?mtp\.(.+)")
_STARTS = {
    "layers.0.": "",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "fc.": "eh_proj.",
    "fc_": "fc_",
    "norm.": "shared_head.norm.",
    "hyper_connection_mixer.": "shared_head.hyper_connection_mixer.",
}


@dataclass(frozen=True)
class HeadNames:
    layer: str  # how the names of the layer after the model's last begin

    def __call__(self, name: str) -> str:
        if found := _QWEN.fullmatch(name):
            for old, new in _STARTS.items():
                if found[1].startswith(old):
                    return self.layer + new + found[1].removeprefix(old)
        return name

    def in_scheme(self, scheme: Scheme) -> Scheme:
        return replace(scheme, by_module=tuple((self(module), own) for module, own in scheme.by_module))


def with_rounded_head(spec: ModelSpec) -> ModelSpec:
    """Quantised releases often leave the head's experts plain. They are rounded, which changes only drafts.

    The pool would otherwise hold all of them for good, as the only layer of a page class.
    """
    *_, model, head = (None, None, *spec.expert_formats)
    if not (model and head) or any(own.quantised for own in head) or not all(own.quantised for own in model):
        return spec
    if not all(own.code in ROUNDINGS for own in model):
        model = ExpertFormats(*[ROUNDINGS["int4"]((spec.expert_hidden, spec.expert_width))] * 2)
    return spec.with_blocks(
        MoEBlock, lambda layer, block: block.with_formats(model) if layer == spec.own_layers else block
    )
