"""Tiny models as llama.cpp's converter would store them, written with the `gguf` package alone."""

import json
import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch

from tests.support import gguf_glm5
from tests.support.checkpoints import CHAT_TEMPLATE, END_TOKEN

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "qwen2_moe": "qwen2moe",
    "mixtral": "llama",
    "granitemoe": "granitemoe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen4_exp_text": "qwen4exp",
    "granitemoehybrid": "granitehybrid",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "deepseek_v3": "deepseek2",
    "glm5_next_text": "glm5-next",
    "gemma4_text": "gemma4",
    "minimax_m2": "minimax-m2",
    "nemotron_h": "nemotron_h_moe",
    "qwen3": "qwen3",
    "llama": "llama",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "rope.freq_base": "rope_theta",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "moe_latent_size": "moe_latent_size",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
_FLASH_NEXT_NAMES = {
    r".*ngram_embedding": "per_layer_token_embd",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"(?<=_)hc_norm": "norm",
    r"input_mix_weight_": "",
    r"block_inject_weight": "inject",
    r"self_attn\.(indexer\..)_layernorm": r"\1_norm",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
}


@dataclass
class Draft:
    """What a file will hold. Tensors are float32 arrays."""

    metadata: dict
    tensors: dict
    blocks: dict = field(default_factory=dict)  # (type, bytes) of those that are stored otherwise

    def quantise(self, pattern, kind):
        """`tensors` then holds what the matching matrices' blocks stand for."""
        kind = gguf.GGMLQuantizationType[kind]
        for name, values in self.tensors.items():
            if re.search(pattern, name) and name.endswith(".weight") and values.ndim > 1:
                self.store(name, kind, gguf.quants.quantize(values, kind))

    def store(self, name, kind, blocks):
        self.blocks[name] = kind, blocks
        self.tensors[name] = gguf.quants.dequantize(blocks, kind)

    def write(self, path, **splitting):
        """Returns the name of the file, or of its first part."""
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "none"), **splitting)
        for key, value in metadata.items():
            wide = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, _value_type(value), wide)
        for name, values in self.tensors.items():
            kind, stored = self.blocks.get(name, (None, values))
            writer.add_tensor(name, stored, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        first = writer.format_shard_names(path)[0]
        writer.close()
        return str(first)


def _value_type(value):
    if type(value) is int and value >= 0:
        return gguf.GGUFValueType.UINT32 if value < 1 << 32 else gguf.GGUFValueType.UINT64
    return gguf.GGUFValueType.get_type(value)


def vocabulary_of(tokenizer_json, pre="gpt-2"):
    stored = json.loads(tokenizer_json)
    added = {token["content"]: token["id"] for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["model"]["merges"]],
    }


def convert(folder, model):
    """Of what `save_tiny` has saved and returned."""
    config = model.config.get_text_config()
    architecture = ARCHITECTURES[config.model_type]
    # The package has not heard of these two yet.
    known = {"qwen4exp": "qwen35moe", "glm5-next": "deepseek2"}.get(architecture, architecture)
    numbered = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(numbered, config.num_hidden_layers)
    tensors = {}
    for name, values in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        name = name.replace("language_model.", "")
        if architecture == "glm5-next" and (
            (parts := gguf_glm5.own_tensors(name, values)) or "visual" in name
        ):
            tensors |= {own: part.numpy().copy() for own, part in parts.items()}
            continue
        if re.search(r"hyper_connection|\.indexer\.|\.ple\.", name):
            tensors |= {own: part.numpy().copy() for own, part in _of_flash_next(name, values, config)}
            continue
        converted = _of_nemotron if config.model_type == "nemotron_h" else _converted
        for own, part in converted(name, values, config, known):
            own = own if own.startswith("blk.") else names.get_name(own, try_suffixes=(".weight", ".bias"))
            assert own, name
            tensors[own] = np.ascontiguousarray(part.numpy())
    if architecture == "gemma4":
        turns = model.model.rotary_emb.full_attention_inv_freq > 0
        tensors["rope_freqs.weight"] = torch.where(turns, 1.0, 1e30).numpy()
    elif _rope(config)["rope_type"] == "llama3":
        frequencies = model.model.rotary_emb.inv_freq
        steps = torch.arange(len(frequencies)) / len(frequencies)
        tensors["rope_freqs.weight"] = (config.rope_parameters["rope_theta"] ** -steps / frequencies).numpy()
    settings = _settings(config, architecture)
    if architecture == "glm5-next":
        settings |= gguf_glm5.settings(config)
    if architecture == "qwen4exp":
        settings |= _flash_next_settings(model)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= vocabulary_of((folder / "tokenizer.json").read_text())
    metadata |= {"tokenizer.ggml.eos_token_id": END_TOKEN, "tokenizer.chat_template": CHAT_TEMPLATE}
    return Draft({"general.architecture": architecture} | metadata, tensors)


