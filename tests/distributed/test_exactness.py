"""Several ranks on gloo against one, and against transformers. RIMURU_TEST_RANKS=8 runs these on eight."""

import os

import pytest
import torch

from rimuru.kernels import native
from rimuru.sampling import StructuredOutputsParams
from rimuru.scheduler.prefix import snapshots
from tests.support import gguf_mixes
from tests.support.checkpoints import use_plain_pytorch
from tests.support.deepseek_v4 import save_release
from tests.support.disk import a_third
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.gguf_files import convert
from tests.support.ranks import group_of, largest_difference
from tests.support.seeing import PLACEHOLDER, Seer, picture

TOLERANCE = 1e-3  # on any log-probability, in float32
SIZES = [int(size) for size in os.environ.get("RIMURU_TEST_RANKS", "2,4").split(",")]
PROMPTS, REPLIES = random_prompts([1, 17, 70]), [full_logprobs(count) for count in (14, 5, 4)]
THREE_KINDS = ("plain", "hybrid", "quantised")
CPU_LANE = {} if native.unavailable_reason() else {"cpu_threads": 1}


@pytest.fixture(scope="module", params=SIZES)
def group(request):
    with group_of(request.param) as group:
        yield group


@pytest.fixture
def pair(group):
    if group.size != SIZES[0]:
        pytest.skip("one size of group is enough")
    return group


def sized(group, folder, kv_tokens, slots=None, states=3, **settings):
    size = pool_memory(folder, kv_tokens, slots, states, tensor_parallel_size=group.size, **settings)
    return {"pool_memory": size, "max_num_batched_tokens": 32} | settings


def on_one_rank(folder, prompts, params):
    with harsh_engine(folder, restless=False, device="cpu", pool_memory=16 << 20) as engine:
        return run(engine, prompts, params)


def assert_in_step(group):
    first, *others = group.accounts
    for account in others:
        assert (account.scores, account.sampled, account.pool_bytes) == first[1:]


@pytest.mark.skipif(not CPU_LANE, reason="needs the C++ kernel")
@pytest.mark.parametrize("repacked", [False, True])
def test_if_one_rank_keeps_experts_on_the_disk_all_do(pair, model, tmp_path, repacked):
    folder, oracle = model("gpt-oss", num_hidden_layers=4)
    bound = {"expert_host_memory": 2 * a_third(folder) + (1 << 17)}
    lanes = {"repack_dir": tmp_path, "expert_loading": "stream"} if repacked else CPU_LANE
    with pair.engine(folder, last_rank=bound, **sized(pair, folder, 200, 24, **lanes)) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
        assert engine.stats().disk_read_bytes
    assert_in_step(pair)
    assert len(list(tmp_path.iterdir())) == pair.size * repacked


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_rank_0_alone_encodes_images_and_all_ranks_read_them(pair, tmp_path, family):
    sizes = {"num_attention_heads": 8} | ({} if family == "gemma4" else {"linear_num_value_heads": 8})
    seer, photo, events = Seer(family, tmp_path, **sizes), picture(61, 45), []
    with pair.engine(tmp_path, **sized(pair, tmp_path, 6000, max_num_batched_tokens=70)) as engine:
        prompt, images = seer.prompt(engine.limits, PROMPTS[2][:50], photo, PROMPTS[1])
        engine.add("0", prompt, full_logprobs(4, logit_bias={PLACEHOLDER: -100}), images)
        while engine.step(events.extend):
            pass
    assert seer.error(prompt, [photo], events) < TOLERANCE
    assert_in_step(pair)


