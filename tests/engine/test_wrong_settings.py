"""The comparison with transformers can fail: it notices a setting that only a few tokens depend on."""

from contextlib import closing

import pytest

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.engine.engine import Engine
from tests.engine.test_exactness import TOLERANCE
from tests.support.engines import full_logprobs, harsh_config, oracle_errors, random_prompts, run

PROMPTS = [[*random_prompts([60])[0], 7]]
WRONG = {
    "deepseek_v4": {"index_topk": 4, "sliding_window": 7, "swiglu_limit": 2.0, "hc_sinkhorn_iters": 2},
    "glm5_next": {"index_topk": 16, "linear_lower_bound": -4, "swiglu_limit": 10},
    "qwen4_exp": {"indexer_budget": 16, "output_gate_type": "silu", "eos_token_id": 7},
}


@pytest.mark.parametrize(("family", "key"), [(family, key) for family in WRONG for key in WRONG[family]])
def test_the_comparison_notices_a_wrong_setting(tiny, family, key):
    folder, oracle = tiny(family)
    source = Checkpoint(str(folder), overrides={key: WRONG[family][key]})
    with closing(Engine(source, harsh_config(pool_memory=1 << 24))) as engine:
        replies = run(engine, PROMPTS, full_logprobs(2))
    assert 30 * TOLERANCE < oracle_errors(oracle, PROMPTS, replies).max() < float("inf")
