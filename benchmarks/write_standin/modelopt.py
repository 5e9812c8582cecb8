"""A stand-in's NVFP4 and FP8 matrices as NVIDIA's ModelOpt saves them."""

import torch

from benchmarks.write_standin.values import deviation
from rimuru.quant.codecs.blocks import Nvfp4

_NVFP4, _FP8 = {"quant_algo": "W4A16_NVFP4", "group_size": Nvfp4.group}, {"quant_algo": "FP8"}


def settings(spec):
    modules = {f"model.layers.{layer}.mlp.experts": _NVFP4 for layer in spec.moe_blocks}
    for name, weight in spec.weights.items():
        start = "" if name == "head" else f"model.{name.rpartition('.')[0]}."
        for piece, format in zip(weight.pieces, spec.piece_formats.get(name, ()), strict=False):
            if format.quantised:
                module = start + piece.name.removesuffix(".weight")
                modules[module] = _NVFP4 if isinstance(format, Nvfp4) else _FP8
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": modules}


def random_matrix(name, shape, format, generator):
    if isinstance(format, Nvfp4):
        codes = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8, generator=generator)
        return _nvfp4(name, codes, deviation(name) / 3)
    values = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale": torch.tensor(deviation(name))}


def head(name, blocks):
    """From ggml's blocks, whose scales are one. There a byte holds a group's columns j and j + 8."""
    octets = blocks.view(len(blocks), -1, 36)[..., 4:].unflatten(2, (4, 8))
    codes = torch.cat([octets & 15, octets >> 4], dim=3).flatten(1)
    return _nvfp4(name, codes[:, 0::2] | codes[:, 1::2] << 4, 1.0)


def _nvfp4(name, codes, scale):
    ones = torch.ones(len(codes), 2 * codes.shape[1] // Nvfp4.group, dtype=torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale": ones, f"{name}_scale_2": torch.tensor(scale)}
