"""A page's layout in the form that csrc/page.h takes."""

import ctypes
from ctypes import c_float, c_int32, c_int64

from rimuru.config import DTYPE_BYTES
from rimuru.quant.formats import GATE_SLOPE, MatrixLayout, PageLayout

# In the order of the C++ enumerations.
DTYPES = ("bfloat16", "float16", "float32")
_CODES = ("plain", "int4", "int8", "fp8", "fp4")

_ABSENT = -1


class _Projection(ctypes.Structure):
    _fields_ = (
        *((f"{part}_at", c_int64) for part in ("weights", "scales", "zeros", "order", "bias")),
        ("row_bytes", c_int64),
        *((name, c_int32) for name in ("length", "rows", "second", "group", "groups")),
    )


class Page(ctypes.Structure):
    _fields_ = (
        ("gate_up", _Projection),
        ("down", _Projection),
        ("bytes", c_int64),
        ("dtype", c_int32),
        ("code", c_int32),
        ("gate_limit", c_float),
        ("gate_slope", c_float),
    )


def describe(page: PageLayout) -> Page:
    down_bias_at = page.biases_at + page.gate_up.rows * DTYPE_BYTES[page.dtype]
    return Page(
        gate_up=_projection(page.gate_up, 0, page.biases_at if page.biased else _ABSENT),
        down=_projection(page.down, page.down_at, down_bias_at if page.biased else _ABSENT),
        bytes=page.nbytes,
        dtype=DTYPES.index(page.dtype),
        code=_CODES.index(page.format.code),
        gate_limit={"silu": 0.0, "gpt_oss": page.activation.limit}[page.activation.kind],
        gate_slope=GATE_SLOPE,
    )


def _projection(matrix: MatrixLayout, start: int, bias_at: int) -> _Projection:
    quantised = matrix.format.quantised
    return _Projection(
        weights_at=start,
        scales_at=start + matrix.scales_at if quantised else _ABSENT,
        zeros_at=start + matrix.zeros_at if matrix.format.zeros else _ABSENT,
        order_at=start + matrix.order_at if quantised and matrix.format.ordered else _ABSENT,
        bias_at=bias_at,
        row_bytes=matrix.row_bytes,
        length=matrix.columns,
        rows=(matrix.rows + 1) // 2,
        second=matrix.rows // 2,
        group=min(matrix.group, matrix.padded_columns),
        groups=matrix.groups,
    )
