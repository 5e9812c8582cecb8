"""Host threads that multiply missing experts where they lie, on the device's request."""

from torch import Tensor

from rimuru.experts.lanes.pace import Pace
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.store import HostStore
from rimuru.kernels.backend import Kernels
from rimuru.kernels.native import ExpertWorkers, Mailbox
from rimuru.kernels.operands import FIXED_ONE, TIMEOUT_SECONDS, Counters, CpuCosts, CpuWork
from rimuru.kernels.pinned import HostBuffer

_LEAST_SUSPENSION = 16  # steps
_NEVER_FASTER = FIXED_ONE << 40  # a slowdown under which every miss goes to the bus


def mailbox_shape(layout: ExpertLayout, max_tokens: int) -> dict:
    return {
        "hidden": layout.hidden,
        "num_experts": layout.per_layer,
        "top_k": layout.top_k,
        "max_tokens": max_tokens,
        "dtype": layout.dtype,
    }


class CpuLane:
    """Keep `workers` awake from before a step is launched until it has ended."""

    def __init__(
        self,
        layout: ExpertLayout,
        store: HostStore,
        threads: int,
        max_tokens: int,
        kernels: Kernels,
        counters: Tensor,
    ) -> None:
        self.max_tokens, self._kernels, self._counters = max_tokens, kernels, counters
        # By page class, until `rates.measure_costs` has replaced them.
        self.costs = [CpuCosts(0.0, 1.0, 1.0)] * len(layout.classes)
        self.fetch_seconds, self.expert_bytes = 1.0, layout.classes[0].nbytes  # the first class's unit
        self._pace: Pace | None = None
        self._suspended, self._next_suspension = 0, _LEAST_SUSPENSION  # steps
        shape = mailbox_shape(layout, max_tokens)
        self._buffer = HostBuffer(Mailbox.nbytes(**shape))
        if counters.is_cuda:
            self._buffer.pin()
        self.mailbox = Mailbox(self._buffer.bytes, **shape)
        self.workers = ExpertWorkers(
            threads,
            pages=layout.classes,
            num_experts=layout.per_layer,
            top_k=layout.top_k,
            max_tokens=max_tokens,
        )
        self.workers.serve(self.mailbox, store.buffer.bytes)

    def post(self, work: CpuWork, lanes: Tensor, homes: Tensor) -> None:
        self._kernels.post_to_cpu(work, lanes, homes, self.mailbox, self._counters)

    def collect(self) -> None:
        """Kernels queued after this find the outputs in `mailbox.y`, unless `Counters.CPU_STALLED` is set."""
        self._kernels.await_cpu(self.mailbox, TIMEOUT_SECONDS, self._counters)

    def review(self, counters: list[int]) -> None:
        """Takes the counters of a step that has ended."""
        if self._suspended:
            self._suspended -= 1
            if not self._suspended:
                self._counters[Counters.CPU_SLOWDOWN].zero_()
            return
        self._next_suspension = max(self._next_suspension - 1, _LEAST_SUSPENSION)
        if self._pace is None:
            self._pace = Pace(counters, self.workers.busy_seconds)
        elif self._pace.observe(counters, self.workers.busy_seconds):
            self._counters[Counters.CPU_SLOWDOWN].fill_(round((self._pace.value - 1) * FIXED_ONE))

    def suspend(self) -> None:
        """After a stall. Each that follows soon doubles the time without the lane, so requests always end."""
        self._suspended, self._next_suspension = self._next_suspension, 2 * self._next_suspension
        self._pace = None
        self._counters[Counters.CPU_SLOWDOWN].fill_(_NEVER_FASTER)

    def close(self) -> None:
        self.workers.close()
        self._buffer.close()
