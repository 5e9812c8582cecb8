"""A page's layout in the form that csrc/page.h takes."""

import ctypes
from ctypes import c_char, c_float, c_int32, c_int64

from rimuru.config import DTYPE_BYTES
from rimuru.quant.formats import GATE_SLOPE, GELU_CUBIC, GELU_SLOPE, MatrixLayout, PageLayout

DTYPES = ("bfloat16", "float16", "float32")  # in the order of the C++ enumeration
_ACTIVATIONS = ("silu", "clamped_silu", "gelu", "gpt_oss", "relu2")  # likewise
_SLOPES = {"gelu": GELU_SLOPE, "gpt_oss": GATE_SLOPE}

_ABSENT, _MAX_PARTS = -1, 4


class CProjection(ctypes.Structure):
    _fields_ = (
        ("codec", c_char * 16),
        ("parts", c_int64 * 2 * _MAX_PARTS),
        ("order_at", c_int64),
        ("bias_at", c_int64),
        ("settings", c_int32 * 2),
        *((name, c_int32) for name in ("length", "rows", "second")),
    )


class _Activation(ctypes.Structure):
    _fields_ = (("kind", c_int32), *((name, c_float) for name in ("limit", "slope", "cubic")))


class Page(ctypes.Structure):
    _fields_ = (
        ("gate_up", CProjection),
        ("down", CProjection),
        ("bytes", c_int64),
        ("dtype", c_int32),
        ("activation", _Activation),
    )


def describe(page: PageLayout) -> Page:
    down_bias_at = page.biases_at + page.gate_up.rows * DTYPE_BYTES[page.dtype]
    kind, limit = page.activation
    return Page(
        gate_up=projection(page.gate_up, 0, page.biases_at if page.biased else _ABSENT),
        down=projection(page.down, page.down_at, down_bias_at if page.biased else _ABSENT),
        bytes=page.nbytes,
        dtype=DTYPES.index(page.dtype),
        activation=_Activation(_ACTIVATIONS.index(kind), limit, _SLOPES.get(kind, 1.0), GELU_CUBIC),
    )


def projection(matrix: MatrixLayout, start: int = 0, bias_at: int = _ABSENT, groups: int = 1) -> CProjection:
    """Of the first of `groups` equal runs of the matrix's rows."""
    format, rows = matrix.format, matrix.rows // groups
    return CProjection(
        codec=format.code.encode() if format.quantised else b"",
        parts=tuple(
            (start + matrix.offsets[name], 0 if part.shared else part.row_bytes)
            for name, part in matrix.parts.items()
        ),
        order_at=start + matrix.offsets["order"] if format.ordered else _ABSENT,
        bias_at=bias_at,
        settings=format.settings(matrix.columns),
        length=matrix.columns,
        rows=(rows + 1) // 2,
        second=rows // 2,
    )
