from functools import cache

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.quantised import EXPERTS, Awq, Fp8, Gptq, Mxfp4, PackQuantized, save_quantised

_HEADS = {"num_attention_heads": 8}
_HYBRID = {"linear_num_value_heads": 8}
_WIDE = {"moe_intermediate_size": 256}
# Name: family, any layout and its matrices, and sizes. All split eight ways, and four cut groups of 128.
MODELS = {
    "plain": ("qwen3_moe", (), {}),
    "hybrid": ("qwen3_5_moe", (), _HYBRID),
    "quantised": ("qwen3_moe", (Gptq(group=128, symmetric=False),), _WIDE),
    "qwen2_moe": ("qwen2_moe", (), {}),
    "mixtral": ("mixtral", (), {}),
    "granitemoe": ("granitemoe", (), {}),
    "qwen3_next": ("qwen3_next", (), _HYBRID),
    "flash-next": ("qwen4_exp", (), _HYBRID),
    "mamba": ("granitemoehybrid", (), {}),
    "glm4_moe": ("glm4_moe", (), {"num_hidden_layers": 4}),
    "latent": ("deepseek_v3", (), {"num_key_value_heads": 8}),
    "deepseek_v4": ("deepseek_v4", (), {"o_groups": 8, "num_hidden_layers": 3}),
    "glm5": ("glm5_next", (), {"num_key_value_heads": 8, "linear_num_heads": 8}),
    "gemma4": ("gemma4", (), {}),
    "minimax_m2": ("minimax_m2", (), {}),
    "nemotron_h": ("nemotron_h", (), {"mamba_num_heads": 16, "n_groups": 8}),
    "llama": ("llama", (), {}),
    "qwen3": ("qwen3", (), {}),
    "gpt-oss": ("gpt_oss", (Mxfp4(), EXPERTS), {"intermediate_size": 160}),
    "fp8": (
        "qwen3_5_moe",
        (Fp8((128, 128)),),
        _HYBRID | _WIDE | {"shared_expert_intermediate_size": 256, "linear_value_head_dim": 32},
    ),
    "awq": ("qwen3_moe", (Awq(group=64),), _WIDE),
    "mixed": ("qwen3_moe", (Awq(group=64), r"layers\.[1-9]\.mlp\.experts"), _WIDE),
    "w8a16": ("qwen3_moe", (PackQuantized(bits=8, group=-1),), {}),
}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives a model's folder and its oracle."""

    @cache
    def build(name, **more):
        (family, layout, sizes), folder = MODELS[name], tmp_path_factory.mktemp(name)
        return folder, (save_quantised if layout else save_tiny)(
            family, folder, *layout, **_HEADS | sizes | more
        )

    return build
