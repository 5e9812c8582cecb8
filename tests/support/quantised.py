"""Tiny checkpoints in the published quantised layouts, with transformers on their dequantised weights."""

import json
import re
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import save_tiny, use_plain_pytorch

# Patterns for the names of the matrices to quantise.
EXPERTS = r"\.experts\.(?!.*bias)|moe\.(in|out)put_linear"
PROJECTIONS = EXPERTS + r"|(_proj|_proj_qkv|_proj_z|_proj_qkvz|put_linear)\.weight"  # as Qwen's FP8 releases
EVERYTHING = PROJECTIONS + r"|\.gate\.weight|lm_head"
_STACK = r"\d\.experts\.(gate_up|down)_proj$"  # Gemma's, which transformers knows in no other form
_GRANITE_STACK = r"moe\.(in|out)put_linear"  # which GPTQ's and AWQ's tensors cannot hold


def _by_column(by_group, group, columns):
    return by_group[..., torch.arange(columns) // group]


def _in_groups(weight, group):
    return F.pad(weight, (0, -weight.shape[-1] % group)).unflatten(-1, (-1, group))


def _words(codes, bits):
    """Packs along the last dimension, lowest bits first."""
    places = _in_groups(codes, 32 // bits).numpy().astype(np.uint32) << np.arange(
        0, 32, bits, dtype=np.uint32
    )
    return torch.from_numpy(places.sum(-1, dtype=np.uint32).view(np.int32))


@dataclass(frozen=True)
class _Integers:
    bits: int = 4
    group: int = 32  # or -1
    symmetric: bool = True
    ordered: bool = False

    def round(self, weight, seed):
        """Gives codes, scales, zeros, each column's group, and the dequantised weight."""
        columns, top = weight.shape[-1], 2**self.bits - 1
        group, order = columns if self.group < 0 else self.group, torch.arange(columns)
        if self.ordered:
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(seed))
        column_groups = order.argsort() // group
        grouped = _in_groups(weight[..., order], group)
        low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
        if self.symmetric:
            low = -(high := torch.maximum(high, -low))
        scales = ((high - low) / top).bfloat16().float()  # exact in every type
        zeros = torch.full_like(scales, 2 ** (self.bits - 1)) if self.symmetric else (-low / scales).round()
        if not self.symmetric:
            zeros[..., 0, 0], zeros[..., -1, -1] = 0, top
        scale, zero = scales[..., column_groups], zeros.clamp_(0, top)[..., column_groups]
        codes = ((weight / scale).round() + zero).clamp(0, top)
        return codes.long(), scales, zeros.long(), column_groups.int(), (codes - zero) * scale


@dataclass(frozen=True)
class Gptq(_Integers):
    stored: str = "gptq"

    def config(self):
        sizes = {"bits": self.bits, "group_size": self.group, "checkpoint_format": self.stored}
        return {"quant_method": "gptq", "sym": self.symmetric, "desc_act": self.ordered, **sizes}

    def pack(self, name, weight, seed):
        codes, scales, zeros, column_groups, values = self.round(weight, seed)
        less = _words(torch.ones_like(zeros.T), self.bits) * (self.stored == "gptq")
        tensors = {
            "qweight": _words(codes, self.bits).T,
            "qzeros": _words(zeros.T, self.bits) - less,
            "scales": scales.T.half(),
            "g_idx": column_groups,
            "bias": torch.zeros(len(weight), dtype=torch.float16),
        }
        return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}, values


@dataclass(frozen=True)
class Awq(_Integers):
    symmetric: bool = False

    def config(self):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group,
            "version": "GEMM",
            "zero_point": True,
        }

    def pack(self, name, weight, seed):
        def words(codes):
            return _words(_in_groups(codes.T, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

        codes, scales, zeros, _, values = self.round(weight, seed)
        tensors = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T.half()}
        return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}, values


def compressed_config(stored, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"group_0": group}}


@dataclass(frozen=True)
class PackQuantized(_Integers):
    def config(self):
        return compressed_config(
            "pack-quantized",
            type="int",
            num_bits=self.bits,
            symmetric=self.symmetric,
            strategy="channel" if self.group < 0 else "group",
            group_size=None if self.group < 0 else self.group,
            actorder="group" if self.ordered else None,
        )

    def pack(self, name, weight, seed):
        codes, scales, zeros, column_groups, values = self.round(weight, seed)
        tensors = {"packed": _words(codes, self.bits), "scale": scales.bfloat16()}
        tensors["shape"] = torch.tensor(weight.shape)
        if not self.symmetric:
            tensors["zero_point"] = _words(zeros.mT, self.bits).mT
        if self.ordered:
            tensors["g_idx"] = column_groups
        return {f"{name}_{key}": tensor for key, tensor in tensors.items()}, values


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, int] | str = (32, 32)  # or "channel", or "tensor"
    compressed: bool = False  # as compressed-tensors stores it
    scale_type: torch.dtype = torch.float32

    def config(self):
        block = None if isinstance(self.block, str) else list(self.block)
        if not self.compressed:
            return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
        strategy = "block" if block else self.block
        return compressed_config(
            "float-quantized", type="float", num_bits=8, strategy=strategy, block_structure=block
        )

    def pack(self, name, weight, seed):
        rows, columns = weight.shape[-2:]
        height, width = {"channel": (1, columns), "tensor": (rows, columns)}.get(self.block, self.block)
        scales = _in_groups(_in_groups(weight.abs(), width).amax(-1).mT, height).amax(-1).mT / 440
        if self.scale_type == torch.float8_e8m0fnu:
            scales = scales.log2().ceil().exp2()
        scales = scales.to(self.scale_type)
        scale = _by_column(_by_column(scales.float(), width, columns).mT, height, rows).mT
        codes = (weight / scale).to(torch.float8_e4m3fn)
        if self.block == "tensor":
            return {name: codes, name + "_scale": scales[..., 0, 0]}, codes.float() * scale
        return {
            name: codes,
            name + ("_scale" if self.compressed else "_scale_inv"): scales,
        }, codes.float() * scale


