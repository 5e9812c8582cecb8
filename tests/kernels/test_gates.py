import pytest

from tests.support.kernels import DTYPES, REFERENCE, TRITON, assert_near, nans, random


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "scaled"), [(50, True), (1100, True), (512, False)])
def test_swiglu(width, scaled, dtype):
    gate_up, x = random(3, 2 * width, dtype=dtype), random(3, 60, dtype=dtype)
    scale_row = random(1, 60, dtype=dtype, scale=0.2) if scaled else None
    results = [nans(3, width, dtype=dtype) for _ in range(2)]
    for kernels, out in zip((TRITON, REFERENCE), results, strict=True):
        kernels.swiglu(gate_up, x, scale_row, out)
    assert_near(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_geglu(dtype):
    gate_up = random(3, 2200, dtype=dtype, scale=3)
    results = [nans(3, 1100, dtype=dtype) for _ in range(2)]
    for kernels, out in zip((TRITON, REFERENCE), results, strict=True):
        kernels.geglu(gate_up, out)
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
