"""A checkpoint's own draft head: that it drafts as transformers' does, and that it never stops a start."""

from unittest import mock

import numpy as np
import pytest
import torch

from rimuru import SamplingParams
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import as_served, served_and_head_fault
from rimuru.checkpoint.source import Shard
from rimuru.config import EngineConfig
from rimuru.engine.sizing.estimate import head_obstacle
from rimuru.errors import StartupError
from rimuru.plan.fit import described_memory
from rimuru.plan.machines import Machine
from rimuru.scheduler.prefix import snapshots
from tests.checkpoint.gguf.test_families import assert_same_weights
from tests.checkpoint.test_mixed_schemes import MODELOPT
from tests.engine.test_speculation import DEVICES, PROMPTS, greedy_texts
from tests.support.checkpoints import END_TOKEN
from tests.support.drafts import drafted, forced_drafts, forced_head, texts_of
from tests.support.engines import full_logprobs, harsh_engine, pool_memory, run
from tests.support.graphs import pad_passes
from tests.support.heads import OracleHead
from tests.support.quantised import Fp8, Gptq, Nvfp4, _unstacked, save_quantised
from tests.support.ranks import group_of

PASSES, TOLERANCE = 2, 2e-3
MTP = {"method": "mtp", "num_speculative_tokens": PASSES}
SETTINGS = {
    "max_num_batched_tokens": 16,
    "max_model_len": 128,
    "pool_memory": 16 << 20,
    "speculative_config": MTP,
}


def check_head(engine, head, forces=True):
    """First with its own drafts, which are wrong, and then with most of them made right."""
    params = full_logprobs(12)
    with drafted(engine) as found:
        texts = greedy_texts(head.oracle, PROMPTS, run(engine, PROMPTS, params))
        assert engine.stats().drafts.tokens > 20
        if forces:
            params.cache_salt = "anew"
            with forced_head(engine, texts):
                assert greedy_texts(head.oracle, PROMPTS, run(engine, PROMPTS, params)) == texts
            assert engine.stats().drafts.accepted[1]
    assert len(found) > 15
    for request, position, drafts, logits in found[::2]:
        expected_drafts, expected = head.drafts(texts[request][: position + 2], PASSES)
        assert drafts == expected_drafts
        assert logits is None or (logits - expected).abs().max() < TOLERANCE
    return texts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "lane"),
    [
        ("qwen3_5_moe", "demand"),
        ("qwen3_next", "stream"),
        ("qwen4_exp", "auto"),
        ("glm4_moe", "auto"),
        ("deepseek_v3", "auto"),
        ("glm5_next", "auto"),
    ],
)
def test_a_head_drafts_as_in_transformers(tiny, tmp_path, family, lane, device):
    folder, oracle = tiny(family)
    folder = (head := OracleHead(oracle)).save(folder, tmp_path / "model")
    with harsh_engine(folder, device=device, expert_loading=lane, **SETTINGS) as engine:
        if device == "cpu":
            pad_passes(engine)
        verifier = engine._runner.verifier
        with mock.patch.object(verifier, "catch_up", wraps=verifier.catch_up) as planned_ahead:
            check_head(engine, head)
    assert planned_ahead.call_count > 3 or lane == "stream"  # which has no graph, and so waits


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_ranks(tiny, tmp_path, device):
    folder, oracle = tiny("qwen3_5_moe")
    folder = (head := OracleHead(oracle)).save(folder, tmp_path / "model")
    with group_of(2, device, **SETTINGS) as pair, pair.engine(folder) as engine:
        engine._runner.replays_graph = lambda plan: True  # so that steps are queued ahead
        texts = check_head(engine, head, forces=False)
        with forced_drafts(engine, texts, "mixed", PASSES):
            assert greedy_texts(oracle, PROMPTS, run(engine, PROMPTS, full_logprobs(12))) == texts


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4_moe", "glm4_moe_lite"])
def test_a_gguf_file_has_the_same_head(tiny, tmp_path, family):
    folder, oracle = tiny(family)
    file = (head := OracleHead(oracle)).write_gguf(folder, tmp_path / "m.gguf")
    sources = (
        open_model(str(each)).with_draft_head() for each in (file, head.save(folder, tmp_path / "model"))
    )
    assert_same_weights(*sources, Shard(1, 2))


def test_flash_next_s_head_is_read_from_gguf(tiny, tmp_path):
    folder, oracle = tiny("qwen4_exp")
    with harsh_engine(
        (head := OracleHead(oracle)).write_gguf(folder, tmp_path / "m.gguf"), **SETTINGS
    ) as engine:
        check_head(engine, head)


@pytest.mark.parametrize(("layout", "code"), [(Gptq(), "int4"), (Nvfp4(), "int4"), (MODELOPT, "fp8")])
def test_a_head_may_have_another_format_and_a_plain_one_is_rounded(tiny, tmp_path, layout, code):
    save_quantised("qwen3_5_moe", tmp_path / "quantised", layout)
    tensors = (head := OracleHead(tiny("qwen3_5_moe")[1])).tensors()
    for stack in [name for name in tensors if code == "fp8" and ".experts." in name]:
        for name, matrix in _unstacked(stack, tensors.pop(stack)):
            tensors |= {
                key: each.contiguous() for key, each in Fp8((128, 128)).pack(name, matrix, 0)[0].items()
            }
    with harsh_engine(head.save(tmp_path / "quantised", tmp_path / "model", tensors), **SETTINGS) as engine:
        *_, model, own = engine._runner._model.spec.expert_formats
        assert own.down.code == code and (own == model) == isinstance(layout, Gptq)
        run(engine, PROMPTS[:1], SamplingParams(max_tokens=5, ignore_eos=True))
        assert engine.stats().drafts.tokens


