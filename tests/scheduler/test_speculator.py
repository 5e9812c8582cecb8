"""The choice of drafts, on a machine whose step times the cost model does not know."""

from array import array
from random import Random
from unittest import mock

import numpy as np
import pytest

from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.request import Request
from rimuru.scheduler.speculation.lookup import LONGEST_MATCH, Lookup
from rimuru.scheduler.speculation.speculator import Speculator
from rimuru.scheduler.speculation.step_times import DecodeLoad, StepTimes
from rimuru.speculative import MAX_DRAFTS, SpeculativeConfig
from tests.scheduler.test_governor import governor

STEPS, SLOTS = 700, 2000
# As shares of a plain step: a right draft for each request, a wrong one, and a pass of the head.
CHEAP, COSTLY, HOPELESS = (0.05, 0.08, 0.1), (0.25, 0.6, 0.1), (1.0, 1.3, 0.1)


@pytest.fixture(scope="module")
def forecast():
    return governor("qwen3.5-35b-a3b-int4:12").forecast


def request_of(number, tokens):
    counts = {"prompt_length": len(tokens), "num_tokens": len(tokens), "num_computed_tokens": len(tokens) - 1}
    return Request(
        request_id=str(number), arrival=number, params=SamplingParams(), seed=0, end_tokens=frozenset(),
        limit=1 << 20, tokens=array("i", tokens), root=None, holder=None, **counts,
    )  # fmt: skip


def speed(forecast, rates, costs, fixed=None, first_steps=()):
    """Tokens a request in the time of a plain step, and each one's drafts a step. Step times are noisy."""
    speculator = Speculator(SpeculativeConfig("mtp", fixed), True, StepTimes(forecast), 4096)
    requests, random = [request_of(number, [1]) for number in range(len(rates))], Random(0)
    tokens, seconds, drafted = 0, 0.0, [0] * len(rates)
    for step in range(STEPS):
        (drafts, passes), right = speculator.propose(requests, SLOTS, ()), 0
        plan = StepPlan(draft_passes=passes)
        for request, rate in zip(requests, rates, strict=True):
            plan.spans.append(span := request.advance(1, 0))
            if own := drafts.get(request):
                request.add_drafts(span, own)
                right += (accepted := next((n for n in range(len(own)) if random.random() >= rate), len(own)))
                speculator.learn(request, own, accepted)
                drafted[request.arrival] += len(own) / STEPS
            request.num_tokens, request.num_computed_tokens = 1, 0
        wrong = sum(span.drafts for span in plan.spans) - right
        taken = 1 + (costs[0] * right + costs[1] * wrong) / len(rates) + costs[2] * passes
        slowness = first_steps[step] if step < len(first_steps) else random.lognormvariate(0, 0.15)
        speculator.observe(plan, right, SLOTS, 0.007 * taken * slowness)
        if step >= STEPS // 7:
            tokens, seconds = tokens + 1 + right / len(rates), seconds + taken
    return tokens / seconds, drafted


def best_speed(rate, costs):
    def with_drafts(count):
        right = sum(rate**depth for depth in range(1, count + 1))
        return (1 + right) / (1 + costs[0] * right + costs[1] * (count - right) + costs[2] * count)

    return max(map(with_drafts, range(MAX_DRAFTS + 1)))


@pytest.mark.parametrize(
    ("requests", "rate", "costs"),
    [
        (1, 0.8, CHEAP),
        (1, 0.3, COSTLY),
        (1, 0.9, HOPELESS),
        (8, 0.8, COSTLY),
        (8, 0.3, CHEAP),
        (8, 0.3, COSTLY),
    ],
)
def test_it_comes_near_the_best_number_of_drafts_none_included(forecast, requests, rate, costs):
    best = best_speed(rate, costs)
    assert speed(forecast, [rate] * requests, costs)[0] > best * (0.97 if best == 1 else 0.93)


