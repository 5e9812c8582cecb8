import pytest

from rimuru.quant.formats import GELU, RELU2, SILU, Activation
from tests.support.kernels import DTYPES, REFERENCE, TRITON, assert_near, nans, random


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("activation", "width", "scaled"),
    [
        (SILU, 50, True),
        (SILU, 512, False),
        (GELU, 1100, False),
        (RELU2, 1100, False),
        (Activation("clamped_silu", 0.7), 1100, True),
    ],
)
def test_activate(activation, width, scaled, dtype):
    projected, x = random(3, activation.inputs * width, dtype=dtype, scale=2), random(3, 60, dtype=dtype)
    scale_row = random(1, 60, dtype=dtype, scale=0.2) if scaled else None
    results = [nans(3, width, dtype=dtype) for _ in range(2)]
    for kernels, out in zip((TRITON, REFERENCE), results, strict=True):
        kernels.activate(projected, activation, out, x, scale_row)
    assert_near(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_soft_cap(dtype):
    values = random(3, 1500, dtype=dtype, scale=20)
    expected = values.clone()
    TRITON.soft_cap(values[:, :1100], 30.0)
    REFERENCE.soft_cap(expected[:, :1100], 30.0)
    assert_near(values, expected, dtype)
    assert values[:, :1100].abs().max() <= 30 < values.abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sigmoid_gate(dtype):
    values, gate = random(3, 1100, dtype=dtype), random(3, 1500, dtype=dtype, scale=3)[:, 400:]
    expected = values.clone()
    TRITON.sigmoid_gate(values, gate)
    REFERENCE.sigmoid_gate(expected, gate)
    assert_near(values, expected, dtype)
