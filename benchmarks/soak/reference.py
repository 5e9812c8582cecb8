"""Compares answers with transformers, teacher-forced, in float32 on the CPU."""

import functools
import itertools
import tempfile
from typing import NamedTuple

import torch

from tests.support.checkpoints import save_tiny

FAMILY = "qwen3_5_moe"
TOLERANCE = 2e-3  # on any log-probability
NEAR_TIE = 2e-4  # between router logits: within this, rounding may rightly choose the other expert
_MOST_TIES = 5  # of one answer, the closest, whose every combination is tried


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # for each of `tokens`: its own, and the likeliest tokens'


class Verdict(NamedTuple):
    error: float  # the largest
    position: int  # of that error, in the reply
    other_routing: bool  # whether it matched only once a near tie was decided the other way


class Reference:
    def __init__(self, model):
        self._model = model
        self._flipped = ()  # (layer, position) pairs at which the runner-up replaces the last expert chosen
        self._margins = {}  # by layer, of the last pass: [position]
        for index, layer in enumerate(model.model.layers):
            layer.mlp.gate.register_forward_hook(functools.partial(self._route, index))

    def judge(self, answer):
        verdict = self._compare(answer, ())
        if verdict.error <= TOLERANCE:
            return verdict
        ties = sorted(
            (float(margins[position]), (layer, position))
            for layer, margins in self._margins.items()
            for position in (margins < NEAR_TIE).nonzero().flatten().tolist()
        )
        places = [place for _, place in ties[:_MOST_TIES]]
        for count in range(1, len(places) + 1):
            for flipped in itertools.combinations(places, count):
                if (other := self._compare(answer, flipped)).error <= TOLERANCE:
                    return other
        return verdict

    @torch.inference_mode()
    def _compare(self, answer, flipped):
        self._flipped = flipped
        tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
        logits = self._model(tokens, use_cache=False, logits_to_keep=len(answer.tokens)).logits[0]
        rows, columns, served = zip(
            *((row, *entry) for row, table in enumerate(answer.logprobs) for entry in table.items()),
            strict=True,
        )
        expected = logits.log_softmax(-1)[list(rows), list(columns)]
        error, worst = (torch.tensor(served) - expected).abs().nan_to_num(torch.inf).max(0)
        return Verdict(float(error), rows[worst], bool(flipped))

    def _route(self, layer, router, inputs, output):
        logits, _, experts = output
        best = logits.topk(experts.shape[1] + 1)
        self._margins[layer] = best.values[:, -2] - best.values[:, -1]
        for position in (position for where, position in self._flipped if where == layer):
            experts[position, -1] = best.indices[position, -1]


@functools.cache
def local_reference():
    """This process's own. The seed gives it the served checkpoint's weights."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return Reference(save_tiny(FAMILY, folder))


def prepare():
    local_reference()


def judge(answer):
    return local_reference().judge(answer)
