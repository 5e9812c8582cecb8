import pytest
import torch

from tests.support.kernels import DTYPES, REFERENCE, TRITON, random

each_back_end = pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])


@each_back_end
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("columns", "count"), [(1, 1), (7, 7), (2321, 20), pytest.param(151_936, 128, marks=pytest.mark.gpu)]
)
def test_top_k_is_the_start_of_a_stable_sort(kernels, columns, count, dtype):
    torch.manual_seed(0)
    logits = random(5, columns, dtype=dtype)
    logits[1] = (logits[1] * 2).round()  # ties, across the cut too
    logits[2] = (logits[2] * 0).masked_fill(logits[2] > 3, torch.inf)  # both zeros
    logits[3, 3:] = -torch.inf  # fewer than `count` are left
    logits[4] = logits[4].sort().values - 9  # all in the last blocks, and negative
    values, found = kernels.top_k(logits, count)
    expected = logits.sort(dim=-1, descending=True, stable=True)
    assert torch.equal(found, expected.indices[:, :count])
    assert torch.equal(values, expected.values[:, :count])


@each_back_end
def test_top_k_stays_in_range_whatever_the_logits(kernels):
    logits = random(2, 5)
    logits.view(torch.int32)[0], logits[1, 2] = -1, torch.nan
    assert kernels.top_k(logits, 5)[1].sort().values.tolist() == [[0, 1, 2, 3, 4]] * 2
