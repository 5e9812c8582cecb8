"""Drafts change how many steps a reply takes, and nothing else."""

import pytest

from rimuru import SamplingParams
from rimuru.blocks.recurrent import GatedDeltaBlock
from rimuru.checkpoint.opening import open_model
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.errors import StartupError
from rimuru.scheduler.prefix import snapshots
from tests.support.drafts import forced_drafts, texts_of
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.graphs import pad_passes

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS, REPLY_TOKENS = random_prompts([21, 1, 30]), 22
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Full attention, rings, rings that grow, Gated DeltaNet, Mamba2, pooled keys with n-gram state, and latents.
CASES = ["qwen3_moe", "gpt_oss", "gemma4", "qwen3_5_moe", "granitemoehybrid", "qwen4_exp"]
CASES += ["glm4_moe_lite", "deepseek_v4", "nemotron_h"]
CASES += ["glm5_next"]
SETTINGS = {"max_num_batched_tokens": 64, "max_model_len": 128, "speculative_config": {"method": "ngram"}}


def greedy_texts(oracle, prompts, replies):
    """Checks the replies against transformers."""
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE
    assert all(event.logprobs.rank <= 2 for events in replies for event in events)  # the end token is barred
    return texts_of(prompts, replies)


def plain_texts(engine, oracle, params):
    engine.speculator.settings = None
    return greedy_texts(oracle, PROMPTS, run(engine, PROMPTS, params))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CASES)
def test_forced_drafts_are_exact_through_preemption_and_prefix_hits(tiny, monkeypatch, family, device):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    (folder, oracle), params = tiny(family), full_logprobs(REPLY_TOKENS)
    settings = SETTINGS | {"device": device, "kv_offloading_size": 0.01, "expert_loading": "demand"}
    with harsh_engine(
        folder, pool_memory=pool_memory(folder, 600, states=8, **settings), **settings
    ) as engine:
        if device == "cpu":
            pad_passes(engine)
        texts, counts = plain_texts(engine, oracle, params), {}

        def preempt():
            engine.pause("0", engine.stats().steps % 7 == 0 and engine.stats().running > 1)

        for kind in ("right", "wrong", "mixed"):
            params.cache_salt, before = kind, engine.stats().drafts
            with forced_drafts(engine, texts, kind):
                assert greedy_texts(oracle, PROMPTS, run(engine, PROMPTS, params, preempt)) == texts
            after = engine.stats().drafts
            counts[kind] = (sum(after.accepted) - sum(before.accepted)) / (after.tokens - before.tokens)
        assert counts["wrong"] == 0 < counts["mixed"] < counts["right"] == 1
        assert engine.stats().preemptions
        turns = [[*text, 7, 8] for text in texts]  # they resume from what the steps with drafts left
        replies = run(engine, turns, full_logprobs(2, cache_salt="mixed"))
        greedy_texts(oracle, turns, replies)
        assert replies[2][0].cached_tokens > len(PROMPTS[2])


@pytest.mark.parametrize("device", DEVICES)
def test_lookup_copies_from_the_prompt(device):
    """A stand-in counts on from its last token, and this prompt has that count with one token changed."""
    prompt = [*range(100, 130), 7, *range(131, 160), 100]
    settings = SETTINGS | {"speculative_config": {"num_speculative_tokens": 7}, "pool_memory": 16 << 20}
    with harsh_engine("standin:tiny-hybrid", device=device, **settings) as engine:
        (events,) = run(engine, [prompt], SamplingParams(temperature=0, max_tokens=58))
        stats = engine.stats()
    assert [event.token for event in events] == list(range(101, 159))
    assert stats.steps < 20 and 0 < stats.drafts.tokens - sum(stats.drafts.accepted) <= 7


def test_a_model_that_cannot_roll_back_gets_no_drafts(monkeypatch, caplog):
    monkeypatch.setattr(GatedDeltaBlock, "rolls_back", False)
    name, settings = "standin:tiny-hybrid+mtp80", {"pool_memory": 16 << 20, "max_model_len": 64}
    with caplog.at_level("INFO"), harsh_engine(name, speculation=True, **settings) as engine:
        assert engine.stats().drafts is None and not engine._runner._model.spec.drafts
    assert "gets no drafts, since the state of its GatedDeltaBlock" in caplog.text
    with pytest.raises(StartupError, match=r"GatedDeltaBlock.*drop --speculative-config"):
        Engine(open_model(name), EngineConfig(speculative_config={"method": "ngram"}))
