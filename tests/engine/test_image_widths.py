"""Images against transformers on a GPU, at real widths and with graphs on.

Every token uses all of the few experts, so that rounding cannot flip a routing choice.
"""

from collections import defaultdict

import pytest
import torch

from rimuru.utils.units import GIB, MIB
from tests.engine.test_hybrid_widths import FLASH_NEXT, QWEN3_5_35B
from tests.support.engines import full_logprobs, harsh_engine, random_prompts
from tests.support.seeing import CLOSER, OPENER, PLACEHOLDER, Seer, picture

pytestmark = pytest.mark.gpu

QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
GEMMA_TOWER = {
    "num_hidden_layers": 3,
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "intermediate_size": 4304,
    "patch_size": 16,
    "position_embedding_size": 10_240,
}
GEMMA = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "intermediate_size": 2112,
    "moe_intermediate_size": 704,
    "top_k_experts": 8,
}
WIDTHS = {
    "qwen3_5_moe": QWEN3_5_35B | {"tower": QWEN_TOWER, "num_experts_per_tok": 8},
    "qwen4_exp": FLASH_NEXT | {"tower": QWEN_TOWER, "num_experts_per_tok": 8},
    "gemma4": GEMMA | {"tower": GEMMA_TOWER},
}
TOLERANCES = {"bfloat16": 0.4, "float32": 3e-3}  # on any log-probability


@pytest.fixture(scope="module", params=WIDTHS)
def seer(request, tmp_path_factory):
    sizes = {"most_pixels": 1 << 24, "budget": 280, "max_position_embeddings": 32_768, "dtype": "bfloat16"}
    seer = Seer(request.param, tmp_path_factory.mktemp("seer"), **sizes, **WIDTHS[request.param])
    seer.oracle.to("cuda")
    return seer


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_real_widths_compile_and_allocate_nothing_more(seer, dtype, monkeypatch):
    from triton import knobs

    text, events = random_prompts([11, 40, 700]), defaultdict(list)
    asked = [
        (text[0], picture(1001, 623), text[1]),
        (text[2],),
        (text[2], picture(90, 333, 1), [], picture(37, 41, 2), text[0]),
    ]
    params = full_logprobs(9, logit_bias=dict.fromkeys((OPENER, PLACEHOLDER, CLOSER), -100))
    settings = {"pool_memory": GIB, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with harsh_engine(seer.folder, dtype=dtype, **settings) as engine:
        prompts, compiled = [seer.prompt(engine.limits, *parts) for parts in asked], []
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        for index, (prompt, images) in enumerate(prompts):
            engine.add(str(index), prompt, params, images)
        while engine.step(lambda batch: [events[int(each.request_id)].append(each) for each in batch]):
            pass
        _, (large,) = seer.prompt(engine.limits, [], picture(2900, 2100), [])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert engine._runner.images.encoder.encode(large).isfinite().all()
        taken = torch.cuda.max_memory_allocated() - before
    with torch.backends.cudnn.flags(enabled=False):  # it would convolve with 10 bits of precision
        errors = [seer.error(prompts[n][0], parts[1::2], events[n]) for n, parts in enumerate(asked)]
    print(f"{seer.family} in {dtype}: errors {errors}, and {taken / MIB:.0f} MiB from torch's allocator")
    assert max(errors) < TOLERANCES[dtype]
    assert compiled == []
    assert taken < 64 * MIB
