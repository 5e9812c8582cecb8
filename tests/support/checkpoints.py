"""Tiny random checkpoints of every family, with the transformers model that is their oracle."""

import copy
import inspect
import string
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.initialization import no_init_weights

END_TOKEN = 299  # <|im_end|>, the last of the tokenizer's 300 ids

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# No two sizes that a transpose could confuse are equal.
_COMMON = {
    "vocab_size": 300,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}
_GRANITE = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "intermediate_size": 48,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0625,
    "logits_scaling": 6.0,
}
_GATED_DELTA = {
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 50_000.0,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "num_experts": 8,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 112,
}
_DENSE = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 80}
_LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 48,
    "intermediate_size": 80,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "moe_intermediate_size": 48,
}
_CONFIGS = {
    "qwen3_moe": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 8,
        "moe_intermediate_size": 48,
        "intermediate_size": 80,
        "norm_topk_prob": True,
        "rope_theta": 50_000.0,
    },
    "qwen2_moe": {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "num_experts": 8,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 112,
        "intermediate_size": 80,
        "mlp_only_layers": [1],
    },
    "mixtral": {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_local_experts": 8,
        "intermediate_size": 48,
    },
    "granitemoe": _GRANITE,
    "qwen3_5_moe": _GATED_DELTA,
    "qwen3_next": _GATED_DELTA
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "intermediate_size": 80},
    "qwen4_exp": {
        **_GATED_DELTA,
        "partial_rotary_factor": 0.25,
        "output_gate_type": "sigmoid",
        "hc_lowrank": 24,
        "indexer_n_heads": 3,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_compress_ratio": 4,
        "indexer_budget": 12,  # so attention is sparse from 16 tokens on
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 200,
        "split_ngram_parts": 3,  # of which the last is shorter
    },
    "granitemoehybrid": {
        **_GRANITE,
        "num_hidden_layers": 4,
        "position_embedding_type": "nope",
        "shared_intermediate_size": 112,
        "mamba_n_heads": 8,  # of hidden_size / 4 values each
        "mamba_d_state": 32,
        "mamba_chunk_size": 32,
    },
    "gpt_oss": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_local_experts": 8,
        "intermediate_size": 48,
        "sliding_window": 12,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50_000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "glm4_moe": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "intermediate_size": 80,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": _LATENT,
    "deepseek_v3": {
        **_LATENT,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 32.0,
            "original_max_position_embeddings": 128,
            "mscale": 0.7,
            "mscale_all_dim": 0.7,
        },
    },
    "glm5_next": {
        **_LATENT,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "qk_rope_head_dim": 0,
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "index_n_heads": 3,
        "index_head_dim": 16,
        "index_kpool": 4,
        "index_topk": 12,  # so attention is sparse from 16 tokens on
        "swiglu_limit": 1.5,
        "hc_sinkhorn_iters": 3,
        "pad_token_id": None,
    },
    "gemma4": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_global_key_value_heads": 1,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "sliding_window": 37,  # two pages and part of a third
        "intermediate_size": 80,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 6.0,
    },
    "minimax_m2": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rotary_dim": 16,
        "partial_rotary_factor": 0.5,  # transformers 5.17 reads only this
        "num_local_experts": 8,
        "intermediate_size": 48,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "ME*-ME",
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "mamba_num_heads": 12,
        "mamba_head_dim": 8,
        "n_groups": 4,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "time_step_min": 0.3,  # above half of the steps, so that transformers 5.17's floor would show
        "intermediate_size": 80,
        "n_routed_experts": 8,
        "moe_latent_size": 32,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 112,
        "routed_scaling_factor": 2.5,
    },
    "deepseek_v4": {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "num_attention_heads": 4,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 96,
        "o_groups": 2,
        "o_lora_rank": 160,
        "sliding_window": 6,
        "rope_theta": 50.0,
        "compress_rope_theta": 800.0,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
        "index_n_heads": 3,
        "index_head_dim": 16,
        "index_topk": 3,  # so attention is sparse from 16 tokens on
        "n_routed_experts": 8,
        "moe_intermediate_size": 128,
        "num_hash_layers": 1,
        "swiglu_limit": 1.5,
        "hc_sinkhorn_iters": 3,
    },
    "qwen3": _DENSE | {"head_dim": 32},
    "llama": {
        **_DENSE,
        "tie_word_embeddings": True,
        "rope_parameters": {  # a head's eight pairs fall in all three bands
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    },
}
DENSE = ("qwen3", "llama")
_CHECKED_APART = ("deepseek_v4", "glm5_next")
FAMILIES = tuple(
    family for family in _CONFIGS if family not in (*DENSE, *_CHECKED_APART)
)  # those with experts
HYBRIDS = ("qwen3_5_moe", "qwen3_next", "granitemoehybrid")
# Flash-Next is slow to compare, so it skips their larger matrices. See tests/engine/test_flash_next.py.
ALL_HYBRIDS = (*HYBRIDS, "qwen4_exp")
NESTED = ("qwen3_5_moe", "qwen4_exp", "gemma4")  # whose releases have the language model inside another

