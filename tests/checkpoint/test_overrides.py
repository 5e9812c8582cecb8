import json
import pickle

import pytest

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.errors import StartupError
from tests.support.specs import first

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
TEXT = {"max_position_embeddings": 4096, "rope_parameters": ROPE, "eos_token_id": 7, "dtype": "float16"}
NESTED = {"model_type": "qwen3_5_moe", "text_config": TEXT, "tie_word_embeddings": False}
FLAT = {"model_type": "qwen3_moe", "max_position_embeddings": 4096, "rope_theta": 1e7, "rope_scaling": None}


@pytest.fixture
def overridden(tmp_path):
    def make(config, overrides):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return pickle.loads(pickle.dumps(Checkpoint(str(tmp_path), overrides=overrides)))

    return make


@pytest.mark.parametrize("config", [NESTED, FLAT, TEXT | {"model_type": "qwen3_next"}])
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 2}},
        {"rope_parameters": YARN},
        {"text_config": {"rope_parameters": YARN}},
    ],
)
def test_yarn_is_added_under_any_spelling_and_keeps_the_base(overridden, config, overrides):
    spec = overridden(config, overrides).spec()
    assert (spec.max_positions, first(spec).rope.theta) == (8192, 1e7)
    assert first(spec).rope.scaling.attention_factor > 1


def test_a_recipe_may_restate_what_the_config_says(overridden):
    assert (
        first(
            overridden(NESTED, {"text_config": {"rope_parameters": ROPE | YARN}}).spec()
        ).rope.scaling.factor
        == 4
    )


def test_null_takes_scaling_away(overridden):
    assert (
        first(overridden(FLAT | {"rope_scaling": YARN}, {"rope_scaling": None}).spec()).rope.scaling is None
    )


def test_keys_reach_the_level_at_which_the_config_has_them(overridden):
    assert overridden(NESTED, None).end_tokens() == {7}
    changes = {"dtype": "float32", "eos_token_id": 9, "text_config": {"tie_word_embeddings": True}}
    checkpoint = overridden(NESTED, changes)
    assert (checkpoint.spec().dtype, checkpoint.spec().tied_head, checkpoint.end_tokens()) == (
        "float32",
        True,
        {9},
    )


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (FLAT, {"rope_scalling": YARN}, "'rope_scalling', which would have no effect"),
        (FLAT, {"rope_scaling": YARN | {"beta_fats": 8}}, "'rope_scaling.beta_fats'"),
        (FLAT, {"rope_scaling": {"factor": 4}}, "'rope_scaling.factor'"),
        (
            FLAT,
            {"rope_scaling": YARN | {"original_max_position_embedding": 9}},
            "original_max_position_embedding'",
        ),
        (FLAT, {"sliding_window": 100}, "'sliding_window'"),
        (NESTED, {"rope_theta": 5}, "'rope_theta'"),
        (NESTED, {"norm_topk_prob": False}, "'norm_topk_prob'"),
        (NESTED, {"vision_config": {"depth": 2}}, "'vision_config.depth'"),
        (NESTED, {"dtype": "float32", "text_config": {"dtype": "float16"}}, "'dtype' both at the top"),
        (FLAT, [], "give a JSON object"),
        (FLAT, {"text_config": None}, "give a JSON object"),
        (FLAT, json.loads('{"a":' * 20 + "1" + "}" * 20), "nests more than 8"),
        (FLAT, {"hidden_size": -1}, "hidden_size .* is -1.* --hf-overrides"),
    ],
)
def test_an_override_that_is_idle_or_wrong_is_named(overridden, config, overrides, message):
    with pytest.raises(StartupError, match=message):
        overridden(config, overrides)
