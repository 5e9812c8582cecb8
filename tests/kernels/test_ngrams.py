import pytest
import torch

from rimuru.kernels.ngram_operands import Hashing, NgramNorms
from rimuru.kernels.operands import Norm
from tests.support.kernels import DEVICE, DTYPES, ON_GPU, REFERENCE, TRITON, assert_near, random
from tests.support.rounds import Requests


@pytest.mark.parametrize(("longest", "heads", "in_graphs"), [(3, 16, False), (4, 3, False), (3, 16, True)])
def test_hashes_follow_each_request_from_step_to_step(longest, heads, in_graphs):
    """A quarter of the tokens are still being sampled, and a quarter are the boundary."""
    multipliers = torch.tensor([23703573157769, 20109073645365, 8052911324071, 7][:longest], device=DEVICE)
    sizes = 20_000_003 + 2 * torch.arange(heads, device=DEVICE)
    hashing = Hashing(multipliers, sizes, sizes.cumsum(0) - sizes, 5)
    sampled, results = torch.tensor([248_319, 5], device=DEVICE), ([], [])
    for kernels, own in zip((TRITON, REFERENCE), results, strict=True):
        requests = Requests()
        for tokens, _, rounds, _ in requests.steps(in_graphs):
            own.append(torch.full((len(tokens.ids), heads), -1, device=DEVICE))
            for round_ in rounds:
                kernels.hash_ngrams(tokens.ids, sampled, round_, hashing, requests.state, own[-1])
    assert torch.equal(*map(torch.cat, results))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gating(dtype):
    hidden, results = 2560 if ON_GPU else 60, []
    start = random(3, 4, hidden, dtype=dtype), random(3, 3, hidden, dtype=dtype)
    norms = NgramNorms(*(Norm(random(3 * hidden), 1e-2) for _ in range(3)))
    for kernels in (TRITON, REFERENCE):
        projected, streams = (each.clone() for each in start)
        kernels.gate_ngrams(projected, norms, streams)
        results.append(torch.cat((projected, streams), dim=1))
    assert_near(*results, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_conv_reaches_back_across_steps(dtype):
    channels, results = 1000 if ON_GPU else 20, ([], [])
    weights, (inputs, start) = random(4, channels, dtype=dtype), random(2, 128, channels + 8, dtype=dtype)
    for kernels, own in zip((TRITON, REFERENCE), results, strict=True):
        requests = Requests()
        for step, (tokens, _, rounds, _) in enumerate(requests.steps(in_graphs=dtype == torch.float32)):
            own.append(start[: len(tokens.ids), :channels].contiguous())
            for round_ in rounds:
                kernels.convolve_ngrams(inputs[step:, :channels], round_, weights, 3, requests.state, own[-1])
    assert_near(*map(torch.cat, results), dtype)
