"""Serves only the experts that a layer turns out to need, by the fetch lane and the CPU lane together.

The host decides nothing and reads nothing back, so a whole step can be one CUDA graph.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.runtime import ExpertRuntime, MoEContext
from rimuru.kernels.operands import CpuWork, Lane, MissPlan, Placement, Routing
from rimuru.kernels.streams import SideStream

_LAYERS_PER_REFILL = 4  # the step waits for its refills at the end, so its last layers start fewer
# With so few tokens most layers miss nothing. So the plan also posts, and the launches that would then be
# empty run on a side stream. The plan itself stays in line: beside a product, every miss would start late.
_FEW_TOKENS = 4


class DemandRuntime(ExpertRuntime):
    _most_refills = 4  # pending at once

    def __init__(self, context: MoEContext, cpu_lane: CpuLane | None) -> None:
        super().__init__(context)
        self._cpu_lane = cpu_lane
        self._cpu: CpuLane | None = None  # the lane, if this step uses it
        self._finish: Callable[[], None] | None = None  # what the layer being served has left for `join`
        self._fetch_stream, self._refill_stream = SideStream(self._device), SideStream(self._device)

        def copy_list() -> Tensor:
            return torch.zeros(1 + 2 * self._layout.per_layer, dtype=torch.int64, device=self._device)

        # A refill may run many layers late, so each layer has its own list.
        placement = Placement(torch.zeros_like(self._counts), torch.zeros_like(self._counts))
        fetches = copy_list()
        self._plans = [MissPlan(placement, fetches, copy_list()) for _ in range(self._layout.layers)]

    def begin(self, tokens: int) -> None:
        lane = self._cpu_lane
        self._cpu = lane if lane is not None and tokens <= lane.max_tokens else None
        with self._fetch_stream.fork():
            self._cache.rank()

    def join(self) -> None:
        self._fetch_stream.join()
        finish, self._finish = self._finish, None
        if finish:
            finish()

    def end(self) -> None:
        self._fetch_stream.join()
        self._refill_stream.join()

    def _serve(
        self, layer: int, x: Tensor, routing: Routing, outputs: Tensor
    ) -> tuple[Placement, Tensor | None]:
        plan, cpu, page_class = self._plans[layer], self._cpu, self._layout.layer_classes[layer]
        tables, page_bytes = self._cache.classes[page_class].tables, self._layout.class_bytes[page_class]
        refill_limit = (
            min(self._most_refills, 1 + (self._layout.layers - layer) // _LAYERS_PER_REFILL) if cpu else 0
        )
        costs = cpu.costs[page_class] if cpu else None
        work, few = CpuWork(x, routing.ids, page_class), len(x) <= _FEW_TOKENS
        posting = (work, cpu.mailbox) if cpu and few else None
        self._fetch_stream.join()  # the ranking
        self._kernels.plan_misses(
            routing.counts, layer, tables, costs, refill_limit, plan, self._counters, posting
        )

        def finish() -> None:
            self._multiply(layer, x, routing, plan.placement, outputs, Lane.FETCH)
            if cpu:
                cpu.collect()

        with self._fetch_stream.fork():
            self._fetch(plan.fetches, page_bytes)
            if few:
                with self._scratch.held():
                    finish()
        if cpu:
            if not few:
                cpu.post(work, plan.placement.lanes, self._cache.of_layer(tables.homes, layer))
            with self._refill_stream.fork():
                self._fetch(plan.refills, page_bytes)
        self._multiply(layer, x, routing, plan.placement, outputs, Lane.RESIDENT)
        self._finish = None if few else finish
        return plan.placement, cpu.mailbox.y if cpu else None

    def _fetch(self, copies: Tensor, page_bytes: int) -> None:
        source, target = self._cache.store.buffer.bytes, self._cache.pool.bytes
        self._kernels.fetch_pages(source, target, copies, page_bytes, self._counters)