@pytest.mark.parametrize("name", THREE_KINDS)
def test_a_burst_with_preemption_and_then_prefix_hits(group, model, monkeypatch, name):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    (folder, oracle), burst = model(name), random_prompts([35] * 3)
    lanes = {"expert_loading": "demand", "kv_offloading_size": 0.02} | CPU_LANE
    with group.engine(folder, **sized(group, folder, 130, states=1, **lanes)) as engine:
        found = run(engine, burst, full_logprobs(30))
        assert engine.stats().preemptions > 0
        again = [burst[0] + [event.token for event in found[0]] + [7]]
        found += run(engine, again, full_logprobs(3))
    assert found[-1][0].cached_tokens > 0
    expected = on_one_rank(folder, burst + again, [full_logprobs(len(reply)) for reply in found])
    assert largest_difference(found, expected) < TOLERANCE
    assert oracle_errors(oracle, burst + again, found).max() < TOLERANCE
    assert_in_step(group)
    if CPU_LANE:
        first, second = (account.uses["cpu"] for account in group.accounts[:2])
        assert first > second > 0


@pytest.mark.sampled(12)
@pytest.mark.parametrize(
    ("name", "lane", "settings"),
    [
        ("qwen2_moe", "stream", {"expert_loading": "stream"}),
        ("gemma4", "fetch", {"expert_loading": "demand"}),
        ("latent", "fetch", {"expert_loading": "demand"}),
        ("deepseek_v4", "fetch", {"expert_loading": "demand"}),
        ("glm5", "fetch", {"expert_loading": "demand"}),
        ("minimax_m2", "fetch", {"expert_loading": "demand"}),
        ("nemotron_h", "fetch", {"expert_loading": "demand"}),
        ("mixtral", "fetch", {"memory_policy": "threshold"}),
        ("granitemoe", "resident", {"memory_policy": "resident"}),
        ("qwen3_next", "fetch", {"expert_offload_limit": 10}),
        ("glm4_moe", "cpu" if CPU_LANE else "fetch", CPU_LANE),
        ("flash-next", "fetch", {}),
        ("glm4_moe", "stream", {"expert_loading": "stream"}),
        ("mamba", "stream", {"expert_loading": "stream"}),
        ("gpt-oss", "cpu" if CPU_LANE else "fetch", CPU_LANE),
        ("fp8", "fetch", {"memory_policy": "fixed", "resident_experts": 13}),
        ("awq", "stream", {"expert_loading": "stream"} | CPU_LANE),
        ("w8a16", "fetch", {}),
        ("mixed", "stream", {"expert_loading": "stream"}),
        ("mixed", "cpu" if CPU_LANE else "fetch", CPU_LANE | {"expert_offload_limit": 20}),
    ],
)
def test_every_family_format_and_lane(group, model, name, lane, settings):
    folder, oracle = model(name)
    with group.engine(folder, **sized(group, folder, 2000, **settings)) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
    assert all(account.uses[lane] > 0 for account in group.accounts)
    assert_in_step(group)


