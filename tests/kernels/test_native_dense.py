"""The CPU back end's products with quantised matrices outside the experts."""

import pytest
import torch

from rimuru.kernels.cpu import cpu_kernels
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.scratch import Scratch
from rimuru.quant.codecs.blocks import BLOCKS, Q4_K, Q6_K
from rimuru.quant.codecs.grids import GRIDS
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import MatrixLayout
from tests.support.host_experts import UNTOUCHED, before_a_forbidden_page, fill_randomly
from tests.support.kernels import REFERENCE
from tests.support.lanes import needs_native

pytestmark = needs_native

KERNELS, SCRATCH = cpu_kernels(None), Scratch(torch.device("cpu"))
FORMATS = [*BLOCKS, *GRIDS, Int4(128), Int4(96, zeros=True, ordered=True), Int8(), Fp8(), Fp8(128), Fp4(32)]

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


@pytest.fixture(autouse=True)
def _best_allowed(instruction_set, monkeypatch):
    monkeypatch.setenv("RIMURU_INSTRUCTION_SET", instruction_set)
    torch.manual_seed(0)


def random_matrix(format, rows, columns, dtype):
    matrix = Matrix.empty(
        MatrixLayout(format.sliced(columns), rows, columns, str(dtype).removeprefix("torch."))
    )
    fill_randomly(matrix, torch.Generator().manual_seed(rows))
    return matrix._replace(bytes=before_a_forbidden_page(matrix.bytes))


def random_values(dtype, *shape):
    return before_a_forbidden_page(torch.randn(shape).to(dtype))


def product(kernels, x, matrix, bias=None):
    out = torch.empty(len(x), matrix.layout.rows, dtype=x.dtype)
    kernels.quantised_linear(x, matrix, bias, out, SCRATCH)
    return out


def assert_within_rounding(actual, expected):
    """Outputs are of order one. The reference rounds each weight, where the kernels need not."""
    step = max(torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual, expected, rtol=step, atol=4 * step)


@each_dtype
@each_format
def test_matches_its_reference_and_keeps_to_its_operands(dtype, format):
    for rows, columns, tokens, biased in [(1, 256, 2, True), (37, 768, 19, True), (70, 96, 1, False)]:
        matrix, x = random_matrix(format, rows, columns, dtype), random_values(dtype, tokens, columns)
        bias = random_values(dtype, rows) if biased else None
        wide = torch.full((tokens, rows + 5), UNTOUCHED, dtype=dtype)
        KERNELS.quantised_linear(x, matrix, bias, wide[:, 2:-3], SCRATCH)
        assert_within_rounding(wide[:, 2:-3], product(REFERENCE, x, matrix, bias))
        assert (wide[:, [0, 1, -3, -2, -1]] == UNTOUCHED).all()


@each_format
def test_each_group_takes_its_own_inputs(format):
    for groups, rows, tokens in [(3, 21, 5), (2, 32, 1)]:
        matrix = random_matrix(format, groups * rows, 256, torch.bfloat16)
        x = random_values(torch.bfloat16, tokens, groups, 256)
        actual, expected = torch.empty(2, tokens, groups, rows, dtype=x.dtype)
        KERNELS.grouped_linear(x, matrix, actual, SCRATCH)
        REFERENCE.grouped_linear(x, matrix, expected, SCRATCH)
        assert_within_rounding(actual, expected)


@pytest.mark.parametrize(("rows", "columns", "tokens"), [(2049, 2048, 3), (90, 256, 259), (24, 8192, 67)])
def test_threads_share_many_rows_or_tokens_and_change_no_bit(rows, columns, tokens):
    matrix = random_matrix(Q4_K(), rows, columns, torch.bfloat16)
    x, threads, results = random_values(torch.bfloat16, tokens, columns), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(product(KERNELS, x, matrix))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    assert_within_rounding(results[0], product(REFERENCE, x, matrix))


def test_writes_results_of_a_wider_type_unrounded():
    matrix, x = random_matrix(Q6_K(), 64, 256, torch.bfloat16), random_values(torch.bfloat16, 2, 256)
    out = torch.empty(2, 64)
    KERNELS.quantised_linear(x, matrix, None, out, SCRATCH)
    assert torch.equal(out.bfloat16(), product(KERNELS, x, matrix))
    assert not torch.equal(out, out.bfloat16().float())


def test_takes_no_tokens_and_refuses_operands_that_do_not_fit():
    matrix, x = random_matrix(Q4_K(), 8, 256, torch.bfloat16), torch.zeros(2, 256, dtype=torch.bfloat16)
    assert product(KERNELS, x[:0], matrix).shape == (0, 8)
    out = torch.empty(2, 8, dtype=x.dtype)
    for name, operands in [
        ("x", (x.float(), matrix, None, out)),
        ("x", (x[:, :128], matrix, None, out)),
        ("matrix", (x, matrix._replace(bytes=matrix.bytes[:-1]), None, out)),
        ("bias", (x, matrix, out[0, :7], out)),
        ("out", (x, matrix, None, out[:, :7])),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            KERNELS.quantised_linear(*operands, SCRATCH)
