"""Whatever steers a reply holds with drafts too, and sampling stays unbiased."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from rimuru import SamplingParams, StructuredOutputsParams
from rimuru.engine.sample import sampler
from rimuru.text.tokenizer import Tokenizer
from tests.engine.test_sampling_fields import serve
from tests.support.drafts import forced_drafts, texts_of
from tests.support.engines import harsh_engine, random_prompts

DRAWS, TOP_K = 600, 3
CHI_SQUARED_BOUND = 26.1  # which 8 degrees of freedom pass once in a thousand times


@pytest.fixture(scope="module")
def engine(tiny):
    settings = {"pool_memory": 32 << 20, "max_model_len": 128, "speculative_config": {"method": "ngram"}}
    with harsh_engine(tiny()[0], restless=False, max_num_batched_tokens=4096, **settings) as made:
        made.speculator.settings = None
        yield made


def test_replies_are_the_same_with_drafts(tiny, engine):
    (prompt,) = random_prompts([9])
    thinking = Tokenizer(tiny()[0]).encode("Why? <think>", add_special_tokens=False)
    plain = SamplingParams(temperature=0, max_tokens=24, logprobs=2)
    stop = serve(engine, [prompt], plain)[0][11].token
    cases = [
        (prompt, {"temperature": 1, "seed": 1}),
        (prompt, {"temperature": 0.8, "seed": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.05}),
        (prompt, {"allowed_token_ids": [5, 6, 7, 8], "frequency_penalty": 0.7, "presence_penalty": 1}),
        (prompt, {"repetition_penalty": 1.5, "logit_bias": {9: 6.0}}),
        (prompt, {"stop_token_ids": [stop]}),
        (prompt, {"stop_token_ids": [5], "logit_bias": {5: 50.0}, "min_tokens": 10}),
        (prompt, {"structured_outputs": StructuredOutputsParams(regex="[a-f]{9}-[0-9]{9}")}),
        (thinking, {"thinking_token_budget": 5}),
        ([3], {"prompt_logprobs": 1}),
    ]
    prompts, params = [case[0] for case in cases], [replace(plain, **case[1]) for case in cases]
    expected = serve(engine, prompts, params)
    assert [events[-1].finish_reason for events in expected[4:7]] == ["stop"] * 3
    texts = [text + [1] * 8 for text in texts_of(prompts, expected)]  # drafts go on after a reply's end
    for kind in ("right", "mixed"):
        steps = engine.stats().steps
        with forced_drafts(engine, texts, kind):
            replies = serve(engine, prompts, params)
        assert texts_of(prompts, replies) == texts_of(prompts, expected)
        for own, theirs in zip(replies, expected, strict=True):
            assert [event.finish_reason for event in own] == [event.finish_reason for event in theirs]
            chosen = [event.logprobs.chosen for event in theirs]
            assert [event.logprobs.chosen for event in own] == pytest.approx(chosen, abs=1e-3)
        assert kind == "mixed" or engine.stats().steps - steps < max(map(len, expected)) / 2


def pair_chances(oracle, first):
    """Of the two tokens that follow it."""

    def likeliest(tokens):
        values, ids = oracle(torch.tensor([tokens], device=oracle.device)).logits[0, -1].topk(TOP_K)
        return zip(ids.tolist(), values.softmax(-1).tolist(), strict=True)

    return {(a, b): p * q for a, p in likeliest([first]) for b, q in likeliest([first, a])}


@pytest.mark.parametrize("is_biased", [False, True])
def test_sampling_with_drafts_follows_the_model(tiny, engine, monkeypatch, is_biased):
    """The planted fault gives a draft's row the random number of the row before it."""
    if is_biased:
        monkeypatch.setattr(sampler, "_key", lambda span, key=sampler._key: key(replace(span, start=0)))
    chances = pair_chances(tiny()[1], 3)
    draft, accepted = max(chances, key=chances.get)[0], sum(engine.stats().drafts.accepted)
    engine._requests._seeds.seed(0)
    params = SamplingParams(top_k=TOP_K, max_tokens=2)

    def propose(requests, *_):
        return {request: [draft] for request in requests if request.num_tokens == 1}, 0

    with mock.patch.object(engine.speculator, "propose", propose):
        replies = [serve(engine, [[3]] * 100, params) for _ in range(DRAWS // 100)]
    pairs = Counter(tuple(event.token for event in events) for part in replies for events in part)
    assert sum(engine.stats().drafts.accepted) - accepted == sum(
        n for (a, _), n in pairs.items() if a == draft
    )
    assert set(pairs) <= set(chances)
    statistic = sum((pairs[pair] - DRAWS * p) ** 2 / (DRAWS * p) for pair, p in chances.items())
    assert (statistic > CHI_SQUARED_BOUND) == is_biased
