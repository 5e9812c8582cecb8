"""GLM-5.3-Flash against transformers. On a machine with a GPU these run on it, with graphs on."""

import pytest

from rimuru.utils.units import GIB
from tests.engine.test_exactness import check
from tests.support.checkpoints import save_tiny
from tests.support.disk import a_third
from tests.support.engines import (
    full_logprobs,
    harsh_engine,
    oracle_errors,
    random_prompts,
    through_preemption_and_a_prefix_hit,
)
from tests.support.lanes import LANES, needs_native

FAMILY = "glm5_next"
PROMPTS, REPLIES = random_prompts([13, 45, 1]), [full_logprobs(count) for count in (9, 4, 5)]


@pytest.mark.parametrize(
    ("lane", "tokens"), [("fetch", 3), ("stream", 64), pytest.param("cpu", 19, marks=needs_native)]
)
def test_every_lane_in_chunks_beyond_the_indexers_budget(tiny, even_split, lane, tokens):
    stats = check(tiny, FAMILY, 2000, PROMPTS, REPLIES, max_num_batched_tokens=tokens, **LANES[lane])
    assert stats.expert_uses[lane] > 0


@needs_native
def test_transformers_own_names_and_other_shapes_with_experts_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    kinds = {"layer_types": ["full_attention", "linear_attention"] * 3, "mlp_layer_types": ["sparse"] * 6}
    shapes = {"num_hidden_layers": 6, "index_kpool": 3, "hc_mult": 2, "linear_conv_kernel_dim": 2}
    model = tmp_path, save_tiny(FAMILY, tmp_path, fused=True, **kinds | shapes)
    settings = {"expert_host_memory": a_third(tmp_path), "expert_loading": "demand"}
    assert check(lambda _: model, FAMILY, 200, PROMPTS[1:2], REPLIES[1:2], **settings).disk_read_bytes > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "worst", "median"), [("float32", 5e-2, 1e-3), ("bfloat16", 1.0, 0.3)])
def test_real_widths(tmp_path, dtype, worst, median):
    """With every expert chosen, no rounding can change that choice. It can change the indexer's last one.

    transformers' KDA takes 2 GiB for every 1,024 tokens of 64 heads, so there are fewer of those.
    """
    widths = {"hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 1536}
    widths |= {"kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256, "hc_sinkhorn_iters": 20}
    widths |= {"linear_num_heads": 16, "linear_head_dim": 128, "n_routed_experts": 2, "num_hidden_layers": 2}
    widths |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
    widths |= {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}
    oracle = save_tiny(FAMILY, tmp_path, dtype="bfloat16", **widths)
    settings = {"pool_memory": GIB // 2, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with harsh_engine(tmp_path, dtype=dtype, memory_policy="resident", **settings) as engine:
        prompts, replies = through_preemption_and_a_prefix_hit(engine, 2200)
    errors = oracle_errors(oracle.cuda(), prompts, replies)
    print(f"{dtype}: errors of log-probabilities up to {errors.max():.1e}, median {errors.median():.1e}")
    assert replies[-1][0].cached_tokens > 2100
    assert errors.max() < worst and errors.median() < median
