"""Packs plain weights into a lossless codec, as its reference's `pack` does."""

import ctypes

import torch
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.native import library
from rimuru.kernels.native.page import projection
from rimuru.kernels.native.tensors import check_tensor


def pack(matrix: Matrix, values: Tensor) -> bool:
    """Releases the GIL. False if the codec cannot hold these weights, and then the matrix means nothing."""
    layout = matrix.layout
    if not layout.format.lossless:
        raise ValueError(f"{layout.format} is not a lossless codec")
    check_tensor("values", values, torch.bfloat16, (layout.rows, layout.columns))
    check_tensor("matrix", matrix.bytes, torch.uint8, (layout.nbytes,))
    source, target = (ctypes.c_void_p(each.data_ptr()) for each in (values, matrix.bytes))
    return bool(library.load().rimuru_pack(source, ctypes.byref(projection(layout)), target) == 1)
