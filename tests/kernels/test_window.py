"""Requests that go through several rounds, against one dense softmax over all their tokens."""

from array import array

import numpy as np
import pytest
import torch

from rimuru.engine.runner.recurrent_metadata import prompt_rounds, segment_table
from rimuru.kernels.operands import Window
from rimuru.kernels.recurrent_operands import Round, StateLayer
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT, StateSize
from rimuru.scheduler.plan import Span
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

STEPS = [(5, 150), (1, 1), (8, 3), (70, 2), (2, 21), (1, 1)]  # each request's tokens; up to 21 decode


def dense(qkv, heads, window):
    query, key, value = qkv.float().transpose(0, 1).split([heads, *[(qkv.shape[1] - heads) // 2] * 2])
    key, value = (part.repeat_interleave(heads // len(part), dim=0) for part in (key, value))
    age = torch.arange(len(qkv), device=DEVICE)[:, None] - torch.arange(len(qkv), device=DEVICE)
    shares = (query @ key.mT * window.scale).exp() * ((age >= 0) & (age < window.tokens))
    sunk = 0 if window.sinks is None else window.sinks.exp()[:, None, None]
    return (shares @ value / (shares.sum(-1, keepdim=True) + sunk)).transpose(0, 1)


def rounds_of(spans, size):
    if any(len(span.tokens) > 21 for span in spans):
        return prompt_rounds(spans, 0, DEVICE, size)
    starts, counts = np.array([(span.start, len(span.tokens)) for span in spans]).T
    table = segment_table(spans, counts.cumsum() - counts, counts, starts, size)
    return [Round(ints(np.vstack((table, np.zeros_like(table[:1])))), int(counts.sum()) + 1)]  # one pads


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "tokens", "sinks", "page_tokens"),
    [
        (6, 2, 20, 5, True, 0),
        (8, 1, 64, 128, True, 0),
        (1, 1, 16, 5, False, 0),
        (4, 2, 20, 70, False, 16),
        (3, 1, 16, 135, True, 16),
    ],
)
def test_attention_in_a_window(heads, kv_heads, size, tokens, sinks, page_tokens, kernels, dtype):
    state_size = StateSize(-(-tokens // (page_tokens or tokens)), page_tokens)
    units = -(-kv_heads * (page_tokens or tokens) * size * dtype.itemsize // PAGE_UNIT)
    state = StateLayer(far_pool(4 * state_size.most * units * PAGE_UNIT), 0, 1, 0, 0)
    pages = FAR + units * torch.randperm(4 * state_size.most).view(2, 2, -1)  # [request, key or value, page]
    window = Window(tokens, size**-0.5, random(heads, scale=2) if sinks else None, page_tokens)
    inputs = [
        random(sum(counts), heads + 2 * kv_heads, size, dtype=dtype) for counts in zip(*STEPS, strict=True)
    ]
    expected, done = [dense(qkv, heads, window) for qkv in inputs], np.zeros(2, int)
    for counts in STEPS:
        rows = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        spans = [
            Span(
                "",
                done[i],
                [0] * counts[i],
                0,
                None,
                None,
                0,
                array("i", pages[i, :, : state_size.pages(rows[i].stop)].flatten().tolist()),
            )
            for i in range(2)
        ]
        qkv = torch.cat([inputs[0][rows[0]], inputs[1][rows[1]], nans(1, *inputs[0].shape[1:], dtype=dtype)])
        out = nans(len(qkv), heads, size, dtype=dtype)
        for round_ in rounds_of(spans, state_size):
            kernels.attend_in_window(qkv, round_, window, state, out, Scratch(DEVICE))
        assert_near(out[:-1], torch.cat([expected[0][rows[0]], expected[1][rows[1]]]), dtype)
        done += counts