_LOGIT_SPREAD = 2.0  # standard deviation of the router's logits and of the model's
_GAINS_ADD_ONE = ("qwen3_5", "qwen3_next", "qwen4_exp")
_VALUES_PER_DRAW = 1 << 22


def save_tiny(family, folder, *, seed=0, fused=False, **config_overrides):
    """Saves a checkpoint and its tokenizer in `folder`. Returns the model: float32, eval, eager attention.

    `fused` stores a layer's experts as two 3-D tensors, where the default is the family's published layout.
    With `dtype="bfloat16"` or `"float16"` the files hold that type, and the model holds the same values.
    A hybrid's even layers are recurrent, unless `layer_types` is given. Qwen3.5 has the published nesting
    of its config and names, though one matrix an expert by default, and the model is its text part.
    """
    stored = getattr(torch, config_overrides.pop("dtype", "float32"))
    settings = _COMMON | _CONFIGS[family] | config_overrides
    if family in ALL_HYBRIDS:
        kinds = ["linear_attention", "full_attention"] * settings["num_hidden_layers"]
        settings.setdefault("layer_types", kinds[: settings["num_hidden_layers"]])
    if family == "qwen4_exp":  # in the last recurrent layer
        settings.setdefault("ple_layer_ids", [settings["num_hidden_layers"] - 1 | 1])
    nested = family in NESTED
    config = AutoConfig.for_model(family + "_text" * nested, **copy.deepcopy(settings))
    kind = AutoModelForCausalLM
    if family == "glm5_next":  # its language model has a head only beside a tower
        tower = dict.fromkeys(("hidden_size", "intermediate_size", "projection_intermediate_size"), 32)
        tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
        kind, config = (
            AutoModelForImageTextToText,
            AutoConfig.for_model(family, text_config=settings, vision_config=tower),
        )
    with no_init_weights():
        model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager")
    use_plain_pytorch(model)
    model.tie_weights()
    model.eval().requires_grad_(False)
    _randomise(model, seed)
    _cast_weights(model, stored)
    prefix = "model.language_model." if nested else "model."
    weights = {name.replace("model.", prefix, 1): weight for name, weight in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights, save_original_format=not fused)
    del weights
    if nested:
        outer = {"text_config": model.config.to_dict(), "tie_word_embeddings": config.tie_word_embeddings}
        AutoConfig.for_model(family, **outer).save_pretrained(folder)
    _cast_weights(model, torch.float32)
    model.config.dtype = torch.float32
    _tokenizer().save_pretrained(folder)
    return model


def use_plain_pytorch(model):
    """transformers takes fla's kernels wherever they are installed. The oracle must share none with us."""
    module = inspect.getmodule(type(model))
    for name, function in list(vars(module).items()):
        if name.startswith(
            (
                "torch_chunk_",
                "torch_recurrent_",
                "causal_conv1d_",
                "mamba2_",
                "chunk_kimi_",
                "recurrent_kimi_",
            )
        ):
            setattr(module, name, inspect.unwrap(function))
    if model.config.model_type == "nemotron_h":  # 5.17 floors the step at `time_step_min`, as no release does
        for layer in model.model.layers:
            layer.mixer.time_step_limit = (0.0, torch.inf)
    for name, indexer in model.named_modules():
        if name.endswith(".indexer"):  # scores of 0 are common, and torch leaves the order of ties open
            indexer.forward = mock.patch.object(torch.Tensor, "topk", _earliest_top)(indexer.forward)


def _earliest_top(scores, count, dim):
    best = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, count) for each in best])


def _cast_weights(model, dtype):
    # `model.to` would round the rotary frequencies as well.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


