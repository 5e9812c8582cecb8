"""Compares answers with transformers, teacher-forced, in float32 on the CPU."""

import functools
import tempfile
from array import array
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.soak.model import save_model
from rimuru.engine.sample import sampler
from rimuru.kernels.reference.nucleus import gumbel_noise
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span

ALTERNATIVES = 5  # that each token comes with
RUN = 32  # tokens
_DRAW_ROUNDING = 1e-3  # of a score and its noise, in float32


class Errors(NamedTuple):
    """A token's error is the largest among its log-probabilities."""

    token: float  # the largest
    run: float  # the largest mean over `RUN` tokens in a row

    @classmethod
    def of(cls, errors):
        """A shorter reply counts as followed by exact tokens."""
        errors = errors.nan_to_num(torch.inf)
        sums = errors.unfold(0, min(RUN, len(errors)), 1).sum(1)
        return cls(float(errors.max()), float(sums.max()) / RUN)

    def joined(self, other):
        return Errors(*map(max, self, other))


# BF16's are about twice what `python -m benchmarks.soak.noise` finds.
TOLERANCES = {"bfloat16": Errors(1.0, 0.14), "float32": Errors(2e-3, 2e-3)}


class Answer(NamedTuple):
    prompt: list[int]
    seed: int | None  # of its draws, at temperature 1; None if it is greedy
    bias: dict[int, float]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # for each of `tokens`: its own, and the likeliest tokens'


class Verdict(NamedTuple):
    errors: Errors
    fault: str | None


@functools.cache
def local_model():
    """This process's own. The seed gives it the served checkpoint's weights."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return save_model(folder)


def prepare():
    local_model()


@torch.inference_mode()
def judge(answer, tolerance):
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
    logits = local_model()(tokens, use_cache=False, logits_to_keep=len(answer.tokens)).logits[0]
    expected = logits.log_softmax(-1)
    rows, columns, values = map(
        torch.tensor,
        zip(
            *((row, *each) for row, table in enumerate(answer.logprobs) for each in table.items()),
            strict=True,
        ),
    )
    by_token = (expected.index_put((rows, columns), values) - expected).abs().amax(1)
    errors = Errors.of(by_token)
    if errors.token > tolerance.token:
        return Verdict(
            errors, f"A log-probability is off by {errors.token:.2g}, at token {by_token.argmax()}"
        )
    if errors.run > tolerance.run:
        return Verdict(errors, f"A log-probability is off by {errors.run:.2g} on average, in {RUN} tokens")
    # The server's own scores leave no doubt about its draw. Of those that it did not give, this is the least.
    scores = (expected - tolerance.token).index_put((rows, columns), values) + _noise(answer, logits.shape[1])
    for token, bias in answer.bias.items():
        scores[:, token] += bias
    losses = scores.amax(1) - scores[range(len(scores)), answer.tokens]
    if losses.max() > _DRAW_ROUNDING:
        return Verdict(errors, f"The draw should have given another token, at token {losses.argmax()}")
    return Verdict(errors, None)


def _noise(answer, vocabulary):
    if answer.seed is None:
        return 0
    positions = range(len(answer.prompt), len(answer.prompt) + len(answer.tokens))
    spans = (Span("", position, [], 0, array("i"), SamplingParams(), answer.seed) for position in positions)
    keys = np.array([sampler._key(span) for span in spans], np.uint64)
    return gumbel_noise(torch.from_numpy(keys.view(np.int64)), vocabulary)
