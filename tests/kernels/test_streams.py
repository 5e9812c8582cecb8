import pytest
import torch

from rimuru.kernels.operands import Norm
from tests.support.kernels import DTYPES, ON_GPU, REFERENCE, TRITON, assert_near, nans, random

SHAPES = [(3, 3, 20, 70), (66, 2, 24, 8), (1, 3, 20, 96)] + [(1, 4, 2560, 320), (200, 4, 2560, 320)] * ON_GPU


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("adds", "norms"), [(True, True), (True, False), (False, True)])
def test_writing(dtype, adds, norms):
    output, logits, start = random(2, 60, dtype=dtype), random(2, 9, dtype=dtype, scale=4), random(2, 3, 60)
    norm, results = Norm(random(180), 1e-2) if norms else None, []
    for kernels in (TRITON, REFERENCE):
        streams, normed = start.to(dtype, copy=True), nans(2, 3, 60, dtype=dtype)
        kernels.write_streams(output if adds else None, logits[:, 5:8], streams, norm, normed)
        results.append(torch.cat((streams, normed)) if norms else streams)
    assert_near(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "streams", "hidden", "rank"), SHAPES)
def test_reading(dtype, tokens, streams, hidden, rank):
    normed, low = random(tokens, streams, hidden, dtype=dtype), nans(tokens, rank + 16, dtype=dtype)[:, :rank]
    low.copy_(random(tokens, rank, scale=8))
    up, outs = (
        random(streams * hidden, rank, dtype=dtype, scale=rank**-0.5),
        nans(2, tokens, hidden, dtype=dtype),
    )
    for kernels, out in zip((TRITON, REFERENCE), outs, strict=True):
        kernels.read_streams(normed, low, up, out)
    assert_near(*outs, dtype)
