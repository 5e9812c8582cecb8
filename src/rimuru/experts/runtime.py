"""The expert half of a layer, in the case that every expert is resident. Subclasses serve misses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rimuru.experts.cache import ExpertCache
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import Lane, Mixture, Norm, Placement, Residual, Routing
from rimuru.kernels.scratch import Scratch
from rimuru.scheduler.policy.costs import SLICE_TOKENS


@dataclass(frozen=True)
class MoEContext:
    """What all lanes work with."""

    cache: ExpertCache
    kernels: Kernels
    scratch: Scratch
    counters: Tensor  # see `Counters`


class Lanes:
    """A step calls `begin`, then `forward` for each expert layer in order, then `end`."""

    def __init__(self, context: MoEContext) -> None:
        self._cache, self._kernels, self._scratch, self._counters = (
            context.cache,
            context.kernels,
            context.scratch,
            context.counters,
        )
        self._layout, self._device = context.cache.layout, context.cache.pool.device
        self._pages = self._layout.pages(context.cache.pool.bytes)
        self._counts = torch.zeros(self._layout.per_layer, dtype=torch.int32, device=self._device)
        self._all_resident = torch.full_like(self._counts, Lane.RESIDENT)

    def begin(self, tokens: int) -> None:
        pass

    def end(self) -> None:
        pass

    def forward(
        self,
        layer: int,
        logits: Tensor,
        use_weights: Tensor,
        renormalise: bool,
        shared: Tensor | None,
        residual: Residual,
        norm: Norm,
    ) -> None:
        """Routes `residual.normed` by `logits`, adds the experts' output and `shared`, and applies `norm`."""
        scores, scratch, top_k = (
            self._cache.of_layer(self._cache.tables.scores, layer),
            self._scratch,
            self._layout.top_k,
        )
        for start in range(0, len(logits), SLICE_TOKENS):
            rows = slice(start, start + SLICE_TOKENS)
            part = residual.rows(rows)
            tokens, hidden = part.normed.shape
            with scratch.scope():
                routing = Routing(
                    scratch.take(torch.int32, tokens, top_k),
                    scratch.take(torch.float32, tokens, top_k),
                    self._counts,
                    scratch.take(torch.int32, len(self._counts), SLICE_TOKENS),
                )
                outputs = scratch.take(part.normed.dtype, tokens * top_k, hidden)
                self._kernels.route(
                    logits[rows], use_weights[rows], renormalise, routing, scores, self._counters
                )
                placement, cpu_outputs = self._serve(layer, part.normed, routing, outputs)
                mixture = Mixture(outputs, cpu_outputs, None if shared is None else shared[rows])
                self._kernels.combine(mixture, routing, placement, part, norm, self._counters)

    def _serve(
        self, layer: int, x: Tensor, routing: Routing, outputs: Tensor
    ) -> tuple[Placement, Tensor | None]:
        """Computes every assignment. Returns where the experts were, and the CPU lane's outputs if it ran."""
        placement = Placement(self._cache.of_layer(self._cache.tables.table, layer), self._all_resident)
        self._multiply(x, routing, placement, outputs, Lane.RESIDENT)
        return placement, None

    def _multiply(
        self, x: Tensor, routing: Routing, placement: Placement, outputs: Tensor, *lanes: Lane
    ) -> None:
        self._kernels.expert_mlp(x, routing, placement, lanes, self._pages, outputs, self._scratch)