@dataclass(frozen=True)
class Mxfp4:
    def config(self):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

    def pack(self, name, weight, seed):
        """gpt-oss's plain experts are [expert, in, out]."""
        grouped = _in_groups(weight.mT, 32)
        exponents = (grouped.abs().amax(-1) / 6).log2().ceil()
        codes, values = _e2m1(grouped, exponents.exp2()[..., None])
        return {
            name + "_blocks": codes.unflatten(-1, (-1, 16)),
            name + "_scales": (exponents + 127).byte(),
        }, values.mT


def _e2m1(grouped, scales):
    """Gives the packed codes, and the weight that they stand for."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = ((grouped.abs() / scales)[..., None] - magnitudes).abs().argmin(-1)
    codes = (nearest + 8 * (grouped < 0)).flatten(-2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (
        magnitudes[nearest] * grouped.sign() * scales
    ).flatten(-2)


@dataclass(frozen=True)
class Nvfp4:
    compressed: bool = False  # as compressed-tensors stores it, and not as ModelOpt does

    def config(self):
        if not self.compressed:
            return {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        return compressed_config("nvfp4-pack-quantized", **weights)

    def pack(self, name, weight, seed):
        grouped, whole = _in_groups(weight, 16), weight.abs().amax((-2, -1)) / (6 * 440)
        scales = (grouped.abs().amax(-1) / 6 / whole[..., None, None]).to(torch.float8_e4m3fn)
        codes, values = _e2m1(grouped, (scales.float() * whole[..., None, None])[..., None])
        module, one = name.removesuffix("weight"), torch.ones(())
        if self.compressed:
            own = {name + "_packed": codes, name + "_global_scale": 1 / whole.view(-1)}
        else:
            own = {name: codes, name + "_scale_2": whole}
        spare = {module + ("input_global_scale" if self.compressed else "input_scale"): one}
        return own | {name + "_scale": scales} | (spare if module != name else {}), values


class QuarkMxfp4:
    def config(self):
        weight = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
        return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "layer_quant_config": {}}

    def pack(self, name, weight, seed):
        grouped = _in_groups(weight, 32)
        exponents = (grouped.abs().amax(-1) / 6).log2().ceil()
        codes, values = _e2m1(grouped, exponents.exp2()[..., None])
        return {name: codes, name + "_scale": (exponents + 127).byte()}, values


@dataclass(frozen=True)
class Mixed:
    """A matrix takes the layout of the first pattern that its name has."""

    settings: dict
    layouts: dict

    def config(self):
        return self.settings

    def pack(self, name, weight, seed):
        return next(own for pattern, own in self.layouts.items() if re.search(pattern, name)).pack(
            name, weight, seed
        )


def _order_seed(name):
    """Matrices with one input share an activation order. Value projections get their own all the same."""
    return sum(re.sub(r"gate_proj|up_proj|w1|w3|q_proj|k_proj", "", name).encode())


def _unstacked(name, stack):
    """Views of each expert's matrices, by the names that quantisers give them."""
    name = name.replace("input_linear.weight", "experts.gate_up_proj")
    module, _, kind = name.replace("output_linear.weight", "experts.down_proj").rpartition(".")
    kinds = kind.removesuffix("_proj").split("_")
    for expert, matrices in enumerate(stack):
        for own, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
            yield f"{module}.{expert}.{own}_proj.weight", matrix


def save_quantised(family, folder, layout, quantised=PROJECTIONS, **options):
    """As `save_tiny`, but `layout` stores the matrices whose names match `quantised`."""
    kind = type(text := save_tiny(family, folder, **options))
    weights, packed = load_file(file := folder / "model.safetensors"), {}
    weights = {name: weight.clone() for name, weight in weights.items()}
    stacked = _STACK + f"|{_GRANITE_STACK}" * isinstance(layout, Gptq | Awq)
    stacks = {name: weights.pop(name) for name in list(weights) if re.search(stacked, name)}
    for name, stack in stacks.items():
        weights |= {own: matrix.clone() for own, matrix in _unstacked(name, stack)}
    stored = dict(weights)
    for name in [name for name in weights if re.search(quantised, name)]:
        tensors, weights[name] = layout.pack(name, stored.pop(name).float(), _order_seed(name))
        packed |= tensors

    def save(tensors):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})

    for name, stack in stacks.items():
        for own, matrix in _unstacked(name, stack):
            matrix.copy_(weights.pop(own))
    save(weights | stacks)
    if family == "gemma4":  # whose own class would not find the names of the nested model
        kind = AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if family == "gemma4":
        text.model, text.lm_head, model = model.model.language_model, model.lm_head, text
    use_plain_pytorch(model)
    for weight in model.requires_grad_(False).parameters():
        weight.data = weight.data.clone()  # off the file, which is about to change
    save(packed | stored)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": layout.config()}
    (folder / "config.json").write_text(json.dumps(config))
    return model