def test_deepseek_v4_as_released(pair, tmp_path):
    sizes = {"num_attention_heads": 8, "o_groups": 8, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    use_plain_pytorch(oracle := save_release(tmp_path, **sizes))
    with pair.engine(tmp_path, **sized(pair, tmp_path, 200)) as engine:
        assert oracle_errors(oracle, PROMPTS[1:2], run(engine, PROMPTS[1:2], REPLIES[2])).max() < TOLERANCE
    assert_in_step(pair)


def test_a_gguf_file_whose_blocks_the_ranks_cut(group, tiny, tmp_path):
    heads = {
        "num_attention_heads": 8,
        "head_dim": 32,
        "linear_num_value_heads": 16,
        "linear_num_key_heads": 8,
    }
    draft = convert(*tiny("qwen3_5_moe", **gguf_mixes.WIDE | heads))
    path, expected = gguf_mixes.mixed_file(draft, tmp_path)
    with group.engine(path, pool_memory=32 << 20, **gguf_mixes.LIMITS) as engine:
        found = run(engine, gguf_mixes.PROMPTS, gguf_mixes.REPLIES)
    assert largest_difference(found, expected) < 2 * TOLERANCE
    assert_in_step(group)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_dense_models(pair, model, name):
    folder, oracle = model(name)
    with pair.engine(folder, pool_memory=4 << 20, max_num_batched_tokens=32) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
    assert_in_step(pair)


def test_drawn_and_steered_tokens_reach_every_rank(pair, model):
    (folder, oracle), drawn = model("plain"), full_logprobs(12, temperature=1.0, seed=3)
    steered = full_logprobs(6, temperature=1.0, seed=4, presence_penalty=1.0, prompt_logprobs=1)
    letters = full_logprobs(5, structured_outputs=StructuredOutputsParams(regex="[a-f]{40}"))
    with pair.engine(folder, **sized(pair, folder, 500)) as engine:
        found = run(engine, PROMPTS, [drawn, steered, letters])
    assert oracle_errors(oracle, PROMPTS, found).max() < TOLERANCE
    assert largest_difference(found, on_one_rank(folder, PROMPTS, [drawn, steered, letters])) < TOLERANCE
    assert_in_step(pair)


def test_rank_0_alone_saves_a_profile_and_all_start_from_it(pair, model, tmp_path):
    (folder, oracle), path = model("plain"), tmp_path / "profile.json"
    settings = sized(pair, folder, 200, expert_offload_limit=12) | {"expert_profile": path}
    for _ in range(2):
        with pair.engine(folder, save_expert_profile=path, **settings) as engine:
            assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
        assert_in_step(pair)
    assert engine.profiles.loaded.tokens > 0


def test_unlike_devices_route_alike(pair, model):
    folder, oracle = model("plain")
    with pair.engine(folder, ["unlike"], **sized(pair, folder, 200)) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
    assert_in_step(pair)


def test_the_smallest_pool_sets_the_size(pair, model):
    folder, oracle = model("plain")
    small, large = (sized(pair, folder, tokens) for tokens in (200, 2000))
    with pair.engine(folder, last_rank=small, **large) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
    assert {account.pool_bytes for account in pair.accounts} == {small["pool_memory"]}


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"dtype": "bfloat16"}, 0.25), ({"quantization": "int8"}, 0.1)]
)
def test_rounding_on_load(pair, model, settings, tolerance):
    """Rounding flips a near-tied routing choice now and then, so the median is what can be held tight."""
    folder, oracle = model("mamba")
    with pair.engine(folder, pool_memory=8 << 20, **settings) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).median() < tolerance
    assert_in_step(pair)


@pytest.mark.parametrize(
    ("name", "fault"), [("plain", "with_swapped_experts"), ("gpt-oss", "with_every_bias")]
)
def test_a_fault_on_another_rank_is_noticed(pair, model, name, fault):
    folder, oracle = model(name)
    with pair.engine(folder, [fault], restless=False, **sized(pair, folder, 2000, slots=24)) as engine:
        found = run(engine, PROMPTS, REPLIES)
    assert largest_difference(found, on_one_rank(folder, PROMPTS, REPLIES)) > 100 * TOLERANCE
    assert oracle_errors(oracle, PROMPTS, found).max() > 100 * TOLERANCE


def test_steps_are_done_again_when_another_ranks_cpu_lane_stalls(pair, model, caplog):
    folder, oracle = model("plain")
    with pair.engine(
        folder, ["with_a_stalled_lane"], enforce_eager=True, **sized(pair, folder, 200)
    ) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE
    assert caplog.text.count("computed again") == 1
    assert_in_step(pair)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests on one card run the Triton kernels")
def test_triton_kernels_in_the_interpreter(pair, model):
    """Mamba2's norm is the one kernel that works another way on several ranks."""
    pytest.importorskip("triton")
    folder, oracle = model(
        "mamba", num_hidden_layers=2, num_attention_heads=pair.size, mamba_n_heads=pair.size, mamba_expand=1
    )
    prompts = random_prompts([3, 2])
    with pair.engine(folder, ["interpreted"], **sized(pair, folder, 60, max_num_seqs=2)) as engine:
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(2))).max() < TOLERANCE
