"""Releases whose layers' experts differ in format, against transformers. With a GPU these run on it."""

import json
from functools import cache

import pytest

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.cli.main import main
from rimuru.experts.profiles.file import read_profile
from rimuru.kernels import native
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.lanes import LANES
from tests.support.quantised import Awq, Gptq, save_quantised

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS, REPLIES = random_prompts([3, 41, 17]), [full_logprobs(count) for count in (9, 4, 6)]
LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 64}
# Name: family, layout, the matrices that are quantised, and layers. Each has 8 experts.
RELEASES = {
    "first layer plain": ("qwen3_5_moe", Awq(), r"layers\.[1-9]\.mlp\.experts", 4),
    # Layers 0 and 1 are plain, 2 has a quantised down alone, and the other four are quantised.
    "three classes": ("qwen3_moe", Gptq(), r"layers\.([3-9]\.mlp\.experts|2\.mlp\.experts.*down)", 7),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    @cache
    def build(name):
        (family, layout, quantised, layers), folder = RELEASES[name], tmp_path_factory.mktemp("mixed")
        sizes = {"num_hidden_layers": layers, "moe_intermediate_size": 96}
        sizes |= {"mlp_only_layers": []} if family == "qwen3_moe" else {}
        return folder, save_quantised(family, folder, layout, quantised, **sizes)

    return build


@pytest.mark.parametrize("lane", LANES)
@pytest.mark.parametrize("name", RELEASES)
def test_a_mixed_release_is_exact_in_every_lane_while_the_pool_resizes(
    release, even_split, late_copies, name, lane
):
    if lane == "cpu" and native.unavailable_reason():
        pytest.skip("needs the C++ kernel")
    (folder, oracle), expert_bytes = release(name), set()
    size = pool_memory(folder, 300, slots=8 * RELEASES[name][3])
    with harsh_engine(folder, pool_memory=size, **LIMITS, **LANES[lane]) as engine:

        def watch():
            held = engine.stats().pool_bytes
            assert sum(held.values()) == size and min(held.values()) >= 0
            expert_bytes.add(held["experts"] + held["staging"])

        events = run(engine, PROMPTS, REPLIES, watch)
        uses, classes = engine.stats().expert_uses, engine._runner.cache.layout.classes
    assert oracle_errors(oracle, PROMPTS, events).max() < TOLERANCE
    assert uses[lane] > 0
    assert (len(expert_bytes) > 3) == (lane != "resident")
    assert len({page.nbytes for page in classes}) == (2 if name == "first layer plain" else 3)


def test_a_class_with_slots_for_one_layer_does_not_keep_a_pass_from_streaming(release, late_copies):
    folder, oracle = release("three classes")
    fixed = {"memory_policy": "fixed", "resident_experts": 44, "expert_loading": "stream"}
    size = pool_memory(folder, 300, **fixed)
    with harsh_engine(folder, restless=False, pool_memory=size, **LIMITS, **fixed) as engine:
        events = run(engine, PROMPTS, REPLIES)
        assert [loan.buffers for loan in engine._runner._stream._pass.loans] == [2, 1, 2]
        assert engine.stats().expert_uses["fetch"] == 0
    assert oracle_errors(oracle, PROMPTS, events).max() < TOLERANCE


def test_permanent_experts_and_a_profile_work_across_classes(release, tmp_path):
    (folder, oracle), path = release("three classes"), tmp_path / "profile.json"
    settings = {"expert_offload_limit": 37, "expert_profile": path, "save_expert_profile": path}
    for _ in range(2):
        size = pool_memory(folder, 2000, expert_offload_limit=37)
        with harsh_engine(folder, pool_memory=size, **LIMITS, **settings) as engine:
            assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
    assert read_profile(path).probabilities.reshape(7, 8).sum(axis=1) == pytest.approx(2, abs=1e-3)


def test_the_plan_counts_each_class_at_its_own_size(release, capsys):
    folder, _ = release("first layer plain")
    hidden = Checkpoint(str(folder)).spec().hidden_size
    arguments = ["plan", str(folder), "--device-memory", "2GiB"]
    assert not main([*arguments, "--json"])
    plan = json.loads(capsys.readouterr().out)
    small, plain = plan["page_classes"]
    assert (plain["format"], plain["total"], plain["bytes"]) == ("plain", 8, 3 * hidden * 96 * 4)
    assert (small["format"], small["total"], small["resident"]) == ("int4 in groups of 32", 24, 24)
    with harsh_engine(folder, restless=False, pool_memory=8 << 20, **LIMITS) as engine:
        held, stored = engine.stats().pool_bytes["experts"], len(engine._runner.cache.store.buffer.bytes)
    assert plan["host_bytes"]["experts"] == stored == held == 8 * plain["bytes"] + 24 * small["bytes"]
    assert not main(arguments)
    assert "8 of 8 in plain" in capsys.readouterr().out
