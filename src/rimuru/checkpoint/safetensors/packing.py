"""The tensors in which each scheme stores a quantised matrix: their names, shapes and types."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from rimuru.blocks.weights import StoredRows
from rimuru.checkpoint.safetensors.headers import FLOAT_TYPES, StoredTensor
from rimuru.checkpoint.safetensors.mixing import quantised_matrices
from rimuru.errors import StartupError
from rimuru.models.schemes import Scheme
from rimuru.models.spec import EMBEDDING_TENSOR, HEAD_TENSOR, ModelSpec
from rimuru.quant.formats import PLAIN, ExpertFormats, Format, MatrixLayout

_IN_LAYER, _EXPERT_INDEX = re.compile(r"\blayers\.(\d{1,9})\.(.+)"), re.compile(r"(?<=\bexperts\.)\d+")
_FLOATS, _WORDS, _BYTES = tuple(FLOAT_TYPES), ("I32",), ("U8",)


class Wanted(NamedTuple):
    """A tensor that a checkpoint must have."""

    name: str
    shape: tuple[int, ...]
    types: tuple[str, ...] = _FLOATS


class Packed(NamedTuple):
    """A quantised matrix [rows, columns], or a stack of them."""

    scheme: Scheme
    stack: int
    rows: int
    columns: int
    codes: Wanted
    scales: Wanted
    zeros: Wanted | None = None
    column_groups: Wanted | None = None  # `g_idx`: the group of each column
    idle_bias: Wanted | None = None  # AutoGPTQ saves a bias of zeros for a module that has none
    global_scale: Wanted | None = None  # NVFP4's, one for the matrix

    @property
    def tensors(self) -> list[Wanted]:
        return [field for field in self if isinstance(field, Wanted)]


def narrow_formats(spec: ModelSpec, scheme: Scheme, stored: Collection[str]) -> ModelSpec:
    """A config says how matrices are quantised, and the names of the `stored` tensors say which are."""
    formats = {name: own.format for name, own in quantised_matrices(scheme, stored).items()}
    # By layer and name within it, with `{}` for an expert's index: the formats of its matrices.
    found: defaultdict[tuple[int, str], set[Format]] = defaultdict(set)
    for name in formats.keys() | stored:
        if within := _IN_LAYER.search(name):
            found[int(within[1]), _EXPERT_INDEX.sub("{}", within[2])].add(formats.get(name, PLAIN))

    def take(layer: int, names: Iterable[str]) -> set[Format]:
        own: set[Format] = set().union(*(found.pop((layer, name), ()) for name in names))
        if len(own - {PLAIN}) > 1:
            raise StartupError(
                f"layer {layer} has experts in {' and '.join(sorted(map(str, own - {PLAIN})))}, but all its "
                "gates and ups must share one format, and all its downs one: use another release"
            )
        return own

    def smallest(own: Iterable[Format]) -> Format:
        return min(own, key=lambda each: MatrixLayout(each, 64, 4096, "float32").nbytes, default=PLAIN)

    kinds = [
        (
            take(layer, (name for form in block.stored_as for name in form.names.gate_up)),
            take(layer, (form.names.down for form in block.stored_as)),
        )
        for layer, block in spec.moe_blocks.items()
    ]
    dense = smallest(set().union(*found.values()))
    head = tuple(own for name, own in formats.items() if name.endswith(HEAD_TENSOR))[:1]

    def format_of(layer: int, piece: StoredRows) -> Format:
        names = (*spec.spellings(piece.name), *piece.other_names)
        return next((smallest(found[layer, name]) for name in names if (layer, name) in found), dense)

    # Releases leave many projections plain, as GLM-5.3-Flash's does, or in a wider format, as Nemotron's do.
    wider = {
        f"layers.{layer}.{name}": own
        for layer, block in spec.blocks()
        for name, weight in spec.weights_of(layer, block).items()
        if weight.role == "projection"
        and set(own := tuple(format_of(layer, piece) for piece in weight.pieces)) != {dense}
    }
    embedding = tuple(spec.spellings(EMBEDDING_TENSOR))
    return replace(
        spec.with_expert_formats([ExpertFormats(*map(smallest, own)) for own in kinds]),
        some_experts_plain=any(len(each) > 1 for own in kinds for each in own),
        dense_format=dense if spec.dense_format.quantised else PLAIN,
        piece_formats=wider | ({"head": head} if head else {}),
        embedding_format=smallest(own for name, own in formats.items() if name.endswith(embedding)),
    )


def packed_matrix(
    scheme: Scheme, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor], biased: bool
) -> Packed:
    """`name` and `shape` are those of the plain tensor. `stored` settles what the scheme leaves open."""
    *stack, rows, columns = shape
    groups = -(-columns // (scheme.format.group or columns))
    beside = name.removesuffix("weight") + "scale"  # as DeepSeek-V4 names its scales

    def words(codes: int) -> int:
        return -(-codes * scheme.bits // 32)

    def packed(codes: Wanted, scales: Wanted, *others: Wanted | None) -> Packed:
        return Packed(scheme, math.prod(stack), rows, columns, codes, scales, *others)

    def if_stored(tensor: Wanted, needed: bool = False) -> Wanted | None:
        return tensor if needed or tensor.name in stored else None

    if scheme.packing == "mxfp4":
        blocks = Wanted(name + "_blocks", (*stack, rows, groups, 16), _BYTES)
        return packed(blocks, Wanted(name + "_scales", (*stack, rows, groups), _BYTES))
    if scheme.packing == "mxfp4-deepseek":
        codes = Wanted(name, (*stack, rows, -(-columns // 2)), ("I8", *_BYTES))
        return packed(codes, Wanted(beside, (*stack, rows, groups), ("F8_E8M0", *_BYTES)))
    if scheme.packing.startswith(("nvfp4-", "mxfp4-")):
        suffix = "_packed" if scheme.packing.endswith("packed") else ""
        codes = Wanted(name + suffix, (*stack, rows, -(-columns // 2)), _BYTES)
        if scheme.packing.startswith("mxfp4"):
            return packed(codes, Wanted(name + "_scale", (*stack, rows, groups), (*_BYTES, "F8_E8M0")))
        whole = stored[name + ("_global_scale" if suffix else "_scale_2")]
        size = whole.shape if math.prod(whole.shape) == math.prod(stack) else tuple(stack)
        by_group = Wanted(name + "_scale", (*stack, rows, groups), ("F8_E4M3",))
        return packed(codes, by_group)._replace(global_scale=Wanted(whole.name, size))
    if scheme.packing == "fp8":
        scales = stored.get(name + "_scale_inv") or stored.get(name + "_scale") or stored[beside]
        grid = (*stack, -(-rows // scheme.block_rows), groups)
        if not scheme.format.group and math.prod(scales.shape) == math.prod(stack):
            grid = scales.shape  # one for the whole matrix
        return packed(
            Wanted(name, shape, ("F8_E4M3",)), Wanted(scales.name, grid, (*_FLOATS, "F8_E8M0", "U8"))
        )
    if scheme.packing == "pack-quantized":
        return packed(
            Wanted(name + "_packed", (*stack, rows, words(columns)), _WORDS),
            Wanted(name + "_scale", (*stack, rows, groups)),
            Wanted(name + "_zero_point", (*stack, words(rows), groups), _WORDS) if scheme.zeros else None,
            if_stored(Wanted(name + "_g_idx", (*stack, columns), _WORDS), scheme.format.ordered),
        )
    module, gptq = name.removesuffix("weight"), scheme.packing == "gptq"
    grid = (words(columns), rows) if gptq else (columns, words(rows))
    return packed(
        Wanted(module + "qweight", (*stack, *grid), _WORDS),
        Wanted(module + "scales", (*stack, groups, rows)),
        if_stored(Wanted(module + "qzeros", (*stack, groups, words(rows)), _WORDS), scheme.zeros),
        if_stored(Wanted(module + "g_idx", (*stack, columns), _WORDS), scheme.format.ordered),
        None if biased else if_stored(Wanted(module + "bias", (*stack, rows))),
    )
