"""Which rows and columns of a GGUF file's tensors make up each weight. It undoes the converter's changes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rimuru.blocks.block import Block
from rimuru.blocks.recurrent import GatedDeltaBlock
from rimuru.blocks.weights import Axis, StoredRows
from rimuru.checkpoint.faults import list_faults
from rimuru.checkpoint.gguf.architectures import NAMES, OTHER_NAMES, STACKS, UNSPLIT, Architecture
from rimuru.checkpoint.gguf.header import GgufTensor
from rimuru.checkpoint.gguf.ngrams import TABLE, TABLE_SCALE, check_table
from rimuru.checkpoint.shards import expert_share, share
from rimuru.checkpoint.source import WHOLE, Shard
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.formats import PLAIN, Format

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
PLAIN_TYPES = FLOAT_TYPES | {"I32": "int32"}
ROPE_FACTORS = "rope_freqs.weight"

# Ollama's towers for images and sound, its multi-token prediction, and the scales of activations. Some files
# also have MLA's expansion both whole and in halves.
_UNUSED = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\..+|.+\.(input_scale|attn_[kv]_b\.weight)")
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")
_PAIRED = ("self_attn.q_proj.", "self_attn.k_proj.")


class Selection(NamedTuple):
    """Part of a tensor whose leading dimensions count as rows. A vector is one column."""

    tensor: str
    shape: tuple[int, ...]  # that the tensor must have, but for dimensions of one
    rows: np.ndarray
    columns: np.ndarray
    row_length: int
    muted: int = 0  # this many of the first columns are read as zero
    expert: int = 0
    transposed: bool = False  # each matrix in a stack of them

    @property
    def scale(self) -> str:
        """The tensor by which one in NVFP4 is multiplied, if there is one. It has a value for each expert."""
        return self.tensor.removesuffix("weight") + "scale"


class GgufLayout:
    def __init__(
        self,
        spec: ModelSpec,
        architecture: Architecture,
        tensors: Mapping[str, GgufTensor],
        shard: Shard = WHOLE,
    ) -> None:
        self.spec, self.tensors = spec, tensors
        self._architecture, self._shard = architecture, shard
        self._names = NAMES | dict(architecture.names)
        self._blocks = {
            f"layers.{number}.{name}": block
            for number, block in spec.blocks()
            for name in spec.weights_of(number, block)
        }

    def dense(self, name: str) -> list[Selection]:
        """One for each of the weight's pieces."""
        prefix = f"blk.{name.split('.')[1]}." if name in self._blocks else ""
        pieces = [self._renamed(prefix, piece) for piece in self.spec.weights[name].pieces]
        own = [self._select(*pair, self._blocks.get(name)) for pair in pieces]
        return self._stacked(prefix, own)

    def expert(self, layer: int, expert: int) -> list[list[Selection]]:
        """In the order of `Expert`."""
        block, hidden = self.spec.moe_blocks[layer], self.spec.expert_hidden
        mine, repeated = expert_share(block, self._shard)
        inner, outer = np.arange(mine.start, mine.stop), np.arange(hidden)

        def matrix(name: str, height: int, width: int, rows: np.ndarray, columns: np.ndarray) -> Selection:
            shape = block.experts, height, width
            return Selection(f"blk.{layer}.{name}", shape, rows + expert * height, columns, width, 0, expert)

        def halves(kind: str, width: int, columns: np.ndarray) -> list[Selection]:
            if f"blk.{layer}.{(both := f'ffn_gate_up_exps.{kind}')}" in self.tensors:
                return [
                    matrix(both, 2 * block.width, width, inner + top, columns) for top in (0, block.width)
                ]
            return [
                matrix(f"ffn_{half}_exps.{kind}", block.width, width, inner, columns)
                for half in ("gate", "up")[-block.activation.inputs :]
            ]

        down = matrix("ffn_down_exps.weight", hidden, block.width, outer, inner)._replace(muted=repeated)
        own = [halves("weight", hidden, outer), [down]]
        if block.biased:
            own += [halves("bias", 1, outer[:1]), [matrix("ffn_down_exps.bias", hidden, 1, outer, outer[:1])]]
        return own

    def format(self, selection: Selection) -> Format:
        return GGML_FORMATS.get(self.tensors[selection.tensor].type.name, PLAIN)

    def selections(self) -> Iterator[Selection]:
        """Enough to meet every tensor."""
        for name in self.spec.weights:
            yield from self.dense(name)
        for layer in self.spec.expert_layers:
            yield from (selection for matrix in self.expert(layer, 0) for selection in matrix)

    def check(self, model: str) -> None:
        """Raises `StartupError` unless the tensors are exactly those that the spec calls for."""
        wanted = {selection.tensor: selection for selection in self.selections()}
        faults: dict[str, list[str]] = defaultdict(list)
        known = {ROPE_FACTORS, *wanted}
        for block in self.spec.ngram_blocks.values():
            check_table(block, self.tensors, model)
            known |= {TABLE, TABLE_SCALE}
        for name, selection in wanted.items():
            if (tensor := self.tensors.get(name)) is None:
                faults["missing"].append(repr(name))
                continue
            if not _fits(tensor, selection):
                shapes = f"{list(tensor.shape)} instead of {list(_squeezed(selection.shape))}"
                faults["of the wrong shape"].append(f"{name!r} is {shapes}")
            readable = [*FLOAT_TYPES, *(GGML_FORMATS if selection.row_length > 1 else ())]
            if name.endswith(".ffn_gate_tid2eid.weight"):
                readable = ["I32"]
            if tensor.type.name not in readable:
                faults[f"of a type other than {', '.join(readable)}"].append(
                    f"{name!r} is {tensor.type.name}"
                )
            if tensor.type.name == "NVFP4" and (scale := self.tensors.get(selection.scale)):
                known.add(scale.name)
                if scale.type.name != "F32" or math.prod(scale.shape) != math.prod(selection.shape[:-2]):
                    faults["of the wrong shape"].append(f"{scale.name!r} is no F32 for each matrix")
        faults["unexpected"] = [
            repr(name) for name in self.tensors if name not in known and self._is_used(name)
        ]
        if any(faults.values()):
            raise StartupError(
                f"the tensors of {model} are not those of a {self.spec.family} model that can be read:\n"
                f"{list_faults(faults)}\nUse another release or quantisation of the model, such as Q4_K_M."
            )

    def _is_used(self, name: str) -> bool:
        layer = _LAYER.match(name)
        is_draft = layer and 0 <= int(layer[1]) - self.spec.own_layers < self.spec.draft_layers
        return not (is_draft or _UNUSED.fullmatch(name))

    def _renamed(self, prefix: str, piece: StoredRows) -> tuple[str, StoredRows]:
        """The piece's tensor in the file, and its place in that."""
        module, _, kind = piece.name.rpartition(".")
        known = self._names
        names, ending = (known[piece.name], "") if piece.name in known else (known[module], f".{kind}")
        if module in UNSPLIT and prefix + UNSPLIT[module] + ending in self.tensors:
            names = UNSPLIT[module]
        if isinstance(names, tuple):
            together = [run for run, name in enumerate(names) if name == names[piece.run]]
            names, runs = names[piece.run], tuple(piece.runs[run] for run in together)
            piece = piece._replace(runs=runs, run=together.index(piece.run), groups=1)
        name = prefix + names + ending
        if (
            other := prefix + OTHER_NAMES.get(names + ending, "")
        ) in self.tensors and name not in self.tensors:
            name = other
        return name, piece

    def _select(self, tensor: str, piece: StoredRows, block: Block | None) -> Selection:
        shape = piece.stored_shape
        rows = self._indices(piece.rows, block)
        by_group = (
            tensor.endswith(".attn_output_a.weight")
            and tensor in self.tensors
            and len(self.tensors[tensor].shape) == 3
        )
        if by_group or tensor.endswith(".attn_v_b.weight"):  # a matrix for each group or head
            shape = piece.rows.units, piece.rows.size, shape[1]
        if tensor.endswith(".attn_k_b.weight"):
            (heads, size, *_), rank = piece.rows, shape[1]
            rows = self._indices(piece.rows._replace(size=rank), block)
            return Selection(tensor, (heads, rank, size), rows, np.arange(size), size, transposed=True)
        if self._architecture.paired and piece.name.startswith(_PAIRED):
            half, pair = np.divmod(rows % piece.rows.size, piece.rows.size // 2)
            rows += 2 * pair + half - rows % piece.rows.size
        group, within = np.divmod(rows, piece.rows.length // piece.groups)
        above = sum(run.length for run in piece.runs[: piece.run])
        columns = piece.columns[-1] if piece.columns else Axis(1)
        rows = (group * shape[0] + above) // piece.groups + within
        return Selection(tensor, shape, rows, self._indices(columns, block), columns.length)

    def _indices(self, axis: Axis, block: Block | None) -> np.ndarray:
        """Where the rank's share lies in the file."""
        mine = share(self._shard, axis)
        indices = np.arange(mine.start, mine.stop)
        # Of a recurrent block's axes that ranks share out, only the key heads may be repeated.
        if (
            self._architecture.tiled
            and isinstance(block, GatedDeltaBlock)
            and axis.split
            and not axis.repeats
        ):
            key_head, member = np.divmod(indices // axis.size, block.value_heads // block.key_heads)
            return (member * block.key_heads + key_head) * axis.size + indices % axis.size
        return indices

    def _stacked(self, prefix: str, own: list[Selection]) -> list[Selection]:
        """Finds the tensors that the converter was asked to join."""
        shapes, kind = {each.tensor: each.shape for each in own}, own[0].tensor.rpartition(".")[2]
        for stack, names in STACKS.items():
            joined, members = f"{prefix}{stack}.{kind}", [f"{prefix}{name}.{kind}" for name in names]
            if joined in self.tensors and all(name in shapes for name in members):
                *tops, height = np.cumsum([0, *(shapes[name][0] for name in members)]).tolist()
                top = dict(zip(members, tops, strict=True))
                own = [
                    each._replace(
                        tensor=joined, shape=(height, *each.shape[1:]), rows=each.rows + top[each.tensor]
                    )
                    if each.tensor in top
                    else each
                    for each in own
                ]
        return own


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _fits(tensor: GgufTensor, selection: Selection) -> bool:
    if len(selection.shape) == 1:  # Mamba2's norm has a row for each group
        return math.prod(tensor.shape) == selection.shape[0]
    return _squeezed(tensor.shape) == _squeezed(selection.shape)
