"""How a draft head's residual begins."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.draft_head import DraftHead
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch
from rimuru.layers.residual import Embed
from rimuru.layers.site import Site


@dataclass(frozen=True)
class DraftInput:
    token_norm: Norm
    state_norm: Norm  # spans all streams
    from_token: Tensor  # [hidden, hidden]
    from_state: Tensor  # likewise, for each stream

    @classmethod
    def build(cls, head: DraftHead, site: Site) -> Self:
        own = site.weights
        matrices = (own["draft_token"], own["draft_state"]) if head.split else own["draft_in"].chunk(2, dim=1)
        return cls(site.norm("draft_token_norm"), site.norm("draft_state_norm"), *matrices)

    def __call__(
        self, batch: Batch, embed: Embed, states: Tensor, start: Residual, norm: Norm
    ) -> Tensor | None:
        """With its first three arguments given, it is an `Embed`."""
        (rows, hidden), scratch = start.hidden.shape, batch.scratch
        by_stream = None if states.shape[1] == hidden else scratch.take(states.dtype, *states.shape)
        with scratch.scope():
            joined, normed = (scratch.take(states.dtype, rows, width) for width in (hidden, states.shape[1]))
            embed(start, self.token_norm)
            torch.mm(start.normed, self.from_token.T, out=joined)
            unused = start.hidden if by_stream is None else by_stream
            batch.kernels.embed(
                None, batch.sampled, states, 1.0, Residual(unused, normed, 1.0), self.state_norm
            )
            if by_stream is None:
                joined.addmm_(normed, self.from_state.T)
            else:
                torch.mm(normed.view(-1, hidden), self.from_state.T, out=by_stream.view(-1, hidden))
            batch.kernels.embed(None, batch.sampled, joined, 1.0, start, norm)
        return by_stream
