"""Prompts with images against transformers, however the engine cuts, caches and preempts them."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

from rimuru.errors import RequestError
from rimuru.layers import tower
from tests.support.drafts import forced_drafts, texts_of
from tests.support.engines import full_logprobs, harsh_engine, pool_memory, random_prompts
from tests.support.seeing import CLOSER, FAMILIES, OPENER, PLACEHOLDER, Seer, encodings, picture

TOLERANCE = 2e-3
TEXT = random_prompts([5, 9, 1, 23, 40])
WIDE, TALL, DOT, OTHER_WIDE = picture(75, 37), picture(29, 90, 1), picture(7, 6, 2), picture(75, 37, 3)


@pytest.fixture(scope="module")
def seer_of(tmp_path_factory):
    return cache(lambda family: Seer(family, tmp_path_factory.mktemp(family)))


def engine_for(seer, kv_tokens=4000, states=8, **settings):
    return harsh_engine(
        seer.folder, pool_memory=pool_memory(seer.folder, kv_tokens, states=states), **settings
    )


def params(tokens):
    return full_logprobs(tokens, logit_bias=dict.fromkeys((OPENER, PLACEHOLDER, CLOSER), -100))


def answer(seer, engine, prompts, tokens=5, each_step=lambda: None):
    """Checks each reply against the oracle, and gives each prompt's tokens and events."""
    events, built = defaultdict(list), [seer.prompt(engine.limits, *parts) for parts in prompts]
    for index, (prompt, images) in enumerate(built):
        engine.add(str(index), prompt, params(tokens), images)
    while engine.step(lambda batch: [events[int(event.request_id)].append(event) for event in batch]):
        each_step()
    for index, ((prompt, _), parts) in enumerate(zip(built, prompts, strict=True)):
        assert len(events[index]) == tokens
        assert seer.error(prompt, parts[1::2], events[index]) < TOLERANCE
    return [(prompt, events[index]) for index, (prompt, _) in enumerate(built)]


@pytest.mark.parametrize(("family", "step"), [("qwen3_5_moe", 37), ("qwen4_exp", 21), ("gemma4", 83)])
def test_images_of_odd_sizes_match_transformers_in_chunks_and_beside_text(seer_of, family, step):
    prompts = [(TEXT[0], WIDE, TEXT[1]), (TEXT[3],), ([], TALL, [], DOT, TEXT[2], OTHER_WIDE, [])]
    with (
        engine_for(seer := seer_of(family), max_num_batched_tokens=step) as engine,
        encodings(engine) as encode,
    ):
        answer(seer, engine, prompts)
    assert encode.call_count == 4


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_a_later_turn_reuses_an_image_and_another_of_its_size_shares_nothing(seer_of, family):
    with engine_for(seer := seer_of(family), restless=False) as engine, encodings(engine) as encode:
        ((first, _),) = answer(seer, engine, [(TEXT[0], WIDE, TEXT[1])])
        same, other = answer(
            seer, engine, [(TEXT[0], each, TEXT[1] + TEXT[4]) for each in (WIDE, OTHER_WIDE)]
        )
    assert same[0] == other[0]
    assert (
        len(first) - 32 < same[1][0].cached_tokens < len(first) - len(TEXT[1])
    )  # it resumes inside the image
    assert other[1][0].cached_tokens == 0
    assert encode.call_count == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_preempted_request_goes_on_with_its_images(seer_of, family):
    with engine_for(
        seer := seer_of(family), max_num_batched_tokens=80, enable_prefix_caching=False
    ) as engine:
        steps = iter(range(1000))
        pause = lambda: engine.pause("0", next(steps) in (0, 5))  # noqa: E731
        events, (prompt, images) = [], seer.prompt(engine.limits, TEXT[4], WIDE, TEXT[0])
        engine.add("0", prompt, params(7), images)
        while len(events) < 7:
            engine.step(events.extend)
            pause()
        assert engine.stats().preemptions == 2
    assert seer.error(prompt, [WIDE], events) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_after_an_image_are_verified_at_its_positions(seer_of, family):
    prompts = [(TEXT[0], WIDE, []), (TEXT[1],)]
    with engine_for(seer := seer_of(family), speculative_config={"method": "ngram"}) as engine:
        with forced_drafts(engine, [[], []], "right"):
            texts = texts_of(*zip(*answer(seer, engine, prompts, 12), strict=True))
        with forced_drafts(engine, texts, "mixed"):
            answer(seer, engine, prompts, 12)
        assert 0 < sum(engine.stats().drafts.accepted) < engine.stats().drafts.tokens


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_the_tower_gives_the_pool_back_as_it_was_and_slices_change_nothing(seer_of, family):
    with engine_for(seer := seer_of(family)) as engine:
        _, (image,) = seer.prompt(engine.limits, [], WIDE, [])
        encoder, pool = engine._runner.images.encoder, engine._runner.cache.pool.bytes
        before, whole = pool.random_().clone(), encoder.encode(image)
        with mock.patch.object(tower, "SLICE_PATCHES", 50), mock.patch.object(encoder, "_scratch", nbytes=0):
            torch.testing.assert_close(encoder.encode(image), whole, atol=1e-4, rtol=1e-4)
        assert torch.equal(pool, before)


def test_an_image_that_cannot_be_read_in_one_step_is_refused_and_text_is_served(seer_of):
    with engine_for(seer := seer_of("gemma4"), max_num_batched_tokens=32) as engine:
        with pytest.raises(RequestError, match=r"at most 32 .* raise --max-num-batched-tokens"):
            seer.prompt(engine.limits, [], WIDE, [])
        answer(seer, engine, [(TEXT[4],)])


def test_the_engine_refuses_images_that_do_not_fit_their_prompt_or_that_it_does_not_read(seer_of):
    with engine_for(seer := seer_of("qwen3_5_moe")) as engine:
        prompt, (image,) = seer.prompt(engine.limits, TEXT[0], WIDE, [])
        for images in ([replace(image, start=7)], [image, image], [replace(image, pixels=b"abc")]):
            with pytest.raises(RequestError, match="does not fit"):
                engine.add("0", prompt, params(1), tuple(images))
    with engine_for(seer, language_model_only=True) as engine:
        with pytest.raises(RequestError, match="reads only text"):
            engine.add("0", prompt, params(1), (image,))
        answer(seer, engine, [(TEXT[3],)])
