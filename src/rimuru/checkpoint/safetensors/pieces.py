"""An expert in safetensors files as pieces. They give the bytes that `FileWeights.read_expert` does.

There are none where that transposes, rounds, or reads zero points or an order of columns.
"""

import math
from collections.abc import Mapping

import torch

from rimuru.checkpoint.safetensors.headers import READ_TYPES, StoredTensor
from rimuru.checkpoint.safetensors.layout import Layout, Rectangle, shifted
from rimuru.checkpoint.safetensors.packing import Packed
from rimuru.quant.formats import PageLayout
from rimuru.quant.pieces import Change, Conversion, Destination, StoredPiece, copying, destinations

# A mask, and the most that a value under it can be without meaning NaN, infinity or a negative scale.
_E4M3_CODES, _E4M3_SCALES, _E8M0_SCALES, _ANY = (0x7F, 0x7E), (0xFF, 0x7E), (0xFF, 0xFE), (0, 0)
_FLOAT_SCALES = {"F32": (0x7FFF_FFFF, 0x7F7F_FFFF), "BF16": (0x7FFF, 0x7F7F), "F16": (0x7FFF, 0x7BFF)}


def expert_pieces(
    tensors: Mapping[str, StoredTensor], layout: Layout, layer: int, expert: int, page: PageLayout
) -> list[StoredPiece] | None:
    pieces: list[StoredPiece | None] = []
    for weight, place in zip(layout.experts[layer, expert], destinations(page), strict=True):
        for part in weight.rectangles:
            packed = layout.packed.get(part.tensor)
            if part.transposed and len(part.rows) == 1:  # a bias, which is one row of a stack
                part = Rectangle(
                    part.tensor, shifted(part.columns, part.rows.start * part.row_length), range(1), 1
                )
            if part.transposed or part.columns.step != 1 or bool(packed) != place.layout.format.quantised:
                return None
            if packed:
                pieces += _quantised(tensors, packed, part, place)
            else:
                pieces.append(_copy(tensors[part.tensor], part, place, "values"))
            place = place._replace(top=place.top + part.height)
    whole = [piece for piece in pieces if piece is not None]
    return _with_twins(whole) if len(whole) == len(pieces) else None


def _type(tensor: StoredTensor) -> tuple[str, int]:
    name = READ_TYPES[tensor.dtype]
    return name, getattr(torch, name).itemsize


def _copy(
    tensor: StoredTensor, part: Rectangle, place: Destination, name: str, **fields: int
) -> StoredPiece | None:
    stored, size = _type(tensor)
    if (change := copying(stored, place.layout.parts[name].type)) is None:
        return None
    sizes = len(part.rows), part.rows.step * part.row_length * size, len(part.columns) * size
    offset = tensor.start + (part.rows.start * part.row_length + part.columns.start) * size
    return StoredPiece(tensor.path, offset, Conversion(change, place.target(name), *sizes)._replace(**fields))  # type: ignore[arg-type]


def _quantised(
    tensors: Mapping[str, StoredTensor], packed: Packed, part: Rectangle, place: Destination
) -> list[StoredPiece | None]:
    scheme, format, columns = packed.scheme, place.layout.format, part.columns
    group, bits = scheme.format.group or packed.columns, scheme.bits
    if (
        scheme.packing in ("gptq", "awq")
        or packed.zeros
        or packed.column_groups
        or format != scheme.format
        or (columns.start | len(columns)) * bits % 8
        or (scheme.block_rows > 1 and part.rows.step > 1)
    ):
        return [None]
    codes, scales = tensors[packed.codes.name], tensors[packed.scales.name]
    stride = math.prod(codes.shape) // packed.stack // packed.rows * _type(codes)[1]
    mask, most = _E4M3_CODES if codes.dtype == "F8_E4M3" else _ANY
    words = Conversion(
        Change.NIBBLE_PLANES if bits == 4 else Change.BYTE_PLANES,
        place.target(next(iter(place.layout.parts))),
        len(part.rows),
        part.rows.step * stride,
        len(columns) * bits // 8,
        muted=part.muted * bits // 8,
        mask=mask,
        most=most,
    )
    first = codes.start + part.rows.start * stride + columns.start * bits // 8
    pieces: list[StoredPiece | None] = [StoredPiece(codes.path, first, words)]

    index, top = divmod(part.rows.start, packed.rows)
    for_all = Rectangle("", range(index, index + len(part.rows)), range(1), 1)  # with a stride of 0
    mask, most = _E4M3_SCALES if packed.global_scale else _FLOAT_SCALES.get(scales.dtype, _E8M0_SCALES)
    if math.prod(scales.shape) == packed.stack:
        pieces.append(_copy(scales, for_all, place, "scales", stride=0, mask=mask, most=most))
    else:
        (height, length), (skipped, phase) = scales.shape[-2:], divmod(top, scheme.block_rows)
        rows = shifted(part.rows, index * height + skipped - part.rows.start)
        groups = Rectangle("", rows, range(columns.start // group, columns[-1] // group + 1), length)
        fields = {"repeat": scheme.block_rows, "phase": phase, "mask": mask, "most": most}
        pieces.append(_copy(scales, groups, place, "scales", **fields))
    if packed.global_scale:
        factor = tensors[packed.global_scale.name]
        change = Change.INVERT if scheme.packing == "nvfp4-packed" else Change.COPY
        mask, most = _FLOAT_SCALES["F32"]
        spread = _copy(factor, for_all, place, "supers", stride=0, change=change, mask=mask, most=most)
        pieces.append(spread if factor.dtype == "F32" else None)
    return pieces


def _with_twins(pieces: list[StoredPiece]) -> list[StoredPiece]:
    """Where the rows of gate and up take turns, one read serves both."""
    waiting = {(piece.path, piece.offset): number for number, piece in enumerate(pieces)}
    own = dict(enumerate(pieces))
    for number, (path, offset, first) in enumerate(pieces):
        other = waiting.get((path, offset + first.stride // 2), number)
        if other > number and number in own and 2 * first.width <= first.stride:
            second = own[other].conversion
            if second._replace(target=first.target) == first:
                twin = own.pop(other).conversion.target.start - first.target.start
                own[number] = StoredPiece(path, offset, first._replace(twin=twin))
    return list(own.values())
