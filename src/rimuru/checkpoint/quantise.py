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
_KERNEL_NAMES = {"gptq": ("gptq_marlin", "moe_wna16"), "awq": ("awq_marlin", "moe_wna16")}


def with_quantization(source: ModelSource, name: str | None) -> ModelSource:
    """`source` itself, unless all its experts are plain and `name` says how to quantise them."""
    spec = source.spec()
    if spec.some_experts_plain:
        if name != spec.expert_format.code:
            raise StartupError(
                f"{source.name} leaves some routed experts unquantised, but experts must share one format: "
                f"give --quantization {spec.expert_format.code} to round those to the others' "
                f"({spec.expert_format}), or use a release that quantises them all"
            )
        return source
    if name is None:
        return source
    own = (spec.quant_method, *_KERNEL_NAMES.get(spec.quant_method, ())) if spec.quant_method else ()
    if name in own:
        return source
    if spec.expert_format.quantised:
        raise StartupError(
            f"--quantization is {reprlib.repr(name)}, but the experts of {source.name} are quantised already "
            f"({spec.expert_format}): leave the flag out" + (f", or give {' or '.join(own)}" if own else "")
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
        return RoundingWeights(self.source.open(shard))
