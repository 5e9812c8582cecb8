import pytest
import torch

from rimuru.kernels.native import ExpertWorkers
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.reference.moe import apply_expert
from rimuru.quant.codecs.blocks import Q5_0, Q8_0, Nvfp4
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import GELU, PLAIN, RELU2, SILU, Activation, ExpertFormats
from tests.support.host_experts import (
    HostExperts,
    all_to_expert_zero,
    assert_within_rounding,
    before_a_forbidden_page,
)
from tests.support.lanes import needs_native
from tests.support.matrices import write_codes

pytestmark = needs_native

FORMATS = [
    Int4(),
    Int4(128),
    Int4(32, zeros=True),
    Int4(96, zeros=True, ordered=True),  # groups that straddle blocks of words
    Int8(),
    Int8(64, zeros=True, ordered=True),
    Fp8(),
    Fp8(128),
    Fp4(32),
    ExpertFormats(Fp4(32), Int8(32, ordered=True)),
    ExpertFormats(PLAIN, Int4(32)),
    ExpertFormats(Fp8(), PLAIN),
]

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def one_expert(instruction_set, hidden, width, dtype, max_tokens=64, **page):
    experts = HostExperts(hidden, width, dtype, num_experts=1, top_k=1, max_tokens=max_tokens, **page)
    return experts, ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)


@each_dtype
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_matches_pytorch_at_awkward_sizes(instruction_set, dtype, format):
    for hidden, width in [(1, 1), (33, 7), (64, 96), (421, 37), (19, 290)]:
        experts, workers = one_expert(instruction_set, hidden, width, dtype, format=format)
        x, ids = experts.inputs(35), all_to_expert_zero(35)
        expected = experts.expected(x, ids)
        for tokens in (35, 7, 4, 3, 2, 1):
            y = experts.multiply(workers, x[-tokens:], ids[:tokens])
            assert_within_rounding(y, expected[-tokens:], experts.page)


@pytest.mark.parametrize(
    ("hidden", "width", "page"),
    [
        (3072, 256, {"format": Int4(128, zeros=True, ordered=True)}),
        (256, 1408, {"format": Int8()}),
        (2048, 128, {"format": Fp8(128)}),
        (2688, 96, {"format": Nvfp4(), "activation": RELU2}),
        (96, 1856, {"format": ExpertFormats(Q5_0(), Q8_0()), "activation": RELU2}),
        (2880, 192, {"format": Fp4(32), "biased": True, "activation": Activation("gpt_oss", 7.0)}),
    ],
)
def test_shares_real_widths_among_threads(instruction_set, hidden, width, page):
    experts = HostExperts(hidden, width, torch.bfloat16, num_experts=2, **page)
    x, ids = experts.inputs(8), experts.routing(8)
    alone, shared = (
        experts.multiply(ExpertWorkers(threads, **experts.shape, instruction_set=instruction_set), x, ids)
        for threads in (1, 3)
    )
    assert torch.equal(alone, shared)
    assert_within_rounding(alone, experts.expected(x, ids), experts.page)


@each_dtype
@pytest.mark.parametrize(
    "format",
    [Int4(32, zeros=True), Int8(32), Fp8(32), Fp4(32)],
    ids=str,
)
def test_decodes_every_code_exactly_in_every_place(instruction_set, dtype, format):
    # silu(32) is exactly 32, so token t makes down's input the t-th unit vector and reads its column t.
    size, bits = 64, format.bits
    experts, workers = one_expert(instruction_set, 256, size, dtype, format=format, biased=True)
    gate_up, down, gate_up_bias, down_bias = experts.expert(0)
    zero, one = {"int4": (8, 9), "int8": (128, 129), "fp8": (0, 0x38), "fp4": (0, 2)}[format.code]

    def write(matrix, codes, exponents, zeros):
        scales = exponents + 127 if format.code == "fp4" else 2.0**exponents
        write_codes(matrix, codes.to(torch.uint8), scales, zeros)

    codes = torch.full((2 * size, 256), zero)
    codes[size:].fill_diagonal_(one)
    write(gate_up, codes, torch.full((2 * size, 8), -5), torch.full((2 * size, 8), zero))
    gate_up_bias[:size], gate_up_bias[size:], down_bias[:] = 32, 0, 0
    codes = (torch.arange(256)[:, None] + 7 * torch.arange(size)) % (1 << bits)
    codes[codes & 0x7F == 0x7F] *= format.code != "fp8"  # NaN
    by_group = torch.arange(512).view(256, 2)
    write(down, codes, by_group % 5 - 2, by_group % 17)  # GPTQ's zeros reach 16
    y = experts.multiply(workers, torch.eye(size, 256, dtype=dtype), all_to_expert_zero(size))
    assert torch.equal(y, dequantised(down).T)


@each_dtype
@pytest.mark.parametrize("format", [PLAIN, Fp4(32)], ids=str)
@pytest.mark.parametrize(
    ("biased", "activation"),
    [
        (True, SILU),
        (False, GELU),
        (False, Activation("gpt_oss", 0.5)),
        (True, Activation("gpt_oss", 1.5)),
        (False, Activation("clamped_silu", 0.5)),
        (True, RELU2),
    ],
)
def test_biases_and_activations(instruction_set, dtype, format, biased, activation):
    page = {"format": format, "biased": biased, "activation": activation}
    experts, workers = one_expert(instruction_set, 71, 37, dtype, **page)
    for tokens in (2, 19):
        x, ids = experts.inputs(tokens), all_to_expert_zero(tokens)
        x[1, 5] = torch.nan  # which clamping must not hide
        experts.check(workers, x, ids)
        x[1, 5] = 0  # with AMX and rows of odd length, torch lets a NaN leak into the row before
        # The back ends' reference rounds gate and up as well.
        tolerance = 16 * max(torch.finfo(dtype).eps, 1e-5)
        y, reference = experts.multiply(workers, x, ids), apply_expert(x, experts.expert(0), activation)
        torch.testing.assert_close(y, reference, rtol=0, atol=tolerance)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_touches_nothing_past_the_end_of_its_operands(instruction_set, format):
    for biased, tokens in [(False, 1), (False, 5), (True, 5)]:
        experts, workers = one_expert(instruction_set, 32, 37, torch.bfloat16, format=format, biased=biased)
        x, ids = experts.inputs(tokens), all_to_expert_zero(tokens)
        base = experts.base[: 256 + experts.page_bytes]
        *operands, y = map(before_a_forbidden_page, (base, experts.addresses, x, ids, torch.zeros_like(x)))
        workers.multiply(*operands, y)
        assert_within_rounding(y, experts.expected(x, ids), experts.page)
        with pytest.raises(ValueError, match="end of base"):
            workers.multiply(base[:-1], *operands[1:], y)


def test_an_order_out_of_range_reads_nothing_outside_the_inputs():
    experts, workers = one_expert(None, 64, 32, torch.float32, format=Int4(ordered=True))
    order = experts.expert(0).gate_up.order
    x, ids = before_a_forbidden_page(experts.inputs(1)), all_to_expert_zero(1)
    for column in (64, -1, 2**31 - 1):
        order[0] = column
        assert experts.multiply(workers, x, ids).isfinite().all()
