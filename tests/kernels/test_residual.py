import pytest
import torch

from rimuru.kernels.operands import Norm, Residual
from tests.support.kernels import DEVICE, DTYPES, REFERENCE, TRITON, assert_near, ints, nans, random


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [60, 2048])
def test_embed_then_add(dtype, hidden):
    table, delta = random(50, hidden, dtype=dtype), random(4, hidden, dtype=dtype)
    norm, sampled = Norm(random(hidden), 1e-5), torch.tensor([9, 49, 0], device=DEVICE)
    results = []
    for kernels in (TRITON, REFERENCE):
        stream = Residual(nans(4, hidden, dtype=dtype), nans(4, hidden, dtype=dtype), 0.22)
        kernels.embed(ints([3, ~1, 0, ~0]), sampled, table, 12.0, stream, norm)
        assert_near(stream.hidden, table[[3, 49, 0, 9]].float() * 12, dtype)
        embedded = stream.normed.clone()
        kernels.add_norm(delta * 30, stream, norm)
        results.append(torch.stack((embedded, stream.hidden, stream.normed)))
    assert_near(*results, dtype)
