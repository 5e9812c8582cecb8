"""Recording, loading and saving profiles, against the routing that transformers reports."""

import json
import os
import shutil
import signal
from contextlib import closing

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.cli.main import main
from rimuru.engine import profiles, recording
from rimuru.errors import StartupError
from rimuru.experts.profiles.file import read_profile
from rimuru.scheduler.policy.costs import SCORE_DECAY
from rimuru.text.tokenizer import Tokenizer
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.quantised import EVERYTHING, Gptq, save_quantised
from tests.support.serving import launched

CHATS = [("the river " * 40, "a long one"), ("1, 2, 3", "4, 5"), ("the river " * 40, "is wide")]
SMALL = {"pool_memory": 4 << 20}


def write_dataset(path, *more):
    turns = [[{"from": "human", "value": asked}, {"from": "gpt", "value": said}] for asked, said in CHATS]
    path.write_text(json.dumps([{"conversations": each} for each in (*turns, *more)]))
    return path


def record(folder, dataset, output, *flags):
    return main(
        ["profile", str(folder), f"--dataset={dataset}", "-o", str(output), "--pool-memory=4MiB", *flags]
    )


def uses_of(oracle, tokens, weights=1.0):
    logits = torch.stack(oracle(torch.tensor([tokens]), output_router_logits=True).router_logits)
    chosen = torch.zeros_like(logits).scatter(-1, logits.topk(oracle.config.num_experts_per_tok).indices, 1)
    return (chosen.numpy() * np.reshape(weights, (-1, 1))).sum(axis=1).flatten()


def residents(engine):
    cache = engine._runner.cache
    return set((cache.table[: cache.layout.total] >= 0).nonzero().flatten().tolist())


def identity(folder):
    source = Checkpoint(str(folder))
    with closing(source.open()) as weights:
        return profiles.identify(source, weights)


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    assert record(tiny()[0], write_dataset(folder / "chats.json"), folder / "hot.profile") == 0
    return folder / "hot.profile"


def test_a_recording_counts_every_token_as_transformers_routes_it(tiny, recorded):
    (folder, oracle), profile = tiny(), read_profile(recorded)
    template = Tokenizer(folder).pretrained.apply_chat_template
    prompts = [
        template([{"role": "user", "content": asked}, {"role": "assistant", "content": said}])["input_ids"]
        for asked, said in CHATS
    ]
    assert profile.tokens == sum(map(len, prompts))
    expected = sum(uses_of(oracle, prompt) for prompt in prompts)
    assert profile.probabilities * profile.tokens == pytest.approx(expected, abs=0.01)


def test_a_recording_keeps_to_its_limits_and_says_what_it_left_out(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recording, "CONVERSATION_TOKENS", 10)
    dataset = write_dataset(tmp_path / "chats.json", [], [{"from": "narrator", "value": " "}])
    assert record(tiny()[0], dataset, tmp_path / "out", "--tokens=29") == 0
    assert read_profile(tmp_path / "out").tokens == 29
    assert record(tiny()[0], dataset, tmp_path / "out") == 0
    assert read_profile(tmp_path / "out").tokens == 30
    assert "Conversations left out: 2" in caplog.text


def test_a_recording_that_cannot_succeed_stops_before_loading(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(recording, "Engine")
    dataset, empty, output = write_dataset(tmp_path / "chats.json"), tmp_path / "empty.json", tmp_path / "out"
    empty.write_text('[{"conversations": []}]')
    for arguments, cause in (
        ((dataset, dataset), "is not a profile"),
        ((dataset, output, "--tokens=0"), "--tokens is 0"),
        ((empty, output), "conversation 1: it has no text"),
    ):
        assert record(tiny()[0], *arguments) == 1
        assert cause in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize(("policy", "permanent"), [("threshold", 0), ("auto", 5)])
def test_a_profile_picks_the_first_residents_and_changes_no_result(tiny, recorded, policy, permanent):
    (folder, oracle), profile = tiny(), read_profile(recorded)
    settings = {"memory_policy": policy, "expert_offload_limit": len(profile.order) - permanent}
    pool, prompts = pool_memory(folder, 64, **settings), random_prompts([3, 30])
    with harsh_engine(folder, False, pool_memory=pool, expert_profile=recorded, **settings) as engine:
        cache, first = engine._runner.cache, residents(engine)
        fixed, scores = profile.layer_by_layer()[:permanent].tolist(), cache.scores.clone()
        assert cache.store.permanent == fixed
        assert len(first) < len(profile.order)
        assert first == set([*fixed, *(e for e in profile.order.tolist() if e not in fixed)][: len(first)])
        assert scores[:-2].cpu().numpy() * (1 - SCORE_DECAY) == pytest.approx(profile.probabilities, abs=1e-4)
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(6))).max() < 1e-3
        assert torch.equal(cache.scores, scores) == (policy == "threshold")


