"""Runs Triton kernels on the GPU if there is one, and in Triton's interpreter otherwise."""

import pytest
import torch

from rimuru.kernels.backend import load_kernels
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.codecs.blocks import Superblocks
from tests.support.ggml_blocks import write_random_blocks
from tests.support.matrices import write_random_codes

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
TRITON, REFERENCE = load_kernels("gpu"), load_kernels("reference")

# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}

FAR = 9 * (1 << 30) // PAGE_UNIT  # an address whose offset overflows 32 bits in any dtype


def far_pool(nbytes):
    """A pool whose bytes from `FAR` on are NaN in every float type. The CPU never touches the rest."""
    torch.cuda.empty_cache()
    pool = torch.empty(FAR * PAGE_UNIT + nbytes, dtype=torch.uint8, device=DEVICE)
    pool[FAR * PAGE_UNIT :] = 0xFF
    return pool


def random(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def nans(*shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32).to(DEVICE)


def assert_near(actual, expected, dtype, slack=1):
    """Row by row, relative to the row's length. NaN never passes."""
    actual, expected = actual.float(), expected.float()
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)
    assert error.max() < slack * _TOLERANCE[dtype]


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def randomise(matrix):
    """Every code occurs, and products with normal inputs are of about unit size."""
    layout, code = matrix.layout, matrix.layout.format.code
    size = layout.columns**-0.5
    if not layout.format.quantised:
        matrix.values.normal_(0, size)
        return matrix
    if isinstance(layout.format, Superblocks):
        return write_random_blocks(matrix, size)
    typical = {"int4": 5, "int8": 80, "fp8": 100, "fp4": 3}[code]
    write_random_codes(matrix, lambda: (0.5 + torch.rand(matrix.part("scales").shape)) * size / typical)
    return matrix
