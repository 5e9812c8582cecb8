"""A stand-in's vision tower. Its outputs differ from token to token as its text's embeddings do."""

from collections.abc import Mapping

import torch
from torch import Tensor

_POSITION_GAIN = 16.0  # or the tokens of a plain background would all go to the same few experts
_MERGER = "visual.merger.linear_fc2"
_GELU_DEVIATION = 0.59  # of its output, for a standard normal input


def fill_tower(out: Mapping[str, Tensor]) -> None:
    """Tensors share their random values, since drawing them all would take seconds."""
    longest = max(tensor.numel() for tensor in out.values())
    noise = torch.randn(longest, generator=torch.Generator().manual_seed(0), device="cpu")
    for name, tensor in out.items():
        if tensor.ndim == 1:
            tensor.fill_(0 if name.endswith("bias") else 1)
            continue
        values, gain = noise[: tensor.numel()].view(tensor.shape), tensor[0].numel() ** -0.5
        if name.startswith(_MERGER):  # without the mean of GELU's output, which all tokens share
            values, gain = values - values.mean(1, keepdim=True), gain / _GELU_DEVIATION
        torch.mul(values, _POSITION_GAIN if "pos_embed" in name or "position_" in name else gain, out=tensor)
    if f"{_MERGER}.bias" in out:  # routers take their biases from a final 1
        out[f"{_MERGER}.weight"][-1], out[f"{_MERGER}.bias"][-1] = 0, 1