def _rope(config):
    return getattr(config, "rope_parameters", {"rope_type": "default"})


def _settings(config, architecture):
    rope = _rope(config)
    given = {key: value for key, value in (config.to_dict() | rope).items() if value is not None}
    own = {key: given[name] for key, names in _KEYS.items() for name in names.split() if name in given}
    if "partial_rotary_factor" in given:
        own["rope.dimension_count"] = int(config.head_dim * given["partial_rotary_factor"])
    if architecture == "gemma4":
        layers = list(config.per_layer_config)
        own |= {
            "attention.sliding_window_pattern": ["sliding" in kind for kind in config.layer_types],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.key_length": layers[-1].head_dim,
            "attention.key_length_swa": layers[0].head_dim,
            "rope.freq_base": rope["full_attention"]["rope_theta"],
            "embedding_length_per_layer_input": 0,
        }
    elif rope["rope_type"] == "yarn":
        own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "kv_lora_rank" in given:
        own |= _latent_settings(config)
        if "mscale_all_dim" in rope:
            own["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if "linear_value_head_dim" in given:
        own["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
    if architecture == "granitehybrid":
        heads = [config.num_key_value_heads * ("full" in kind) for kind in config.layer_types]
        own |= {"attention.head_count_kv": heads, "ssm.inner_size": config.mamba_expand * config.hidden_size}
        own["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    if architecture == "nemotron_h_moe":
        own |= {"block_count": len(config.layer_types), "rope.dimension_count": 84}
        own["attention.head_count_kv"] = [
            config.num_key_value_heads * ("full" in kind) for kind in config.layer_types
        ]
        own["ssm.inner_size"] = config.mamba_num_heads * config.mamba_head_dim
    return own


def _latent_settings(config):
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "expert_gating_func": 2,
    }


def _flash_next_settings(model):
    config = model.config
    (layer,) = (number - 1 for number in config.ple_layer_ids)
    hashes = model.model.layers[layer].ple.ple_embedding
    ratios = [config.indexer_compress_ratio * ("sparse" in kind) for kind in config.layer_types]
    return {
        "attention.compress_ratios": ratios,
        "embedding_length_per_layer_input": hashes.ngram_embedding.embedding_dim,
        "ple.layers": [layer],
        "ple.eos_token_id": config.eos_token_id,
        "ple.layer_multipliers": hashes.layer_multipliers.tolist(),
        "ple.head_offsets": hashes.head_offsets,
        "ple.head_vocab_sizes": hashes.head_vocab_sizes,
    }


def _of_flash_next(name, values, config):
    """The tensors that Qwen3.5 lacks, under the file's names."""
    name = name.replace("model.layers", "blk")
    if "index_qk_proj" in name:
        parts = values.tensor_split([-config.indexer_head_dim])
        return [
            (name.replace("self_attn.", "").replace("index_qk", own), part)
            for own, part in zip("qk", parts, strict=True)
        ]
    for pattern, own in _FLASH_NEXT_NAMES.items():
        name = re.sub(pattern, own, name)
    return [(name, (values + ("norm" in name)).squeeze())] if values.is_floating_point() else []


def _of_nemotron(name, values, config, _):
    if re.search(r"[qk]_proj", name):
        values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if name.endswith(("A_log", ".D")):
        values = (-values.exp() if "A_log" in name else values)[:, None]
    if name.endswith("mixer.norm.weight"):
        values = values.view(config.n_groups, -1)
    name = re.sub(r"model.layers(.\d+.)mixer.experts.(\w+)_proj", r"blk\1ffn_\2_exps.weight", name)
    name = name.replace("model.", "backbone.")
    name = name.replace("dt_bias", "dt.bias").replace("correction_bias", "correction.bias")
    yield name, values.squeeze() if "conv1d" in name else values


def _converted(name, values, config, architecture):
    """Yields tensors, under the file's names or under those that the `gguf` package maps to them."""
    block = "blk.{}.".format(*re.findall(r"\d+", name)) if ".layers." in name else ""
    if match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$|shared_mlp\.(input|output)", name):
        kind, group = "bias" if match[2] else "weight", "shexp" if match[3] else "exps"
        if architecture == "gpt-oss":
            values = values.mT if kind == "weight" else values
            halves = values[:, ::2], values[:, 1::2]
        else:
            halves = values.chunk(2, dim=-2)
        is_down = (match[1] or match[3]) in ("down", "output")
        for matrix, part in zip(
            *((["down"], [values]) if is_down else (["gate", "up"], halves)), strict=True
        ):
            yield f"{block}ffn_{matrix}_{group}.{kind}", part
    elif match := re.search(r"(router\.scale)|(per_expert_scale)|layer_scalar", name):
        scales = {1: "ffn_gate_inp.scale", 2: "ffn_down_exps.scale", None: "layer_output_scale.weight"}
        yield block + scales[match.lastindex], values
    elif re.search(r"(gate|router|router\.proj)\.weight$", name) and "shared" not in name:
        yield block + "ffn_gate_inp.weight", values
    elif name.endswith("mlp.e_score_correction_bias"):
        yield block + "exp_probs_b.bias", values
    elif match := re.search(r"mlp\.(gate|up|down)_proj", name):
        yield f"{block}ffn_{match[1]}.weight", values
    elif "kv_b_proj" in name:
        heads = values.unflatten(0, (config.num_attention_heads, -1))
        yield block + "attn_k_b.weight", heads[:, : config.qk_nope_head_dim].mT
        yield block + "attn_v_b.weight", heads[:, config.qk_nope_head_dim :]
    elif "in_proj_qkvz" in name:
        keys = config.linear_key_head_dim
        rest = (len(values) // config.linear_num_key_heads - 2 * keys) // 2
        runs = values.unflatten(0, (config.linear_num_key_heads, -1)).split([keys, keys, rest, rest], dim=1)
        yield block + "attn_qkv.weight", torch.cat([run.flatten(0, 1) for run in runs[:3]])
        yield block + "attn_gate.weight", runs[3].flatten(0, 1)
    else:
        if architecture == "qwen35moe" and "linear_attn" in name and not name.endswith("norm.weight"):
            values = _tiled(name, values, config)
        if architecture.startswith(("llama", "granite")) and re.search(r"[qk]_proj", name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            values = values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture in ("qwen3next", "qwen35moe") and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            values = values + 1
        if name.endswith("A_log"):
            values = -values.exp()
        if name.endswith(("mamba.A_log", "mamba.D", "mamba.norm.weight")):
            values = values.view(config.mamba_n_groups if "norm" in name else len(values), -1)
        if "conv1d" in name or "shared_expert_gate" in name:
            values = values.squeeze()
        if name.endswith("post_attention_layernorm.weight"):
            late = architecture in ("qwen3next", "qwen35moe", "gpt-oss", "glm4moe", "gemma4")
            name = block + ("post_attention_norm.weight" if late else "ffn_norm.weight")
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        yield name.replace("sinks", "sinks.weight"), values


def _tiled(name, values, config):
    if "out_proj" in name:
        return _tiled("", values.T, config).T
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
    members = config.linear_num_value_heads // config.linear_num_key_heads
    heads = values[keys:].unflatten(0, (config.linear_num_key_heads, members, -1))
    return torch.cat([values[:keys], heads.transpose(0, 1).flatten(0, 2)])
