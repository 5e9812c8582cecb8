"""The GPU's reads of ggml's types."""

from dataclasses import replace

import pytest
import torch

from rimuru.kernels.gpu.codecs import READS
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.scratch import Scratch
from rimuru.quant.codecs.blocks import BLOCKS, Q3_K, Q4_K, Q5_0, Q6_K
from rimuru.quant.codecs.grids import GRIDS, IQ2_XS
from rimuru.quant.formats import MatrixLayout
from tests.support.ggml_blocks import write_random_blocks
from tests.support.kernels import DEVICE, REFERENCE, TRITON, assert_near, ints, nans, type_name
from tests.support.ptx import run_ptx


def check_weights(format, columns, dtype, tokens=None):
    """Products with unit vectors show the weights themselves. A scale may be rounded, and then the weight."""
    matrix = Matrix.empty(MatrixLayout(format, 20, columns, "float32"), DEVICE)
    expected = dequantised(write_random_blocks(matrix, 0.05)).T
    matrix = matrix._replace(layout=replace(matrix.layout, dtype=type_name(dtype)))
    x, out = torch.eye(columns, dtype=dtype, device=DEVICE), nans(columns, 20, dtype=dtype)
    if tokens:  # spread over all places in a plane, and all planes
        wanted = torch.arange(tokens) * 37 % columns
        x, out, expected = x[wanted], out[:tokens], expected[wanted]
    TRITON.quantised_linear(x, matrix, None, out, Scratch(DEVICE))
    step, moved = torch.finfo(dtype).eps, getattr(format, "minimum_at", 0)
    atol = step * float(expected.abs().max()) if moved else 1e-6
    torch.testing.assert_close(out.float(), expected, rtol=1.01 * step, atol=atol)


@pytest.mark.parametrize("format", BLOCKS + GRIDS, ids=str)
def test_weights_are_read_as_the_reference_reads_them(format):
    check_weights(format, 512, torch.float16, tokens=8)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 64, None])
@pytest.mark.parametrize("format", BLOCKS + GRIDS, ids=str)
def test_weights_in_bfloat16(format, tokens):
    check_weights(format, 1024, torch.bfloat16, tokens)


@pytest.mark.parametrize(
    ("format", "columns", "dtype"),
    [
        (Q4_K(), 96, torch.float16),
        (Q6_K(), 384, torch.float16),
        (Q5_0(), 448, torch.float16),
        (IQ2_XS(), 96, torch.float16),
        (Q3_K(ordered=True), 256, torch.float32),
    ],
    ids=str,
)
def test_slices_and_short_steps(format, columns, dtype):
    check_weights(format.sliced(columns), columns, dtype, tokens=16)


@pytest.mark.parametrize("format", [Q4_K(), Q6_K(), IQ2_XS()], ids=str)
def test_an_embedding_gives_its_rows(format):
    matrix = write_random_blocks(Matrix.empty(MatrixLayout(format, 20, 512, "float16"), DEVICE), 0.05)
    for kernels in (TRITON, REFERENCE):
        out = nans(3, 512, dtype=torch.float16)
        kernels.quantised_rows(ints([19, -1, 0]), ints([7]).long(), matrix, out)
        assert_near(out, dequantised(matrix)[[19, 7, 0]], torch.float16)


def recipes(format, dtype):
    return READS[format.code].walk(MatrixLayout(format, 1, 256, type_name(dtype)), 256)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", BLOCKS, ids=str)
def test_the_ptx_of_blocks_rounds_once(format, dtype):
    walk, generator = recipes(format, dtype), torch.Generator().manual_seed(0)
    low, high = torch.randint(-(2**15), 2**15, (2, 4096), dtype=torch.int16, generator=generator)
    scale, offset = (torch.randn(2, 4096, generator=generator) / 64).to(dtype)
    for plane, ptx in enumerate(walk.recipes):
        operands = low, high, scale * walk.lift, offset
        (words,) = run_ptx(ptx, 1, *(pairs.view(torch.int32) for pairs in operands))
        codes = low >> plane * format.low_bits & (1 << format.low_bits) - 1
        codes |= (high >> plane * format.high_bits & (1 << format.high_bits) - 1) << format.low_bits
        values = torch.tensor(format.table)[codes.int()] if format.table else codes - walk.centre
        expected = values * scale.double() + (offset if format.minimum_at else 0)
        assert torch.equal(words.int().view(dtype) * walk.gain, expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_ptx_of_grids_rounds_once(dtype):
    walk, generator = recipes(IQ2_XS(), dtype), torch.Generator().manual_seed(0)
    magnitudes = torch.randint(63, (999, 4), dtype=torch.uint8, generator=generator)
    signs = torch.randint(-(2**31), 2**31, (999, 1), generator=generator)
    scale = torch.randn(999, 1, generator=generator).to(dtype)
    operands = magnitudes.view(torch.int32), signs, (scale * walk.lift).view(torch.int16).long() & 0xFFFF
    weights = torch.cat(run_ptx(walk.recipe, 4, *operands), dim=1).short().view(dtype) * walk.gain
    assert torch.equal(weights, magnitudes * (1 - 2 * (signs >> torch.arange(7, 32, 8) & 1)) * scale)
