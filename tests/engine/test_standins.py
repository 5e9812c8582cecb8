"""Stand-ins with their published blocks at small widths still count: token t is followed by t + 1."""

from contextlib import closing

import pytest

from rimuru.checkpoint.standin import source, specs
from rimuru.engine.engine import Engine
from rimuru.models.registry import read_spec
from rimuru.sampling import SamplingParams
from rimuru.utils.units import MIB
from tests.support.engines import harsh_config, run

SMALL = {"vocab_size": 4096, "hidden_size": 256, "max_position_embeddings": 64}
WIDTHS = {
    "gemma-4-26b-a4b": {"intermediate_size": 64, "moe_intermediate_size": 64, "num_experts": 16}
    | {"num_hidden_layers": 2, "head_dim": 16, "global_head_dim": 32},
    "glm-5.3-flash": {"num_hidden_layers": 4}
    | dict.fromkeys(("num_attention_heads", "linear_num_heads", "index_n_heads"), 2)
    | dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_routed_experts"), 32),
    "nemotron-3-super-120b-a12b": {
        "hybrid_override_pattern": "ME*E",
        "mamba_num_heads": 8,
        "n_routed_experts": 32,
    }
    | dict.fromkeys(("moe_latent_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"), 64)
    | {"head_dim": 16, "ssm_state_size": 16},
}


@pytest.mark.parametrize("name", WIDTHS)
def test_the_stand_in_counts(monkeypatch, name):
    monkeypatch.setitem(source.SPECS, "small", read_spec(specs.CONFIGS[name] | SMALL | WIDTHS[name]))
    with closing(Engine(source.StandIn("standin:small"), harsh_config(pool_memory=16 * MIB))) as engine:
        (events,) = run(engine, [[7, 900]], SamplingParams(max_tokens=5, seed=0))
    assert [event.token for event in events] == [901, 902, 903, 904, 905]