def test_a_head_that_cannot_be_read_is_left_out_unless_it_was_asked_for(tiny, tmp_path):
    folder, oracle = tiny("qwen3_5_moe")
    head, asking = OracleHead(oracle), EngineConfig(speculative_config=MTP)
    damaged = head.save(folder, tmp_path / "model", head.tensors() | {"mtp.fc.weight": torch.zeros(2, 2)})
    served, fault = served_and_head_fault(open_model(str(damaged)), EngineConfig())
    assert not served.spec().drafts and "wrong shape" in fault
    for source, cause in ((damaged, "wrong shape"), (folder, "it has none"), (tiny()[0], "it has none")):
        with pytest.raises(StartupError, match=f"(?s)--speculative-config.*{cause}"):
            as_served(open_model(str(source)), asking)


@pytest.mark.parametrize(
    ("gpu_gib", "ram_mib", "cause"),
    [(8, 32 << 10, None), (8, 24_200, "a quarter of the room"), (8, 23_600, "on the disk")],
)
def test_a_head_yields_where_it_would_cost_much_context_or_need_the_disk(gpu_gib, ram_mib, cause):
    source = open_model("standin:qwen3.5-35b-a3b-int4+mtp80")
    config = EngineConfig(device_memory=gpu_gib << 30, host_memory=ram_mib << 20, speculation=True)
    memory = described_memory(config, Machine().card, None)
    reason = head_obstacle(as_served(source, config).spec(), source.spec(), config, memory)
    assert reason is None if cause is None else cause in reason


def test_a_head_yields_where_the_model_fits_only_without_it(caplog):
    name, settings = "standin:tiny-hybrid+mtp80", {"memory_policy": "resident"}
    settings["pool_memory"] = pool_memory(name, 64, states=1, **settings)
    with caplog.at_level("INFO"), harsh_engine(name, restless=False, speculation=True, **settings) as engine:
        assert engine.speculator is not None and "no room with it" in caplog.text
    with (
        pytest.raises(StartupError, match="--pool-memory"),
        harsh_engine(name, speculative_config=MTP, **settings),
    ):
        pass


def test_a_profile_serves_with_and_without_the_head(tmp_path):
    file, name = tmp_path / "profile", "standin:tiny-hybrid+mtp80"
    settings = SETTINGS | {"expert_profile": file, "save_expert_profile": file}
    for own in (
        {"speculative_config": None, "speculation": False},
        {},
        {"speculative_config": {"method": "ngram"}},
    ):
        with harsh_engine(name, **settings | own) as engine:
            assert (engine.profiles.loaded is None) == ("speculation" in own)
            assert engine._runner.cache.layout.layers == 4 + (not own)
            run(engine, [[5, 6]], SamplingParams(max_tokens=4))


@pytest.mark.parametrize("device", DEVICES)
def test_a_stand_in_s_head_is_right_at_its_rates_under_a_penalty(device):
    name, count = "standin:tiny-hybrid+mtp80,30", 30
    is_right = open_model(name).with_draft_head().open()._guesses() == np.arange(8192)
    for part, rate in zip(np.split(is_right, 2), (0.8, 0.3), strict=True):
        assert (part.mean(), part[1:][part[:-1]].mean()) == pytest.approx((rate, rate), abs=0.03)
    prompts, accepted = [[100], [2000], [5000], [7000]], 0
    for (first,) in prompts:
        token = first + 1
        while (room := first + count - token) > 0:
            accepted += (right := is_right[token:][: min(PASSES, room - 1)].cumprod().sum())
            token += 1 + right
    params = SamplingParams(temperature=0.7, top_k=20, presence_penalty=1, max_tokens=count)
    with harsh_engine(name, restless=False, device=device, **SETTINGS) as engine:
        texts = texts_of(prompts, run(engine, prompts, params))
        assert texts == [list(range(first, first + count + 1)) for (first,) in prompts]
        # A step that is planned ahead may expect the limit too early, and go without a draft.
        assert 0 <= accepted - sum(engine.stats().drafts.accepted) <= len(prompts)


@pytest.mark.parametrize("device", DEVICES)
def test_seeded_replies_that_end_while_drafts_are_queued_leave_their_state(
    tiny, tmp_path, monkeypatch, device
):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    folder, oracle = tiny("qwen3_5_moe")
    params = SamplingParams(
        seed=3, max_tokens=40, min_tokens=9, logit_bias={END_TOKEN: 50.0}, frequency_penalty=1
    )
    with harsh_engine(
        OracleHead(oracle).save(folder, tmp_path / "model"), device=device, **SETTINGS
    ) as engine:
        engine._runner.replays_graph = lambda plan: True
        with mock.patch.object(engine.speculator, "settings", None):
            texts = texts_of(PROMPTS, run(engine, PROMPTS, params))
        params.cache_salt = "anew"
        with forced_head(engine, texts):
            assert texts_of(PROMPTS, run(engine, PROMPTS, params)) == texts
        assert sum(engine.stats().drafts.accepted) > 5
        turns = [[*text, 7] for text in texts]
        replies = run(engine, turns, full_logprobs(2, cache_salt="anew"))
    greedy_texts(oracle, turns, replies)
    assert [events[0].cached_tokens for events in replies] == list(map(len, texts))
