"""Every weight of a model, as transformers holds it and as the reader delivers it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import torch

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import WHOLE
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.reference.codecs import dequantised


def gain(norm):
    """Of the module's output, so that it includes any 1 that the family adds."""
    return norm(torch.full_like(norm.weight, 2.0**20))


def latent_weights(attention):
    heads = attention.kv_b_proj.weight.unflatten(0, (attention.num_heads, -1))
    keys, values = heads.split([attention.qk_nope_head_dim, attention.v_head_dim], dim=1)
    return {
        "qkv": torch.cat([attention.q_a_proj.weight, attention.kv_a_proj_with_mqa.weight]),
        "query_norm": gain(attention.q_a_layernorm),
        "query_up": attention.q_b_proj.weight,
        "latent_norm": gain(attention.kv_a_layernorm),
        "latent_keys": keys.flatten(0, 1),
        "latent_values": values.flatten(0, 1),
        "attention_out": attention.o_proj.weight,
    }


def attention_weights(attention):
    if hasattr(attention, "kv_b_proj"):
        return latent_weights(attention)

    def qkv(kind):
        modules = attention.q_proj, attention.k_proj, attention.v_proj or attention.k_proj
        query, key, value = (getattr(module, kind) for module in modules)
        heads = attention.config.num_attention_heads
        query, *gate = query.unflatten(0, (heads, -1, attention.head_dim)).unbind(1)
        return torch.cat([query.flatten(0, 1), key, value, *(rows.flatten(0, 1) for rows in gate)])

    own = {"qkv": qkv("weight"), "attention_out": attention.o_proj.weight}
    if attention.q_proj.bias is not None:
        own["qkv_bias"] = qkv("bias")
    if attention.o_proj.bias is not None:
        own["attention_out_bias"] = attention.o_proj.bias
    if attention.config.model_type == "minimax_m2":
        own["joint_norm"] = torch.cat([gain(attention.q_norm), gain(attention.k_norm)])
    elif hasattr(attention, "q_norm"):
        own |= {"q_norm": gain(attention.q_norm), "k_norm": gain(attention.k_norm)}
    if indexer := getattr(attention, "indexer", None):
        own |= {f"index_{letter}_norm": gain(getattr(indexer, f"{letter}_layernorm")) for letter in "qk"}
        own["index_qk"] = indexer.index_qk_proj.weight
    return own


