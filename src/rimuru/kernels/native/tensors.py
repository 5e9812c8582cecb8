"""Tensors whose addresses are handed to C++."""

import ctypes
from ctypes import c_int32, c_int64, c_void_p

import torch

from rimuru.kernels.native.page import DTYPES

ROW_DTYPES = {getattr(torch, name): index for index, name in enumerate(DTYPES)}


class Rows(ctypes.Structure):
    """Mirrors csrc/rows.h."""

    _fields_ = (("data", c_void_p), ("stride", c_int64), ("dtype", c_int32))


def rows_of(tensor: torch.Tensor | None, stride: int | None = None) -> Rows:
    """Rows may lie apart, but each is contiguous."""
    if tensor is None:
        return Rows()
    return Rows(tensor.data_ptr(), tensor.stride(0) if stride is None else stride, ROW_DTYPES[tensor.dtype])


def check_tensor(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous and in host memory")


def check_bytes(name: str, tensor: torch.Tensor, at_least: int = 0) -> None:
    check_tensor(name, tensor, torch.uint8, (max(at_least, tensor.numel()),))
