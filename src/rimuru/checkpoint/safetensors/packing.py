"""The tensors in which each scheme stores a quantised matrix: their names, shapes and types."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from rimuru.checkpoint.safetensors.headers import FLOAT_TYPES, StoredTensor
from rimuru.models.schemes import Scheme
from rimuru.models.spec import EMBEDDING_TENSOR, ModelSpec
from rimuru.quant.formats import PLAIN, ExpertFormats

# The ending of a tensor that only a quantised matrix has, and the ending of the matrix's plain name.
_MARKS = {
    "fp8": (("_scale_inv", ""), ("_scale", "")),
    "mxfp4": (("_blocks", ""),),
    "gptq": ((".qweight", ".weight"),),
    "awq": ((".qweight", ".weight"),),
    "pack-quantized": (("_packed", ""),),
}
_IN_LAYER, _EXPERT_INDEX = re.compile(r"\.layers\.(\d{1,9})\.(.+)"), re.compile(r"(?<=\.experts\.)\d+")
_SPARE = re.compile(r"(\.weight_shape|(\.input|\.output|activation|\.q|\.k|\.v|\.kv)_scale)\Z")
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

    @property
    def tensors(self) -> list[Wanted]:
        return [field for field in self if isinstance(field, Wanted)]


def quantised_names(scheme: Scheme | None, stored: Iterable[str]) -> set[str]:
    """The plain names of the matrices that are stored quantised."""
    marks = () if scheme is None else _MARKS[scheme.packing]
    return {
        name.removesuffix(mark) + plain
        for name in stored
        for mark, plain in marks
        if name.endswith(mark) and not is_spare(name)
    }


def narrow_formats(spec: ModelSpec, scheme: Scheme, stored: Collection[str]) -> ModelSpec:
    """A config says how matrices are quantised, and the names of the `stored` tensors say which are."""
    quantised = quantised_names(scheme, stored)
    # By layer and name within it, with `{}` for an expert's index: whether its matrices are quantised.
    found: defaultdict[tuple[int, str], set[bool]] = defaultdict(set)
    for name in quantised.union(stored):
        if within := _IN_LAYER.search(name):
            found[int(within[1]), _EXPERT_INDEX.sub("{}", within[2])].add(name in quantised)

    def take(layer: int, names: Iterable[str]) -> set[bool]:
        return set().union(*(found.pop((layer, name), ()) for name in names))

    kinds = [
        (
            take(layer, (name for form in block.stored_as for name in form.names.gate_up)),
            take(layer, (form.names.down for form in block.stored_as)),
        )
        for layer, block in spec.moe_blocks.items()
    ]
    formats = [ExpertFormats(*(scheme.format if any(each) else PLAIN for each in own)) for own in kinds]
    return replace(
        spec.with_expert_formats(formats),
        some_experts_plain=any(len(each) > 1 for own in kinds for each in own),
        dense_format=spec.dense_format if any(map(any, found.values())) else PLAIN,
        embedding_format=scheme.format
        if any(name.endswith(EMBEDDING_TENSOR) for name in quantised)
        else PLAIN,
    )


def is_spare(name: str) -> bool:
    """In a quantised checkpoint: a record of a shape, or a scale for activations, which are not quantised."""
    return _SPARE.search(name) is not None


def packed_matrix(
    scheme: Scheme, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor], biased: bool
) -> Packed:
    """`name` and `shape` are those of the plain tensor. `stored` settles what the scheme leaves open."""
    *stack, rows, columns = shape
    groups = -(-columns // (scheme.format.group or columns))

    def words(codes: int) -> int:
        return -(-codes * scheme.bits // 32)

    def packed(codes: Wanted, scales: Wanted, *others: Wanted | None) -> Packed:
        return Packed(scheme, math.prod(stack), rows, columns, codes, scales, *others)

    def if_stored(tensor: Wanted, needed: bool = False) -> Wanted | None:
        return tensor if needed or tensor.name in stored else None

    if scheme.packing == "mxfp4":
        blocks = Wanted(name + "_blocks", (*stack, rows, groups, 16), _BYTES)
        return packed(blocks, Wanted(name + "_scales", (*stack, rows, groups), _BYTES))
    if scheme.packing == "fp8":
        scales = stored.get(name + "_scale_inv") or stored[name + "_scale"]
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
