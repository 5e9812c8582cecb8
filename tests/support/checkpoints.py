"""Tiny random checkpoints of every family, with the transformers model that is their oracle."""

import string
from concurrent.futures import ThreadPoolExecutor

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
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
    "granitemoe": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "intermediate_size": 48,
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.0625,
        "logits_scaling": 6.0,
    },
}
FAMILIES = tuple(_CONFIGS)

_LOGIT_SPREAD = 2.0  # standard deviation of the router's logits and of the model's
_VALUES_PER_DRAW = 1 << 22


def save_tiny(family, folder, *, seed=0, fused=False, **config_overrides):
    """Saves a checkpoint and its tokenizer in `folder`. Returns the model: float32, eval, eager attention.

    `fused` stores a layer's experts as two 3-D tensors, where the default is the family's published layout.
    With `dtype="bfloat16"` or `"float16"` the files hold that type, and the model holds the same values.
    """
    stored = getattr(torch, config_overrides.pop("dtype", "float32"))
    config = AutoConfig.for_model(family, **_COMMON | _CONFIGS[family] | config_overrides)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.tie_weights()
    model.eval().requires_grad_(False)
    _randomise(model, seed)
    _cast_weights(model, stored)
    model.save_pretrained(folder, save_original_format=not fused)
    _cast_weights(model, torch.float32)
    model.config.dtype = torch.float32
    _tokenizer().save_pretrained(folder)
    return model


def _cast_weights(model, dtype):
    # `model.to` would round the rotary frequencies as well.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


def _randomise(model, seed):
    """Every piece has a generator of its own, so the result does not depend on the number of threads."""
    seeds = torch.Generator().manual_seed(seed)
    draws = [
        (piece, *_distribution(name, weight, model.config), int(torch.randint(1 << 31, (), generator=seeds)))
        for name, weight in model.named_parameters()
        for piece in weight.view(-1).split(_VALUES_PER_DRAW)
    ]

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
    if name == "model.norm.weight":
        # Mixed signs, or a tied head would always predict the token that it has just read.
        head = embedding if config.tie_word_embeddings else unit
        return 0.0, _LOGIT_SPREAD * getattr(config, "logits_scaling", 1.0) * unit / head
    if name.endswith("norm.weight"):
        return 1.0, 0.2
    if name.endswith(".bias"):
        return 0.0, 0.3
    if name.endswith("embed_tokens.weight"):
        return 0.0, embedding
    if name.endswith((".gate.weight", ".router.weight")):
        return 0.0, _LOGIT_SPREAD * unit
    if name.endswith("q_proj.weight") and hasattr(config, "attention_multiplier"):
        head_size = weight.shape[0] / config.num_attention_heads
        return 0.0, unit * head_size**-0.5 / config.attention_multiplier
    if name.endswith("experts.down_proj"):
        return 0.0, 1.5 * branch * unit
    if name.endswith(("o_proj.weight", "down_proj.weight")):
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
