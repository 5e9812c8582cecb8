"""Host threads that multiply missing experts where they lie, on the device's request."""

from torch import Tensor

from rimuru.experts.layout import ExpertLayout
from rimuru.experts.pinned import HostBuffer
from rimuru.experts.store import HostStore
from rimuru.kernels.backend import Kernels
from rimuru.kernels.native import ExpertWorkers, Mailbox
from rimuru.kernels.operands import CpuCosts

TIMEOUT_SECONDS = 10.0
MAX_TOKENS = 4096  # in a step; larger ones do without the lane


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
        tally: Tensor,
    ) -> None:
        self.max_tokens, self._kernels, self._tally = max_tokens, kernels, tally
        self.costs = CpuCosts(0.0, 1.0, 1.0)  # until `rates.measure_costs` has replaced them
        shape = mailbox_shape(layout, max_tokens)
        self._buffer = HostBuffer(Mailbox.nbytes(**shape))
        if tally.is_cuda:
            self._buffer.pin()
        self._mailbox = Mailbox(self._buffer.bytes, **shape)
        self.workers = ExpertWorkers(threads, width=layout.width, **shape)
        self.workers.serve(self._mailbox, store.buffer.bytes)

    def post(self, x: Tensor, ids: Tensor, lanes: Tensor, homes: Tensor) -> None:
        self._kernels.post_to_cpu(x, ids, lanes, homes, self._mailbox, self._tally)

    def collect(self) -> Tensor:
        """The outputs by assignment, for kernels queued after this, unless `Tally.CPU_STALLED` is set."""
        self._kernels.await_cpu(self._mailbox, TIMEOUT_SECONDS, self._tally)
        return self._mailbox.y

    def close(self) -> None:
        self.workers.close()
        self._buffer.close()
