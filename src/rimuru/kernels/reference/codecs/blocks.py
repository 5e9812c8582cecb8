"""The reference for `rimuru.quant.codecs.blocks`."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rimuru.kernels.matrices import CodecReference, Matrix
from rimuru.quant.codecs.blocks import SUPERBLOCK, Blocks, Superblocks
from rimuru.quant.codecs.planes import BLOCK_WORDS
from rimuru.quant.formats import MatrixLayout


class Unpacked(NamedTuple):
    """Some rows on the host, each array [rows, bytes]."""

    codes: np.ndarray  # one to a byte
    scales: np.ndarray
    supers: np.ndarray | None = None  # for whole superblocks, or for the row

    def cut(self, layout: MatrixLayout, first: int) -> Self:
        """The layout's columns, which start at `first`."""
        format, stop = layout.format, first + layout.columns
        assert isinstance(format, Blocks)
        size, supers = format.entry_bytes, self.supers
        if supers is not None and format.has_superblocks:
            supers = cut_supers(supers, layout, first, 4 if format.minimum_at else 2)
        scales = self.scales[:, first // format.group * size : stop // format.group * size]
        return type(self)(self.codes[:, first:stop], scales, supers)


class BlocksReference(CodecReference):
    def __init__(self, format: Blocks) -> None:
        self._format = format

    def decode(self, matrix: Matrix) -> Tensor:
        format, columns, words = self._format, matrix.layout.columns, matrix.part("codes")
        padded, high_at = format.padded(columns), format.field_words(format.low_bits, columns)
        codes = _field(words[:, :high_at], format.low_bits)[:, :padded]
        if format.high_bits:
            codes |= _field(words[:, high_at:], format.high_bits)[:, :padded] << format.low_bits
        if format.table:
            values = torch.tensor(format.table, dtype=torch.float32, device=words.device)[codes.int()]
        else:
            values = (codes - format.zero).float()
        scales, offsets = self._factors(matrix)
        values = values.view(len(values), -1, format.group).mul_(scales[..., None])
        if offsets is not None:
            values += offsets[..., None]
        values = values.flatten(1)[:, :columns]
        return values * matrix.part("supers") if format.scale_type == "e4m3" else values

    def _factors(self, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and offset."""
        format, entries = self._format, matrix.part("scales")
        if format.scale_type == "e4m3":
            return (entries.short() << 7).view(torch.float16).float() * 256, None
        if format.scale_type == "float16":
            halves = entries.view(torch.float16).float()
            return (halves[:, 0::2], halves[:, 1::2]) if format.minimum_at else (halves, None)
        supers = matrix.part("supers")
        if not format.minimum_at:
            return by_group(supers, matrix.layout) * entries.view(torch.int8), None
        both = entries.view(torch.int16) if format.minimum_at == 8 else entries
        scales = by_group(supers[:, 0::2], matrix.layout) * (both & (1 << format.minimum_at) - 1)
        return scales, -(by_group(supers[:, 1::2], matrix.layout) * (both >> format.minimum_at))

    def scale_random(self, matrix: Matrix, exponent: int) -> None:
        format, entries, top = self._format, matrix.part("scales"), (1 << self._format.bits) - 1
        step = 2.0**exponent / (max(format.table) / 2 if format.table else (top + 1) / 4)
        if format.scale_type == "e4m3":
            entries.fill_(0x38)  # one
            matrix.part("supers").fill_(step)
        elif format.scale_type == "float16":
            entries.view(torch.float16).fill_(step)
            if format.minimum_at:
                entries.view(torch.float16)[:, 1::2] = -step * top / 2
        else:
            both = entries.view(torch.int16) if format.minimum_at == 8 else entries
            both.fill_(2 | top << format.minimum_at if format.minimum_at else 2)
            matrix.part("supers").fill_(step / 2)

    def write(self, matrix: Matrix, first_row: int, rows: Unpacked) -> None:
        format = self._format
        fields = [in_planes(rows.codes, 0, format.low_bits)]
        if format.high_bits:
            fields.append(in_planes(rows.codes, format.low_bits, format.high_bits))
        supers = {} if rows.supers is None else {"supers": rows.supers}
        write_rows(matrix, first_row, codes=np.hstack(fields), scales=rows.scales, **supers)


def by_group(supers: Tensor, layout: MatrixLayout) -> Tensor:
    format = layout.format
    assert isinstance(format, Superblocks)
    repeated = supers.float().repeat_interleave(format.superblock // format.group, dim=1)
    return repeated[:, : format.padded(layout.columns) // format.group]


def cut_supers(supers: np.ndarray, layout: MatrixLayout, first: int, size: int) -> np.ndarray:
    """From `size` bytes for each whole superblock to those of the layout's, which start at column `first`."""
    assert isinstance(layout.format, Superblocks)
    wanted = np.arange(first, first + layout.columns, layout.format.superblock) // SUPERBLOCK
    return np.ascontiguousarray(supers).view(f"u{size}").take(wanted, axis=1)


def write_rows(matrix: Matrix, first_row: int, **parts: np.ndarray) -> None:
    """Arrays of any type, as bytes. Zeros fill each row up."""
    for name, rows in parts.items():
        target = matrix.part(name)[first_row : first_row + len(rows)].view(torch.uint8)
        octets = widened(np.ascontiguousarray(rows).view(np.uint8), target.shape[1])
        if target.is_cpu:
            target.numpy()[:] = octets  # torch would start threads of its own in each of the loader's
        else:
            target.copy_(torch.from_numpy(octets))


def widened(rows: np.ndarray, length: int) -> np.ndarray:
    return (
        np.ascontiguousarray(rows)
        if rows.shape[1] == length
        else np.pad(rows, ((0, 0), (0, length - rows.shape[1])))
    )


def bit_field(octets: np.ndarray, at: int, bits: int, to: int = 0) -> np.ndarray:
    """Of each byte, `bits` bits from bit `at`, moved to bit `to`. Eight bytes at a time, in one long loop."""
    wide = octets.reshape(-1).view(np.uint64)
    mask = np.uint64(0x0101_0101_0101_0101 * ((1 << bits) - 1) << to)
    if at == to:
        return (wide & mask).view(np.uint8)
    moved = wide >> np.uint64(at - to) if at > to else wide << np.uint64(to - at)
    moved &= mask
    return moved.view(np.uint8)


def in_planes(codes: np.ndarray, at: int, bits: int) -> np.ndarray:
    """`bits` bits of each code, from bit `at`, as rows of words."""
    planes, columns = 16 // bits, codes.shape[1]
    whole = widened(codes, columns + -columns % (planes * BLOCK_WORDS))
    by_plane = whole.view(f"V{BLOCK_WORDS}").reshape(-1, 2, planes // 2)
    halves = np.zeros((2, len(by_plane) * BLOCK_WORDS), np.uint8)  # the words' low bytes, and their high ones
    for plane in range(planes // 2):
        pair = np.ascontiguousarray(by_plane[:, :, plane].T).view(np.uint8)
        halves |= bit_field(pair, at, bits, plane * bits).reshape(2, -1)
    words = halves[1].astype(np.uint16)
    words <<= 8
    words |= halves[0]
    return words.reshape(len(codes), -1)


def _field(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    return (words.unflatten(1, (-1, 1, BLOCK_WORDS)) >> shifts & (1 << bits) - 1).flatten(1)
