import pytest
import torch

from rimuru.kernels.gpu import held
from rimuru.kernels.scratch import Scratch
from tests.support.kernels import DEVICE, DTYPES, TRITON, assert_near, nans, random

SCRATCH = Scratch(DEVICE)
SMALL = [
    (1, 5, 24),
    (1, 19, 1100),
    (2, 19, 1100),
    (3, 33, 192),
    (7, 37, 384),
    (20, 16, 64),
    (9, 8, 100),
    (70, 8, 64),
]
REAL = [
    pytest.param(tokens, rows, columns, marks=pytest.mark.gpu)
    for tokens in (1, 4, 16)
    for rows, columns in ((5120, 2048), (2048, 4096), (324, 10240), (4099, 2880))
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "rows", "columns"), SMALL + REAL)
def test_a_product_fills_its_own_columns_and_no_others(tokens, rows, columns, dtype):
    x, weight = random(tokens, columns, dtype=dtype), random(rows, columns, dtype=dtype, scale=columns**-0.5)
    bias = random(rows, dtype=dtype) if tokens % 2 else None
    wider = nans(tokens + 1, rows + 3, dtype=dtype)
    TRITON.linear(x, weight, bias, wider[:tokens, 1 : rows + 1], SCRATCH)
    expected = x.double() @ weight.double().T + (0 if bias is None else bias)
    assert_near(wider[:tokens, 1 : rows + 1], expected, dtype)
    assert wider.isnan().sum() == wider.numel() - tokens * rows


@pytest.mark.parametrize("tokens", [2, 8])
def test_the_inputs_may_be_some_columns_of_a_wider_tensor(tokens):
    x, weight = random(tokens, 200, dtype=torch.float16)[:, 8:72], random(6, 64, dtype=torch.float16)
    out = nans(tokens, 6, dtype=torch.float16)
    TRITON.linear(x, weight, None, out, SCRATCH)
    assert_near(out, x.double() @ weight.double().T, torch.float16)


@pytest.mark.parametrize("tokens", [6, 70])
def test_a_float32_matrix_multiplies_narrower_inputs_in_float32(tokens):
    x, weight, out = (
        random(tokens, 64, dtype=torch.float16),
        random(6, 64),
        nans(tokens, 6, dtype=torch.float32),
    )
    TRITON.linear(x, weight, None, out, SCRATCH)
    assert_near(out, x.double() @ weight.double().T, torch.float32)


@pytest.mark.parametrize(("tokens", "columns"), [(2, 512), (8, 192), (19, 384)])
def test_a_large_matrix_goes_to_tensor_cores(monkeypatch, tokens, columns):
    monkeypatch.setattr(held, "_SMALL_WEIGHTS", 0)
    monkeypatch.setattr(torch, "addmm", None)
    x, weight, bias = (
        random(*shape, dtype=torch.float16) for shape in ((tokens, columns), (21, columns), (21,))
    )
    out = nans(tokens, 21, dtype=torch.float16)
    TRITON.linear(x, weight, bias, out, SCRATCH)
    assert_near(out, x.double() @ weight.double().T + bias, torch.float16)
