"""The soak of benchmarks/soak, kept short."""

import re

import pytest
import torch

from benchmarks.soak import reference
from benchmarks.soak.run import Settings, soak
from tests.support.engines import random_prompts


def test_a_short_soak_holds():
    report = soak(Settings(requests=80))
    assert report["failure"] is None, report


def test_the_soak_notices_two_swapped_experts():
    report = soak(Settings(requests=500, fault="expert"))
    assert re.match("A log-probability is off", report["failure"]), report


@pytest.mark.parametrize(("margin", "accepted"), [(1.01, True), (0.99, False)])
def test_the_other_expert_is_accepted_only_at_a_near_tie(monkeypatch, margin, accepted):
    judge, (prompt,) = reference.local_reference(), random_prompts([2])
    judge._flipped = ()
    judge._model(torch.tensor([prompt]))
    closest, layer, position = min(
        (float(each.min()), layer, int(each.argmin())) for layer, each in judge._margins.items()
    )
    judge._flipped = [(layer, position)]
    scores = judge._model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    monkeypatch.setattr(reference, "NEAR_TIE", margin * closest)
    verdict = judge.judge(reference.Answer(prompt, [0], [dict(enumerate(scores.tolist()))]))
    assert (verdict.error <= reference.TOLERANCE, verdict.other_routing) == (accepted, accepted)