def _randomise(model, seed):
    """Every piece has a generator of its own, so the result does not depend on the number of threads."""
    seeds = torch.Generator().manual_seed(seed)
    draws = [
        (piece, *_distribution(name, weight, model.config), int(torch.randint(1 << 31, (), generator=seeds)))
        for name, weight in (*model.named_parameters(), *model.named_buffers())
        if weight.is_floating_point() and not name.endswith(("inv_freq", "embed_scale"))
        for piece in weight.view(-1).split(_VALUES_PER_DRAW)
    ]

    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # some rows list an expert twice
            table.random_(model.config.n_routed_experts, generator=seeds)

    def draw(piece, mean, deviation, piece_seed):
        with torch.inference_mode():
            piece.normal_(mean, deviation, generator=torch.Generator().manual_seed(piece_seed))

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(draw, *zip(*draws, strict=True)))


def _distribution(name, weight, config):
    """The (mean, deviation) that keeps activations near one at any width, and the experts' part large."""
    embedding = 1 / getattr(config, "embedding_multiplier", 1.0)
    branch = 1 / getattr(config, "residual_multiplier", 1.0)
    unit = weight.shape[-1] ** -0.5
    added = float(config.model_type.startswith(_GAINS_ADD_ONE) and "linear_attn" not in name)
    if name.endswith("hc_norm.weight"):  # gates halve what is read
        return 2 * (_LOGIT_SPREAD if "mixer" in name else 1.0) - added, 0.4
    if "input_mix" in name or "block_inject" in name:
        return 0.0, 2.5 * unit
    if name.endswith(("_hc.scale", "hc_scale")):
        return 1.0, 0.2
    if name.endswith("ngram_embedding.weight"):
        return 0.0, 1.0
    if config.model_type == "gemma4_text":
        embedding = config.hidden_size**-0.5
        if name.endswith(("q_norm.weight", "k_norm.weight")):  # attention has no scale but these
            return len(weight) ** -0.25, 0.1
        if name.endswith(("_1.weight", "_2.weight", "scale", "layer_scalar")):
            return 1.0, 0.2
        if name.endswith("router.proj.weight"):
            return 0.0, _LOGIT_SPREAD
    if name in ("model.norm.weight", "model.norm_f.weight"):
        # Mixed signs, or a tied head would always predict the token that it has just read.
        head = embedding if config.tie_word_embeddings else unit
        return 0.0 - added, _LOGIT_SPREAD * getattr(config, "logits_scaling", 1.0) * unit / head
    if name.endswith("norm.weight") or ".ple.norm_" in name:
        return 1.0 - added, 0.2
    # With these two, a typical head's state fades by a thirtieth a token.
    if config.model_type == "glm5_next" and name.endswith((".A_log", ".dt_bias", "_ape")):
        return {"log": (0.0, 0.3), "ias": (-4.0, 2.0), "ape": (0.0, 1.0)}[name[-3:]]
    if name.endswith(".A_log"):
        return -2.5, 0.7
    if name.endswith(".dt_bias"):
        return -1.0, 0.5
    if name.endswith(".D"):
        return 1.0, 0.3
    if name.endswith(".sinks"):
        return 1.5, 1.0
    if config.model_type == "gpt_oss" and name.endswith("_proj"):
        # [expert, in, out]. One value in twelve passes each limit of 7, and the products are near 12.
        return 0.0, (5.0 if name.endswith("gate_up_proj") else 0.07) * weight.shape[1] ** -0.5
    if name.endswith("gate_up_proj_bias"):
        return 0.0, 1.0
    if name.endswith("bias"):
        return 0.0, 0.3
    if name.endswith(("embed_tokens.weight", "model.embeddings.weight")):
        return 0.0, embedding
    if name.endswith((".gate.weight", ".router.weight")):
        return 0.0, _LOGIT_SPREAD * unit
    if name.endswith("q_proj.weight") and hasattr(config, "attention_multiplier"):
        head_size = weight.shape[0] / config.num_attention_heads
        return 0.0, unit * head_size**-0.5 / config.attention_multiplier
    if name.endswith("experts.down_proj"):
        return 0.0, 1.5 * branch * unit
    if name.endswith(("o_proj.weight", "down_proj.weight", "out_proj.weight", "output_linear.weight")):
        return 0.0, branch * unit
    return 0.0, unit


def _tokenizer():
    """256 bytes, 41 merges and 3 special tokens. It adds no token of its own to a text."""
    pairs = "th he in er an re on at en nd ti es or te of"
    merges = [("Ġ", letter) for letter in string.ascii_lowercase] + [tuple(pair) for pair in pairs.split()]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )
