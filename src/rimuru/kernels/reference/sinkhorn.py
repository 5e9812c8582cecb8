"""A residual of several streams, [T, stream, hidden], which a doubly stochastic matrix mixes."""

import torch
from torch import Tensor

from rimuru.kernels.operands import Norm
from rimuru.kernels.scratch import Scratch
from rimuru.kernels.stream_operands import Mixer


def mix_streams(
    output: Tensor | None,
    weights: Tensor,
    streams: Tensor,
    mixer: Mixer | None,
    norm: Norm,
    out: Tensor,
    scratch: Scratch,
) -> None:
    """Writes any block's `output` to the streams, and leaves the next block's normalised input in `out`.

    `weights` is float32 [T, 1 + source stream, stream], where the first source is the output. A `mixer` that
    has logits for it leaves the next block's there. Without a mixer, the input is the streams' mean.
    """
    count = streams.shape[1]
    if output is not None:
        streams.copy_(weights.mT @ torch.cat((output[:, None], streams), dim=1).float())
    reads = torch.full_like(weights[:, 0], 1 / count)
    if mixer is not None:
        wide = streams.flatten(1).float()
        products = torch.rms_norm(wide, wide.shape[1:], None, norm.eps) @ mixer.matrix.T
        runs = (torch.arange(len(mixer.bias), device=out.device) // count).clamp(max=2)
        logits = (products * mixer.scales[runs] + mixer.bias).unflatten(1, (-1, count))
        reads = logits[:, 0].sigmoid() + mixer.eps
        if logits.shape[1] > 1:
            mix = logits[:, 2:].softmax(2) + mixer.eps
            for turn in range(2 * mixer.iterations - 1):
                mix /= mix.sum(1 + turn % 2, keepdim=True) + mixer.eps
            weights[:, 0], weights[:, 1:] = 2 * logits[:, 1].sigmoid(), mix
    collapsed = (reads[:, :, None] * streams).sum(1)
    out.copy_(torch.rms_norm(collapsed, collapsed.shape[1:], norm.weight, norm.eps))