def test_what_an_engine_learns_is_saved_and_added_to_at_the_next_start(tiny, tmp_path):
    (folder, oracle), path, expected = tiny(), tmp_path / "hot.profile", 0
    settings = SMALL | {"speculation": False}  # wrong drafts are routed, and so counted, too
    for prompt in random_prompts([9, 4]):
        with harsh_engine(folder, expert_profile=path, save_expert_profile=path, **settings) as engine:
            (events,) = run(engine, [prompt], full_logprobs(21))
        weights = [*SCORE_DECAY ** np.arange(len(prompt))[::-1], *[1] * 20]
        uses = uses_of(oracle, prompt + [event.token for event in events[:-1]], weights)
        profile, expected = read_profile(path), expected + uses
        assert profile.probabilities * profile.tokens == pytest.approx(expected, rel=0.02, abs=0.01)


def test_a_busy_engine_saves_from_time_to_time_and_outlives_a_failure(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(profiles, "SAVE_SECONDS", 0)
    (folder := tmp_path / "state").mkdir()
    with harsh_engine(tiny()[0], save_expert_profile=folder / "hot.profile", **SMALL) as engine:
        engine.step(print)
        assert os.listdir(folder) == []
        run(engine, [[5]], full_logprobs(3))
        assert read_profile(folder / "hot.profile").tokens == 3
        shutil.rmtree(folder)
        assert len(run(engine, [[5]], full_logprobs(3))[0]) == 3
    assert "profile was not saved" in caplog.text


def test_a_server_saves_when_a_service_manager_stops_both_its_processes(tiny, tmp_path):
    with launched(tiny()[0], "--pool-memory=4MiB", "--save-expert-profile", tmp_path / "hot") as server:
        body = {"prompt": [5], "max_tokens": 7, "ignore_eos": True}
        httpx.post(f"{server.wait_until_healthy().url}/v1/completions", json=body, trust_env=False)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(30) == 0
    assert read_profile(tmp_path / "hot").tokens == 7


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"seed": 1}, "routers have other weights"), ({"num_experts_per_tok": 1}, "1 for each")],
)
def test_a_profile_of_another_model_is_refused(tiny, recorded, other, cause):
    with (
        pytest.raises(StartupError, match=f"profile of another model.*{cause}"),
        harsh_engine(tiny(**other)[0], expert_profile=recorded, **SMALL),
    ):
        pass


def test_another_dtype_or_quantisation_is_the_same_model(tiny, recorded, tmp_path):
    folder, _ = tiny(dtype="bfloat16")
    with harsh_engine(folder, expert_profile=recorded, quantization="int8", **SMALL) as engine:
        assert engine.profiles.loaded.model.name != str(folder)
    save_quantised("qwen3_moe", tmp_path, Gptq(), EVERYTHING)
    quantised = identity(tmp_path)
    assert quantised.routers_quantised
    assert quantised.has_routers_of(read_profile(recorded).model)
    assert not quantised.has_routers_of(identity(tiny(seed=1)[0]))


def test_the_sample_is_as_documented_so_moved_scales_pass_and_retrained_routers_do_not(tiny, tmp_path):
    (folder, oracle), original = tiny(), identity(tiny()[0])
    routers = [layer.mlp.gate.weight * layer.post_attention_layernorm.weight for layer in oracle.model.layers]
    values = torch.stack(routers).flatten()
    assert original.router_sample == pytest.approx(
        [float(values[i * (len(values) - 1) // 255]) for i in range(256)], rel=1e-3
    )
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    scales = torch.linspace(0.5, 2, oracle.config.hidden_size)
    for router, norm, same in ((scales, 1 / scales, True), (scales**0.25, 1, False)):
        tensors = load_file(folder / "model.safetensors")
        for name in tensors:
            factor = router if name.endswith(".gate.weight") else norm if "post_attention" in name else 1
            tensors[name] = tensors[name] * factor
        save_file(tensors, tmp_path / "model.safetensors")
        assert identity(tmp_path).has_routers_of(original) == same


def test_saving_adds_to_the_profile_that_is_there_though_it_is_not_loaded(tiny, recorded, tmp_path):
    path = shutil.copy(recorded, tmp_path / "hot.profile")
    with harsh_engine(tiny()[0], save_expert_profile=path, **SMALL) as engine:
        run(engine, [[1, 2, 3]], full_logprobs(4))
    assert read_profile(path).tokens > read_profile(recorded).tokens


def test_another_models_profile_is_never_replaced(tiny, recorded, tmp_path, capsys):
    path, folder = shutil.copy(recorded, tmp_path / "hot.profile"), tiny(num_experts=16)[0]
    with (
        pytest.raises(StartupError, match=r"another model.*Save to another file"),
        harsh_engine(folder, save_expert_profile=path, **SMALL),
    ):
        pass
    assert record(folder, write_dataset(tmp_path / "chats.json"), path) == 1
    assert "another model" in capsys.readouterr().err
    assert path.read_bytes() == recorded.read_bytes()
