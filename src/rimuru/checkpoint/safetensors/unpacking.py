"""Takes a published matrix apart into codes, scales and zeros. No value is rounded anew."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rimuru.checkpoint.reading import beyond_float16
from rimuru.checkpoint.safetensors.packing import Packed, Wanted
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.kernels.reference.codecs.blocks import BlocksReference, Unpacked
from rimuru.kernels.reference.codecs.planes import PlanesReference, pack
from rimuru.quant.codecs.planes import Planes

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's eight rows
_ONES = {4: 0x11111111, 8: 0x01010101}

# Gives (name, first, count): a run of a stored tensor's values, in their own type. FP8 comes as bytes.
ReadValues = Callable[[str, int, int], Tensor]


class Unpacker:
    """For one thread and the matrix at `index` of a stack. It keeps the tensors that it must read whole."""

    def __init__(self, packed: Packed, index: int, read: ReadValues) -> None:
        self._packed, self._scheme, self._index, self._read = packed, packed.scheme, index, read
        self._by_column = packed.scheme.packing in ("gptq", "awq")  # the tensors are [in, out]
        if packed.idle_bias is not None and self._whole(packed.idle_bias).any():
            raise self._fault(packed.idle_bias, "is a bias that is not zero, though the model has none there")

    def write(self, out: Matrix, first_row: int, rows: range, columns: range, muted: int) -> None:
        """Some `rows` and `columns` into `out`, whose groups divide the stored ones. See `Rectangle`."""
        format, codec = out.layout.format, REFERENCES[out.layout.format.code]
        if isinstance(codec, BlocksReference):
            codec.write(out, first_row, self._nvfp4(rows, out.layout.dtype).cut(out.layout, columns.start))
            return
        assert isinstance(format, Planes) and isinstance(codec, PlanesReference)
        bits, group, stored = format.bits, format.group, self._scheme.format.group or self._packed.columns
        octets = self._octets(rows)
        if self._scheme.packing == "fp8" and (octets | 0x80).max() == 0xFF:
            raise self._fault(self._packed.codes, "holds a NaN")
        if self.order is not None:
            octets = pack(_split(octets, bits).index_select(1, self.order), bits)
        if len(columns) * bits < 8 * octets.shape[1]:
            octets = pack(_split(octets, bits)[:, columns.start : columns.stop], bits)
        groups: slice | Tensor = slice(columns.start // stored, columns[-1] // stored + 1)
        if 0 < group < stored:
            groups = torch.arange(columns.start, columns.stop, group) // stored
        taken = slice(rows.start, rows.stop, rows.step), groups
        parts = {"scales": self._scales[taken]} | (
            {} if self._zeros is None else {"zeros": self._zeros[taken]}
        )
        if out.layout.dtype == "float16":  # kernels multiply a code by its scale in the model's type
            largest = float(codec.scale_values(parts["scales"]).abs().max()) * codec.farthest
            if largest > torch.finfo(torch.float16).max:
                raise beyond_float16(largest, self._packed.scales.name)
        octets[:, : muted * bits // 8] = 0
        codec.write(out, first_row, octets, **parts)

    @cached_property
    def order(self) -> Tensor | None:
        """The columns, sorted by group. None unless the format is ordered."""
        tensor, format, columns = self._packed.column_groups, self._scheme.format, self._packed.columns
        if tensor is None:
            return None
        groups, order = self._whole(tensor), None
        if format.ordered:
            groups, order = groups.sort(stable=True)
        if (groups != torch.arange(columns) // (format.group or columns)).any():
            raise self._fault(tensor, "does not fit the group size and activation order in config.json")
        return order

    def _nvfp4(self, rows: range, dtype: str) -> Unpacked:
        packed, scales = self._packed, self._scales[rows.start : rows.stop : rows.step].numpy()
        assert packed.global_scale is not None
        whole = self._whole(packed.global_scale).float()
        factor = float(whole.reciprocal() if self._scheme.packing == "nvfp4-packed" else whole)
        if not math.isfinite(factor):
            raise self._fault(packed.global_scale, "gives a scale that is not finite")
        if (top := int(scales.max())) >= 0x7F:
            raise self._fault(packed.scales, "holds a scale that is negative or not finite")
        largest = 6 * abs(factor) * float(torch.tensor(top, dtype=torch.uint8).view(torch.float8_e4m3fn))
        if dtype == "float16" and largest > torch.finfo(torch.float16).max:
            raise beyond_float16(largest, packed.scales.name)
        codes = _split(self._octets(rows), 4).numpy()
        return Unpacked(codes, scales, np.full((len(rows), 1), factor, np.float32))

    def _octets(self, rows: range) -> Tensor:
        packed = self._packed
        if self._scheme.packing == "gptq":
            return _bytes(self._words[:, rows.start : rows.stop : rows.step].T)
        if self._scheme.packing == "awq":
            words = self._words[:, rows.start // 8 : rows[-1] // 8 + 1]
            return pack(_split_awq(words)[rows.start % 8 :: rows.step][: len(rows)], 4)
        length = math.prod(packed.codes.shape) // packed.stack // packed.rows
        first, count = self._index * packed.rows + rows.start, rows[-1] + 1 - rows.start
        stored = self._read(packed.codes.name, first * length, count * length)
        return _bytes(stored.view(count, length)[:: rows.step])

    @cached_property
    def _words(self) -> Tensor:
        return self._whole(self._packed.codes).view(self._packed.codes.shape[-2:])

    @cached_property
    def _scales(self) -> Tensor:
        packed = self._packed
        scales = self._whole(packed.scales)
        if packed.global_scale is not None:
            return scales.view(packed.rows, -1)
        exponents = scales.dtype == torch.uint8
        if (scales == 0xFF).any() if exponents else not scales.isfinite().all():
            raise self._fault(packed.scales, "holds a scale that is not finite")
        if exponents and self._scheme.packing == "fp8":
            scales = torch.exp2(scales.float() - 127)
        if len(scales) == 1:
            return scales.expand(packed.rows, 1)
        scales = scales.view(packed.scales.shape[-2:])
        if self._scheme.block_rows > 1:
            return scales[torch.arange(packed.rows) // self._scheme.block_rows]
        return scales.T if self._by_column else scales

    @cached_property
    def _zeros(self) -> Tensor | None:
        tensor, scheme = self._packed.zeros, self._scheme
        if tensor is None:
            return None
        words = self._whole(tensor).view(tensor.shape[-2:])
        # One was taken from the whole word, so a zero of 0 borrowed from the next.
        ones = _ONES[scheme.bits]
        if scheme.zeros:
            return self._split_zeros(words + ones * scheme.zeros_less_one)
        # The middle may be stored in either way: Qwen3.5's releases name no format, and take nothing off.
        if not any((self._split_zeros(words + add) == 1 << scheme.bits - 1).all() for add in (ones, 0)):
            raise StartupError(
                f"{tensor.name!r} holds zero points off the middle, but config.json calls them symmetric: "
                """to use them, give --hf-overrides '{"quantization_config": {"sym": false}}'"""
            )
        return None

    def _split_zeros(self, words: Tensor) -> Tensor:
        if self._scheme.packing == "awq":
            return _split_awq(words)[: self._packed.rows]
        return _split(words if self._by_column else words.T, self._scheme.bits).T[: self._packed.rows]

    def _whole(self, tensor: Wanted) -> Tensor:
        size = math.prod(tensor.shape) // self._packed.stack
        return self._read(tensor.name, self._index * size, size)

    def _fault(self, tensor: Wanted, cause: str) -> StartupError:
        return StartupError(
            f"{tensor.name!r} {cause}: use an intact copy of the model, with the config.json saved with it"
        )


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def _split(words: Tensor, bits: int) -> Tensor:
    """Each row's codes, lowest bits first."""
    if bits == 8:
        return _bytes(words)
    pairs = _bytes(words).short()
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def _split_awq(words: Tensor) -> Tensor:
    """From [n, rows / 8] to [rows, n]."""
    nibbles = _split(words.T, 4).view(words.shape[1], len(words), 8)
    return torch.stack([nibbles[:, :, place] for place in _AWQ_NIBBLES], dim=1).flatten(0, 1)
