"""A stand-in's plain weights, and the size of those that are made up."""

from dataclasses import replace

import torch

from rimuru.kernels.matrices import Expert
from rimuru.quant.formats import ExpertFormats


def deviation(name):
    """What feeds the residual is small, so that the embedding still decides the route and the next token."""
    return 2.0 ** (-14 if any(part in name for part in ("down", "out")) else -7)


def dense_values(spec, weights, name):
    weight = spec.weights[name]
    weights.read_dense(name, out := torch.empty(weight.shape, dtype=getattr(torch, weight.dtype(spec.dtype))))
    return out


def expert_values(spec, weights, layer, expert):
    """In the order of `Expert`, as if nothing were quantised."""
    page = replace(spec.moe_blocks[layer].page_layout(spec.hidden_size, spec.dtype), formats=ExpertFormats())
    weights.read_expert(layer, expert, out := Expert.at(torch.empty(page.nbytes, dtype=torch.uint8), page))
    return [out.gate_up.values, out.down.values, *(bias for bias in out[2:] if bias is not None)]
