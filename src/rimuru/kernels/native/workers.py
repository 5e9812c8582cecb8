"""Host threads that multiply experts."""

import ctypes
import threading
import weakref
from collections.abc import Sequence

import torch

from rimuru.errors import EngineError, StartupError
from rimuru.kernels.native import library
from rimuru.kernels.native.mailbox import Mailbox
from rimuru.kernels.native.page import DTYPES, describe
from rimuru.kernels.native.tensors import check_bytes, check_tensor
from rimuru.quant.formats import PageLayout

_MAX_THREADS = 1024
_MAX_SIZE = 1 << 24  # of any dimension, so that counts fit in 32 bits

# By `Verdict` in csrc/plan.h.
_REFUSALS = {
    1: "x has more tokens than max_tokens",
    2: "ids names an expert beyond num_experts",
    3: "addresses puts a page beyond the end of base",
    4: "there is no such page class",
}


class ExpertWorkers:
    """Computes y[t * top_k + j] by applying expert ids[t, j] to x[t], as its class of `pages` describes.

    An expert's page starts 256 * addresses[expert] bytes into `base`. Rows of y whose id or address is
    negative are left alone. Sums are float32, rounded to the page's dtype after the gating and at the end.
    Dequantised weights are float32 too, or bfloat16 on AMX. Where codes are multiplied as integers, 16-bit
    activations are off by about 2^-15 of the largest among eight, and infinity gives NaN
    (csrc/codecs/fixed_point.h). Results depend on the instruction set and the routing, not on the threads.
    """

    def __init__(
        self,
        threads: int,
        *,
        pages: Sequence[PageLayout],
        num_experts: int,
        top_k: int,
        max_tokens: int,
        instruction_set: str | None = None,
    ) -> None:
        self._library = library.load()
        usable = library.instruction_sets()
        self.threads, self.pages = threads, list(pages)
        self.instruction_set = usable[0] if instruction_set is None else instruction_set
        if self.instruction_set not in usable:
            raise StartupError(
                f"this machine cannot use {instruction_set!r}: choose from {', '.join(usable)}"
            )
        page = pages[0]
        if any((each.hidden, each.dtype) != (page.hidden, page.dtype) for each in pages):
            raise ValueError(f"all page classes must take the same activations: got {pages}")
        if page.dtype not in DTYPES:
            raise StartupError(
                f"the C++ expert kernel cannot compute in {page.dtype}: use {', '.join(DTYPES)}"
            )
        if not 1 <= threads <= _MAX_THREADS:
            raise StartupError(f"cannot run {threads} CPU threads: choose from 1 to {_MAX_THREADS}")
        sizes = (page.hidden, *(each.width for each in pages), num_experts, top_k, max_tokens)
        if min(sizes) < 1 or max(*sizes, max_tokens * top_k) > _MAX_SIZE:
            raise ValueError(f"each size, and max_tokens * top_k, must be from 1 to {_MAX_SIZE}: got {sizes}")

        self._dtype, self._hidden = getattr(torch, page.dtype), page.hidden
        shapes = (library.CShape * len(pages))()
        shapes[:] = [library.CShape(describe(each), num_experts, top_k, max_tokens) for each in pages]
        self._shape = shapes[0]
        self._pointer = ctypes.c_void_p()
        set_index = library.INSTRUCTION_SETS.index(self.instruction_set)
        self._check(self._library.rimuru_create(shapes, len(pages), set_index, threads, self._pointer))
        self._lock = threading.Lock()  # calls release the GIL, and the library takes one at a time
        self._served: list[object] = []
        self._finalizer = weakref.finalize(self, _destroy, self._library, self._pointer, self._served)

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def multiply(
        self,
        base: torch.Tensor,
        addresses: torch.Tensor,
        x: torch.Tensor,
        ids: torch.Tensor,
        y: torch.Tensor,
        page_class: int = 0,
    ) -> None:
        """x [tokens, hidden], ids [tokens, top_k], y [tokens * top_k, hidden]. Returns when y is written.

        Until a mailbox is served this runs on torch's own threads, if there are at least `threads` of them.
        """
        request = self._request(base, addresses, x, ids, y)
        request.page_class = page_class
        with self._lock:
            verdict = self._library.rimuru_multiply(self._handle(), request, library.torch_team())
        self._check(verdict)
        if verdict:
            raise ValueError(_REFUSALS[verdict])

    def read_rate(self, buffer: torch.Tensor) -> float:
        """Bytes a second at which the threads together read `buffer` once, doing nothing else."""
        check_bytes("buffer", buffer)
        if buffer.numel() == 0:
            raise ValueError("cannot time the reading of an empty buffer")
        with self._lock:
            seconds = self._library.rimuru_time_reads(
                self._handle(), buffer.data_ptr(), buffer.numel(), library.torch_team()
            )
        self._check(seconds)
        return buffer.numel() / seconds

    def serve(self, mailbox: Mailbox, base: torch.Tensor) -> None:
        """Answer `mailbox`, in place of any earlier one, whenever awake. Workers start out asleep."""
        payload = self._request(base, mailbox.addresses, mailbox.x, mailbox.ids, mailbox.y)
        if payload.tokens != self._shape.max_tokens:
            raise ValueError(f"the mailbox holds {payload.tokens} tokens, not {self._shape.max_tokens}")
        pointers = library.CMailbox(mailbox.request.data_ptr(), mailbox.done.data_ptr(), payload)
        with self._lock:
            status = self._library.rimuru_serve(self._handle(), pointers)
            self._served[:] = mailbox, base
        self._check(status)

    def wake(self) -> None:
        """Poll the mailbox, which keeps the workers' cores busy."""
        with self._lock:
            self._library.rimuru_set_awake(self._handle(), True)

    def sleep(self) -> None:
        """Use no CPU. A request posted from now on waits for `wake`."""
        with self._lock:
            self._library.rimuru_set_awake(self._handle(), False)

    @property
    def busy_seconds(self) -> float:
        """Total time from picking up a mailbox request to answering it."""
        with self._lock:
            return self._library.rimuru_busy_seconds(self._handle())

    def _handle(self) -> ctypes.c_void_p:
        if not self._finalizer.alive:
            raise ValueError("the expert workers are closed")
        return self._pointer

    def _check(self, result: float) -> None:
        if result == library.NO_RESOURCES:
            raise EngineError(
                f"the system has no memory or threads left for {self.threads} expert workers: "
                "lower --cpu-threads"
            )

    def _request(
        self, base: torch.Tensor, addresses: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, y: torch.Tensor
    ) -> library.CRequest:
        shape, tokens = self._shape, x.shape[0]
        check_bytes("base", base)
        check_tensor("addresses", addresses, torch.int64, (shape.num_experts,))
        check_tensor("x", x, self._dtype, (tokens, self._hidden))
        check_tensor("ids", ids, torch.int32, (tokens, shape.top_k))
        check_tensor("y", y, self._dtype, (tokens * shape.top_k, self._hidden))
        pointers = (tensor.data_ptr() for tensor in (addresses, ids, x, y))
        return library.CRequest(base.data_ptr(), base.numel(), *pointers, tokens)


def _destroy(loaded: ctypes.CDLL, pointer: ctypes.c_void_p, served: list[object]) -> None:
    """`served` keeps the memory that the threads poll alive until they have ended."""
    loaded.rimuru_destroy(pointer)
    served.clear()