@pytest.mark.parametrize(("requests", "costs"), [(1, CHEAP), (8, COSTLY)])
def test_slow_first_steps_do_not_mislead_it(forecast, requests, costs):
    """On a GPU they load kernels."""
    found, _ = speed(forecast, [0.8] * requests, costs, first_steps=(20, 60, 5))
    assert found > 0.93 * best_speed(0.8, costs)


def test_each_request_gets_drafts_by_its_own_acceptance(forecast):
    _, (good, _, _, bad) = speed(forecast, [0.9, 0.9, 0.9, 0.05], (0.15, 0.3, 0.03))
    assert good > 2 and bad < 0.5


def test_a_fixed_number_holds_whatever_it_costs(forecast):
    assert speed(forecast, [0.1], HOPELESS, fixed=3)[1] == pytest.approx([3], abs=0.01)


def test_a_copy_is_drafted_past_the_token_that_is_on_its_way_and_up_to_the_limit(forecast):
    speculator = Speculator(SpeculativeConfig(), False, StepTimes(forecast), 4096)
    request = request_of(0, [*range(100, 160), *range(100, 130)])
    request.num_tokens, request.limit = 91, 94
    assert speculator.propose([request], SLOTS, ()) == ({request: [131, 132]}, 0)
    assert speculator.propose([request], SLOTS, {"0"}) == ({}, 0)


def test_a_step_with_no_head_and_no_good_match_builds_no_arrays(forecast):
    """Dozens of small ones would take a fifth of a short step's time on a GPU."""
    speculator = Speculator(SpeculativeConfig(), False, StepTimes(forecast), 4096)
    request = request_of(0, range(1000))

    def decode(tokens):
        for token in tokens:
            assert speculator.propose([request], SLOTS, ()) == ({}, 0)
            speculator.observe(StepPlan(spans=[request.advance(1, 0)]), 0, SLOTS, 0.007)
            request.accept(token)

    decode(range(2000, 2016))
    with (
        mock.patch("rimuru.scheduler.speculation.speculator.np", None),
        mock.patch("rimuru.scheduler.speculation.step_times.np", None),
        mock.patch("rimuru.scheduler.speculation.lookup.np", None),
    ):
        decode([3000, 5, 6, 3001, 40, 41, 3002, 3003])  # with two matches of two tokens
    assert not speculator.needs_tokens


def test_plain_steps_weigh_as_any_others_do(forecast):
    """A vanishing share of a pass makes a plain step take the way of those with drafts."""
    load, drafts, estimates = DecodeLoad(1, 500, SLOTS), np.arange(4), []
    for passes in (0, 1e-12):
        times, random = StepTimes(forecast), Random(0)
        for step in range(500):
            count = 3 * (step % 100 >= 92)
            times.observe(load, count, count // 2, passes, False, (1 + count) * random.uniform(0.006, 0.008))
        estimates.append(times.relative(load, drafts, drafts / 2, 0, False))
    assert estimates[0] == pytest.approx(estimates[1])


@pytest.mark.parametrize("seed", range(4))
def test_lookup_finds_the_longest_match_as_a_plain_search_does(seed):
    """Some of these ids are surrogates as characters."""
    random, lookup, tokens = Random(seed), Lookup(2, LONGEST_MATCH), array("i")
    for _ in range(150):
        tokens.extend(
            random.choices([0, 256, 0xD800, 0xDC00, 248_000][: 2 + seed], k=random.choice([1, 1, 5]))
        )
        lookup.update(tokens)
        text = tokens.tolist()
        matches = [
            (size, end)
            for size in range(2, LONGEST_MATCH + 1)
            for end in range(size, len(text))
            if text[end - size : end] == text[-size:]
        ]
        longest, _ = max(matches, default=(0, 0))
        assert min(lookup.length, LONGEST_MATCH) == longest
        if longest:
            assert lookup.drafts(tokens, 1) in [[text[end]] for size, end in matches if size == longest]
