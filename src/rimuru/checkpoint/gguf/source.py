"""A model in GGUF files. Only `GgufModel.open` imports torch."""

import copy
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rimuru.blocks.attention import PairFactors, Proportional, Rope, RotaryBlock
from rimuru.blocks.caches import PagedCache
from rimuru.blocks.draft_head import MARK
from rimuru.blocks.moe import MoEBlock, SoftmaxRouting
from rimuru.checkpoint.cached_folders import cached_folder
from rimuru.checkpoint.faults import damaged
from rimuru.checkpoint.gguf.config import in_header_terms, own_keys, read_architecture, read_config
from rimuru.checkpoint.gguf.files import GgufFiles, named_file
from rimuru.checkpoint.gguf.header import Header
from rimuru.checkpoint.gguf.layout import ROPE_FACTORS, GgufLayout
from rimuru.checkpoint.gguf.ngrams import with_stored_hashes
from rimuru.checkpoint.gguf.projector import Projector, can_see
from rimuru.checkpoint.gguf.vocabulary import GgufVocabulary
from rimuru.checkpoint.partial_downloads import ORIGIN
from rimuru.checkpoint.shards import check_shard
from rimuru.checkpoint.source import WHOLE, Shard, Weights
from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_LAYERS, ConfigValues
from rimuru.models.overrides import apply_overrides
from rimuru.models.registry import read_spec
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import ExpertFormats

logger = logging.getLogger(__name__)

_SMALL_BLOCK = 32  # values
_STILL = 1e20  # a pair that is slowed by more does not turn


