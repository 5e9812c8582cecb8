"""Turns a GGUF header into the config.json that the model had, so that its family can wire it."""

import logging
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rimuru.checkpoint.gguf.architectures import ARCHITECTURES, KEY_DEFAULTS, KEYS, YARN_KEYS, Architecture
from rimuru.checkpoint.gguf.header import Header
from rimuru.checkpoint.gguf.latents import glm5_config, latent_config
from rimuru.checkpoint.gguf.ngrams import ngram_config
from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ConfigValues

logger = logging.getLogger(__name__)

# Keys that would change the results, with the values that do not. An architecture that reads one is exempt.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.rope_pattern": (),
    "attention.temperature_scale": (0,),
    "pooling_type": (-1, 0),
    "hidden_activation": ("silu", "swish"),
    "expert_weights_scale": (0, 1),
    "norm_top_k_prob": (True,),  # Ollama's key
    "rope.scale_linear": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def read_architecture(header: Header, model: str) -> Architecture:
    metadata = header.metadata
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model" or name == "clip":
        raise StartupError(
            f"{model} holds no language model, but {reprlib.repr(name if kind == 'model' else kind)}: "
            "give the model's own file"
        )
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise StartupError(
            f"{model} has the architecture {reprlib.repr(name)}, which is not supported: "
            f"use a GGUF file of one of {', '.join(ARCHITECTURES)}"
        )
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise StartupError(f"{model} holds rotated weights (prism.hadamard): use another release")
    if "blk.0.ffn_gate.0.weight" in header.tensors:
        raise StartupError(
            f"{model} has a tensor for each expert, as files had until April 2024: use a newer conversion"
        )
    if name == "gptoss" and "blk.0.ffn_gate_up_exps.weight" in header.tensors:
        raise StartupError(
            f"{model} interleaves its experts' gates and ups, as Ollama's first gpt-oss did: "
            "use a newer conversion"
        )
    architecture = ARCHITECTURES[name]
    reordered = metadata.get(f"{name}.ssm.v_head_reordered", architecture.tiled)  # Ollama's key
    return architecture._replace(tiled=reordered is True)


def own_keys(header: Header) -> dict[str, Any]:
    """The architecture's, without its name."""
    prefix = f"{header.metadata['general.architecture']}."
    return {
        key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)
    }


