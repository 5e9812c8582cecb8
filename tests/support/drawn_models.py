"""The files of a drawn combination: any family in any format, with any draft head and tower."""

import copy
import re
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np
import torch

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import with_quantization
from rimuru.checkpoint.source import Shard
from rimuru.quant.codecs import ROUNDINGS
from tests.support import deepseek_v4
from tests.support.checkpoints import _COMMON, _CONFIGS, DENSE, save_tiny
from tests.support.ggml_blocks import random_blocks
from tests.support.gguf_files import convert
from tests.support.gguf_towers import projector
from tests.support.heads import OracleHead
from tests.support.quantised import (
    EXPERTS,
    PROJECTIONS,
    Awq,
    Fp8,
    Gptq,
    Mxfp4,
    Nvfp4,
    PackQuantized,
    QuarkMxfp4,
    save_quantised,
)
from tests.support.seeing import Seer
from tests.support.weights import read_all

HEADED = "qwen3_5_moe", "qwen3_next", "qwen4_exp", "glm4_moe", "glm4_moe_lite", "deepseek_v3", "glm5_next"

# Each with the matrices that it holds, in a model with experts.
LAYOUTS = {
    "fp8_block": (Fp8(), PROJECTIONS),
    "fp8_channel": (Fp8("channel", compressed=True), PROJECTIONS),
    "fp8_tensor": (Fp8("tensor"), EXPERTS),
    "gptq": (Gptq(), PROJECTIONS),
    "gptq_8": (Gptq(bits=8, group=128, symmetric=False), EXPERTS),
    "gptq_ordered": (Gptq(symmetric=False, ordered=True), EXPERTS),
    "awq": (Awq(), PROJECTIONS),
    "awq_one_plain_layer": (Awq(), rf"layers\.[^3]\b.*({EXPERTS})"),
    "w4a16": (PackQuantized(), PROJECTIONS),
    "w8a16": (PackQuantized(bits=8, group=-1), EXPERTS),
    "nvfp4": (Nvfp4(), PROJECTIONS),
    "nvfp4_compressed": (Nvfp4(compressed=True), EXPERTS),
    "quark": (QuarkMxfp4(), EXPERTS),
    "mxfp4": (Mxfp4(), EXPERTS),
}
RELEASES = ["release_mxfp4", "release_fp8", "release_nvfp4"]  # DeepSeek-V4's
ROUNDED = {f"rounded_{code}": code for code in ROUNDINGS}  # by --quantization
# A matrix takes the type of the first pattern that its name has, if its rows are whole blocks.
_MATRICES = r"(attn_([qkv]|qkv|output|gate|q_b)|ssm_(in|out)|ffn_(gate|up|down)(_\w*exps?)?|^output)\.weight"
GGUF_MIXES = {
    "gguf_f32": {},
    "gguf_bf16": {_MATRICES: "BF16"},
    "gguf_q8_0": {_MATRICES: "Q8_0"},
    "gguf_q4_k_m": {r"blk\.1\.ffn_down": "Q6_K", "ffn_down": "Q4_K", "attn_v": "Q8_0", _MATRICES: "Q5_0"},
    "gguf_iq": {"ffn_down": "IQ3_S", _MATRICES: "IQ4_NL"},
    "gguf_mxfp4": {"exps": "MXFP4", _MATRICES: "Q4_1"},
}

# Four have experts, so that RAM for two leaves some on the disk.
_LAYERS = {
    **{name: {"num_hidden_layers": 5} for name in ("qwen2_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v3")},
    "glm5_next": {"mlp_layer_types": ["sparse"] * 4},
    "nemotron_h": {"hybrid_override_pattern": "EM*EE-ME", "num_hidden_layers": 8},
}
# Of scales, on each of two ranks.
_WHOLE_GROUPS = {
    "num_attention_heads": 4,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 16,
    "shared_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
}
# Bfloat16's rounding would flip near ties, and so move log-probabilities as far as a fault does. With these,
# every token takes every expert, by its router's weight, and every indexer takes every entry.
_NO_CHOICES = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("indexer_budget", "index_topk"), 256),
}


