import pytest
import torch

from rimuru.kernels.reference.nucleus import Draws, gumbel_noise
from tests.support.kernels import DEVICE, DTYPES, REFERENCE, TRITON, random


def draws(temperatures, top_ps):
    keys = torch.randint(-(1 << 63), (1 << 63) - 1, (len(top_ps),), device=DEVICE)
    return Draws(torch.tensor(temperatures, device=DEVICE), torch.tensor(top_ps, device=DEVICE), keys)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [1, 37, 8300, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_the_draw_is_that_of_a_sorted_nucleus(columns, dtype):
    settings = draws([0.7, 1.0, 1e-5, 2.0] * 2, [1.0, 0.9, 0.5, 0.0, 0.0513, 0.3, 0.95, 1.0])
    logits = random(8, columns, dtype=dtype, scale=2)
    logits[4] = 0  # the cut lies among equals
    logits[5] = logits[5].round()
    logits[6:, 2:-3] = -torch.inf
    assert torch.equal(
        TRITON.draw_from_nucleus(logits, settings), REFERENCE.draw_from_nucleus(logits, settings)
    )


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_the_draw_stays_in_range_whatever_the_logits(kernels):
    logits = random(4, 5)
    logits[0], logits[1], logits[2, 2], logits[3, 1] = torch.nan, -torch.inf, torch.nan, torch.inf
    assert set(kernels.draw_from_nucleus(logits, draws([1.0] * 4, [0.1] * 4)).tolist()) <= set(range(5))


def test_the_noise_is_gumbel_and_unrelated_between_neighbouring_columns_and_keys():
    noise = gumbel_noise(torch.tensor([0, 1, 1 << 32, -1]), 100_000)
    uniform = noise.neg().exp().neg().exp()
    assert (uniform.sort().values - torch.linspace(0, 1, 100_000)).abs().max() < 0.006
    related = torch.corrcoef(torch.cat((uniform, uniform.roll(1, 1)))) - torch.eye(8)
    assert related.abs().max() < 0.015
