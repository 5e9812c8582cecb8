import pytest
import torch

from rimuru.kernels.gpu import quantised
from rimuru.kernels.gpu.tiles import linear_tile
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.operands import Norm, Residual
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.scratch import Scratch
from rimuru.layers.linear import Linear
from rimuru.quant.codecs.blocks import Q6_K
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import Format, MatrixLayout
from tests.support.kernels import (
    DEVICE,
    DTYPES,
    REFERENCE,
    TRITON,
    assert_near,
    ints,
    nans,
    random,
    randomise,
    type_name,
)

FORMATS = [
    Int4(128),
    Int4(32, zeros=True),
    Int4(96, zeros=True, ordered=True),
    Int8(),
    Int8(64, zeros=True),
    Fp8(128),
    Fp4(32),
]


def random_matrix(format, rows, columns, dtype):
    matrix = Matrix.empty(MatrixLayout(format, rows, columns, type_name(dtype)), DEVICE)
    matrix.bytes.fill_(0xFF)
    return randomise(matrix)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_each_weight_is_read_as_the_reference_reads_it(format, dtype):
    """The identity's product shows the weights themselves. A scale that is a power of two rounds nothing."""
    matrix, out = random_matrix(format, 20, 256, dtype), nans(256, 20, dtype=dtype)
    if format.code != "fp4":
        matrix.part("scales").copy_(torch.randint(-9, -2, matrix.part("scales").shape).float().exp2())
    TRITON.quantised_linear(torch.eye(256, dtype=dtype, device=DEVICE), matrix, None, out, Scratch(DEVICE))
    assert torch.equal(out.T, dequantised(matrix))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [3, 37, 65])
def test_a_stack_of_formats_at_awkward_sizes(tokens, dtype):
    parts = tuple(
        random_matrix(format, rows, 200, dtype)
        for format, rows in ((FORMATS[2], 40), (Format(), 5), (FORMATS[5], 70))
    )
    x, bias = random(tokens, 200, dtype=dtype), random(115, dtype=dtype)
    expected = x.float() @ torch.cat([dequantised(part) for part in parts]).float().T + bias
    for kernels in (TRITON, REFERENCE):
        assert_near(Linear(kernels, Scratch(DEVICE))(x, parts, bias), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("tokens", [2, 13])
@pytest.mark.parametrize(
    ("format", "columns"), [(Int4(128), 4096), (Int8(64), 1500), (Q6_K(), 1536)], ids=str
)
def test_warps_share_out_long_rows(format, columns, tokens, dtype):
    matrix, x = random_matrix(format, 20, columns, dtype), random(tokens, columns, dtype=dtype)
    assert linear_tile(tokens, dtype, matrix.layout).splits > 1
    expected = x.float() @ dequantised(matrix).float().T
    assert_near(Linear(TRITON, Scratch(DEVICE))(x, (matrix,)), expected, dtype)


def test_a_long_prompt_decodes_a_matrix_piece_by_piece(monkeypatch):
    monkeypatch.setattr(quantised, "_DECODED_WEIGHTS", 32 * 256)
    matrix, x, bias = random_matrix(Q6_K(), 70, 256, torch.float32), random(300, 256), random(70)
    result = Linear(TRITON, Scratch(DEVICE))(x, (matrix,), bias)
    assert_near(result, x @ dequantised(matrix).T + bias, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_an_embedding_is_looked_up_in_its_codes(format, dtype):
    matrix, sampled = random_matrix(format, 50, 200, dtype), torch.tensor([9, 49], device=DEVICE)
    expected, norm = dequantised(matrix)[[3, 49, 0, 9] * 3], Norm(random(200), 1e-5)
    for kernels in (TRITON, REFERENCE):
        residual = Residual(nans(12, 200, dtype=dtype), nans(12, 200, dtype=dtype), 1.0)
        kernels.quantised_rows(ints([3, ~1, 0, ~0] * 3), sampled, matrix, residual.normed)
        kernels.embed(None, sampled, residual.normed, 2.0, residual, norm)
        assert_near(residual.hidden, 2 * expected, dtype)
