"""The lanes over a store that may lack an expert. Each has it read into RAM, and then goes on as usual."""

from torch import Tensor

from rimuru.experts.disk.cache import DiskCache
from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.lanes.demand import DemandRuntime
from rimuru.experts.lanes.stream import StreamRuntime
from rimuru.experts.runtime import ExpertRuntime, MoEContext
from rimuru.kernels.operands import TIMEOUT_SECONDS, CacheTables, Placement, Routing
from rimuru.kernels.reference.disk import missing_experts
from rimuru.kernels.streams import staged

_SAFETY = 4  # times its reads' expected time that a layer may take, before the device's wait runs out
_LEAST_SUSPENSION = 16  # steps


class HostAskingRuntime(DemandRuntime):
    """The host reads each layer's routing back, and waits for the disk while the device is idle. No graph."""

    _cache: DiskCache
    _most_refills = 1  # the next layer waits for it, since its page in the store may then be taken

    def _serve(
        self, layer: int, x: Tensor, routing: Routing, outputs: Tensor
    ) -> tuple[Placement, Tensor | None]:
        self._refill_stream.join()
        self._ask(routing.counts, layer, self._cache.classes[self._layout.layer_classes[layer]].tables)
        return super()._serve(layer, x, routing, outputs)

    def _ask(self, counts: Tensor, layer: int, tables: CacheTables) -> None:
        store, wanted = self._cache.store, missing_experts(counts, layer, tables).cpu().numpy()
        if (wanted >= 0).any():
            store.ask(wanted[wanted >= 0], used=True)
            homes = store.homes[layer * len(counts) : (layer + 1) * len(counts)]
            self._cache.of_layer(tables.homes, layer).copy_(staged(homes, self._device), non_blocking=True)
            store.wait()


class DeviceAskingRuntime(HostAskingRuntime):
    """The device asks through the mailbox, so a step is still one graph. Keep the store's readers awake."""

    def _ask(self, counts: Tensor, layer: int, tables: CacheTables) -> None:
        mailbox = self._cache.store.mailbox
        self._kernels.ask_for_homes(counts, layer, tables, mailbox, TIMEOUT_SECONDS, self._counters)


class DiskStreamRuntime(StreamRuntime):
    """The disk runs a layer ahead of the bus. A pass adds no score, so it takes only the coldest pages."""

    _cache: DiskCache

    def _send(self, layer: int) -> None:
        if layer == 0:
            self._read(0)
        self._cache.store.wait()
        if layer + 1 < self._layout.layers:
            if layer:
                self._sent[layer - 1][1].wait()  # the next read may take that layer's pages
            self._read(layer + 1)
        super()._send(layer)

    def _read(self, layer: int) -> None:
        self._cache.store.ask(self._missing(layer))


class DiskLanes:
    """The three runtimes, and the choice of who asks. All ranks make the same choice."""

    def __init__(self, context: MoEContext, cpu_lane: CpuLane | None) -> None:
        assert isinstance(context.cache, DiskCache)
        self._cache, self.store = context.cache, context.cache.store
        self.runtimes = (
            DeviceAskingRuntime(context, cpu_lane),
            HostAskingRuntime(context, cpu_lane),
            DiskStreamRuntime(context),
        )
        self._suspended, self._next_suspension = 0, _LEAST_SUSPENSION  # steps

    def device_may_ask(self, rows: int) -> bool:
        """Whether a decode step's waits would end well within their bound, though every use read the disk."""
        layout = self._cache.layout
        most_bytes = min(rows * layout.top_k, layout.per_layer) * max(layout.class_bytes)
        return not self._suspended and _SAFETY * most_bytes / self.store.rate <= TIMEOUT_SECONDS

    def begin_step(self, runtime: ExpertRuntime) -> None:
        if isinstance(runtime, DeviceAskingRuntime):
            self.store.readers.set_awake(True)
            self._next_suspension = max(self._next_suspension - 1, _LEAST_SUSPENSION)
        self._suspended = max(self._suspended - 1, 0)

    def recover(self) -> None:
        """From a stall, once no step is queued. Raises the `EngineError` of any read that failed.

        The slots may hold wrong pages. Each stall that follows soon doubles the time for which the host asks.
        """
        self.store.settle()
        self._cache.vacate()
        self._suspended, self._next_suspension = self._next_suspension, 2 * self._next_suspension