def recurrent_weights(mixer):
    own = {
        "conv": mixer.conv1d.weight[:, 0],
        "decay_log": mixer.A_log,
        "step_bias": mixer.dt_bias,
        "recurrent_norm": mixer.norm.weight,
        "recurrent_out": mixer.out_proj.weight,
    }
    if hasattr(mixer, "in_proj_qkv"):
        rows = [getattr(mixer, f"in_proj_{name}").weight for name in ("qkv", "z", "a", "b")]
    elif hasattr(mixer, "in_proj_qkvz"):
        parts = mixer.fix_query_key_value_ordering(
            mixer.in_proj_qkvz.weight.T[None], mixer.in_proj_ba.weight.T[None]
        )
        *qkvz, b, a = (part[0].flatten(1).T for part in parts)
        rows = [*qkvz, a, b]
    else:
        keys = mixer.n_groups * mixer.ssm_state_size
        x, b, c = torch.arange(mixer.conv_dim).split([mixer.intermediate_size, keys, keys])
        order = torch.cat([c, b, x])
        z, channels, dt = mixer.in_proj.weight.split(
            [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
        )
        rows = [channels[order], z, dt]
        own |= {"conv": own["conv"][order], "skip": mixer.D}
        if mixer.conv1d.bias is not None:
            own["conv_bias"] = mixer.conv1d.bias[order]
    return own | {"recurrent_in": torch.cat(rows)}


def stream_weights(gates, name):
    down = [gates.input_mix_weight_down, *filter(None, [gates.block_inject_weight])]
    return {
        f"{name}_norm": gain(gates.hc_norm),
        f"{name}_gates_down": torch.cat([each.weight for each in down]),
        f"{name}_gates_up": gates.input_mix_weight_up.weight,
    }


def ngram_weights(ple):
    own = {f"ngram_{name}_norm": gain(getattr(ple, f"norm_{name}")) for name in ("key", "query", "conv")}
    projections = torch.cat([ple.key_proj.weight, ple.value_proj.weight])
    return own | {"ngram_in": projections, "ngram_conv": ple.conv1d.weight[:, 0]}


def expert_weights(experts, index):
    gate_up, down = experts.gate_up_proj[index], experts.down_proj[index]
    if not hasattr(experts, "down_proj_bias"):
        return {"gate_up": gate_up, "down": down}
    bias = experts.gate_up_proj_bias[index]
    return {
        "gate_up": torch.cat([gate_up.T[::2], gate_up.T[1::2]]),
        "down": down.T,
        "gate_up_bias": torch.cat([bias[::2], bias[1::2]]),
        "down_bias": experts.down_proj_bias[index],
    }


def stored_values(model):
    """A projection that gives both keys and values counts twice."""
    buffers = ("e_score_correction_bias", "layer_scalar")
    others = [values for name, values in model.named_buffers() if name.endswith(buffers)]
    others += [each.k_proj.weight for each in model.modules() if getattr(each, "v_proj", True) is None]
    on_disk = sum(values.numel() for name, values in model.named_parameters() if "ngram_embedding" in name)
    return model.num_parameters() + sum(values.numel() for values in others) - on_disk


def sandwich_weights(layer):
    """Gemma's, besides its attention, its plain MLP and its experts."""
    return {
        "attention_output_norm": gain(layer.post_attention_layernorm),
        "mlp_norm": gain(layer.pre_feedforward_layernorm),
        "mlp_output_norm": gain(layer.post_feedforward_layernorm),
        "shared_output_norm": gain(layer.post_feedforward_layernorm_1),
        "experts_norm": gain(layer.pre_feedforward_layernorm_2),
        "experts_output_norm": gain(layer.post_feedforward_layernorm_2),
        "router_norm": layer.router.scale,
        "router": layer.router.proj.weight,
        "expert_scales": layer.router.per_expert_scale,
        "layer_scale": layer.layer_scalar,
    }


def nemotron_weights(model):
    text = model.model
    weights = {
        "embedding": text.embeddings.weight,
        "final_norm": gain(text.norm_f),
        "head": model.lm_head.weight,
    }
    for index, layer in enumerate(text.layers):
        mixer = layer.mixer
        if layer.block_type.endswith("attention"):
            own = recurrent_weights(mixer) if hasattr(mixer, "conv1d") else attention_weights(mixer)
            own["attention_norm"] = gain(layer.norm)
        else:
            mlp = getattr(mixer, "shared_experts", mixer)
            own = {
                "mlp_norm": gain(layer.norm),
                "mlp_gate_up": mlp.up_proj.weight,
                "mlp_down": mlp.down_proj.weight,
            }
        if layer.block_type == "moe":
            own |= {"router": mixer.gate.weight, "router_bias": mixer.gate.e_score_correction_bias}
            own |= {"latent_in": mixer.fc1_latent_proj.weight, "latent_out": mixer.fc2_latent_proj.weight}
            for name, stack in ("gate_up", mixer.experts.up_proj), ("down", mixer.experts.down_proj):
                weights |= {(index, expert, name): matrix for expert, matrix in enumerate(stack)}
        weights |= {f"layers.{index}.{name}": weight for name, weight in own.items()}
    return weights


def oracle(model):
    """Dense weights by the decoder's names, and experts by (layer, expert, matrix)."""
    if model.config.model_type == "nemotron_h":
        return nemotron_weights(model)
    text = getattr(model.model, "language_model", model.model)
    streams = getattr(text, "hyper_connection_mixer", None)
    weights = {"embedding": text.embed_tokens.weight}
    weights |= stream_weights(streams, "final") if streams else {"final_norm": gain(text.norm)}
    if not model.config.tie_word_embeddings:
        weights["head"] = model.lm_head.weight
    for index, layer in enumerate(text.layers):
        if streams:
            own = stream_weights(layer.attn_hyper_connection, "attention")
            own |= stream_weights(layer.mlp_hyper_connection, "mlp")
            own |= ngram_weights(layer.ple) if layer.ple else {}
        else:
            own = {
                "attention_norm": gain(layer.input_layernorm),
                "mlp_norm": gain(layer.post_attention_layernorm),
            }
        mixer = getattr(layer, "linear_attn", None) or getattr(layer, "mamba", None)
        own |= recurrent_weights(mixer) if mixer else attention_weights(layer.self_attn)
        if shared := getattr(layer, "shared_mlp", None):
            own |= {"mlp_gate_up": shared.input_linear.weight, "mlp_down": shared.output_linear.weight}
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        if hasattr(block, "experts"):
            own["router"] = (block.gate if hasattr(block, "gate") else block.router).weight
            for expert in range(len(own["router"])):
                weights |= {(index, expert, k): v for k, v in expert_weights(block.experts, expert).items()}
            if model.config.model_type == "gpt_oss":
                own |= {"router_bias": block.router.bias, "sinks": layer.self_attn.sinks}
        if hasattr(layer, "experts"):
            own |= sandwich_weights(layer)
            for expert in range(len(own["router"])):
                weights |= {(index, expert, k): v for k, v in expert_weights(layer.experts, expert).items()}
        if hasattr(block, "e_score_correction_bias"):
            own["router_bias"] = block.e_score_correction_bias
        if hasattr(block, "shared_experts"):
            own["router_bias"], block = block.gate.e_score_correction_bias, block.shared_experts
        if hasattr(block, "shared_expert"):
            own["shared_gate"] = block.shared_expert_gate.weight
        if hasattr(mlp := getattr(block, "shared_expert", block), "up_proj"):
            own["mlp_gate_up"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            own["mlp_down"] = mlp.down_proj.weight
        weights |= {f"layers.{index}.{name}": weight for name, weight in own.items()}
    return weights


def read_all(source, shard=WHOLE, dtype=torch.float32, device="cpu"):
    """What a source, or the checkpoint at a path, delivers: dequantised, and named as by `oracle`."""
    source = Checkpoint(source) if isinstance(source, str) else source
    spec, type_name = slice_spec(source.spec(), shard.size), str(dtype).removeprefix("torch.")
    pages = dict(zip(spec.expert_layers, spec.page_layouts(type_name), strict=True))

    def dirty(size):
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)

    with closing(source.open(shard)) as weights, ThreadPoolExecutor(3) as threads:
        out, reads = {}, []
        # As an engine does it: the targets are made in inference mode, and other threads fill them.
        with torch.inference_mode():
            for name, shape in spec.dense_shapes().items():
                parts = tuple(
                    Matrix(part, dirty(part.nbytes)) for part in weights.dense_parts(name, type_name)
                )
                out[name] = parts or torch.full(shape, torch.nan, dtype=dtype, device=device)
                reads.append(
                    threads.submit(weights.read_parts if parts else weights.read_dense, name, out[name])
                )
            for key in product(spec.expert_layers, range(spec.num_experts)):
                expert = Expert.at(dirty(pages[key[0]].nbytes), pages[key[0]])
                out |= {(*key, name): part for name, part in expert._asdict().items() if part is not None}
                reads.append(threads.submit(weights.read_expert, *key, expert))
        for read in reads:
            read.result()
    return {key: _values(weight) for key, weight in out.items()}


def _values(weight):
    if isinstance(weight, Matrix):
        return dequantised(weight)
    return torch.cat([dequantised(part) for part in weight]) if isinstance(weight, tuple) else weight
