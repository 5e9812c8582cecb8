"""`--quantization`: a source whose routed experts are quantised as they load. Only `open` imports torch."""

import reprlib
from dataclasses import dataclass
from pathlib import Path

from rimuru.checkpoint.shards import check_shard
from rimuru.checkpoint.source import WHOLE, ModelSource, Shard, Weights
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.quant.codecs import ROUNDINGS
from rimuru.quant.formats import Format

# vLLM's scripts name a kernel for the checkpoint's scheme in this flag.
_KERNEL_NAMES = {
    "gptq": ("gptq_marlin", "moe_wna16"),
    "awq": ("awq_marlin", "moe_wna16"),
    "modelopt": ("modelopt_fp4", "modelopt_mixed"),
}


def with_quantization(source: ModelSource, name: str | None) -> ModelSource:
    """`source` itself, unless some of its experts are plain and `name` says how to quantise them."""
    spec = source.spec()
    formats = {format for own in spec.expert_formats for format in own}
    stored = sorted((format for format in formats if format.quantised), key=str)
    roundable = len(stored) == 1 and stored[0].code in ROUNDINGS
    if roundable and name == stored[0].code and (spec.some_experts_plain or len(formats) > 1):
        return _QuantisingSource(source, stored[0])
    if stored and spec.some_experts_plain:
        rounding = f"give --quantization {stored[0].code} to round those to the others' ({stored[0]}), or "
        raise StartupError(
            f"{source.name} leaves some routed experts unquantised beside others of the same layer, which "
            f"must share one format: {rounding * roundable}use a release that quantises whole layers"
        )
    own = (spec.quant_method, *_KERNEL_NAMES.get(spec.quant_method, ())) if spec.quant_method else ()
    if name is None or name in own:
        return source
    if stored:
        raise StartupError(
            f"--quantization is {reprlib.repr(name)}, but the experts of {source.name} are quantised already "
            f"({', '.join(map(str, stored))}): leave the flag out"
            + (f", or give {' or '.join(own)}" if own else "")
        )
    if not formats:
        raise StartupError(
            f"--quantization is {reprlib.repr(name)}, but it rounds only routed experts, and {source.name} "
            "has none: leave the flag out"
        )
    if name not in ROUNDINGS:
        raise StartupError(
            f"--quantization is {reprlib.repr(name)}, but the experts of {source.name} are unquantised: "
            f"give one of {', '.join(ROUNDINGS)} to quantise them while loading, or leave the flag out"
        )
    return _QuantisingSource(source, ROUNDINGS[name]((spec.hidden_size, spec.expert_width)))


@dataclass(frozen=True)
class _QuantisingSource:
    source: ModelSource
    format: Format

    @property
    def name(self) -> str:
        return self.source.name

    def spec(self) -> ModelSpec:
        return self.source.spec().with_expert_format(self.format)

    def end_tokens(self) -> frozenset[int]:
        return self.source.end_tokens()

    def tokenizer_folder(self) -> Path:
        return self.source.tokenizer_folder()

    def open(self, shard: Shard = WHOLE) -> Weights:
        from rimuru.checkpoint.rounding import RoundingWeights

        check_shard(self.spec(), shard)
        weights = self.source.open(shard)
        # A reader of quantised experts rounds any plain ones among them itself.
        return (
            weights
            if any(own.quantised for own in self.source.spec().expert_formats)
            else RoundingWeights(weights)
        )
