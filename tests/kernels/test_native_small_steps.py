"""The CPU back end's kernels for a few tokens, against their references."""

import pytest
import torch

from rimuru.kernels.backend import load_kernels
from rimuru.kernels.native import small_steps
from rimuru.kernels.operands import (
    Counters,
    ExpertUses,
    KVLayer,
    Mixture,
    Norm,
    Placement,
    Residual,
    Rotary,
    Routing,
    Sequences,
    Tokens,
)
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.models.rotary import rotary_table
from tests.support.lanes import needs_native

pytestmark = needs_native
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
REFERENCE = load_kernels("reference")


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def assert_same(run, dtype):
    """`run` takes the kernels and gives tensors. It draws the same inputs each time."""
    results = []
    for kernels in (small_steps, REFERENCE):
        torch.manual_seed(0)
        results.append(run(kernels))
    step = 4 * max(torch.finfo(dtype).eps, 1e-6)
    torch.testing.assert_close(*results, rtol=step, atol=step, equal_nan=True)


def routed(kernels, logits, use_weights, renormalise=True):
    (tokens, experts), scores = logits.shape, torch.ones(logits.shape[1])
    members = ints(torch.full((experts, tokens + 2), -7))
    routing = Routing(ints(torch.zeros(tokens, 3)), torch.zeros(tokens, 3), ints([0] * experts), members)
    kernels.route_softmax(
        logits, renormalise, routing, ExpertUses(use_weights, scores, torch.zeros(Counters.SIZE).long())
    )
    return routing, scores


@each_dtype
@pytest.mark.parametrize("renormalise", [True, False])
def test_route_with_ties_and_padding(renormalise, dtype):
    def run(kernels):
        logits = (torch.randn(7, 60) * 2).round().to(dtype)
        return routed(kernels, logits, torch.tensor([1, 0, 0.5] * 2 + [-1]), renormalise)

    assert_same(run, torch.float32)


def test_route_stays_in_range_whatever_the_logits():
    logits = torch.tensor([[torch.nan] * 40, [-torch.inf] * 40, [torch.inf, torch.nan, 0, 1] * 10])
    ids = routed(small_steps, logits, torch.ones(3))[0].ids
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [0, 4, 8]]


@each_dtype
@pytest.mark.parametrize("extras", [False, True])
def test_add_norm_then_combine(extras, dtype):
    def run(kernels):
        hidden, normed, delta, shared = torch.randn(4, 5, 70).to(dtype)
        stream, norm = Residual(hidden, normed, 0.22), Norm(torch.randn(70), 1e-5)
        kernels.add_norm(delta, stream, norm)
        after_adding = normed.clone()

        routing, _ = routed(REFERENCE, torch.randn(5, 6), torch.tensor([1.0, 1, 1, 1, -1]))
        outputs, from_cpu = torch.randn(2, 15, 70).to(dtype)
        outputs[12:] = torch.nan  # the padding row's
        mixture = Mixture(outputs, from_cpu, shared) if extras else Mixture(outputs, None, None)
        counters = torch.zeros(Counters.SIZE).long()
        kernels.combine(mixture, routing, Placement(None, ints([0, 1, 3, 0, 2, 2])), stream, norm, counters)
        return after_adding, hidden, normed, routing.counts, counters[:4].float() * 100

    assert_same(run, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotated", "page_tokens", "normed"),
    [(4, 2, 64, 64, 16, True), (6, 2, 20, 0, 11, False), (2, 1, 256, 64, 1, True)],
)
def test_store_then_attend(heads, kv_heads, size, rotated, page_tokens, normed, dtype):
    def run(kernels):
        units = -(-2 * kv_heads * page_tokens * size * dtype.itemsize // PAGE_UNIT)
        pool = torch.full((40 * units * PAGE_UNIT,), 0xFF, dtype=torch.uint8).view(dtype)
        kv, pages = KVLayer(pool, page_tokens, kv_heads, size), ints(torch.randperm(40) * units)
        # Sequences of 25 and 3 tokens, and a padding row.
        positions, first_pages = ints([*range(25), *range(3), 0]), ints([0] * 25 + [30] * 4)
        tokens = Tokens(None, positions, pages[first_pages + positions // page_tokens], None)
        tokens.kv_pages[-1] = -1
        qkv = torch.randn(29, 2 * heads + 2 * kv_heads, size).to(dtype)[:, :-heads]  # as if a gate followed
        norms = [Norm(1 + torch.randn(size) / 4, 1e-6) if normed else None for _ in range(2)]
        kernels.rope_and_store(qkv, tokens, Rotary(rotary_table(25, rotated, 1e4), *norms), kv)

        sequences = Sequences(ints(range(4)), ints([25, 3, 0]), ints([0, 30, 0]), pages, decoding=3)
        out = torch.zeros(3, heads, size, dtype=dtype)
        kernels.attend(qkv[:3, :heads], sequences, kv, size**-0.5, out, None)
        return qkv[:, :heads], pool, out[:2]

    assert_same(run, dtype)
