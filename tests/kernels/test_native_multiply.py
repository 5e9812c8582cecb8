import ctypes
import gc
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from rimuru.errors import StartupError
from rimuru.kernels.native import ExpertWorkers, instruction_sets, library, unavailable_reason
from rimuru.quant.formats import PageLayout
from tests.support.host_experts import (
    UNTOUCHED,
    HostExperts,
    all_to_expert_zero,
    assert_within_rounding,
    before_a_forbidden_page,
)
from tests.support.lanes import needs_native

pytestmark = needs_native

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@each_dtype
@pytest.mark.parametrize(("hidden", "width"), [(64, 48), (60, 36), (1, 1), (33, 7), (7, 97), (161, 70)])
def test_matches_pytorch_at_awkward_sizes(instruction_set, dtype, hidden, width):
    experts = HostExperts(hidden, width, dtype, num_experts=1, top_k=1, max_tokens=300)
    workers = ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)
    x, ids = experts.inputs(300), all_to_expert_zero(300)
    expected = experts.expected(x, ids)
    for tokens in (300, 128, 65, 48, 33, 32, 31, 17, 16, 13, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0):
        y = experts.multiply(workers, x[300 - tokens :], ids[:tokens])
        assert_within_rounding(y, expected[300 - tokens :])


@pytest.mark.parametrize(
    ("hidden", "width", "dtype"),
    [
        (2048, 768, torch.bfloat16),
        (2048, 1408, torch.float16),
        (1024, 512, torch.float32),
        (4096, 48, torch.bfloat16),
        (48, 14336, torch.bfloat16),
    ],
)
def test_matches_pytorch_at_real_widths(instruction_set, hidden, width, dtype):
    experts = HostExperts(hidden, width, dtype, num_experts=2)
    workers = ExpertWorkers(3, **experts.shape, instruction_set=instruction_set)
    for tokens in (1, 20):
        experts.check(workers, experts.inputs(tokens), experts.routing(tokens))


@each_dtype
def test_leaves_padding_and_experts_served_elsewhere_alone(instruction_set, dtype):
    experts = HostExperts(60, 36, dtype)
    workers = ExpertWorkers(2, **experts.shape, instruction_set=instruction_set)
    addresses = experts.addresses.clone()
    addresses[1], addresses[4] = -1, -(2**31)
    x, ids = experts.inputs(40), experts.routing(40)
    y = experts.multiply(workers, x, ids, addresses)
    skipped = torch.isin(ids.flatten(), torch.tensor([-1, 1, 4]))
    assert torch.equal((y == UNTOUCHED).all(dim=1), skipped)
    assert_within_rounding(y, experts.expected(x, ids, addresses))


