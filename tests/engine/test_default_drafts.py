"""Drafts are on unless they are turned off, and a head that nobody asked for never stops a start."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from rimuru import SamplingParams
from rimuru.blocks.attention import AttentionBlock
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import as_served
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sizing.estimate import head_obstacle
from rimuru.plan.fit import described_memory
from rimuru.plan.machines import Machine
from tests.support.drafts import texts_of
from tests.support.engines import harsh_config, harsh_engine, pool_memory, run
from tests.support.heads import OracleHead
from tests.support.hub import REPO, running_hub

SETTINGS = {"max_num_batched_tokens": 16, "max_model_len": 128, "pool_memory": 16 << 20, "device": "cpu"}
PROMPTS = [[5, 6, 7] * 4, [9, 4]]
PARAMS = [SamplingParams(max_tokens=24, ignore_eos=True, **own) for own in ({"temperature": 0}, {"seed": 1})]
HEAD_FILE = "mtp.safetensors"


def serve(model, caplog, **settings):
    """The replies, whether the head was loaded, and what the log says of drafts."""
    caplog.clear()
    with (
        caplog.at_level("INFO", "rimuru"),
        closing(Engine(open_model(str(model)), harsh_config(**SETTINGS | settings))) as engine,
    ):
        return SimpleNamespace(
            texts=texts_of(PROMPTS, run(engine, PROMPTS, PARAMS)),
            has_head=engine._runner._model.spec.drafts,
            drafts=engine.stats().drafts,
            lines=[line for line in caplog.messages if "draft " in line or "drafts," in line],
        )


@pytest.fixture
def release(tiny, tmp_path):
    """Writes a model whose head has a shard of its own, with any tensors changed."""
    plain, oracle = tiny("qwen3_5_moe")

    def write(changes=lambda tensors: {}):
        folder, tensors = shutil.copytree(plain, tmp_path / "model"), OracleHead(oracle).tensors()
        files = dict.fromkeys(tensors, HEAD_FILE)
        files |= dict.fromkeys(open_model(str(plain))._files.tensor_names(), "own.safetensors")
        (folder / "model.safetensors").rename(folder / "own.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        save_file(tensors | changes(tensors), folder / HEAD_FILE)
        return folder

    return write


@pytest.mark.parametrize("settings", [{}, {"speculative_config": {"method": "eagle3"}}], ids=str)
def test_by_default_a_head_drafts_and_the_replies_stay(release, caplog, settings):
    default, off = serve(folder := release(), caplog, **settings), serve(folder, caplog, speculation=False)
    assert default.has_head and default.drafts.tokens and default.texts == off.texts
    assert not off.has_head and off.drafts is None


def test_by_default_a_copy_is_drafted():
    prompt = [*range(100, 160), *range(100, 120)]
    with harsh_engine("standin:tiny", restless=False, **SETTINGS) as engine:
        (text,) = texts_of([prompt], run(engine, [prompt], PARAMS[0]))
        assert text[len(prompt) :] == list(range(120, 144)) and sum(engine.stats().drafts.accepted) >= 7


def not_finite(tensors):
    return {name: torch.full_like(each, torch.nan) for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        (lambda _: {"mtp.fc.weight": torch.zeros(2, 2)}, {"tensor_parallel_size": 2}),
        (lambda own: {"mtp.fc.weight": own["mtp.fc.weight"].to(torch.int32)}, {}),
        (lambda _: {"lm_head.weight": torch.zeros(2, 2)}, {}),
        (not_finite, {"quantization": "int8"}),
        (not_finite, {"quantization": "int8", "tensor_parallel_size": 2}),
    ],
    ids=["shape", "type", "repeated tensor", "values", "values on two ranks"],
)
def test_a_damaged_head_costs_one_line_of_the_log(release, caplog, changes, settings):
    served = serve(folder := release(changes), caplog, **settings)
    assert not served.has_head and len(served.lines) == 1
    assert served.texts == serve(folder, caplog, speculation=False, **settings).texts


def test_a_head_that_loads_with_nan_spoils_no_reply(release, caplog):
    served = serve(folder := release(not_finite), caplog)
    assert served.drafts.tokens and served.texts == serve(folder, caplog, speculation=False).texts


@pytest.mark.parametrize("size", [None, 5000], ids=["missing", "truncated"])
def test_a_head_s_shard_is_not_needed(release, caplog, size):
    file = release() / HEAD_FILE
    file.unlink() if size is None else file.write_bytes(file.read_bytes()[:size])
    served = serve(file.parent, caplog)
    assert not served.has_head and len(served.lines) == 1


def test_a_model_without_a_head_or_that_cannot_roll_back_says_nothing(tiny, caplog):
    assert not serve(folder := tiny("qwen3_5_moe")[0], caplog).lines
    with mock.patch.object(AttentionBlock, "rolls_back", False):
        assert (served := serve(folder, caplog)).drafts is None and not served.lines
        assert serve(folder, caplog, speculation=True).lines


@pytest.fixture
def hub(release, monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as server:
        server.publish(release())
        yield server


def test_a_head_is_downloaded_with_its_model(hub, caplog):
    assert serve(REPO, caplog).has_head


def test_a_cached_model_asks_nothing_of_the_hub_for_its_head_unless_told_to(hub, caplog):
    serve(REPO, caplog, speculation=False)
    hub.requests.clear()
    (line,) = serve(REPO, caplog).lines
    assert "--speculation" in line and not hub.requests
    assert serve(REPO, caplog, speculation=True).has_head and serve(REPO, caplog).has_head


def test_a_disk_with_no_room_for_the_head_takes_the_model(hub, caplog, monkeypatch):
    free = len(hub.commits[hub.main]["own.safetensors"])
    usage = SimpleNamespace(free=free)
    monkeypatch.setattr("rimuru.checkpoint.hub.shutil", SimpleNamespace(disk_usage=lambda _: usage))
    served = serve(REPO, caplog)
    assert not served.has_head and len(served.lines) == 1 and HEAD_FILE not in hub.downloads


@pytest.mark.parametrize("kv_tokens", [256, 2048, 8192])
@pytest.mark.parametrize("asks_for_length", [False, True])
def test_a_head_takes_at_most_a_quarter_of_the_context_and_none_that_was_asked_for(
    kv_tokens, asks_for_length
):
    name = "standin:tiny-hybrid+mtp80"
    settings = {"pool_memory": pool_memory(name, kv_tokens), "restless": False, "device": "cpu"}
    with harsh_engine(name, speculation=False, **settings) as engine:
        before = min(engine.limits.pool_tokens, engine.limits.max_model_len)
    with harsh_engine(name, max_model_len=before if asks_for_length else None, **settings) as engine:
        assert engine.limits.pool_tokens >= (1 if asks_for_length else 0.75) * before


def test_over_a_disk_a_head_must_be_asked_for():
    source = open_model("standin:qwen3.5-35b-a3b-int4+mtp80")
    config = EngineConfig(device_memory=12 << 30, expert_host_memory=4 << 30)
    specs = as_served(source, config).spec(), source.spec()
    memory = described_memory(config, Machine().card, None)
    assert "disk" in head_obstacle(*specs, config, memory)
    assert head_obstacle(*specs, replace(config, speculation=True), memory) is None
