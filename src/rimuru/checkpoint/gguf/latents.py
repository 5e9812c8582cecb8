"""The keys of models with latent attention, which llama.cpp describes as attention with one wide KV head."""

from typing import Any

from rimuru.models.config_values import MAX_WIDTH, ConfigValues

YARN_WEIGHT = "rope.scaling.yarn_log_multiplier"
# By the size of the vocabulary: what the early files of a model leave out.
_OMITTED: dict[int, dict[str, Any]] = {
    129_280: {"expert_group_count": 8, "expert_group_used_count": 4},  # DeepSeek-V3
    154_880: {"expert_gating_func": 2},  # GLM-4.7-Flash
}


def latent_config(own: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """What to change in `config`. `own` has only the keys that the file states."""
    values = ConfigValues(own, _OMITTED.get(config["vocab_size"], {}))
    if values.get("expert_gating_func") != 2:
        raise values.invalid("expert_gating_func", "2, since DeepSeek-V2's softmax router is not supported")
    # Files from before April 2025 describe the expanded heads under the usual keys.
    ending = "_mla" if values.is_set("attention.key_length_mla") else ""
    tail = values.count("rope.dimension_count", MAX_WIDTH, least=0)
    scaling = config["rope_scaling"]
    if scaling and values.get(YARN_WEIGHT):  # a tenth of `mscale_all_dim`, which `mscale` is taken to equal
        scaling = scaling | dict.fromkeys(
            ("mscale", "mscale_all_dim"), round(10 * values.scale(YARN_WEIGHT), 6)
        )
    return {
        "q_lora_rank": values.get("attention.q_lora_rank") or None,
        "qk_nope_head_dim": values.count(f"attention.key_length{ending}", MAX_WIDTH) - tail,
        "qk_rope_head_dim": tail,
        "v_head_dim": values.get(f"attention.value_length{ending}"),
        "partial_rotary_factor": 1.0,
        "rope_scaling": scaling,
        "n_group": values.get("expert_group_count") or 1,
        "topk_group": values.get("expert_group_used_count") or 1,
    }


def glm5_config(values: ConfigValues, recurrent: list[bool]) -> dict[str, Any]:
    """What GLM-5.3-Flash's files list by layer."""
    kinds = values.get(key := "attention.indexer.types")
    if not all(kinds if isinstance(kinds, list) else [kinds is not False]):
        raise values.invalid(key, "all true, since every layer must have its own indexer")
    limits = [values.get(f"swiglu_clamp_{part}") for part in ("exp", "shexp")]
    limits = [each for own in limits if own is not None for each in (own if isinstance(own, list) else [own])]
    if len(set(limits)) != 1:
        raise values.invalid("swiglu_clamp_exp", "one limit for all layers, and for shared experts too")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "swiglu_limit": limits[0],
    }
