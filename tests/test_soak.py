"""The soak of benchmarks/soak, kept short."""

import re

import pytest
import torch

from benchmarks.soak import noise, reference
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.run import Settings, missing_events, soak
from tests.support.engines import random_prompts

TOLERANCE = reference.TOLERANCES["bfloat16"]
SIGNS = dict.fromkeys(("expert", "state", "draft"), "A log-probability is off") | {
    "token": "should have given another token",
    "page": "a page belongs to one request or one cached entry",
    "memory": "The engine process has grown",
}


def test_a_short_soak_holds():
    report = soak(Settings(requests=12, bursts=(12, 14)))
    assert report["failure"] is None, report
    assert 0 < report["warm_up"]["bursts"] < report["load"]["bursts"], "growth is judged from burst to burst"


@pytest.mark.parametrize(
    "fault",
    # The first answer shows two swapped experts. The other faults take longer.
    [pytest.param(each, marks=() if each == "expert" else pytest.mark.sampled(0)) for each in FAULTS],
)
def test_a_planted_fault_is_noticed(fault):
    report = soak(Settings(requests=150, fault=fault))
    assert re.search(SIGNS[fault], "\n".join([report["failure"], *report["log"]])), report


def test_rounding_alone_stays_within_the_tolerance():
    """It would not, if it sent tokens to other experts."""
    errors = noise.token_errors(reference.local_model(), torch.tensor(random_prompts([300] * 2)))
    worst = reference.Errors.of(errors.flatten())
    assert TOLERANCE.run / 5 < worst.run < TOLERANCE.run and worst.token < TOLERANCE.token


@pytest.mark.parametrize(
    ("rank", "seed", "shift", "fault"),
    [
        (0, None, 0.0, "None"),
        (1, None, 0.0, "another token"),
        (0, 5, 0.0, "another token"),
        (0, None, 0.15, "on average"),
        (0, None, 1.2, "off by 1.2, at token"),
        (0, None, torch.nan, "off by inf"),
    ],
)
def test_a_reply_is_judged_by_its_draws_and_its_scores(rank, seed, shift, fault):
    """Its last token has that rank, and the others are greedy."""
    model, (prompt,) = reference.local_model(), random_prompts([3])
    answer, ids, cache = reference.Answer(prompt, seed, {}, [], []), prompt, None
    for own_rank in [0] * (reference.RUN - 1) + [rank]:
        output = model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
        scores, tokens = output.logits[0, -1].log_softmax(-1).topk(reference.ALTERNATIVES)
        ids, cache = [int(tokens[own_rank])], output.past_key_values
        answer.tokens.extend(ids)
        answer.logprobs.append(dict(zip(tokens.tolist(), (scores - shift).tolist(), strict=True)))
    assert fault in str(reference.judge(answer, TOLERANCE).fault)


def test_every_feature_that_is_on_must_take_part():
    counts = {"head_accepted": 0, "preemptions": 1, "cpu_experts": 0, "device_bytes": 0}
    assert missing_events(counts, Settings()) == ["head_accepted"]
    assert missing_events(counts, Settings(cpu_threads=1)) == ["cpu_experts", "head_accepted"]