@dataclass
class DrawnModel:
    path: str
    oracle: torch.nn.Module  # of the text, on the weights that the files stand for
    head: OracleHead | None
    seer: Seer | None

    def logprobs(self, tokens, pictures):
        """[token, vocabulary]"""
        if pictures:
            return self.seer.logprobs(tokens, pictures)
        return self.oracle(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def save_drawn(draw, folder):
    save, stored, seer, head = _saver(draw), folder / "stored", None, None
    if draw.images:
        seer = Seer(draw.family, stored, save=save, **_sizes(draw))
    oracle = seer.text if seer else save(draw.family, stored, **_sizes(draw))
    if draw.format in ROUNDED and draw.family not in DENSE:
        _round_experts(oracle, with_quantization(open_model(str(stored)), ROUNDED[draw.format]), draw)
    has_head = draw.drafts == "head" and draw.family in HEADED
    if draw.format not in GGUF_MIXES:
        head = OracleHead(oracle) if has_head else None
        return DrawnModel(str(head.save(stored, folder / "headed") if head else stored), oracle, head, seer)
    to_gguf = partial(deepseek_v4.as_gguf if draw.family == deepseek_v4.FAMILY else convert, stored)
    blocks = _quantise(oracle, to_gguf, GGUF_MIXES[draw.format])
    head = OracleHead(oracle) if has_head else None
    file = head.as_gguf(stored) if head else to_gguf(oracle)
    file.blocks = blocks
    if seer:
        projector(seer).write(folder / "mmproj-F32.gguf")
    return DrawnModel(file.write(folder / "model.gguf"), oracle, head, seer)


def _sizes(draw):
    """Packing and K-quants need wider rows than the others."""
    width = 256 if draw.packed or draw.format in (*RELEASES, "gguf_q4_k_m", "gguf_iq") else 128
    sizes = {"intermediate_size": width, "moe_intermediate_size": width} | _WHOLE_GROUPS
    if draw.packed:
        sizes |= {"hidden_size": 128, "moe_latent_size": 128}
    if draw.bfloat16:
        sizes |= _NO_CHOICES
    if draw.family == deepseek_v4.FAMILY and draw.format in GGUF_MIXES:
        sizes["compress_rates"] = None  # a file states them only as the release has them
    own = {key: size for key, size in sizes.items() if key in _COMMON | _CONFIGS[draw.family]}
    stored = {"dtype": "bfloat16"} if draw.format == "bf16" else {}
    return own | stored | _LAYERS.get(draw.family, {"num_hidden_layers": 4})


def _saver(draw):
    if draw.format in RELEASES:
        experts = draw.format.removeprefix("release_")
        return lambda _, folder, **sizes: deepseek_v4.save_release(folder, experts, **sizes)
    if draw.format not in LAYOUTS:
        return save_tiny
    layout, matrices = LAYOUTS[draw.format]
    if draw.family in DENSE:
        matrices = PROJECTIONS
    if (draw.family == "gpt_oss") != isinstance(layout, Mxfp4):  # which is refused by its config alone
        matrices = "^$"
    return partial(save_quantised, layout=layout, quantised=matrices)


def _round_experts(oracle, source, draw):
    """As `source` does, where each rank rounds its own slice, and the codes depend on the scales' type."""
    dtype = torch.bfloat16 if draw.bfloat16 else torch.float32
    slices = [read_all(source, Shard(rank, draw.ranks), dtype) for rank in range(draw.ranks)]
    stacks = [module for name, module in oracle.named_modules() if name.endswith(".experts")]
    for layer, stack in zip(source.spec().expert_layers, stacks, strict=True):
        inputs = stack.gate_up_proj if hasattr(stack, "gate_up_proj") else stack.up_proj
        for expert, (gate_up, down) in enumerate(zip(inputs, stack.down_proj, strict=True)):
            if hasattr(stack, "down_proj_bias"):  # gpt-oss's are transposed, with gate and up interleaved
                halves, down = gate_up.T.unflatten(0, (-1, 2)).transpose(0, 1), down.T
            else:
                halves = gate_up.unflatten(0, (-1, down.shape[1]))
            own = [each[layer, expert, "gate_up"].unflatten(0, (len(halves), -1)) for each in slices]
            halves.copy_(torch.cat(own, dim=1))
            down.copy_(torch.cat([each[layer, expert, "down"] for each in slices], dim=1))


def _quantise(oracle, to_gguf, mix):
    """Gives the blocks of the matrices in `mix`, and leaves the oracle with what they stand for.

    The converter only moves these weights about, so a copy whose weights are their own numbers shows where.
    """
    numbered, file = copy.deepcopy(oracle), to_gguf(oracle)
    values = torch.nn.utils.parameters_to_vector(oracle.parameters())
    assert len(values) < 1 << 24, "float32 cannot number them"
    torch.nn.utils.vector_to_parameters(torch.arange(len(values)).float(), numbered.parameters())
    for name, places in to_gguf(numbered).tensors.items():
        kind = next((kind for pattern, kind in mix.items() if re.search(pattern, name)), None)
        if kind and re.search(_MATRICES, name) and _store(file, name, gguf.GGMLQuantizationType[kind]):
            values[torch.from_numpy(places).long()] = torch.from_numpy(file.tensors[name])
    for weight, own in zip(
        oracle.parameters(), values.split([each.numel() for each in oracle.parameters()]), strict=True
    ):
        weight.copy_(own.view_as(weight))
    return file.blocks


def _store(file, name, kind):
    """Whether it could. Where the `gguf` package cannot round, blocks are random, with the same spread."""
    values = file.tensors[name]
    if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        return False
    try:
        file.store(name, kind, gguf.quants.quantize(values, kind))
    except NotImplementedError:
        rows, seed = values.size // values.shape[-1], len(file.blocks)
        spread = np.std(gguf.quants.dequantize(random_blocks(kind.name, 8, 256).numpy(), kind))
        blocks = random_blocks(kind.name, rows, values.shape[-1], values.std() / spread, seed).numpy()
        file.store(name, kind, blocks.reshape(*values.shape[:-1], -1))
    return True
