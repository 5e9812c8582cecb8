"""The lossless codec: its packers, and its reads on the GPU and in every instruction set."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.native import ExpertWorkers
from rimuru.kernels.native.packing import pack
from rimuru.kernels.operands import ExpertPages, Lane, Placement
from rimuru.kernels.reference.codecs import REFERENCES, dequantised
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.codecs import PACKING
from rimuru.quant.codecs.integer import Int4
from rimuru.quant.codecs.lossless import Bf12
from rimuru.quant.formats import PLAIN, ExpertFormats, MatrixLayout
from tests.kernels.test_moe import routed
from tests.support.host_experts import HostExperts, before_a_forbidden_page, nan_bytes
from tests.support.kernels import DEVICE, FAR, TRITON, assert_near, far_pool, ints, nans, random
from tests.support.kernels import REFERENCE as KERNELS
from tests.support.lanes import needs_native
from tests.support.matrices import page_layout
from tests.support.ptx import run_ptx

triton = pytest.importorskip("triton")
tl = triton.language

from rimuru.kernels.gpu.codecs import lossless  # noqa: E402
from rimuru.kernels.gpu.held import holding  # noqa: E402

BF16, REFERENCE = torch.bfloat16, REFERENCES["bf12"]
# Both zeros, the ends of the denormals and of the normal numbers, both infinities, and three kinds of NaN.
SPECIAL_BITS = (0, 0x8000, 1, 0x807F, 0x80, 0x7F7F, 0xFF7F, 0x7F80, 0xFF80, 0x7FC0, 0x7F81, 0xFFFF)


def from_bits(bits):
    return torch.as_tensor(bits).short().view(BF16)


def same_bits(first, second):
    return torch.equal(first.view(torch.int16), second.view(torch.int16))


def poisoned_matrix(values):
    layout = MatrixLayout(Bf12(), *values.shape, "bfloat16")
    return Matrix(layout, nan_bytes(layout.nbytes))


def outliers_of(matrix):
    return int(matrix.part("bases")[-1]) >> 8


def with_outliers(rows, columns, generator=None):
    """Products with it are of order one. In every third row, the weights that count most are outliers."""
    values = torch.randn(rows, columns, generator=generator).mul_(columns**-0.5)
    values[::3] *= 2.0**-24
    for _ in range(2 if columns > 1 else 0):
        places = torch.randint(columns, (len(values[::3]), 1), generator=generator)
        values[::3].scatter_(1, places, torch.randn(places.shape, generator=generator))
    values[1, : min(rows // 4, columns - 1)] = 0  # a row with many
    return values.to(BF16)


@st.composite
def wild_matrices(draw):
    rows, columns = draw(st.integers(1, 40)), draw(st.sampled_from([1, 31, 128, 129, 300, 640]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1 << 30)))
    bulk = torch.randn(rows, columns, generator=generator, dtype=torch.float64)
    tails = draw(st.sampled_from([0, 0, 1, 2, 8]))  # the spread of the sizes' logarithms
    bulk *= (tails * torch.randn(rows, columns, generator=generator)).exp2()
    bulk *= torch.randint(draw(st.integers(-140, 126)), 127, (rows, 1), generator=generator).double().exp2()
    values = bulk.to(BF16)
    bits = st.sampled_from(SPECIAL_BITS) | st.integers(0, 0xFFFF)
    for row, value in draw(st.lists(st.tuples(st.integers(0, rows - 1), bits), max_size=2)):
        values[row] = from_bits(value)
    for place, value in draw(st.lists(st.tuples(st.integers(0, rows * columns - 1), bits), max_size=12)):
        values.view(-1)[place] = from_bits(value)
    return values


@needs_native
def test_packing_returns_every_bit_or_refuses():
    outcomes = []

    @given(wild_matrices())
    @settings(max_examples=120)
    def check(values):
        native, reference = poisoned_matrix(values), poisoned_matrix(values)
        outcomes.append(fits := pack(native, values))
        assert REFERENCE.pack(reference, values) == fits
        if fits:
            assert torch.equal(native.bytes, reference.bytes)
            assert same_bits(dequantised(native), values)

    check()
    assert 30 < sum(outcomes) < len(outcomes) - 5


@needs_native
def test_every_pattern_of_bits_comes_back_as_a_code_and_as_an_outlier():
    every = from_bits(torch.arange(1 << 16))
    in_order = every.view(-1, 128)  # a row for each exponent, of which two are all outliers
    among_ones = torch.ones(1 << 16, 4, dtype=BF16).index_copy_(1, torch.tensor([2]), every[:, None])
    for values in (in_order, among_ones):
        assert pack(matrix := poisoned_matrix(values), values)
        assert same_bits(dequantised(matrix), values)


@needs_native
@pytest.mark.parametrize("packer", [pack, REFERENCE.pack])
def test_the_list_takes_outliers_from_any_row_until_it_is_full(packer):
    values = torch.ones(8, 512, dtype=BF16)
    values[5, :32] = torch.nan
    assert packer(matrix := poisoned_matrix(values), values) and outliers_of(matrix) == 32
    values[7, -1] = 0
    assert not packer(matrix, values)


@needs_native
def test_empty_rows_and_lone_giants_cost_the_list_little():
    values = torch.rand(4, 512).add_(1).to(BF16)
    values[0], values[1], values[2, 9] = 0, from_bits(3), 1e30
    assert pack(matrix := poisoned_matrix(values), values) and outliers_of(matrix) == 1


@pytest.mark.parametrize(
    ("format", "columns", "dtype", "packs"),
    [
        (PLAIN, 768, "bfloat16", True),
        (PLAIN, 2880, "bfloat16", True),
        (PLAIN, 192, "bfloat16", False),  # its padding takes what it would gain
        (PLAIN, 1 << 17, "bfloat16", False),
        (PLAIN, 768, "float16", False),
        (Int4(), 768, "bfloat16", False),
    ],
)
def test_only_what_shrinks_is_packed(format, columns, dtype, packs):
    assert PACKING(MatrixLayout(format, 2048, columns, dtype)) == (Bf12() if packs else format)


def pack_expert(target, plain):
    for matrix, source in zip(target[:2], plain[:2], strict=True):
        if matrix.layout.format.lossless:
            assert REFERENCE.pack(matrix, source.values)
        else:
            matrix.values.copy_(source.values)
    for bias, source in zip(target[2:], plain[2:], strict=True):
        if bias is not None:
            bias.copy_(source)


@needs_native
@pytest.mark.parametrize(
    ("hidden", "width", "formats"),
    [
        (3, 1, ExpertFormats(Bf12(), Bf12())),
        (128, 256, ExpertFormats(Bf12(), Bf12())),
        (421, 37, ExpertFormats(Bf12(), PLAIN)),
        (67, 290, ExpertFormats(Bf12(), Bf12())),
    ],
)
def test_the_cpu_gives_the_plain_kernels_very_bits(instruction_set, hidden, width, formats):
    plain = HostExperts(hidden, width, BF16, num_experts=1, top_k=1, biased=hidden % 2 == 1)
    for matrix in plain.expert(0)[:2]:
        matrix.values.copy_(with_outliers(*matrix.values.shape, plain.generator))
    page = replace(plain.page, formats=formats)
    packed = before_a_forbidden_page(nan_bytes(page.nbytes + -page.nbytes % 4))
    pack_expert(Expert.at(packed, page), plain.expert(0))
    workers = [
        ExpertWorkers(2, **plain.shape | {"pages": [each]}, instruction_set=instruction_set)
        for each in (plain.page, page)
    ]
    for tokens in (1, 2, 3, 6, 7, 35):
        x, ids = plain.inputs(tokens), torch.zeros(tokens, 1, dtype=torch.int32)
        workers[1].multiply(packed, torch.zeros(1, dtype=torch.int64), x, ids, y := torch.empty_like(x))
        assert y.isfinite().all() and same_bits(y, plain.multiply(workers[0], x, ids))


def test_the_ptx_decodes_both_halves_of_a_register():
    values = torch.randn(64, 128).sign() * (1 + torch.rand(64, 128)) * torch.randint(15, (64, 128)).exp2()
    values = (values * torch.linspace(-125, 110, 64).round().exp2()[:, None]).to(BF16)
    matrix = poisoned_matrix(values)
    assert REFERENCE.pack(matrix, values) and not outliers_of(matrix)
    planes = matrix.part("words").view(torch.int32).view(64, 3, 16).transpose(0, 1).flatten(1)
    bases = (matrix.part("bases") * 0x800080).expand(64, 16).flatten()
    found = [run_ptx(lossless.OWN_PTX.value, 1, plane, bases)[0] for plane in planes]
    found += run_ptx(lossless.FOURTH_PTX.value, 1, *planes, bases)
    assert same_bits(torch.stack(found).int().view(4, 64, 16).transpose(0, 1).flatten(1).view(BF16), values)


@triton.jit
def _times_rows(x, matrix, out, WALK: tl.constexpr, READ: tl.constexpr, ROWS: tl.constexpr, M: tl.constexpr):
    token, row = tl.program_id(0) * M + tl.arange(0, M), ROWS - 1 - tl.arange(0, ROWS)
    product = READ(x + token * WALK.columns, token < WALK.columns, matrix, row, WALK)
    tl.store(out + token[:, None] * ROWS + row[None, :], product, mask=token[:, None] < WALK.columns)


@pytest.mark.parametrize(
    ("columns", "step", "tokens"),
    [
        (256, 256, 64),
        (200, 64, 64),
        (384, 128, 32),
        (384, 128, 64),
        (200, 128, 64),
    ],
)
def test_the_gpu_multiplies_by_every_weight_exactly(columns, step, tokens):
    torch.manual_seed(0)
    values = with_outliers(64, columns)
    matrix = poisoned_matrix(values)
    assert REFERENCE.pack(matrix, values) and outliers_of(matrix) > 48
    units, out = torch.eye(columns, dtype=BF16, device=DEVICE), nans(columns, 64, dtype=torch.float32)
    walk = lossless.READ.walk(matrix.layout, step)
    _times_rows[(-(-columns // tokens),)](
        units, matrix.bytes.to(DEVICE), out, walk, lossless.READ.weights, 64, tokens
    )
    assert torch.equal(out.cpu().T, values.float())


@triton.jit
def _times_each_token(x, matrix, out, HOLD: tl.constexpr, WALK: tl.constexpr, READ: tl.constexpr):
    token, row = tl.program_id(0), tl.program_id(1) * HOLD.rows + tl.arange(0, HOLD.rows)
    sums = READ(x + token * WALK.columns, matrix, row, False, HOLD, WALK)
    tl.store(out + token * WALK.rows + row, sums)


@pytest.mark.parametrize("columns", [200, 640, 2048])
def test_one_tokens_product_takes_every_weight_and_outlier(columns):
    torch.manual_seed(0)
    values = with_outliers(64, columns)
    matrix = poisoned_matrix(values)
    assert REFERENCE.pack(matrix, values)
    x = torch.randn(2, columns).to(BF16)
    x[1] = values[1] == 0  # what their codes add must be taken out again
    out, how = nans(2, 64, dtype=torch.float32), holding(matrix.layout, 1)
    grid, on_device = (2, 64 // how[0].rows), (x.to(DEVICE), matrix.bytes.to(DEVICE))
    _times_each_token[grid](*on_device, out, *how, num_warps=how[0].warps)
    torch.testing.assert_close(out.cpu(), x.float() @ values.float().T, atol=5e-6, rtol=1e-5)
    assert out[1, 1] == 0


def test_the_gpu_stays_within_a_page_of_garbage():
    layout = MatrixLayout(Bf12(), 16, 8, "bfloat16")
    matrix, x = Matrix.empty(layout, DEVICE), torch.ones(8, 8, dtype=BF16, device=DEVICE)
    matrix.part("words").zero_()
    matrix.part("outliers").fill_(-1 << 16)  # a zero, in the last column that there could be
    matrix.part("bases")[:, 0] = torch.tensor([1, 1 << 22, -1 << 22, (1 << 23) - 1] * 4) << 8
    out = nans(8, 16, dtype=torch.float32)
    walk = lossless.READ.walk(layout, 128)
    for tokens in (16, 64):
        _times_rows[(1,)](x, matrix.bytes, out.fill_(torch.nan), walk, lossless.READ.weights, 16, tokens)
        assert not out.any()
    hold, walk, read = holding(layout, 1)
    _times_each_token[(1, 1)](x, matrix.bytes, out, replace(hold, rows=16), walk, read)
    assert not out.any()


FOR_HOPPER = """
import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rimuru.kernels import operands as o
from rimuru.kernels.gpu.moe import expert_mlp
from rimuru.kernels.scratch import Scratch
from rimuru.quant.codecs.lossless import Bf12
from rimuru.quant.formats import ExpertFormats, PageLayout

card = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
triton.runtime.driver.set_active(card)
kernels, run = [], JITFunction.run
JITFunction.run = lambda *given, **options: kernels.append(run(*given, **options | {"warmup": True}))
x, ints = torch.empty(8192, 2048, dtype=torch.bfloat16), torch.empty(128, dtype=torch.int32)
routing = o.Routing(ints.new_empty(8192, 8), ints, ints, ints.new_empty(128, 8192))
pages = o.ExpertPages(x, PageLayout(2048, 768, "bfloat16", ExpertFormats(Bf12(), Bf12())))
expert_mlp(x, routing, o.Placement(ints, ints), (o.Lane.RESIDENT,), pages, x, Scratch(x.device))
print(json.dumps([(each.asm["ttgir"], each.metadata.shared, each.metadata.num_warps, each.metadata.maxnreg)
                  for each in kernels]))
"""


def test_a_long_prompt_on_hopper_loads_ahead_waits_once_a_step_and_leaves_room_for_a_second_program():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-c", FOR_HOPPER], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    gate_up, down = json.loads(result.stdout)
    for code, shared, warps, registers in (gate_up, down):
        step = code.partition("scf.for")[2].partition("scf.yield")[0]
        assert step.count("ttng.warp_group_dot_wait") == 1
        assert "tt.load" not in step and "ttg.local_alloc" not in step
        assert 2 * shared <= 226 << 10 and 2 * warps * 32 * registers <= 1 << 16


def check_experts(tokens, experts, top_k, hidden, width, plain_kernels):
    torch.manual_seed(0)
    plain, packed = (page_layout(hidden, width, BF16, format) for format in (PLAIN, Bf12()))
    units = -(-max(plain.nbytes, packed.nbytes) // PAGE_UNIT) + 1  # leaves NaN between pages
    pool, addresses = far_pool(2 * experts * units * PAGE_UNIT), FAR + torch.randperm(2 * experts) * units
    for first, second in addresses.view(2, -1).T.tolist():
        source = Expert.at(pool[first * PAGE_UNIT :], plain)
        for matrix in source[:2]:
            matrix.values.copy_(with_outliers(*matrix.values.shape))
        pack_expert(Expert.at(pool[second * PAGE_UNIT :], packed), source)
    for count in tokens:
        routing, _ = routed(TRITON, random(count, experts) + random(experts), top_k)
        x, results = random(count, hidden, dtype=BF16), []
        cases = zip((plain_kernels, TRITON), (plain, packed), addresses.view(2, -1), strict=True)
        for kernels, layout, pages in cases:
            results.append(nans(count * top_k, hidden, dtype=BF16))
            placement, own = Placement(ints(pages), ints(torch.zeros(experts))), ExpertPages(pool, layout)
            kernels.expert_mlp(x, routing, placement, (Lane.RESIDENT,), own, results[-1], Scratch(DEVICE))
        yield results


def test_gpu_experts_at_awkward_sizes():
    for expected, actual in check_experts([1, 19, 30], 3, 2, 136, 72, KERNELS):
        assert_near(actual, expected, BF16, slack=2)  # the interpreter rounds towards zero


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 40, 300, 3000])  # every tile, the last many times over
def test_gpu_experts_at_real_widths_differ_from_plain_ones_by_the_order_of_sums(tokens):
    ((expected, actual),) = check_experts([tokens], 12, 4, 2048, 768, TRITON)
    assert_near(actual, expected, BF16, slack=0.3)
    assert (actual == expected).float().mean() > 0.9
