"""One token's products, in every format whose rows are held."""

import pytest
import torch

from rimuru.kernels.gpu.held import held_linear
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import dequantised
from rimuru.quant.codecs.blocks import BLOCKS
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import MatrixLayout
from tests.support.kernels import DEVICE, ON_GPU, assert_near, nans, random, randomise, type_name

DTYPE = torch.bfloat16 if ON_GPU else torch.float16
ROWS = 1027 if ON_GPU else 3
CASES = [(Int4(128), 3072), (Int4(32, zeros=True), 200), (Int8(), 1500), (Fp8(128), 2048), (Fp4(32), 2880)]
CASES += [(format, (2048, 768, 2304)[index % 3]) for index, format in enumerate(BLOCKS)]


@pytest.mark.parametrize(("format", "columns"), CASES, ids=str)
def test_held_rows_give_the_reference_s_product(format, columns):
    matrix = Matrix.empty(MatrixLayout(format, ROWS, columns, type_name(DTYPE)), DEVICE)
    matrix.bytes.fill_(0xFF)
    randomise(matrix)
    x, bias, out = random(1, columns, dtype=DTYPE), random(ROWS, dtype=DTYPE), nans(1, ROWS + 1, dtype=DTYPE)
    assert held_linear(x, matrix.bytes, matrix.layout, bias, out[:, :ROWS])
    assert_near(out[:, :ROWS], x.float() @ dequantised(matrix).float().T + bias, DTYPE)
    assert out[0, ROWS].isnan()
