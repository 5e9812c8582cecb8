"""GLM-4.7-Flash and DeepSeek-V3 against transformers. Where there is a GPU these run on it, in graphs."""

from unittest import mock

import pytest

from rimuru.engine.runner.inputs import Shape
from rimuru.kernels.operands import PromptRows
from rimuru.layers import latent_attention
from rimuru.layers.latent_attention import LatentAttention
from rimuru.utils.units import GIB
from tests.engine.test_exactness import PROMPTS, REPLIES, TOLERANCE, check
from tests.support.checkpoints import save_tiny
from tests.support.disk import a_third
from tests.support.engines import (
    Fp8Cache,
    full_logprobs,
    harsh_engine,
    oracle_errors,
    random_prompts,
    reply_errors,
    run,
    through_preemption_and_a_prefix_hit,
)
from tests.support.lanes import LANES, needs_native


@pytest.fixture
def expansions(monkeypatch):
    """Prompts of ten rows expand, 16 tokens at a time, and other rows are absorbed five at a time."""
    for name, value in (
        ("LEAST_ROWS", 10),
        ("LEAST_PAIRS", 0),
        ("ABSORBED_ROWS", 5),
        ("EXPANDED_VALUES", 5000),
    ):
        monkeypatch.setattr(latent_attention, f"_{name}", value)
    with mock.patch.object(
        LatentAttention, "_expand", autospec=True, side_effect=LatentAttention._expand
    ) as spy:
        yield lambda: [call.args[2] for call in spy.call_args_list]


@pytest.mark.parametrize(
    ("family", "lane"),
    [
        ("glm4_moe_lite", "fetch"),
        ("deepseek_v3", "stream"),
        pytest.param("deepseek_v3", "cpu", marks=needs_native),
    ],
)
def test_every_lane_with_both_forms_in_one_pass(tiny, even_split, expansions, family, lane):
    assert check(tiny, family, 2000, PROMPTS[1:], REPLIES[1:], **LANES[lane]).expert_uses[lane] > 0
    assert any(prompt.sequence > 0 and prompt.length > len(prompt.rows) for prompt in expansions())


@pytest.mark.parametrize("tier", [0, 0.01])
def test_preempted_requests(tiny, tier):
    prompts, replies = random_prompts([10] * 4), [full_logprobs(50)] * 4
    assert check(tiny, "glm4_moe_lite", 100, prompts, replies, kv_offloading_size=tier).preemptions > 0


def test_a_prefix_hit_expands_the_cached_latents(tiny, expansions):
    (folder, oracle), (first, rest) = tiny("deepseek_v3"), random_prompts([70, 20])
    with harsh_engine(folder, pool_memory=1 << 22, enforce_eager=True) as engine:  # graphs expand nothing
        prompts = [first, first + rest]
        replies = [run(engine, [prompt], full_logprobs(3))[0] for prompt in prompts]
    assert expansions()[-1].length == 90 and len(expansions()[-1].rows) < 60
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE


def test_queries_without_a_latent_and_tails_in_halves(tmp_path, expansions):
    model = tmp_path, save_tiny("deepseek_v3", tmp_path, q_lora_rank=None, rope_interleave=False)
    check(lambda _: model, "", 200, PROMPTS[1:3], [full_logprobs(3)] * 2)


def test_a_decode_pass_knows_nothing_of_the_warm_ups_last_prompt(tiny, expansions):
    """Graphs are captured right after that prompt."""
    with harsh_engine(tiny("glm4_moe_lite")[0], pool_memory=1 << 22, device="cpu") as engine:
        runner = engine._runner
        runner._inputs.write([], Shape.decode(2))
        runner._inputs.prompts = (PromptRows(0, range(20), 20),)
        runner._forward(runner.lanes[1], Shape.decode(2))
    assert not expansions()


def test_an_fp8_cache_rounds_the_latents(tiny, expansions):
    (folder, oracle), (prompt,) = tiny("glm4_moe_lite"), random_prompts([12])
    with harsh_engine(folder, kv_cache_dtype="fp8", pool_memory=1 << 22, max_num_seqs=2) as engine:
        (events,) = run(engine, [prompt], full_logprobs(6))
    rounded, exact = (reply_errors(oracle, prompt, events, Fp8Cache(own)).median() for own in (range(3), []))
    assert rounded < exact / 10


@needs_native
def test_experts_on_disk(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = tiny("glm4_moe_lite", num_hidden_layers=7)
    settings = {"expert_host_memory": a_third(model[0]), "expert_loading": "demand"}
    assert check(lambda _: model, "", 200, PROMPTS[1:2], REPLIES[1:2], **settings).disk_read_bytes > 0


WIDTHS = {
    "glm4_moe_lite": (2048, 20, 768, 192, 256),
    "deepseek_v3": (7168, 128, 1536, 128, 128),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "worst", "median"), [("float32", 2e-3, 1e-3), ("bfloat16", 1.0, 0.3)])
@pytest.mark.parametrize("family", WIDTHS)
def test_real_widths(tmp_path, family, dtype, worst, median):
    """With all of four experts chosen, no rounding can change the choice. The long prompt expands twice."""
    keys = "hidden_size", "num_attention_heads", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"
    widths = dict(zip(keys, WIDTHS[family], strict=True)) | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    widths |= {"num_key_value_heads": widths["num_attention_heads"], "moe_intermediate_size": 256}
    widths |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    oracle = save_tiny(family, tmp_path, dtype="bfloat16", num_hidden_layers=2, **widths).cuda()
    settings = {"pool_memory": GIB, "max_num_batched_tokens": 640, "max_num_seqs": 4}
    with harsh_engine(tmp_path, dtype=dtype, memory_policy="resident", **settings) as engine:
        prompts, replies = through_preemption_and_a_prefix_hit(engine, 1100)
    errors = oracle_errors(oracle, prompts, replies)
    print(f"{dtype}: errors of log-probabilities up to {errors.max():.1e}, median {errors.median():.1e}")
    assert errors.max() < worst and errors.median() < median
