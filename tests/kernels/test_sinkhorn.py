import pytest

from rimuru.kernels.operands import Norm
from rimuru.kernels.scratch import Scratch
from rimuru.kernels.stream_operands import Mixer
from tests.support.kernels import DEVICE, DTYPES, ON_GPU, REFERENCE, TRITON, assert_near, nans, random

SHAPES = [(2, 3, 44)] + [(3, 4, 4096), (300, 4, 4096)] * ON_GPU


@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize(("tokens", "count", "hidden"), SHAPES)
@pytest.mark.parametrize("before", ["the first block", "a later block", "the head", "a mean"])
def test_mixing(dtype, tokens, count, hidden, before):
    logits = count if before == "the head" else (2 + count) * count
    matrix = random(logits, count * hidden, scale=(count * hidden) ** -0.5)
    mixer = None if before == "a mean" else Mixer(matrix, random(logits), random(3) + 1, 3, 1e-2)
    output = None if before == "the first block" else random(tokens, hidden, dtype=dtype)
    start = random(tokens, 1 + count, count), random(tokens, count, hidden, dtype=dtype)
    norm, results = Norm(random(hidden), 1e-2), []
    for kernels in (TRITON, REFERENCE):
        (weights, streams), out = (each.clone() for each in start), nans(tokens, hidden, dtype=dtype)
        kernels.mix_streams(output, weights, streams, mixer, norm, out, Scratch(DEVICE))
        results.append((weights, streams, out))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, dtype, slack=2)
