"""A quantised file gives the logits of its F32 copy. On a machine with a GPU these run on it."""

import pytest

from rimuru.kernels import native
from tests.support.engines import harsh_engine, run
from tests.support.gguf_files import convert
from tests.support.gguf_mixes import LIMITS, PROMPTS, REPLIES, WIDE, mixed_file
from tests.support.ranks import largest_difference

TOLERANCE = 2e-3  # on any log-probability, in float32
SETTINGS = LIMITS | {"pool_memory": 64 << 20}
OFFLOADED = {"memory_policy": "fixed", "resident_experts": 9, "expert_loading": "demand"}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    sizes = WIDE | {"num_hidden_layers": 3, "num_local_experts": 4, "num_experts": 4}
    return mixed_file(convert(*tiny("qwen3_5_moe", **sizes)), tmp_path_factory.mktemp("mixed"))


@pytest.mark.parametrize(
    ("lane", "settings"),
    [
        ("resident", {"memory_policy": "resident"}),
        ("fetch", OFFLOADED),
        ("stream", {"expert_loading": "stream"}),
        ("cpu", OFFLOADED | {"cpu_threads": 1}),
    ],
)
def test_every_lane(model, even_split, lane, settings):
    if lane == "cpu" and (reason := native.unavailable_reason()):
        pytest.skip(reason)
    path, expected = model
    with harsh_engine(path, **SETTINGS, **settings) as engine:
        assert largest_difference(run(engine, PROMPTS, REPLIES), expected) < TOLERANCE
        assert engine.stats().expert_uses[lane] > 0
