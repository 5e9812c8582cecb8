"""A source whose experts or dense matrices are quantised as they load. Only `open` imports torch."""

import reprlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rimuru.checkpoint.dense_rounding import dense_targets, with_rounded_dense
from rimuru.checkpoint.shards import check_shard, slice_spec
from rimuru.checkpoint.source import WHOLE, ModelSource, Shard, Weights
from rimuru.config import EngineConfig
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


def as_served(source: ModelSource, config: EngineConfig) -> ModelSource:
    return served_and_head_fault(source, config)[0]


def served_and_head_fault(source: ModelSource, config: EngineConfig) -> tuple[ModelSource, str | None]:
    """Unless it was asked for by name, a head that cannot be used is only left out, and this says why."""
    if config.mmproj is not None:
        from rimuru.checkpoint.gguf.source import GgufModel  # which takes seconds

        if not isinstance(source, GgufModel):
            raise StartupError(f"--mmproj goes with a GGUF model, and {source.name} is none: leave it out")
        source = source.with_projector(config.mmproj)
    plain, fault = _quantised(source, config), None
    method = config.speculative_config and config.speculative_config.method
    if not (config.speculates and source.spec().rolls_back) or method == "ngram":
        return plain, None
    try:
        if (drafting := _with_draft_head(source, plain.spec(), config)) is not None:
            return drafting, None
    except StartupError as error:
        slice_spec(plain.spec(), config.tensor_parallel_size)  # the fault may be the model's
        fault = str(error)
    if method is None:
        return plain, fault
    raise StartupError(
        f"--speculative-config asks for the draft head of {source.name} (mtp): drop it, or use ngram, "
        f"since {fault or 'it has none that Rimuru can run'}"
    )


def _with_draft_head(source: ModelSource, plain: ModelSpec, config: EngineConfig) -> ModelSource | None:
    if not plain.draft_head or (stored := source.with_draft_head(config.asks_for_drafts)) is None:
        return None
    spec = (drafting := _quantised(stored, config)).spec()
    if spec.without_draft_head().expert_formats != plain.expert_formats:
        raise StartupError("its experts' format would change that of the model's own")
    slice_spec(spec, config.tensor_parallel_size)
    return drafting


def _quantised(source: ModelSource, config: EngineConfig) -> ModelSource:
    return with_dense_quantization(with_quantization(source, config.quantization), config.dense_quantization)


def with_dense_quantization(source: ModelSource, name: str | None) -> ModelSource:
    if name is None:
        return source
    spec = source.spec()
    # With a `dense_format`, only the tensors can say whether some projections are plain.
    if with_rounded_dense(spec, name) == spec and not spec.dense_format.quantised:
        raise _nothing_to_round(source, name)
    return _QuantisingSource(source, dense=name)


def _nothing_to_round(source: ModelSource, name: str) -> StartupError:
    return StartupError(
        f"--dense-quantization is {name}, but the projections and the head of {source.name} are quantised "
        "already: leave the flag out"
    )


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
    return _QuantisingSource(source, ROUNDINGS[name]((spec.expert_hidden, spec.expert_width)))


@dataclass(frozen=True)
class _QuantisingSource:
    source: ModelSource
    experts: Format | None = None
    dense: str | None = None  # one of `ROUNDINGS`

    @property
    def name(self) -> str:
        return self.source.name

    def spec(self) -> ModelSpec:
        spec = with_rounded_dense(self.source.spec(), self.dense)
        return spec.with_expert_format(self.experts) if self.experts else spec

    def with_draft_head(self, may_fetch: bool = True) -> None:
        """A head is added before this."""

    def end_tokens(self) -> frozenset[int]:
        return self.source.end_tokens()

    def tokenizer_folder(self) -> Path:
        return self.source.tokenizer_folder()

    def read_tower(self, out: Mapping[str, Any]) -> None:
        self.source.read_tower(out)

    def open(self, shard: Shard = WHOLE) -> Weights:
        from rimuru.checkpoint.rounding import RoundingWeights

        check_shard(self.spec(), shard)
        stored = self.source.spec()
        # A reader of quantised experts rounds any plain ones among them itself.
        experts = self.experts is not None and not any(own.quantised for own in stored.expert_formats)
        dense, shapes = dense_targets(stored, self.dense), slice_spec(stored, shard.size).dense_shapes()
        with ExitStack() as opened:
            plain = opened.enter_context(closing(self.source.open(shard)))
            weights = RoundingWeights(plain, experts, dense, shapes)
            if self.dense and all(
                weights.dense_parts(name, stored.dtype) == plain.dense_parts(name, stored.dtype)
                for name in dense
            ):
                raise _nothing_to_round(self.source, self.dense)
            opened.pop_all()
        return weights