@each_dtype
def test_nan_stays_with_its_own_token_and_row(instruction_set, dtype):
    experts = HostExperts(60, 36, dtype, num_experts=1, top_k=1)
    workers = ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)
    experts.multiply(workers, torch.full((64, 60), torch.nan, dtype=dtype), all_to_expert_zero(64))
    experts.matrices(0)[2][11] = torch.nan
    for tokens in (2, 5, 19):
        x = experts.inputs(tokens)
        x[1] = torch.nan
        y = experts.multiply(workers, x, all_to_expert_zero(tokens))
        assert y.isnan().sum() == 60 + tokens - 1
        assert_within_rounding(y, experts.expected(x, all_to_expert_zero(tokens)))


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5, 19])
def test_touches_nothing_past_the_end_of_its_operands(instruction_set, dtype, tokens):
    experts = HostExperts(61, 37, dtype, num_experts=1, top_k=1)
    workers = ExpertWorkers(2, **experts.shape, instruction_set=instruction_set)
    x, ids = experts.inputs(tokens), all_to_expert_zero(tokens)
    base = experts.base[: 256 + experts.page_bytes]
    *operands, y = map(before_a_forbidden_page, (base, experts.addresses, x, ids, torch.zeros_like(x)))
    workers.multiply(*operands, y)
    assert_within_rounding(y, experts.expected(x, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounds_both_results_to_nearest_even_over_the_whole_range(instruction_set, dtype):
    # silu(32) is exactly 32, so y = round(0.7 * round(1.5 * x)), and half of the inner products are ties.
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # its dot products flush subnormals
        values = values[values.abs() > 1e-30]
    values = values[values.isfinite()]
    experts = HostExperts(2, 1, dtype, num_experts=1, top_k=1, max_tokens=len(values))
    gate, up, down = experts.matrices(0)
    gate[0], up[0], down[:, 0] = torch.tensor([32, 0]), torch.tensor([0, 1.5 / 32]), torch.tensor([0.7, -3])
    workers = ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)
    x, ids = torch.stack([torch.ones_like(values), values], dim=1), all_to_expert_zero(len(values))
    assert torch.equal(experts.multiply(workers, x, ids), experts.expected(x, ids))


@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_silu_is_accurate_for_any_gate(instruction_set, dtype):
    gates = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e30, -200, -89, 89, 200, 1e30])])
    experts = HostExperts(2, 1, dtype, num_experts=1, top_k=1, max_tokens=len(gates))
    gate, up, down = experts.matrices(0)
    gate[0], up[0], down[:] = torch.tensor([0, 1]), torch.tensor([1, 0]), 1
    workers = ExpertWorkers(1, **experts.shape, instruction_set=instruction_set)
    x = torch.stack([torch.ones_like(gates), gates], dim=1)
    y = experts.multiply(workers, x, all_to_expert_zero(len(gates)))
    torch.testing.assert_close(
        y[:, 0], torch.nn.functional.silu(gates.double()).float(), rtol=5e-7, atol=1e-35
    )


