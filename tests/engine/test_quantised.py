"""Every quantised layout against transformers on the dequantised weights. With a GPU these run on it.

The cases share their shapes, and layouts that become one format share its kernels, so that few are compiled.
"""

from functools import cache

import pytest

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.quantise import with_quantization
from rimuru.engine.runner import recurrent_metadata
from rimuru.quant.codecs import ROUNDINGS
from tests.support.checkpoints import save_tiny
from tests.support.engines import (
    Fp8Cache,
    full_logprobs,
    harsh_engine,
    oracle_errors,
    pool_memory,
    random_prompts,
    reply_errors,
    run,
)
from tests.support.lanes import needs_native
from tests.support.quantised import (
    EVERYTHING,
    EXPERTS,
    PROJECTIONS,
    Awq,
    Fp8,
    Gptq,
    Mxfp4,
    Nvfp4,
    PackQuantized,
    save_quantised,
)
from tests.support.weights import read_all

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS = random_prompts([3, 41, 17])
REPLIES = [full_logprobs(count) for count in (14, 5, 8)]  # each passes gpt-oss's window of 12

# Rows of 96 are padded. There are 8 experts a layer.
QWEN = {"moe_intermediate_size": 96}
SHARED = QWEN | {"shared_expert_intermediate_size": 96, "num_key_value_heads": 2, "mlp_only_layers": []}
CASES = {
    "fp8-block-hybrid": ("qwen3_5_moe", Fp8(), PROJECTIONS, QWEN | {"shared_expert_intermediate_size": 96}),
    "gptq-4-all-quantised": ("qwen2_moe", Gptq(), EVERYTHING, SHARED),
    "gptq-4-plain-router": ("qwen2_moe", Gptq(), PROJECTIONS, SHARED),
    "gptq-4-plain-shared-expert": ("qwen2_moe", Gptq(), EXPERTS + r"|attn.*weight", SHARED),
    "gptq-4-ordered": ("qwen2_moe", Gptq(symmetric=False, ordered=True), EXPERTS + "|[qk]_proj.w", SHARED),
    "gptq-8": ("qwen2_moe", Gptq(bits=8), EXPERTS, SHARED),
    "awq": ("qwen2_moe", Awq(), EXPERTS, SHARED),
    "compressed-w4a16": ("qwen2_moe", PackQuantized(), PROJECTIONS, SHARED),
    "compressed-w8a16": ("qwen2_moe", PackQuantized(bits=8, group=-1), EXPERTS, SHARED),
    "compressed-fp8": ("qwen2_moe", Fp8("channel", compressed=True), EXPERTS, SHARED),
    "glm-fp8": ("glm4_moe", Fp8(), PROJECTIONS, QWEN),
    "embedding": ("qwen2_moe", PackQuantized(), EXPERTS + "|embed_tokens", SHARED),
    "tied": ("qwen2_moe", PackQuantized(), EXPERTS + "|embed_tokens", SHARED | {"tie_word_embeddings": True}),
    "nvfp4": ("qwen2_moe", Nvfp4(), EVERYTHING, SHARED),
    "gemma-nvfp4": ("gemma4", Nvfp4(), EXPERTS, QWEN),
    "gemma-fp8": ("gemma4", Fp8("channel", compressed=True), PROJECTIONS, QWEN),
    "minimax-fp8": ("minimax_m2", Fp8(), PROJECTIONS, {"intermediate_size": 96}),
    "minimax-nvfp4": ("minimax_m2", Nvfp4(), EXPERTS, {"intermediate_size": 96}),
    "nemotron-fp8": ("nemotron_h", Fp8("tensor"), PROJECTIONS, {}),
    "nemotron-nvfp4": ("nemotron_h", Nvfp4(), PROJECTIONS, {}),
    "deepseek-fp8": ("deepseek_v3", Fp8(), PROJECTIONS + "|mqa", QWEN),
    "glm-flash-nvfp4": ("glm4_moe_lite", Nvfp4(), PROJECTIONS + "|mqa", QWEN),
    "glm5-fp8": ("glm5_next", Fp8(), EXPERTS + r"|(mlp.*_proj|q_[ab]_proj|mqa|wq_b)\.weight", QWEN),
    "glm5-nvfp4": ("glm5_next", Nvfp4(), PROJECTIONS, QWEN),
    "gpt-oss-mxfp4": ("gpt_oss", Mxfp4(), EXPERTS, {"intermediate_size": 96}),
}
# Other cases, or the tests of GGUF, have their experts' formats.
ONCE = ["gptq-4-plain-router", "gptq-4-plain-shared-expert", "glm-fp8", "embedding", "tied", "nvfp4"]
ONCE += ["gemma-nvfp4", "gemma-fp8", "minimax-fp8", "minimax-nvfp4", "nemotron-fp8", "nemotron-nvfp4"]
ONCE += ["deepseek-fp8", "glm-flash-nvfp4", "glm5-fp8", "glm5-nvfp4"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives a case's folder, its oracle and the engine's settings. A case may be a `--quantization`."""

    @cache
    def build(case):
        folder = tmp_path_factory.mktemp(case)
        if case in CASES:
            family, layout, quantised, sizes = CASES[case]
            return folder, save_quantised(family, folder, layout, quantised, **sizes), {}
        oracle = save_tiny("qwen2_moe", folder, **SHARED)
        for key, weight in read_all(with_quantization(Checkpoint(str(folder)), case)).items():
            if isinstance(key, tuple):
                layer, expert, matrix = key
                getattr(oracle.model.layers[layer].mlp.experts, f"{matrix}_proj")[expert] = weight
        return folder, oracle, {"quantization": case}

    return build


def residence(name, folder):
    """With none resident, the pool has room only for the layer that is running."""
    total = Checkpoint(str(folder)).spec().total_experts
    return {
        "none": {"memory_policy": "fixed", "resident_experts": 8, "expert_loading": "demand"},
        "one": {"memory_policy": "fixed", "resident_experts": 9, "expert_offload_limit": total - 1},
        "half": {"memory_policy": "fixed", "resident_experts": total // 2, "expert_loading": "demand"},
        "all": {"memory_policy": "resident"},
        "resized": {"expert_loading": "stream"},
    }[name]


def serve(model, case, resident, **settings):
    """Gives each token's error, and the experts' uses by lane."""
    folder, oracle, own = model(case)
    settings |= own | residence(resident, folder)
    limits = {"pool_memory": 8 << 20, "max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 64}
    with harsh_engine(folder, **limits, **settings) as engine:
        events = run(engine, PROMPTS, REPLIES)
        uses = engine.stats().expert_uses
    assert [len(reply) for reply in events] == [params.max_tokens for params in REPLIES]
    return oracle_errors(oracle, PROMPTS, events), uses


@pytest.mark.sampled
@pytest.mark.parametrize("resident", ["none", "half", "all"])
@pytest.mark.parametrize("case", [*(case for case in CASES if case not in ONCE), *ROUNDINGS])
def test_a_layout_matches_transformers(model, case, resident):
    errors, uses = serve(model, case, resident)
    assert errors.max() < TOLERANCE
    assert (uses["fetch"] > 0) == (resident != "all")


@needs_native
@pytest.mark.parametrize("case", ["fp8-block-hybrid", "gptq-4-ordered", "compressed-w8a16", "gpt-oss-mxfp4"])
def test_the_cpu_lane_takes_every_code(model, even_split, case):
    errors, uses = serve(model, case, "half", cpu_threads=1)
    assert errors.max() < TOLERANCE
    assert uses["cpu"] > 0


def test_projections_that_a_release_leaves_plain_are_planned_so(model):
    spec = Checkpoint(str(model("glm5-fp8")[0])).spec()
    planned = spec.dense_bytes("bfloat16")
    assert planned["layers.0.recurrent_in"] == 2 * spec.weights["layers.0.recurrent_in"].size
    assert planned["layers.1.query_up"] < 2 * spec.weights["layers.1.query_up"].size


@pytest.mark.parametrize("case", ONCE)
def test_only_some_modules_are_quantised(model, case):
    assert serve(model, case, "half")[0].max() < TOLERANCE


@pytest.mark.parametrize("resident", ["one", "resized"])
@pytest.mark.parametrize("case", ["fp8-block-hybrid", "gptq-4-ordered", "gpt-oss-mxfp4"])
def test_scales_travel_with_their_weights_when_copies_are_late(model, late_copies, case, resident):
    errors, uses = serve(model, case, resident)
    assert errors.max() < TOLERANCE
    assert uses["stream" if resident == "resized" else "fetch"] > 0


@pytest.mark.parametrize("case", ["gptq-4-all-quantised", "gpt-oss-mxfp4"])
def test_bfloat16(model, case):
    """A GPU decodes 16-bit weights another way. Rounding flips a near-tied routing choice now and then."""
    errors, _ = serve(model, case, "half", dtype="bfloat16")
    assert errors.median() < 0.25
    assert errors.isfinite().all()


@pytest.mark.parametrize(("step", "round_"), [(5, 100), (100, 11), (100, 70)])
def test_gpt_oss_takes_long_prompts_in_pieces_below_and_above_its_window(model, monkeypatch, step, round_):
    monkeypatch.setattr(recurrent_metadata, "ROUND_TOKENS", round_)
    (folder, oracle, _), prompts = model("gpt-oss-mxfp4"), random_prompts([11, 150, 12])
    with harsh_engine(folder, pool_memory=8 << 20, max_num_batched_tokens=step, max_num_seqs=4) as engine:
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(3))).max() < TOLERANCE


def test_gpt_oss_rebuilds_its_windows_after_preemption(model):
    (folder, oracle, _), prompts = model("gpt-oss-mxfp4"), random_prompts([20] * 3)
    size = pool_memory(folder, 100, states=1)
    with harsh_engine(folder, pool_memory=size, max_num_batched_tokens=32, max_num_seqs=4) as engine:
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(50))).max() < TOLERANCE
        assert engine.stats().preemptions > 0


def test_fp8_kv_rounds_gpt_oss_only_in_layers_without_a_window(model):
    (folder, oracle, _), (prompt,) = model("gpt-oss-mxfp4"), random_prompts([14])
    settings = {"pool_memory": 8 << 20, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    with harsh_engine(folder, kv_cache_dtype="fp8", **settings) as engine:
        (events,) = run(engine, [prompt], full_logprobs(8))

    def error(*kinds):
        layers = [layer for layer, kind in enumerate(oracle.config.layer_types) if kind in kinds]
        return reply_errors(oracle, prompt, events, Fp8Cache(layers)).median()

    assert error("full_attention") < min(error(), error("full_attention", "sliding_attention")) / 10


def test_the_oracle_tells_quantised_weights_from_plain_ones(model):
    folder, oracle, _ = model("int8")
    assert serve(lambda case: (folder, oracle, {}), "plain", "all")[0].median() > 10 * TOLERANCE
