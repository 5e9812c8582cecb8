"""The shapes that stand-ins have: those of published models, and tiny ones."""

import math
from dataclasses import replace

from rimuru.models.spec import ModelSpec, RecurrentSpec, WindowSpec, Yarn
from rimuru.quant.formats import Activation, Format

_QWEN3 = ModelSpec(
    family="qwen3_moe",
    dtype="bfloat16",
    vocab_size=151936,
    max_positions=40960,
    tied_head=False,
    hidden_size=2048,
    num_layers=48,
    norm_eps=1e-6,
    num_heads=32,
    num_kv_heads=4,
    head_size=128,
    rope_theta=1e6,
    attention_scale=128**-0.5,
    qk_norm=True,
    expert_layers=tuple(range(48)),
    num_experts=128,
    top_k=8,
    expert_width=768,
    renormalise=True,
)

_DELTA = RecurrentSpec(
    kind="gated_delta",
    layers=tuple(index for index in range(48) if index % 4 != 3),
    key_heads=16,
    value_heads=32,
    key_size=128,
    value_size=128,
    conv_taps=4,
)
_QWEN3_5 = replace(
    _QWEN3,
    family="qwen3_5_moe",
    vocab_size=248320,
    max_positions=262144,
    num_heads=16,
    num_kv_heads=2,
    head_size=256,
    rope_theta=1e7,
    attention_scale=256**-0.5,
    unrotated=192,
    attention_gate=True,
    recurrent=_DELTA,
    num_experts=256,
    expert_width=512,
    shared_width=512,
)
_GPT_OSS = replace(
    _QWEN3,
    family="gpt_oss",
    vocab_size=201088,
    max_positions=131072,
    hidden_size=2880,
    norm_eps=1e-5,
    num_heads=64,
    num_kv_heads=8,
    head_size=64,
    rope_theta=150000,
    yarn=Yarn(factor=32, original_positions=4096, truncate=False, attention_factor=1 + 0.1 * math.log(32)),
    attention_scale=64**-0.5,
    qk_norm=False,
    qkv_bias=True,
    attention_out_bias=True,
    sinks=True,
    window=WindowSpec(layers=tuple(range(0, 36, 2)), tokens=128),
    top_k=4,
    expert_width=2880,
    router_bias=True,
    expert_format=Format("fp4", group=32),
    expert_bias=True,
    activation=Activation("gpt_oss", 7.0),
)
_TINY = replace(
    _QWEN3,
    vocab_size=8192,
    hidden_size=256,
    num_heads=2,
    num_kv_heads=1,
    head_size=64,
    attention_scale=64**-0.5,
    num_experts=16,
    top_k=2,
    expert_width=64,
)


def with_layers(spec: ModelSpec, count: int) -> ModelSpec:
    if recurrent := spec.recurrent:
        recurrent = replace(recurrent, layers=tuple(index for index in recurrent.layers if index < count))
    if window := spec.window:
        window = replace(window, layers=tuple(index for index in window.layers if index < count))
    return replace(
        spec, num_layers=count, expert_layers=tuple(range(count)), recurrent=recurrent, window=window
    )


FITTED = "qwen3-30b-a3b"  # whose routing the recipe was fitted to
SPECS = {
    FITTED: _QWEN3,
    "qwen1.5-moe-a2.7b": replace(
        with_layers(_QWEN3, 24),
        family="qwen2_moe",
        max_positions=32768,
        num_heads=16,
        num_kv_heads=16,
        qkv_bias=True,
        qk_norm=False,
        num_experts=60,
        top_k=4,
        expert_width=1408,
        renormalise=False,
        shared_width=5632,
    ),
    "qwen3.5-35b-a3b": with_layers(_QWEN3_5, 40),
    "qwen3.5-122b-a10b": replace(
        _QWEN3_5,
        hidden_size=3072,
        num_heads=32,
        recurrent=replace(_DELTA, value_heads=64),
        expert_width=1024,
        shared_width=1024,
    ),
    "gpt-oss-20b": replace(with_layers(_GPT_OSS, 24), num_experts=32),
    "gpt-oss-120b": with_layers(_GPT_OSS, 36),
    "tiny": with_layers(_TINY, 4),
    "tiny-hybrid": replace(
        with_layers(_TINY, 4),
        family=_QWEN3_5.family,
        unrotated=48,
        attention_gate=True,
        recurrent=replace(_DELTA, layers=(0, 1, 2), key_heads=2, value_heads=4, key_size=32, value_size=32),
        shared_width=64,
    ),
}

# INT4 as in Qwen's GPTQ releases, and INT8 as --quantization makes it.
_INT4, _INT8 = Format("int4", group=128), Format("int8")
SPECS |= {
    f"{name}-{experts.code}": replace(SPECS[name], expert_format=experts)
    for name, experts in ((FITTED, _INT8), (FITTED, _INT4), ("qwen3.5-122b-a10b", _INT4), ("tiny", _INT4))
}