@each_dtype
def test_result_does_not_depend_on_the_threads(instruction_set, dtype):
    experts = HostExperts(515, 260, dtype)
    x, ids = experts.inputs(12), experts.routing(12)
    first, *others = (
        experts.multiply(ExpertWorkers(threads, **experts.shape, instruction_set=instruction_set), x, ids)
        for threads in (1, 2, 3, 14)
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_request_larger_than_the_scratch(threads):
    experts = HostExperts(16, 4096, torch.float32, top_k=4, max_tokens=500)  # 31 MiB of activations
    experts.check(ExpertWorkers(threads, **experts.shape), experts.inputs(500), experts.routing(500))


def test_page_beyond_four_gibibytes():
    experts = HostExperts(64, 48, torch.bfloat16)
    offset = 5 << 30
    base = torch.frombuffer(mmap.mmap(-1, offset + len(experts.base)), dtype=torch.uint8)
    base[offset:] = experts.base
    x, ids = experts.inputs(5), experts.routing(5)
    y = torch.full((10, 64), UNTOUCHED, dtype=torch.bfloat16)
    ExpertWorkers(2, **experts.shape).multiply(base, experts.addresses + offset // 256, x, ids, y)
    assert_within_rounding(y, experts.expected(x, ids))


def test_callers_on_several_threads_take_turns():
    experts = HostExperts(64, 48, torch.float32)
    workers = ExpertWorkers(3, **experts.shape)
    cases = [(experts.inputs(9), experts.routing(9)) for _ in range(40)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda case: experts.check(workers, *case), cases))


def test_refuses_bad_operands_and_carries_on():
    experts = HostExperts(64, 48, torch.float32, max_tokens=8)
    workers = ExpertWorkers(2, **experts.shape)
    x, ids = experts.inputs(8), experts.routing(8)
    for operands, cause in [
        ((experts.inputs(9), experts.routing(9)), "max_tokens"),
        ((x, torch.full_like(ids, 6)), "num_experts"),
        ((x, ids, torch.full_like(experts.addresses, 2**31 - 1)), "end of base"),
        ((x.half(), ids), "x must be torch.float32"),
        ((x, ids.long()), "ids must be torch.int32"),
        ((x.T.contiguous().T, ids), "contiguous"),
        ((x, ids, experts.addresses[:5]), "addresses must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            experts.multiply(workers, *operands)
    experts.check(workers, x, ids)


@pytest.mark.parametrize(
    ("threads", "change", "cause"),
    [
        (0, {}, "0 CPU threads"),
        (1, {"pages": [PageLayout(8, 8, "int8")]}, "int8"),
        (1, {"instruction_set": "mmx"}, "portable"),
    ],
)
def test_refuses_bad_settings(threads, change, cause):
    with pytest.raises(StartupError, match=cause):
        ExpertWorkers(threads, **HostExperts(8, 8, torch.float32).shape | change)


@pytest.mark.parametrize("content", [None, b"not a library"])
def test_says_why_the_library_is_unavailable(monkeypatch, tmp_path, content):
    monkeypatch.setattr(library, "PATH", tmp_path / "library.so")
    if content:
        library.PATH.write_bytes(content)
    assert "compiler" in unavailable_reason()
    assert instruction_sets() == []
    with pytest.raises(StartupError, match="compiler"):
        ExpertWorkers(1, **HostExperts(8, 8, torch.float32).shape)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_finds_no_instruction_set_that_the_processor_lacks():
    flags = {*Path("/proc/cpuinfo").read_text().split(), "portable"}
    assert {{"amx": "amx_bf16", "avx512": "avx512bw"}.get(name, name) for name in instruction_sets()} <= flags
    assert ("avx2" in instruction_sets()) == ({"avx2", "fma", "f16c"} <= flags)
    assert ("avx512" in instruction_sets()) == ({"avx512bw", "avx512vl", "avx512dq"} <= flags)


def test_a_variable_bars_the_better_instruction_sets(monkeypatch):
    shape, usable = HostExperts(8, 8, torch.float32).shape, instruction_sets()
    for allowed, expected in ({"": usable[0], "amx": usable[0]} | {each: each for each in usable}).items():
        monkeypatch.setenv("RIMURU_INSTRUCTION_SET", allowed)
        with closing(ExpertWorkers(1, **shape)) as workers:
            assert workers.instruction_set == expected
    monkeypatch.setenv("RIMURU_INSTRUCTION_SET", "sse")
    with pytest.raises(StartupError, match=r"RIMURU_INSTRUCTION_SET is 'sse': use one of .*avx2"):
        ExpertWorkers(1, **shape)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_borrows_the_threads_of_torch_if_there_are_enough():
    if not library.torch_team().threads:
        pytest.skip("torch has no OpenMP threads")
    experts = HostExperts(64, 48, torch.float32)
    torch.ones(1 << 20).sum()  # starts them
    before = thread_ids()
    workers = ExpertWorkers(torch.get_num_threads(), **experts.shape)
    experts.multiply(workers, experts.inputs(4), experts.routing(4))
    assert thread_ids() <= before


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_own_threads_end_with_the_workers(ending):
    experts = HostExperts(64, 48, torch.float32)
    x, ids = experts.inputs(4), experts.routing(4)
    workers = ExpertWorkers(torch.get_num_threads() + 1, **experts.shape)
    before = thread_ids()
    experts.multiply(workers, x, ids)
    started = thread_ids() - before
    assert len(started) == workers.threads
    if ending == "close":
        workers.close()
        workers.close()
        with pytest.raises(ValueError, match="closed"):
            experts.multiply(workers, x, ids)
    else:
        del workers
    gc.collect()
    assert not started & thread_ids()


@pytest.mark.skipif(not psutil.LINUX, reason="counts resident pages as Linux does")
@pytest.mark.parametrize("threads", [1, 5])
def test_read_rate_reads_the_whole_buffer_and_no_more(threads):
    workers = ExpertWorkers(threads, **HostExperts(8, 8, torch.float32).shape)
    assert workers.read_rate(before_a_forbidden_page(torch.ones(1_234_567, dtype=torch.uint8))) > 0
    # Shared memory has no pages until they are first read.
    pages = 1000
    buffer = torch.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), dtype=torch.uint8)
    workers.read_rate(buffer)
    resident = (ctypes.c_ubyte * pages)()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(buffer.data_ptr()), len(buffer), resident) == 0
    assert all(page & 1 for page in resident)
