"""Which stored bytes make up each weight that the engine asks for."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from rimuru.checkpoint.safetensors.headers import StoredTensor
from rimuru.checkpoint.safetensors.matching import require_match
from rimuru.checkpoint.safetensors.packing import Packed, Wanted, is_spare, packed_matrix, quantised_names
from rimuru.checkpoint.shards import expert_share, share
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.models.families import FAMILIES
from rimuru.models.schemes import Scheme
from rimuru.models.spec import ModelSpec, RecurrentSpec
from rimuru.models.tensor_names import PLAIN_MLP, ExpertNames
from rimuru.quant.formats import GROUP_MULTIPLE

_HEAD = "lm_head.weight"
# Some versions of transformers nest the language model several times over, and the vision tower inside it.
_PREFIX = re.compile(r"model\.(?:language_model\.)*")
# Vision towers, multi-token prediction and RoPE tables. Anchored: MTP tensors repeat the decoder's names.
_UNUSED = re.compile(
    rf"({_PREFIX.pattern})?(visual|mtp)\..+"
    rf"|{_PREFIX.pattern}(layers\.\d+\.self_attn\.)?rotary_emb\.(original_)?inv_freq"
)

_Part = tuple[int, int]  # (heads, rows in each): ranks share out whole heads


def is_unused(name: str) -> bool:
    return _UNUSED.fullmatch(name) is not None


class Block(NamedTuple):
    """A rectangle of a stored tensor, whose leading dimensions count as rows. A vector is one column."""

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
    """Blocks that are stacked row-wise."""

    blocks: tuple[Block, ...]
    shape: tuple[int, ...]
    add_one: bool = False


@dataclass(frozen=True)
class Layout:
    dense: dict[str, Weight]
    experts: dict[tuple[int, int], tuple[Weight, ...]]  # by (layer, expert), in the order of `Expert`
    spare_head: Weight | None  # stored although the head is tied, so it must equal the embedding
    packed: dict[str, Packed]  # the blocks' tensors that are quantised, and so stored in several


def plan_layout(
    spec: ModelSpec, scheme: Scheme | None, shard: Shard, tensors: Mapping[str, StoredTensor]
) -> Layout:
    """Raises `StartupError` unless `tensors` are exactly those that `spec` calls for."""
    quantised = quantised_names(scheme, tensors)
    planner = _Planner(spec, shard, quantised | tensors.keys(), quantised)
    layout, expected = planner.plan(), planner.expected
    never = ("embed_tokens.weight", "conv1d.weight", *[_HEAD] * spec.tied_head)
    wanted = []
    for name, shape in expected.items():
        if scheme is not None and name in quantised and len(shape) > 1 and not name.endswith(never):
            biased = name.removesuffix("weight") + "bias" in expected
            layout.packed[name] = packed_matrix(scheme, name, shape, tensors, biased)
            wanted += layout.packed[name].tensors
        else:
            wanted.append(Wanted(name, shape))
    used = {name: t for name, t in tensors.items() if not (is_unused(name) or (scheme and is_spare(name)))}
    require_match(wanted, used, spec.family)
    if scheme is not None:
        _check_expert_format(layout, spec)
        _check_groups(layout, scheme, shard)
    return layout


def _check_expert_format(layout: Layout, spec: ModelSpec) -> None:
    for weight in (part for own in layout.experts.values() for part in own[:2]):
        names = [block.tensor for block in weight.blocks]
        packed = any(name in layout.packed for name in names)
        wanted = packed if spec.some_experts_plain else spec.expert_format.quantised
        if odd := [name for name in names if (name in layout.packed) != wanted]:
            raise StartupError(
                f"{odd[0]!r} is not {spec.expert_format}, but routed experts must share one format: use a "
                "release that quantises them all, or the unquantised one with --quantization"
            )


def _check_groups(layout: Layout, scheme: Scheme, shard: Shard) -> None:
    """The spec has allowed the split, but a checkpoint may quantise more than its config says."""
    if shard.size == 1 or not scheme.format.group:
        return
    for block in (block for weight in layout.dense.values() for block in weight.blocks):
        cut = block.tensor in layout.packed and len(block.columns) < block.row_length
        if cut and (scheme.format.ordered or len(block.columns) % GROUP_MULTIPLE):
            raise StartupError(
                f"splitting {block.tensor!r} {shard.size} ways would cut through its groups of "
                f"{scheme.format.group} columns: use fewer ranks, or the unquantised release"
            )


def _stack(*parts: Weight) -> Weight:
    rows = sum(part.shape[0] for part in parts)
    return Weight(tuple(block for part in parts for block in part.blocks), (rows, *parts[0].shape[1:]))


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by, indices.step)


class _Planner:
    """Walks the model, and notes in `expected` the shape of every tensor that it draws on.

    A quantised matrix goes by the name and the shape that it would have if it were plain.
    """

    def __init__(
        self, spec: ModelSpec, shard: Shard, stored: Collection[str], quantised: Collection[str]
    ) -> None:
        self.expected: dict[str, tuple[int, ...]] = {}
        self._spec = spec
        self._family = FAMILIES[spec.family]
        self._shard = shard
        self._stored, self._quantised = stored, quantised
        self._shapes = spec.dense_shapes()
        prefixes = (_PREFIX.match(name) for name in stored if not is_unused(name))
        self._prefix = max((found[0] for found in prefixes if found), key=len, default="model.")

    def plan(self) -> Layout:
        spec = self._spec
        embedding = self._prefix + "embed_tokens.weight"
        if spec.tied_head and embedding not in self._stored and _HEAD in self._stored:
            embedding = _HEAD  # a tied pair may be saved under either name
        dense = {
            "embedding": self._take(embedding, self._shapes["embedding"]),
            "final_norm": self._take(self._prefix + "norm.weight", self._shapes["final_norm"]),
        }
        spare_head = None
        if not spec.tied_head:
            dense["head"] = self._take(_HEAD, self._shapes["head"])
        elif _HEAD in self._stored and embedding != _HEAD:
            spare_head = self._take(_HEAD, self._shapes["embedding"])

        names = max(self._family.layouts, key=self._tensors_present)
        experts: dict[tuple[int, int], tuple[Weight, ...]] = {}
        for layer in range(spec.num_layers):
            dense |= {f"layers.{layer}.{name}": weight for name, weight in self._layer(layer, names).items()}
        for layer in spec.expert_layers:
            experts |= {
                (layer, index): self._expert(layer, index, names) for index in range(spec.num_experts)
            }
        if self._family.norms_add_one:
            norms = [name for name in dense if name.endswith("_norm") and not name.endswith("recurrent_norm")]
            dense |= {name: replace(dense[name], add_one=True) for name in norms}
        return Layout(dense, experts, spare_head, packed={})

    def _base(self, layer: int) -> str:
        return f"{self._prefix}layers.{layer}."

    def _tensors_present(self, names: ExpertNames) -> int:
        return sum(
            self._base(layer) + name.format(0) in self._stored
            for layer in self._spec.expert_layers
            for name in (names.router, *names.gate_up, names.down)
        )

    def _layer(self, layer: int, names: ExpertNames) -> dict[str, Weight]:
        spec, base = self._spec, self._base(layer)
        unsplit = {
            "attention_norm": "input_layernorm.weight",
            "mlp_norm": "post_attention_layernorm.weight",
            "q_norm": "self_attn.q_norm.weight",
            "k_norm": "self_attn.k_norm.weight",
            "attention_out_bias": "self_attn.o_proj.bias",
            "router": names.router,
            "router_bias": names.router.removesuffix("weight") + "bias",
            "shared_gate": "mlp.shared_expert_gate.weight",
        }
        weights = {
            name: self._take(base + stored, shape)
            for name, stored in unsplit.items()
            if (shape := self._shapes.get(f"layers.{layer}.{name}"))
        }
        if spec.recurrent is not None and layer in spec.recurrent.layers:
            weights |= self._recurrent(base, spec.recurrent)
        else:
            weights |= self._attention(base + "self_attn.")
        if down_shape := self._shapes.get(f"layers.{layer}.mlp_down"):
            mlp = self._family.shared if layer in spec.expert_layers else PLAIN_MLP
            weights["mlp_gate_up"], weights["mlp_down"] = self._mlp(
                [base + name for name in mlp.gate_up], base + mlp.down, width=down_shape[1]
            )
        return weights

    def _attention(self, base: str) -> dict[str, Weight]:
        spec = self._spec
        heads, kv_heads = (spec.num_heads, spec.head_size), (spec.num_kv_heads, spec.head_size)

        def qkv(kind: str, *columns: int) -> Weight:
            parts, groups = ([heads, heads], spec.num_heads) if spec.attention_gate else ([heads], 1)
            query, *gate = self._split(f"{base}q_proj.{kind}", parts, columns, groups)
            key, value = (self._heads(f"{base}{letter}_proj.{kind}", kv_heads, *columns) for letter in "kv")
            return _stack(query, key, value, *gate)

        weights = {
            "qkv": qkv("weight", spec.hidden_size),
            "attention_out": self._output(base + "o_proj.weight", heads),
        }
        if spec.sinks:
            weights["sinks"] = self._heads(base + "sinks", (spec.num_heads, 1))
        return weights | ({"qkv_bias": qkv("bias")} if spec.qkv_bias else {})

    def _recurrent(self, base: str, recurrent: RecurrentSpec) -> dict[str, Weight]:
        hidden, delta = (self._spec.hidden_size,), recurrent.kind == "gated_delta"
        base += "linear_attn." if delta else "mamba."
        keys = (recurrent.key_heads, recurrent.key_size)
        values, scalars = (recurrent.value_heads, recurrent.value_size), (recurrent.value_heads, 1)

        def channels(name: str, *columns: int) -> Weight:
            if delta:
                return _stack(*self._split(base + name, [keys, keys, values], columns))
            return _stack(*reversed(self._split(base + name, [values, keys, keys], columns)))  # x, B, C

        if not delta:
            z, x, b, c, dt = self._split(
                base + "in_proj.weight", [values, values, keys, keys, scalars], hidden
            )
            rows = [c, b, x, z, dt]
        elif self._family.grouped_by_key_head:
            groups = recurrent.key_heads
            b, a = self._split(base + "in_proj_ba.weight", [scalars, scalars], hidden, groups)
            qkvz = self._split(base + "in_proj_qkvz.weight", [keys, keys, values, values], hidden, groups)
            rows = [*qkvz, a, b]
        else:
            rows = [channels("in_proj_qkv.weight", *hidden)] + [
                self._heads(f"{base}in_proj_{letter}.weight", part, *hidden)
                for letter, part in (("z", values), ("a", scalars), ("b", scalars))
            ]
        weights = {
            "recurrent_in": _stack(*rows),
            "conv": channels("conv1d.weight", 1, recurrent.conv_taps),
            "decay_log": self._heads(base + "A_log", scalars),
            "step_bias": self._heads(base + "dt_bias", scalars),
            "recurrent_norm": self._heads(
                base + "norm.weight", (1, recurrent.value_size) if delta else values
            ),
            "recurrent_out": self._output(base + "out_proj.weight", values),
        }
        if recurrent.conv_bias:
            weights["conv_bias"] = channels("conv1d.bias")
        if not delta:
            weights["skip"] = self._heads(base + "D", scalars)
        return weights

    def _mlp(self, gate_up: list[str], down: str, width: int) -> tuple[Weight, Weight]:
        parts = [(width, 1)] * (2 // len(gate_up))
        halves = (half for name in gate_up for half in self._split(name, parts, (self._spec.hidden_size,)))
        return _stack(*halves), self._output(down, (width, 1))

    def _expert(self, layer: int, expert: int, names: ExpertNames) -> tuple[Weight, ...]:
        experts, hidden, width = self._spec.num_experts, self._spec.hidden_size, self._spec.expert_width
        *gate_up, down = (self._base(layer) + name.format(expert) for name in (*names.gate_up, names.down))
        if len(gate_up) == 2:
            return self._mlp(gate_up, down, width)
        if names.interleaved:
            return self._interleaved_expert(gate_up[0], down, expert)
        mine = share(self._shard, width)
        halves = (
            self._take(
                gate_up[0], (experts, 2 * width, hidden), rows=range(top + mine.start, top + mine.stop)
            )
            for top in (2 * expert * width, (2 * expert + 1) * width)
        )
        rows = range(expert * hidden, (expert + 1) * hidden)
        return _stack(*halves), self._take(down, (experts, hidden, width), rows=rows, columns=mine)

    def _interleaved_expert(self, gate_up: str, down: str, expert: int) -> tuple[Weight, ...]:
        experts, hidden, width = self._spec.num_experts, self._spec.hidden_size, self._spec.expert_width
        mine, repeated = expert_share(self._spec, self._shard)
        halves = [range(2 * mine.start + half, 2 * mine.stop, 2) for half in (0, 1)]

        def matrix(name: str, outputs: int, inputs: int, rows: range, columns: range) -> Weight:
            if name in self._quantised:
                return self._take(name, (experts, outputs, inputs), shifted(rows, expert * outputs), columns)
            stored_rows = shifted(columns, expert * inputs)
            (block,) = self._take(name, (experts, inputs, outputs), stored_rows, rows).blocks
            return Weight((block._replace(transposed=True),), (len(rows), len(columns)))

        def bias(name: str, outputs: int, rows: range) -> Weight:
            (block,) = self._take(name + "_bias", (experts, outputs), range(expert, expert + 1), rows).blocks
            return Weight((block._replace(transposed=True),), (len(rows),))

        output = matrix(down, hidden, width, range(hidden), mine)
        return (
            _stack(*(matrix(gate_up, 2 * width, hidden, rows, range(hidden)) for rows in halves)),
            replace(output, blocks=(output.blocks[0]._replace(muted=repeated),)),
            _stack(*(bias(gate_up, 2 * width, rows) for rows in halves)),
            bias(down, hidden, range(hidden)),
        )

    def _output(self, name: str, part: _Part) -> Weight:
        return self._take(name, (self._spec.hidden_size, math.prod(part)), columns=share(self._shard, *part))

    def _heads(self, name: str, part: _Part, *columns: int) -> Weight:
        return self._split(name, [part], columns)[0]

    def _split(
        self, name: str, parts: list[_Part], columns: tuple[int, ...], groups: int = 1
    ) -> list[Weight]:
        """The rank's rows of each part, where each of `groups` runs of rows holds its piece of every part."""
        total = sum(map(math.prod, parts))
        weights, offset = [], 0
        for part in parts:
            mine, piece = share(self._shard, *part), math.prod(part) // groups
            blocks = []
            for group in range(mine.start // piece, -(-mine.stop // piece)):
                first, top = group * piece, group * total // groups + offset
                rows = range(top, top + piece)[max(0, mine.start - first) : mine.stop - first]
                blocks.append(self._take(name, (total, *columns), rows=rows))
            weights.append(_stack(*blocks))
            offset += piece
        return weights

    def _take(
        self, name: str, shape: tuple[int, ...], rows: range | None = None, columns: range | None = None
    ) -> Weight:
        self.expected[name] = shape
        row_length = shape[-1] if len(shape) > 1 else 1
        rows = rows or range(math.prod(shape) // row_length)
        columns = columns or range(row_length)
        taken = (len(rows), len(columns)) if len(shape) > 1 else (len(rows),)
        return Weight((Block(name, rows, columns, row_length),), taken)
