from itertools import accumulate

import pytest
import torch

from rimuru.kernels.gpu import attention
from rimuru.kernels.operands import KVLayer, Norm, Rotary, Sequences, Tokens
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.models.rotary import rotary_table
from tests.support.kernels import (
    DEVICE,
    DTYPES,
    FAR,
    REFERENCE,
    TRITON,
    assert_near,
    far_pool,
    ints,
    nans,
    random,
)

# heads, KV heads, head size, tokens in a page
SHAPES = [(4, 2, 64, 16), (6, 2, 20, 11), (8, 1, 128, 1), (2, 2, 256, 14)]


class Context:
    """Sequences whose pages lie shuffled, far into a pool of NaN."""

    def __init__(self, shape, lengths, dtype, stored=None):
        self.heads, kv_heads, self.size, page_tokens = shape
        self.lengths, self.dtype = lengths, dtype
        self.units = -(-2 * kv_heads * page_tokens * self.size * dtype.itemsize // PAGE_UNIT)
        counts = [-(-length // page_tokens) for length in lengths]
        self.page_starts = [0, *accumulate(counts)][:-1]
        self.pages = (FAR + torch.randperm(sum(counts) + 2) * self.units)[2:]
        self.pool = far_pool((sum(counts) + 2) * self.units * PAGE_UNIT)
        self.kv = KVLayer(self.pool.view(stored or dtype), page_tokens, kv_heads, self.size)
        positions = torch.cat([torch.arange(length) for length in lengths])
        first_page = torch.tensor(self.page_starts).repeat_interleave(torch.tensor(lengths))
        self.tokens = Tokens(
            None, ints(positions), ints(self.pages[first_page + positions // page_tokens]), None
        )
        self.qkv = random(len(positions), self.heads + 2 * kv_heads, self.size, dtype=dtype)
        self.angles = rotary_table(max(lengths), self.size, 1e4).to(DEVICE)

    def stored(self):
        return self.pool[FAR * PAGE_UNIT :].view(self.dtype)

    def attend(self, kernels, rows, decoding, sinks):
        sequences = Sequences(
            ints([0, *accumulate(rows)]),
            ints(self.lengths),
            ints(self.page_starts),
            ints(self.pages),
            decoding,
        )
        torch.manual_seed(1)
        query = random(sum(rows), *self.qkv.shape[1:], dtype=self.dtype, scale=2)[:, : self.heads]
        out = nans(*query.shape, dtype=self.dtype)
        kernels.attend(query, sequences, self.kv, self.size**-0.5, out, Scratch(DEVICE), sinks)
        return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rotated", [1, 0.25, 0])
@pytest.mark.parametrize(("shape", "normed"), list(zip(SHAPES, [True, True, False, True], strict=True)))
def test_rope_and_store_writes_only_live_tokens(shape, normed, rotated, dtype):
    context = Context(shape, [17, 3], dtype)
    context.angles = rotary_table(17, int(context.size * rotated) // 2 * 2, 1e4).to(DEVICE)
    context.tokens.kv_pages[-1] = -1
    norms = [Norm(random(context.size), 1e-6) if normed else None for _ in range(2)]
    factors = random(context.qkv.shape[1]) if normed else None
    queries, stored = [], []
    for kernels in (TRITON, REFERENCE):
        context.stored().fill_(torch.nan)
        qkv = context.qkv.repeat(1, 2, 1)[:, : context.qkv.shape[1]]  # as if a gate followed
        kernels.rope_and_store(qkv, context.tokens, Rotary(context.angles, *norms, factors), context.kv)
        queries.append(qkv[:, : context.heads])
        stored.append(context.stored().clone())
    assert_near(*queries, dtype)
    assert torch.equal(stored[0].isnan(), stored[1].isnan())
    assert stored[0].isfinite().sum() == 19 * 2 * context.kv.num_kv_heads * context.size
    assert_near(stored[0].nan_to_num(), stored[1].nan_to_num(), dtype)


def check_attention(shape, dtype, lengths, rows, decoding, sinks=None, stored=None):
    context = Context(shape, lengths, dtype, stored)
    REFERENCE.rope_and_store(context.qkv, context.tokens, Rotary(context.angles, None, None), context.kv)
    live = torch.tensor(lengths).repeat_interleave(torch.tensor(rows)) > 0
    actual, expected = (
        context.attend(kernels, rows, decoding, sinks)[live] for kernels in (TRITON, REFERENCE)
    )
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_streams_padding_and_prompt_chunks_in_one_batch(shape, dtype):
    check_attention(shape, dtype, [1, 17, 0, 150, 63, 2, 139], [1, 1, 1, 1, 63, 2, 37], decoding=4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stored", [None, torch.uint8])
def test_sinks_and_fp8_pages(stored, dtype):
    check_attention(SHAPES[0], dtype, [1, 150, 0, 70], [1, 1, 1, 37], 3, random(4, scale=3), stored)


def test_fp8_pages_round_to_nearest_even_and_saturate():
    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (every[1:] + every[:-1]) / 2
    values = torch.cat((every, ties, ties * 1.001, ties * 0.999, torch.tensor([470, 1e9, 1e-9])))
    context, stored = Context(SHAPES[0], [8], torch.float32, torch.uint8), []
    context.qkv[:, -2:] = torch.cat((values, -values, torch.zeros(8))).view(8, 2, 64)
    for kernels in (TRITON, REFERENCE):
        context.stored().fill_(0)
        kernels.rope_and_store(
            context.qkv, context.tokens, Rotary(context.angles[:, :0], None, None), context.kv
        )
        stored.append(context.stored().view(torch.float8_e4m3fn).float())
    assert torch.equal(*stored)
    assert (stored[0].min(), stored[0].max()) == (-448, 448)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rope_in_place(dtype):
    context = Context(SHAPES[1], [17, 3], dtype)
    results = [context.qkv.clone(), context.qkv.clone()]
    for kernels, qkv in zip((TRITON, REFERENCE), results, strict=True):
        kernels.rope(qkv, context.tokens, Rotary(context.angles, None, None), 2)
    assert_near(*results, dtype)
    assert torch.equal(results[0][:, -2:], context.qkv[:, -2:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("first", [0, 262_000])
def test_proportional_rope_without_a_table_and_normalised_values(first, dtype):
    context = Context(SHAPES[0], [17, 3], dtype)
    context.tokens.positions.add_(first)
    table = rotary_table(17, context.size // 4, 1e4, tabled=False).to(DEVICE)
    rotary = Rotary(table, *(Norm(random(context.size), 1e-2) for _ in range(2)), v_norm=True, spread=True)
    in_place, stored = [context.qkv.clone(), context.qkv.clone()], []
    for kernels, qkv in zip((TRITON, REFERENCE), in_place, strict=True):
        kernels.rope(qkv, context.tokens, rotary, context.kv.num_kv_heads)
        context.stored().fill_(0)
        kernels.rope_and_store(context.qkv.clone(), context.tokens, rotary, context.kv)
        stored.append(context.stored().clone())
    assert_near(*in_place, dtype)
    assert_near(*stored, dtype)


@pytest.mark.parametrize("programs", [1, 12])
def test_decode_with_few_splits(programs, monkeypatch):
    monkeypatch.setattr(attention, "_PAGED_PROGRAMS", programs)
    check_attention(SHAPES[0], torch.float16, [333, 64], [1, 1], decoding=2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 4, 128, 16), (16, 2, 256, 16), (96, 8, 128, 16), (16, 2, 512, 16)])
def test_long_contexts_at_real_widths(shape):
    lengths = [30_001, 4096, 9000, 2500]
    check_attention(shape, torch.bfloat16, lengths, [1, 1, 1111, 2500], decoding=2)
