"""Packs plain experts into a lossless format while they load."""

from collections.abc import Callable

import torch

from rimuru.checkpoint.rounding import PlainRooms
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.native.packing import pack


class Packer:
    """For several threads at once."""

    def __init__(self) -> None:
        self._rooms = PlainRooms()

    @torch.inference_mode()
    def fill(self, out: Expert, read: Callable[[Expert], None]) -> bool:
        """`read` is given plain room for each matrix that is packed. False if one has too many outliers."""
        packed = [matrix.layout.format.lossless for matrix in out[:2]]
        if not any(packed):
            read(out)
            return True
        with self._rooms.lend(out, packed) as plain:
            read(plain)
            pairs = zip(plain[:2], out[:2], strict=True)
            return all(_pack_into(target, source) for source, target in pairs if source is not target)


def _pack_into(target: Matrix, plain: Matrix) -> bool:
    if target.bytes.is_cpu:
        return pack(target, plain.values)
    staged = Matrix(target.layout, torch.zeros_like(target.bytes, device="cpu"))  # padding is never written
    fits = pack(staged, plain.values)
    target.bytes.copy_(staged.bytes)
    return fits
