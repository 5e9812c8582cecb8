"""Three layers of Qwen3-30B-A3B's widths on the GPU, with graphs on, in pages beyond 8 GiB."""

import pytest
import torch
from triton import knobs

from rimuru.kernels import native
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.sampling import SamplingParams
from rimuru.utils.units import GIB
from tests.support.checkpoints import save_tiny
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, random_prompts, run

pytestmark = pytest.mark.gpu

TOLERANCE = 1e-3
NEAR_TIE = 1e-4  # between router logits: within this, rounding may rightly choose another expert
PROMPTS = random_prompts([1, 17, 300, 5, 33, 64])
REPLIES = [full_logprobs(count) for count in (40, 9, 12, 25, 1, 30)]
SETTINGS = {"pool_memory": 16 * GIB, "max_num_batched_tokens": 128, "max_num_seqs": 8}


def save(folder, experts, top_k):
    widths = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    mixture = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": 768}
    return folder, save_tiny("qwen3_moe", folder, dtype="bfloat16", **widths, **mixture).cuda()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("real-widths"), experts=128, top_k=8)


def before_any_near_tie(oracle, prompts, replies):
    """For each generated token, whether all routing that it depends on was clear-cut."""
    clear = []
    for prompt, events in zip(prompts, replies, strict=True):
        tokens = torch.tensor([prompt + [event.token for event in events[:-1]]], device="cuda")
        logits = torch.stack(oracle.model(tokens, output_router_logits=True).router_logits)
        best = logits.topk(oracle.config.num_experts_per_tok + 1).values
        margins = (best[..., -2] - best[..., -1]).amin(0).flatten()
        clear.append(margins.cummin(0).values[len(prompt) - 1 :].cpu() > NEAR_TIE)
    return torch.cat(clear)


def assert_exact(oracle, prompts, replies):
    clear = before_any_near_tie(oracle, prompts, replies)
    assert clear.float().mean() > 0.5
    assert oracle_errors(oracle, prompts, replies)[clear].max() < TOLERANCE


@pytest.mark.parametrize(
    ("lane", "settings"),
    [
        ("resident", {"memory_policy": "resident"}),
        ("fetch", {"expert_offload_limit": 300}),
        ("fetch", {"memory_policy": "fixed", "resident_experts": 200}),
        ("stream", {"memory_policy": "threshold", "expert_loading": "stream"}),
        ("cpu", {"cpu_threads": 4}),
    ],
)
def test_float32_matches_transformers(model, even_split, lane, settings):
    folder, oracle = model
    with harsh_engine(folder, dtype="float32", **SETTINGS | settings) as engine:
        table = engine._runner.cache.table[:384].long()
        assert table[table >= 0].min() * PAGE_UNIT > 8 * GIB
        replies = run(engine, PROMPTS, REPLIES)
        assert engine.stats().expert_uses[lane] > 0
    assert_exact(oracle, PROMPTS, replies)


def test_bfloat16_differs_by_rounding_alone_on_every_instruction_set(model, even_split, use_instruction_set):
    folder, oracle = model
    medians = {}
    for name in ("none", *native.instruction_sets()):
        use_instruction_set(name)
        with harsh_engine(folder, cpu_threads=0 if name == "none" else 4, **SETTINGS) as engine:
            medians[name] = float(oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).median())
            assert (engine.stats().expert_uses["cpu"] > 0) == (name != "none")
    print("median error of log-probabilities:", medians)
    assert medians["none"] < 0.3
    assert max(medians.values()) < 1.3 * medians["none"]


def test_ten_thousand_replays_with_changing_routing_and_pool(tmp_path, even_split):
    folder, oracle = save(tmp_path, experts=16, top_k=2)  # a step's time follows its misses
    prompts, replies = [], []
    settings = SETTINGS | {"pool_memory": GIB, "enable_prefix_caching": False}
    with harsh_engine(folder, dtype="float32", cpu_threads=6, **settings) as engine:
        for wave in range(100):
            arrivals = random_prompts([1] * (1 + wave % 3), seed=wave)  # one token: every step is a graph
            prompts += arrivals
            replies += run(engine, arrivals, full_logprobs(100))
        stats = engine.stats()
    assert stats.steps >= 10_000
    assert min(stats.expert_uses["cpu"], stats.expert_uses["fetch"]) > 1000
    assert_exact(oracle, prompts, replies)


def test_nothing_is_compiled_once_ready(model, even_split, monkeypatch):
    settings = SETTINGS | {"max_num_batched_tokens": 4096, "max_num_seqs": None, "cpu_threads": 4}
    with harsh_engine(model[0], **settings) as engine:
        compiled = []
        monkeypatch.setattr(
            knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"])
        )
        prompts = random_prompts([4090, 1, 16, 700] + [3] * 40)
        run(engine, prompts, SamplingParams(top_p=0.9, logprobs=5, max_tokens=50, ignore_eos=True))
        run(engine, prompts[-2:], [SamplingParams(top_k=20, presence_penalty=each) for each in (0, 1)])
    assert compiled == []
