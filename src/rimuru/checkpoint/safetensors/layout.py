"""Which stored bytes make up each weight that the engine asks for."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from rimuru.blocks.moe import ExpertNames, MoEBlock
from rimuru.blocks.weights import StoredRows, WeightSpec
from rimuru.checkpoint.safetensors.headers import StoredTensor
from rimuru.checkpoint.safetensors.matching import require_match
from rimuru.checkpoint.safetensors.mixing import is_spare, quantised_matrices
from rimuru.checkpoint.safetensors.packing import Packed, Wanted, packed_matrix
from rimuru.checkpoint.safetensors.tables import TableTensors, table_tensors
from rimuru.checkpoint.shards import expert_share, share
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.models.schemes import Scheme
from rimuru.models.spec import HEAD_TENSOR, ModelSpec
from rimuru.quant.formats import PLAIN

# Some versions of transformers nest the language model several times over, and the vision tower inside it.
_PREFIX = re.compile(r"(?:model|backbone)\.(?:language_model\.)*")
# Towers for images and sound, MTP and RoPE tables. Anchored: MTP tensors repeat the decoder's names.
_UNUSED = re.compile(
    rf"({_PREFIX.pattern})?(visual|(vision|audio)_tower|embed_(vision|audio)|mtp)\..+"
    rf"|{_PREFIX.pattern}(layers\.\d+\.self_attn\.)?rotary_emb\.(original_)?inv_freq"
)
_LAYER = re.compile(rf"{_PREFIX.pattern}layers\.([0-9]{{1,9}})\.")
_UNUSED_IN_HEAD = ("embed_tokens.", "shared_head.head.", "self_attn.indexer.")


def is_unused(name: str, spec: ModelSpec) -> bool:
    layer = _LAYER.match(name)
    if layer and 0 <= (beyond := int(layer[1]) - spec.own_layers) < max(spec.draft_layers, spec.drafts):
        return bool(beyond) or not spec.drafts or name.startswith(_UNUSED_IN_HEAD, layer.end())
    return bool(_UNUSED.fullmatch(name))


def model_prefix(names: Collection[str], spec: ModelSpec) -> str:
    prefixes = (_PREFIX.match(name) for name in names if not is_unused(name, spec))
    bare = spec.respellings and any(name.startswith("layers.") for name in names)  # as DeepSeek-V4's are
    return max((found[0] for found in prefixes if found), key=len, default="" if bare else "model.")


class Rectangle(NamedTuple):
    """Part of a stored tensor, whose leading dimensions count as rows. A vector is one column."""

    tensor: str
    rows: range
    columns: range
    row_length: int
    transposed: bool = False  # its columns become the weight's rows
    muted: int = 0  # of an FP4 matrix: this many of its first columns are read as zero

    @property
    def height(self) -> int:
        return len(self.columns if self.transposed else self.rows)


@dataclass(frozen=True)
class Weight:
    """Rectangles that are stacked row-wise."""

    rectangles: tuple[Rectangle, ...]
    shape: tuple[int, ...]
    add_one: bool = False
    stays_quantised: bool = True  # if it is stored so. Otherwise a kernel needs its plain values


@dataclass(frozen=True)
class Layout:
    dense: dict[str, Weight]
    experts: dict[tuple[int, int], tuple[Weight, ...]]  # by (layer, expert), in the order of `Expert`
    packed: dict[str, Packed]  # the tensors that are quantised, and so stored in several
    tables: dict[int, TableTensors]  # by layer


def plan_layout(
    spec: ModelSpec,
    scheme: Scheme | None,
    shard: Shard,
    tensors: Mapping[str, StoredTensor],
    first_layer: int = 0,
) -> Layout:
    """Raises `StartupError` unless `tensors` are exactly those that `spec` calls for.

    With a `first_layer`, it is of the layers from there on alone.
    """
    quantised = quantised_matrices(scheme, tensors)
    planner = _Planner(spec, shard, tensors, set(quantised))
    layout, expected = planner.plan(first_layer), planner.expected
    never = ("conv1d.weight", *[HEAD_TENSOR] * spec.tied_head)
    wanted = [tensor for table in layout.tables.values() for tensor in table.wanted]
    for name, shape in expected.items():
        if name in quantised and len(shape) > 1 and not name.endswith(never):
            biased = name.removesuffix("weight") + "bias" in expected
            layout.packed[name] = packed_matrix(quantised[name], name, shape, tensors, biased)
            wanted += layout.packed[name].tensors
        else:
            wanted.append(
                Wanted(name, shape, ("I64", "I32")) if name in planner.indices else Wanted(name, shape)
            )
    spare = {name for name in tensors if is_unused(name, spec) or is_spare(name)} - expected.keys()
    used = {name: tensor for name, tensor in tensors.items() if name not in spare}
    require_match(wanted, used, spec.family)
    if scheme is not None:
        _check_expert_formats(layout, spec)
        _check_groups(layout, shard)
    return layout


def _check_expert_formats(layout: Layout, spec: ModelSpec) -> None:
    for (layer, _), weights in layout.experts.items():
        for weight, format in zip(weights[:2], spec.moe_blocks[layer].formats, strict=True):
            names = [part.tensor for part in weight.rectangles]
            wanted = (
                any(name in layout.packed for name in names)
                if spec.some_experts_plain or layer == spec.own_layers
                else format.quantised
            )
            if odd := [name for name in names if (name in layout.packed) != wanted]:
                raise StartupError(
                    f"{odd[0]!r} is not {format}, but an expert's gate and up must share one format: use a "
                    "release that quantises both, or the unquantised one with --quantization"
                )


def _check_groups(layout: Layout, shard: Shard) -> None:
    """The spec has allowed the split, but a checkpoint may quantise more than its config says."""
    if shard.size == 1:
        return
    for part in (part for weight in layout.dense.values() for part in weight.rectangles):
        format = layout.packed[part.tensor].scheme.format if part.tensor in layout.packed else PLAIN
        if len(part.columns) < part.row_length and format.cut_obstacle(part.row_length, shard.size):
            raise StartupError(
                f"splitting {part.tensor!r} {shard.size} ways would cut through its groups of "
                f"{format.column_unit} columns: use fewer ranks, or the unquantised release"
            )


def _stack(*parts: Weight) -> Weight:
    rows = sum(part.shape[0] for part in parts)
    return Weight(tuple(each for part in parts for each in part.rectangles), (rows, *parts[0].shape[1:]))


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by, indices.step)


class _Planner:
    """Finds a rank's part of each weight, and notes in `expected` the shape of every tensor that it uses.

    A quantised matrix goes by the name and the shape that it would have if it were plain.
    """

    def __init__(
        self, spec: ModelSpec, shard: Shard, tensors: Mapping[str, StoredTensor], quantised: set[str]
    ) -> None:
        self.expected: dict[str, tuple[int, ...]] = {}
        self.indices: set[str] = set()  # the tensors that hold whole numbers
        self._spec, self._shard = spec, shard
        self._tensors, self._stored, self._quantised = tensors, quantised | tensors.keys(), quantised
        self._prefix = model_prefix(self._stored, spec)

    def plan(self, first_layer: int) -> Layout:
        spec, dense = self._spec, {}
        # A tied pair may be stored under either name.
        as_head = spec.tied_head and HEAD_TENSOR in self._stored
        for name, weight in spec.weights.items():
            if first_layer and not (name.startswith("layers.") and int(name.split(".")[1]) >= first_layer):
                continue
            base = "" if name == "head" else self._prefix + name[: name.rfind(".") + 1]
            if name == "embedding" and as_head:
                dense[name] = self._take(HEAD_TENSOR, weight.shape)
            else:
                dense[name] = self._weight(base, weight)
        experts: dict[tuple[int, int], tuple[Weight, ...]] = {}
        for layer, block in spec.moe_blocks.items():
            if layer < first_layer:
                continue
            base = f"{self._prefix}layers.{layer}."
            way = max(block.stored_as, key=partial(self._tensors_present, base))
            experts |= {
                (layer, index): self._expert(base, block, way, index) for index in range(block.experts)
            }
        tables = {
            layer: table_tensors(f"{self._prefix}layers.{layer}.", block, self._tensors)
            for layer, block in spec.ngram_blocks.items()
            if layer >= first_layer
        }
        return Layout(dense, experts, {}, tables)

    def _tensors_present(self, base: str, way: ExpertNames) -> int:
        return sum(base + name.format(0) in self._stored for name in (*way.names.gate_up, way.names.down))

    def _weight(self, base: str, weight: WeightSpec) -> Weight:
        whole = _stack(*(part for piece in weight.pieces for part in self._parts(base, piece)))
        if weight.role == "indices":
            self.indices.update(part.tensor for part in whole.rectangles)
        add_one = weight.role == "gain" and self._spec.norms_add_one
        return Weight(whole.rectangles, whole.shape, add_one, weight.role in ("projection", "matrix"))

    def _parts(self, base: str, piece: StoredRows) -> Iterator[Weight]:
        """The rank's rows, from each group that holds any."""
        names = [base + name for name in (*self._spec.spellings(piece.name), *piece.other_names)]
        name, shape = next((name for name in names if name in self._stored), names[0]), piece.stored_shape
        columns = share(self._shard, piece.columns[-1]) if piece.columns else None
        mine, height = share(self._shard, piece.rows), piece.rows.length // piece.groups
        if piece.broadcast:
            found = self._tensors[name].shape
            self.expected[name] = found if math.prod(found) in (1, shape[0]) else shape
            rows_read = (row if math.prod(found) > 1 else 0 for row in mine)
            yield from (
                Weight((Rectangle(name, range(row, row + 1), range(1), 1),), (1,)) for row in rows_read
            )
            return
        above = sum(run.length for run in piece.runs[: piece.run])
        for group in range(mine.start // height, -(-mine.stop // height)):
            first, top = group * height, (group * shape[0] + above) // piece.groups
            rows = range(top, top + height)[max(0, mine.start - first) : mine.stop - first]
            yield self._take(name, shape, rows, columns)

    def _expert(self, base: str, block: MoEBlock, way: ExpertNames, expert: int) -> tuple[Weight, ...]:
        experts, hidden, width = block.experts, self._spec.expert_hidden, block.width
        *gate_up, down = (base + name.format(expert) for name in (*way.names.gate_up, way.names.down))
        if way.form == "interleaved":
            return self._interleaved_expert(block, gate_up[0], down, expert)
        mine, _ = expert_share(block, self._shard)
        if way.form == "separate":
            halves = (self._take(name, (width, hidden), mine) for name in gate_up)
            return _stack(*halves), self._take(down, (hidden, width), columns=mine)
        runs = block.activation.inputs
        halves = (
            self._take(gate_up[0], (experts, runs * width, hidden), shifted(mine, run * width))
            for run in range(runs * expert, runs * (expert + 1))
        )
        rows = range(expert * hidden, (expert + 1) * hidden)
        return _stack(*halves), self._take(down, (experts, hidden, width), rows, mine)

    def _interleaved_expert(
        self, block: MoEBlock, gate_up: str, down: str, expert: int
    ) -> tuple[Weight, ...]:
        experts, hidden, width = block.experts, self._spec.hidden_size, block.width
        mine, repeated = expert_share(block, self._shard)
        halves = [range(2 * mine.start + half, 2 * mine.stop, 2) for half in (0, 1)]

        def matrix(name: str, outputs: int, inputs: int, rows: range, columns: range) -> Weight:
            if name in self._quantised:
                return self._take(name, (experts, outputs, inputs), shifted(rows, expert * outputs), columns)
            stored_rows = shifted(columns, expert * inputs)
            (part,) = self._take(name, (experts, inputs, outputs), stored_rows, rows).rectangles
            return Weight((part._replace(transposed=True),), (len(rows), len(columns)))

        def bias(name: str, outputs: int, rows: range) -> Weight:
            (part,) = self._take(
                name + "_bias", (experts, outputs), range(expert, expert + 1), rows
            ).rectangles
            return Weight((part._replace(transposed=True),), (len(rows),))

        output = matrix(down, hidden, width, range(hidden), mine)
        return (
            _stack(*(matrix(gate_up, 2 * width, hidden, rows, range(hidden)) for rows in halves)),
            replace(output, rectangles=(output.rectangles[0]._replace(muted=repeated),)),
            _stack(*(bias(gate_up, 2 * width, rows) for rows in halves)),
            bias(down, hidden, range(hidden)),
        )

    def _take(
        self, name: str, shape: tuple[int, ...], rows: range | None = None, columns: range | None = None
    ) -> Weight:
        self.expected[name] = shape
        row_length = shape[-1] if len(shape) > 1 else 1
        rows = rows or range(math.prod(shape) // row_length)
        columns = columns or range(row_length)
        taken = (len(rows), len(columns)) if len(shape) > 1 else (len(rows),)
        return Weight((Rectangle(name, rows, columns, row_length),), taken)
