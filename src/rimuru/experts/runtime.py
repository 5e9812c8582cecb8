"""Serves the experts that a router chose, if all are resident. Subclasses serve misses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rimuru.experts.cache import ExpertCache
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import ExpertPages, ExpertUses, Lane, Mixture, Placement, Routing
from rimuru.kernels.scratch import Scratch
from rimuru.scheduler.policy.costs import SLICE_TOKENS


@dataclass(frozen=True)
class MoEContext:
    """What all lanes work with."""

    cache: ExpertCache
    kernels: Kernels
    scratch: Scratch
    counters: Tensor  # see `Counters`


class ExpertRuntime:
    """A step calls `begin`, then `serve` for each expert layer in order, then `end`."""

    def __init__(self, context: MoEContext) -> None:
        self._cache, self._kernels, self._scratch, self._counters = (
            context.cache,
            context.kernels,
            context.scratch,
            context.counters,
        )
        self._layout, self._device = context.cache.layout, context.cache.pool.device
        self._pages = [ExpertPages(context.cache.pool.bytes, page) for page in self._layout.pages]
        self._counts = torch.zeros(self._layout.per_layer, dtype=torch.int32, device=self._device)
        self._all_resident = torch.full_like(self._counts, Lane.RESIDENT)

    def begin(self, tokens: int) -> None:
        pass

    def end(self) -> None:
        pass

    def slices(self, tokens: int) -> list[slice]:
        """A layer's rows are routed and served in these, to bound the memory that their outputs take."""
        return [slice(start, start + SLICE_TOKENS) for start in range(0, tokens, SLICE_TOKENS)]

    def prepare_routing(self, layer: int, use_weights: Tensor) -> tuple[Routing, ExpertUses]:
        """What a router fills, for one slice."""
        scratch, shape = self._scratch, (len(use_weights), self._layout.top_k)
        routing = Routing(
            scratch.take(torch.int32, *shape),
            scratch.take(torch.float32, *shape),
            self._counts,
            scratch.take(torch.int32, len(self._counts), SLICE_TOKENS),
        )
        scores = self._cache.of_layer(self._cache.scores, layer)
        return routing, ExpertUses(use_weights, scores, self._counters)

    def serve(self, layer: int, x: Tensor, routing: Routing) -> tuple[Mixture, Placement]:
        """Each assignment's output, and where its expert was. `join` and `combine` must follow."""
        outputs = self._scratch.take(x.dtype, routing.ids.numel(), x.shape[1])
        placement, cpu_outputs = self._serve(layer, x, routing, outputs)
        return Mixture(outputs, cpu_outputs, None), placement

    def join(self) -> None:
        """What is queued between `serve` and this runs beside the lanes, and must leave `x` as it is."""

    def _serve(
        self, layer: int, x: Tensor, routing: Routing, outputs: Tensor
    ) -> tuple[Placement, Tensor | None]:
        """Computes every assignment. Returns where the experts were, and the CPU lane's outputs if it ran."""
        placement = Placement(self._cache.of_layer(self._cache.table, layer), self._all_resident)
        self._multiply(layer, x, routing, placement, outputs, Lane.RESIDENT)
        return placement, None

    def _multiply(
        self, layer: int, x: Tensor, routing: Routing, placement: Placement, outputs: Tensor, *lanes: Lane
    ) -> None:
        self._kernels.expert_mlp(x, routing, placement, lanes, self._pages[layer], outputs, self._scratch)
