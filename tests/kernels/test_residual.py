import pytest
import torch

from rimuru.kernels.operands import Norm, Residual, Sandwich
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("branched", [False, True])
def test_a_sandwich(dtype, branched):
    hidden, delta = random(3, 2816, dtype=dtype), random(2, 3, 2816, dtype=dtype, scale=9)
    first, second, *gains = (random(2816) for _ in range(4))
    sandwich = Sandwich(Norm(first, 1e-2), *((tuple(gains), random(1)) if branched else (None, None)))
    results = [nans(4, *hidden.shape, dtype=dtype) for _ in range(2)]
    for kernels, out in zip((TRITON, REFERENCE), results, strict=True):
        kernels.branch_norms(hidden, Norm(first, 1e-2), second, out[:2])
        stream = Residual(out[2].copy_(hidden), out[3], 1.0)
        kernels.add_normed(delta if branched else delta[0], sandwich, stream, Norm(second, 1e-6))
    assert_near(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "keys"), [(60, 20), (6144, 1024)])
def test_norms_across_heads(dtype, queries, keys):
    qkv, norm = random(3, queries + 2 * keys, dtype=dtype, scale=5), Norm(random(queries + keys), 1e-2)
    qkv[:, queries:] /= 20
    results = [qkv.clone(), qkv.clone()]
    for kernels, out in zip((TRITON, REFERENCE), results, strict=True):
        kernels.mean_squares(out[:, :-keys], queries, 2, means := nans(3, 2, dtype=torch.float32))
        kernels.norm_by_means(out[:, :-keys], queries, means, norm)
    assert_near(*results, dtype)
