import pytest

from rimuru.config import EngineConfig
from rimuru.errors import StartupError


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"device": "gpu"}, "--device"),
        ({"dtype": "int4"}, "--dtype"),
        ({"memory_policy": "best"}, "--memory-policy"),
        ({"expert_loading": None}, "--expert-loading"),
        ({"pool_memory": 0}, "--pool-memory"),
        ({"device_memory": 1.5}, "--device-memory"),
        ({"max_model_len": 1}, "--max-model-len"),
        ({"max_num_seqs": True}, "--max-num-seqs"),
        ({"cpu_threads": -1}, "--cpu-threads"),
        ({"seed": 1 << 64}, "--seed"),
        ({"speculative_config": {}, "speculation": False}, "--no-speculation"),
        ({"speculative_config": "mtp"}, "--speculative-config"),
        ({"speculative_config": {"num_speculative_tokens": 0}}, "leave the flag out"),
        ({"speculative_config": {"num_speculative_tokens": True}}, "num_speculative_tokens"),
        ({"speculative_config": {"prompt_lookup_min": 5, "prompt_lookup_max": 4}}, "prompt_lookup_min"),
        ({"expert_profile": ""}, "--expert-profile"),
        ({"save_expert_profile": True}, "--save-expert-profile"),
        ({"memory_policy": "threshold", "save_expert_profile": "hot"}, "--save-expert-profile"),
        ({"memory_policy": "fixed"}, "--resident-experts"),
        ({"resident_experts": 8}, "--memory-policy fixed"),
        ({"memory_policy": "resident", "expert_offload_limit": 4}, "--expert-offload-limit"),
    ],
)
def test_a_bad_setting_is_refused_by_its_flag(settings, flag):
    with pytest.raises(StartupError, match=flag):
        EngineConfig(**settings)


def test_zero_is_a_value_and_not_a_default():
    config = EngineConfig(cpu_threads=0, expert_offload_limit=0, seed=0, device="cuda:0")
    assert (config.cpu_threads, config.expert_offload_limit, config.seed) == (0, 0, 0)


def test_speculation_is_on_unless_it_is_turned_off():
    assert EngineConfig().speculates and not EngineConfig(speculation=False).speculates
    assert EngineConfig(speculation=True).speculates and EngineConfig(speculative_config={}).speculates
