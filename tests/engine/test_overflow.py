"""An overflow spoils the pages of the tokens before it too. Requests that share those must not suffer."""

from collections import defaultdict
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.engine.engine import Engine
from rimuru.records import MODEL_FAULT, Refused
from rimuru.sampling import SamplingParams
from rimuru.scheduler.prefix import snapshots
from tests.support.checkpoints import save_tiny
from tests.support.engines import harsh_config, random_prompts

OVERFLOWING = 297  # the one token whose activations float16 cannot hold


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss"])
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflow")
    save_tiny(request.param, folder)
    weights = load_file(folder / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0], embedding[OVERFLOWING, 0] = 0, 100
    weights["model.layers.0.input_layernorm.weight"][0] = 60_000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = harsh_config(dtype="float16", pool_memory=16 << 20, max_num_batched_tokens=256, max_num_seqs=4)
    with closing(Engine(Checkpoint(str(folder)), config)) as engine:
        yield engine


@pytest.fixture(autouse=True)
def short_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)


def add(engine, name, prompt, max_tokens=3, **fields):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logit_bias={OVERFLOWING: -100}, **fields)
    engine.add(name, prompt, params)


def drain(engine, steps):
    """Each request's events, or its refusal."""
    updates = defaultdict(list)

    def emit(update):
        for event in [update] if isinstance(update, Refused) else update:
            updates[event.request_id].append(event)

    for _ in range(steps):
        engine.step(emit)
        engine._scheduler.check()
    return updates


def prompts(seed):
    """A bad one, and a good one. They share the place where a model with a state takes its snapshot."""
    (shared,) = random_prompts([96], seed=seed)
    return [*shared, OVERFLOWING], [*shared, 5]


def assert_served(events):
    assert [getattr(event, "finish_reason", event) for event in events] == [None, None, "length"]


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_a_failed_requests_pages_leave_the_cache_and_what_it_only_read_stays(engine, max_tokens):
    bad, good = prompts(max_tokens)
    add(engine, "earlier", good[:64])
    drain(engine, 8)
    add(engine, "bad", bad, max_tokens)
    assert [refused.code for refused in drain(engine, 12)["bad"]] == [MODEL_FAULT]
    add(engine, "good", good)
    assert_served(events := drain(engine, 8)["good"])
    assert 0 < events[0].cached_tokens <= 64


@pytest.mark.parametrize(("seed", "steps_apart"), [(10, 0), (11, 1)])
def test_a_request_that_shares_them_before_the_failure_is_known_succeeds(engine, seed, steps_apart):
    bad, good = prompts(seed)
    add(engine, "bad", bad)
    drain(engine, steps_apart)
    add(engine, "good", good)
    updates = drain(engine, 16)
    assert [refused.code for refused in updates["bad"]] == [MODEL_FAULT]
    assert_served(updates["good"])


def test_pages_whose_request_left_before_it_could_fail_are_replaced(engine):
    bad, good = prompts(20)
    add(engine, "bad", bad)
    drain(engine, 1)
    engine.abort("bad")
    replies = []
    for _ in range(3):
        add(engine, "good", good)
        assert_served(events := drain(engine, 12)["good"])
        replies.append([event.token for event in events])
    assert replies[0] == replies[1]
    assert events[0].cached_tokens > 0


def test_a_prompt_that_was_scored_from_them_is_scored_again(engine):
    """It computes every token itself, but its second pass reads the cache's copy of the first's pages."""
    bad, good = prompts(30)
    good += random_prompts([170], seed=31)[0]
    add(engine, "bad", bad)
    drain(engine, 1)
    engine.abort("bad")
    scores = []
    for salt in (None, "apart"):
        add(engine, "good", good, prompt_logprobs=0, cache_salt=salt)
        assert_served(events := drain(engine, 12)["good"])
        scores.append([each.chosen for each in events[0].prompt_logprobs[1:]])
    assert len(scores[0]) == len(good) - 1
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
