"""Repacks ggml's blocks in one call that lets go of the GIL (csrc/repacking.cpp), so that loading scales."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p
from dataclasses import replace

import torch
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.native import library
from rimuru.kernels.native.tensors import check_bytes, check_tensor
from rimuru.kernels.reference import codecs as reference
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.ggml import GGML_NUMBERS, GGML_TYPES

_SPAN = 32  # columns


class _PartRows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_bytes", c_int64))


class _Repacking(ctypes.Structure):
    _fields_ = (
        *(("blocks", c_void_p), ("stride", c_int64), ("parts", _PartRows * 3)),
        *((name, c_int32) for name in ("type", "rows", "first_column", "columns", "superblock")),
        ("scale", c_float),
    )


def write_ggml(
    matrix: Matrix, first_row: int, type_name: str, blocks: Tensor, first_column: int = 0, scale: float = 1.0
) -> None:
    """As its reference, which takes its place where the library was not built."""
    layout = matrix.layout
    if library.unavailable_reason():
        reference.write_ggml(matrix, first_row, type_name, blocks, first_column, scale)
        return
    if matrix.bytes.is_cpu:
        _repack(matrix, first_row, type_name, blocks, first_column, scale)
    else:
        staged = Matrix.empty(replace(layout, rows=len(blocks)))
        _repack(staged, 0, type_name, blocks, first_column, scale)
        for name in (name for name, part in layout.parts.items() if not part.shared):
            matrix.part(name)[first_row : first_row + len(blocks)] = staged.part(name)
    if first_row == 0:
        reference.REFERENCES[layout.format.code].write_shared(matrix)


def _repack(
    matrix: Matrix, first_row: int, type_name: str, blocks: Tensor, first_column: int, scale: float
) -> None:
    layout, kind, (rows, stride) = matrix.layout, GGML_TYPES[GGML_NUMBERS[type_name]], blocks.shape
    check_tensor("blocks", blocks, torch.uint8, (rows, stride))
    check_bytes("matrix", matrix.bytes, at_least=layout.nbytes)
    if scale != 1 and type_name != "NVFP4":
        raise ValueError(f"{type_name} has no scale of its own")
    if (
        layout.format.code != GGML_FORMATS[type_name].code
        or (first_column | layout.columns) % _SPAN
        or not 0 <= first_row <= layout.rows - rows
        or not 0 <= first_column <= stride // kind.block_bytes * kind.block_values - layout.columns
    ):
        raise ValueError(f"{rows} rows of {stride} bytes of {type_name} do not fit there in {layout}")
    parts = (
        _PartRows(matrix.bytes.data_ptr() + layout.offsets[name] + first_row * part.row_bytes, part.row_bytes)
        for name, part in layout.parts.items()
        if not part.shared
    )
    sizes = GGML_NUMBERS[type_name], rows, first_column, layout.columns, layout.format.column_unit
    job = _Repacking(blocks.data_ptr(), stride, (_PartRows * 3)(*parts), *sizes, scale)
    if (status := library.load().rimuru_repack(ctypes.byref(job))) == library.NO_RESOURCES:
        raise MemoryError("the host has no memory left for repacking")
    assert status == 1, type_name