class GgufModel:
    """A `ModelSource`. Making one reads and checks the headers, so a refusal costs no download.

    `overrides` are merged into the config that the header stands for.
    """

    def __init__(self, name: str, files: GgufFiles, overrides: dict[str, Any] | None = None) -> None:
        self.name, self._files = name, files
        if not name.endswith(first := next(iter(files.sizes))):
            logger.info("%s stands for %s", name, first)
        header = files.headers()
        self._tensors, self._architecture = header.tensors, read_architecture(header, name)
        with in_header_terms(name, self._architecture):
            config = read_config(header, self._architecture)
            spec = read_spec(config := apply_overrides(config, {} if overrides is None else overrides))
            spec = with_stored_hashes(spec, ConfigValues(own_keys(header)))
            drafts = ConfigValues(config).count("num_nextn_predict_layers", MAX_LAYERS, least=0)
        config.require_all_read()
        # The converter has added the one to the gains.
        spec = replace(spec, norms_add_one=False, draft_layers=drafts)
        spec = spec.with_blocks(MoEBlock, self._without_folded_scales)
        self._layout(spec).check(name)
        self._spec = self._with_rope_factors(self._with_dense_formats(self._with_expert_formats(spec)))
        self._vocabulary = GgufVocabulary(
            header.metadata, name, spec.vocab_size, self._architecture.pre_tokenizer
        )
        self._projector: Projector | None = None
        faults = []  # of the files that might have been its tower
        for beside in files.projectors() if can_see(spec) else ():
            try:
                self._take(Projector(beside), header)
                break
            except StartupError as error:
                faults.append(str(error))
        if self._projector is None and can_see(spec):
            level, cause = (logging.WARNING, faults[0]) if faults else (logging.INFO, "none lies beside it")
            logger.log(level, "The model will read only text, unless --mmproj gives its tower: %s", cause)

    def with_projector(self, path: str | os.PathLike[str]) -> Self:
        named = copy.copy(self)
        named._take(Projector(named_file(path)), self._files.headers())
        return named

    def with_draft_head(self, may_fetch: bool = True) -> Self | None:
        """The converter joins the head's two projections."""
        spec, other = self._spec, copy.copy(self)
        if spec.draft_head is None or f"blk.{spec.num_layers}.nextn.{MARK}" not in self._tensors:
            return None
        mixer, *others = spec.draft_head.layer
        if isinstance(mixer, RotaryBlock):  # the file may have scaled the model's RoPE
            ropes = [block.rope for _, block in spec.blocks() if isinstance(block, RotaryBlock)]
            mixer = replace(mixer, rope=ropes[-1])
        head = replace(spec.draft_head, layer=(mixer, *others), split=False)
        spec = replace(spec, draft_head=head).with_draft_head()
        self._layout(spec).check(self.name)
        other._spec = self._with_dense_formats(self._with_expert_formats(spec))
        return other

    def spec(self) -> ModelSpec:
        return self._spec

    def end_tokens(self) -> frozenset[int]:
        return self._vocabulary.end_tokens

    def tokenizer_folder(self) -> Path:
        files = self._vocabulary.files()
        if self._files.snapshot:
            files[ORIGIN] = str(self._files.folder)
        digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
        return cached_folder(f"gguf-tokenizer-{digest[:32]}", lambda: files)

    def open(self, shard: Shard = WHOLE) -> Weights:
        from rimuru.checkpoint.gguf.reader import GgufWeights

        check_shard(self._spec, shard)
        self._files.download()
        return GgufWeights(self._layout(self._spec, shard))

    def read_tower(self, out: Mapping[str, Any]) -> None:
        assert self._projector is not None
        logger.info("Reading the vision tower from %s", self._projector.name)
        self._projector.read(out)

    def _take(self, projector: Projector, header: Header) -> None:
        self._spec, self._projector = projector.added_to(self._spec, header), projector

    def _layout(self, spec: ModelSpec, shard: Shard = WHOLE) -> GgufLayout:
        return GgufLayout(spec, self._architecture, self._tensors, shard)

    def _without_folded_scales(self, layer: int, block: MoEBlock) -> MoEBlock:
        """In NVFP4, the converter multiplies a router's scales into those of the experts' down matrices."""
        down = self._tensors.get(f"blk.{layer}.ffn_down_exps.weight")
        if down is None or down.type.name != "NVFP4" or not isinstance(block.routing, SoftmaxRouting):
            return block
        return replace(block, routing=replace(block.routing, expert_scales=None))

    def _with_expert_formats(self, spec: ModelSpec) -> ModelSpec:
        layout, formats, sizes = self._layout(spec), [], set()
        for layer in spec.expert_layers:
            halves, (down,), *_ = layout.expert(layer, 0)
            gate, up = halves[0], halves[-1]
            if layout.format(gate) != layout.format(up):
                raise StartupError(
                    f"{self.name} stores {gate.tensor!r} in {self._type(gate.tensor)} and {up.tensor!r} in "
                    f"{self._type(up.tensor)}, but they must share a type: use another quantisation"
                )
            formats.append(ExpertFormats(layout.format(gate), layout.format(down)))
            sizes.add(self._tensors[down.tensor].type.block_values)
        spec = spec.with_expert_formats(formats)
        # Ranks' slices may then overlap, since a block of zeros leaves out what another rank holds.
        if max(sizes, default=0) != _SMALL_BLOCK:
            return spec
        return spec.with_blocks(MoEBlock, lambda _, block: replace(block, overlap_unit=_SMALL_BLOCK))

    def _with_dense_formats(self, spec: ModelSpec) -> ModelSpec:
        layout = self._layout(spec)
        matrices = (name for name, weight in spec.weights.items() if weight.role in ("projection", "matrix"))
        formats = {name: tuple(map(layout.format, layout.dense(name))) for name in matrices}
        (embedding,) = formats["embedding"]
        return replace(spec, piece_formats=formats, embedding_format=embedding, quant_method="gguf")

    def _with_rope_factors(self, spec: ModelSpec) -> ModelSpec:
        """Llama 3's scaling is stored as a tensor, and so is the share of proportional RoPE."""
        blocks = (block for _, block in spec.blocks() if isinstance(block, RotaryBlock))
        rope = next(block.rope for block in blocks if PagedCache in map(type, block.caches()))
        if (tensor := self._tensors.get(ROPE_FACTORS)) is None:
            if isinstance(rope.scaling, Proportional):
                raise StartupError(f"{self.name} lacks {ROPE_FACTORS!r}: use a newer conversion")
            return spec
        if (tensor.type.name, tensor.shape) != ("F32", (rope.rotated // 2,)):
            raise self._odd_factors()
        stored = self._files.file(tensor.path).read(tensor.start, tensor.end - tensor.start)
        factors = np.frombuffer(stored, "<f4")
        if not (np.isfinite(factors) & (factors > 0)).all():
            raise damaged(tensor.path, f"has a value in {ROPE_FACTORS!r} that is no positive number")
        scaled = self._scaled(rope, factors)
        return spec.with_blocks(
            RotaryBlock,  # type: ignore[type-abstract]
            lambda _, block: replace(block, rope=scaled) if block.rope == rope else block,
        )

    def _scaled(self, rope: Rope, factors: np.ndarray) -> Rope:
        if rope.scaling is None:
            return rope._replace(scaling=PairFactors(tuple(factors.tolist())))
        turning = int((factors == 1).sum())
        if not (isinstance(rope.scaling, Proportional) and turning and (factors[turning:] > _STILL).all()):
            raise self._odd_factors()
        return rope._replace(rotated=2 * turning)

    def _odd_factors(self) -> StartupError:
        return StartupError(
            f"{self.name} has a {ROPE_FACTORS!r} that does not go with its other RoPE settings: "
            "use another release, and add no scaling with --hf-overrides"
        )

    def _type(self, tensor: str) -> str:
        return self._tensors[tensor].type.name
