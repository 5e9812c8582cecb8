"""What fixed point may do to 16-bit activations. The kernels that use floats must do no worse."""

import pytest
import torch
import torch.nn.functional as F

from rimuru.kernels.native import ExpertWorkers
from rimuru.kernels.reference.codecs import dequantised
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4
from tests.support.host_experts import HostExperts, all_to_expert_zero
from tests.support.lanes import needs_native
from tests.support.matrices import write_codes

FORMATS = [Int4(128), Int4(32, zeros=True), Int8(), Fp4(32)]

pytestmark = [
    needs_native,
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
    pytest.mark.parametrize("format", FORMATS, ids=str),
]

SIZE = 192  # a row ends half way through the widest kernel's step
OUTLIER = 1000.0


def apply(experts, instruction_set, x):
    """Three tokens at a time, which a processor with AMX leaves to its vector kernel."""
    workers = ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)
    return torch.cat([experts.multiply(workers, few, all_to_expert_zero(len(few))) for few in x.split(3)])


def random_expert(dtype, format, **page):
    return HostExperts(SIZE, SIZE, dtype, num_experts=1, top_k=1, format=format, **page)


def identity_expert(dtype, format):
    """Gives back its input: silu(32) is exactly 32, up divides by 32, and down changes nothing."""
    experts = random_expert(dtype, format, biased=True)
    gate_up, down, gate_up_bias, down_bias = experts.expert(0)
    zero, one = {"int4": (8, 9), "int8": (128, 129), "fp4": (0, 2)}[format.code]
    for matrix, exponent in ((gate_up, -5), (down, 0)):
        codes = torch.full((matrix.layout.rows, SIZE), zero, dtype=torch.uint8)
        codes[-SIZE:].fill_diagonal_(one)
        ones = torch.ones(matrix.part("scales").shape)
        scale = exponent + 127 if format.code == "fp4" else 2.0**exponent
        write_codes(matrix, codes, ones * scale, ones * zero)
    gate_up_bias[:SIZE], gate_up_bias[SIZE:], down_bias[:] = 32, 0, 0
    return experts


def test_values_of_like_size_are_exact(instruction_set, dtype, format):
    # Every fraction of either sign, at exponents from the ends of the range that weights leave usable.
    sizes = [2.0**-80, 1, 2.0**100] if dtype == torch.bfloat16 else [2.0**-14, 1, 2.0**15]
    fractions = torch.arange(1, 2, torch.finfo(dtype).eps).repeat(3).view(-1, SIZE)
    x = torch.cat([sign * size * fractions for size in sizes for sign in (1, -1)] + [0 * fractions]).to(dtype)
    assert torch.equal(apply(identity_expert(dtype, format), instruction_set, x), x)


def test_an_outlier_blurs_only_seven_neighbours_and_only_a_little(instruction_set, dtype, format):
    experts = identity_expert(dtype, format)
    x = experts.inputs(SIZE)[::5].sign() * (1 + experts.inputs(SIZE)[::5].abs() / 4)
    x[range(len(x)), range(0, SIZE, 5)] = OUTLIER
    errors = (apply(experts, instruction_set, x).float() - x.float()).abs()
    assert errors.max() <= OUTLIER * 2**-15
    assert (errors > x.abs() * torch.finfo(dtype).eps).sum(dim=1).max() <= 7


def test_outliers_cost_less_than_the_rounding_of_the_type(instruction_set, dtype, format):
    if instruction_set == "amx":
        pytest.skip("tiles round each weight, as the reference does")
    experts = random_expert(dtype, format)
    gate_up, down, *_ = experts.expert(0)
    for matrix in (gate_up, down) if format.code != "fp4" else ():
        matrix.part("scales").copy_(
            matrix.part("scales").float().log2().round().exp2()
        )  # so that weights are exact
    x = experts.inputs(30) / 16
    x[range(30), range(0, 180, 6)] = OUTLIER / 16

    def reference(inner_dtype):
        gate, up = (x.double() @ dequantised(gate_up).double().T).chunk(2, dim=1)
        return (F.silu(gate) * up).to(inner_dtype).double() @ dequantised(down).double().T

    exact = reference(torch.float64)
    rounding = (reference(dtype).to(dtype) - exact).norm()
    assert (apply(experts, instruction_set, x) - exact).norm() < 1.05 * rounding


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_reach_the_output_of_their_token_alone(instruction_set, dtype, format, value):
    experts = random_expert(dtype, format)
    x = experts.inputs(9)
    expected = apply(experts, instruction_set, x)
    x[[1, 3, 8], [0, 77, SIZE - 1]] = value
    y, sound = apply(experts, instruction_set, x), x.isfinite().all(dim=1)
    assert not y[~sound].isfinite().any()
    assert torch.equal(y[sound], expected[sound])


def test_the_largest_products_do_not_overflow_in_a_long_row(instruction_set, dtype, format):
    hidden = 16384
    experts = HostExperts(hidden, 1, dtype, num_experts=1, top_k=1, format=format)
    gate_up = experts.expert(0).gate_up
    codes = torch.full((2, hidden), {"int4": 15, "int8": 255, "fp4": 7}[format.code], dtype=torch.uint8)
    ones = torch.ones(gate_up.part("scales").shape)
    scale = 127 - 14 if format.code == "fp4" else 2.0**-14
    write_codes(gate_up, codes, ones * scale, 0 * ones)
    x = torch.full((1, hidden), 254 / 1024, dtype=dtype)  # the largest digits
    y, expected = apply(experts, instruction_set, x), experts.expected(x, all_to_expert_zero(1))
    torch.testing.assert_close(y, expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-5)