def read_config(header: Header, architecture: Architecture) -> dict[str, Any]:
    """It has the keys of every family. Widths and switches come from the tensors, as files omit them."""
    values = ConfigValues(_one_for_all_layers(own_keys(header)), architecture.defaults, KEY_DEFAULTS)
    _require_neutral(values, architecture)
    hidden = values.count("embedding_length", MAX_WIDTH)
    values = values.over({"attention.key_length": hidden // values.count("attention.head_count", MAX_HEADS)})
    values = values.over({"attention.head_count_kv": values.get("attention.head_count")})
    head_size = values.count("attention.key_length", MAX_WIDTH)
    values = values.over({"rope.dimension_count": head_size, "attention.scale": head_size**-0.5})
    if architecture.family == "nemotron_h":  # which has no RoPE, and files state a count that fits no head
        values = values.under({"rope.dimension_count": head_size})
    blocks = values.count("block_count", MAX_LAYERS)
    layers = range(blocks - _draft_blocks(values, blocks, header))

    def has(name: str) -> list[bool]:
        return [f"blk.{layer}.{name}" in header.tensors for layer in layers]

    def width(name: str) -> int | None:
        found = (header.tensors.get(f"blk.{layer}.{name}.weight") for layer in layers)
        return next((tensor.shape[-1] for tensor in found if tensor), None)

    embedding = header.tensors.get("token_embd.weight")
    dense = values.get("expert_count") == 0 and architecture.dense_family
    config = {key: values.get(name) for key, name in (KEYS | dict(architecture.keys)).items()} | {
        "model_type": dense or architecture.family,
        "dtype": _dtype(header),
        "num_hidden_layers": len(layers),
        "num_nextn_predict_layers": blocks - len(layers),
        "vocab_size": embedding and embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("attention_bias", "qkv_bias"), any(has("attn_q.bias") + has("attn_qkv.bias"))),
        "use_qk_norm": any(has("attn_q_norm.weight")),
        "partial_rotary_factor": values.count("rope.dimension_count", head_size, least=0) / head_size,
        "rope_parameters": {"rope_type": "default"},
        "rope_scaling": _rope_scaling(values),
        "intermediate_size": width("ffn_down") or width("ffn_down_exps"),
        "moe_intermediate_size": width("ffn_down_exps"),
        "shared_intermediate_size": width("ffn_down_shexp"),
        "shared_expert_intermediate_size": width("ffn_down_shexp"),
        "mlp_only_layers": [layer for layer, plain in enumerate(has("ffn_down.weight")) if plain],
    }
    recurrent = has("ssm_a")
    if architecture.family == "glm5_next":
        config |= glm5_config(values, recurrent)
    elif any(recurrent):
        inner = values.count("ssm.inner_size", MAX_WIDTH)
        config |= {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
            "linear_value_head_dim": inner // values.count("ssm.time_step_rank", MAX_HEADS),
            "mamba_expand": inner // hidden,
            "mamba_conv_bias": any(has("ssm_conv1d.bias")),
            "position_embedding_type": "rope" if values.switch("rope.scaling.finetuned") else "nope",
        }
    if "kv_lora_rank" in architecture.keys:
        config |= latent_config(own_keys(header), config)
    if architecture.family == "gemma4":
        config |= _by_layer_type(values, len(layers))
        config["attention_k_eq_v"] = not (has("attn_v.weight")[-1] or has("attn_qkv.weight")[-1])
        config["enable_moe_block"] = values.get("expert_count") != 0
    if architecture.family == "nemotron_h":
        marks = zip(recurrent, has("attn_output.weight"), has("ffn_down_exps.weight"), strict=True)
        config |= {
            "hybrid_override_pattern": "".join("M*E-"[(*own, True).index(True)] for own in marks),
            "mamba_head_dim": config.get("linear_value_head_dim"),
            "moe_shared_expert_intermediate_size": width("ffn_down_shexp"),
        }
    if architecture.family == "qwen4_exp":
        config |= ngram_config(values, header.tensors)
    return config | dict(architecture.implied)


@contextmanager
def in_header_terms(model: str, architecture: Architecture) -> Iterator[None]:
    """Rewords errors that speak of a config.json."""
    names = KEYS | YARN_KEYS | dict(architecture.keys)
    try:
        yield
    except StartupError as error:
        text = re.sub(r"(\w+)(?= in config\.json)", lambda key: names.get(key[1], key[1]), str(error))
        raise StartupError(text.replace("in config.json", f"in {model}")) from None


def _draft_blocks(values: ConfigValues, blocks: int, header: Header) -> int:
    """Many files of DeepSeek-V4 state a draft layer that is not among their blocks.

    So the last blocks draft only if they have a draft head's own tensors, or none at all.
    """
    stated = values.count("nextn_predict_layers", blocks - 1, least=0)
    starts = tuple(f"blk.{block}." for block in range(blocks - stated, blocks))
    names = [name for name in header.tensors if name.startswith(starts)]
    return stated if not names or any(".nextn." in name or ".eh_proj" in name for name in names) else 0


def _by_layer_type(values: ConfigValues, layers: int) -> dict[str, Any]:
    """Where sliding and global layers differ. A tensor says how many of a global head's pairs turn."""
    slides, heads = (
        values.get(key := "attention.sliding_window_pattern"),
        values.get("attention.head_count_kv"),
    )
    if not isinstance(slides, list) or len(slides) != layers or slides[-1]:
        raise values.invalid(key, f"a list of {layers} switches, of which the last is off")
    heads = heads if isinstance(heads, list) else [heads] * layers
    if len(heads) != layers or len(set(zip(slides, heads, strict=True))) > len(set(slides)):
        raise values.invalid("attention.head_count_kv", "one count for sliding layers and one for the others")
    for key, size in (("count", "key_length"), ("count_swa", "key_length_swa")):
        if values.get(key := f"rope.dimension_{key}") not in (None, values.get(f"attention.{size}")):
            raise values.invalid(key, "the size of a head")
    sizes = {"head_dim": values.get("attention.key_length"), "num_key_value_heads": heads[-1]}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "num_key_value_heads": heads[slides.index(max(slides))],
        "per_layer_config": {str(layer): sizes for layer, each in enumerate(slides) if not each},
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": values.get("rope.freq_base_swa")},
            "full_attention": {"rope_type": "proportional", "rope_theta": values.get("rope.freq_base")},
        },
    }


def _one_for_all_layers(own: dict[str, Any]) -> dict[str, Any]:
    """Hybrids list their heads by layer, with 0 for recurrent ones."""
    for key in ("attention.head_count", "attention.head_count_kv"):
        if isinstance(own.get(key), list) and len(counts := set(own[key]) - {0}) == 1:
            own[key] = counts.pop()
    limits = own.get("swiglu_clamp_exp")  # likewise, and the shared expert must have the same
    if isinstance(limits, list) and len(set(limits)) == 1 and own.get("swiglu_clamp_shexp", limits) == limits:
        own["swiglu_clamp_exp"] = limits[0]
    return own


def _require_neutral(values: ConfigValues, architecture: Architecture) -> None:
    gating = ConfigValues(architecture.defaults, KEY_DEFAULTS).get("expert_gating_func")
    for key, neutral in (_NEUTRAL | {"expert_gating_func": (0, gating)}).items():
        if values.is_set(key) and values.get(key) not in neutral and key not in architecture.keys.values():
            raise values.invalid(key, "absent, since it is not supported for this architecture")


def _rope_scaling(values: ConfigValues) -> dict[str, Any] | None:
    kind = values.get("rope.scaling.type") or "linear"
    if kind == "none" or (kind == "linear" and values.get("rope.scaling.factor") in (None, 0, 1)):
        return None
    if values.is_set(ambiguous := "rope.scaling.yarn_attn_factor"):
        logger.warning(
            "The file's %s may replace YaRN's attention factor or multiply it. As in llama.cpp, the usual "
            "factor applies, unless --hf-overrides gives an attention_factor in rope_scaling",
            ambiguous,
        )
    return {"rope_type": kind} | {
        key: values.get(name) for key, name in YARN_KEYS.items() if values.is_set(name)
    }


def _dtype(header: Header) -> str:
    """llama.cpp keeps activations in float32, so a file in F16 may be of a model that overflows float16."""
    return (
        "float32"
        if all(tensor.type.name in ("F32", "I32") for tensor in header.tensors.values())
        else "bfloat16"
    )
