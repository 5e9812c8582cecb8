"""A host store that is a cache over the disk. The host alone decides what is in it, and the device asks."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rimuru.errors import EngineError
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.profiles.profile import Profile
from rimuru.experts.store import HostStore
from rimuru.kernels.matrices import Expert
from rimuru.kernels.native import disk
from rimuru.kernels.native.disk import DiskReaders, StoredFile, StorePages
from rimuru.kernels.operands import DiskMailbox
from rimuru.kernels.pinned import HostBuffer
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.pieces import StoredPiece
from rimuru.scheduler.policy.costs import SCORE_DECAY
from rimuru.utils.direct_io import whole_blocks

_NATIVE_THREADS = 16
_APART = 128  # bytes, between the mailbox's fields


class DiskStore(HostStore):
    """An entry of `homes` is true only until the second request after the one that set it.

    At any other time it is still the address of some page of its class. Scores are as the device's, but count
    only the uses that it misses, so the experts that it keeps soon leave their pages to others.
    """

    readers: DiskReaders
    mailbox: DiskMailbox

    def __init__(
        self, layout: ExpertLayout, offloadable: int, pages: Sequence[int], profile: Profile | None = None
    ) -> None:
        """It holds `pages` experts of each class."""
        self.pages = list(pages)
        self.rate = float("inf")  # bytes of pages a second, once measured
        self._classes = np.arange(len(pages)).repeat(pages)  # by page
        self._converted_bytes: Callable[[], int] = lambda: 0
        super().__init__(layout, offloadable, profile)

    def _lay_out(self) -> int:
        sizes = np.array([whole_blocks(size) for size in self.layout.class_bytes])[self._classes]
        self._starts = sizes.cumsum() - sizes
        stored = np.array(self.experts)
        for number in np.unique(self._classes):
            members = stored[self.layout.expert_classes[stored] == number]
            self.homes[members] = np.resize(self._starts[self._classes == number], len(members)) // PAGE_UNIT
        return int(sizes.sum())

    def start(self, device: torch.device, resources: ExitStack) -> None:
        """`read_pieces` or `convert_with` must follow."""
        experts = self.layout.per_layer
        sizes = [_APART, _APART, 4 * experts + -4 * experts % _APART, 8 * experts]
        shared = resources.enter_context(closing(HostBuffer(sum(sizes))))
        if device.type == "cuda":
            shared.pin()
        request, done, wanted, homes = (each.view(torch.int32) for each in shared.bytes.split(sizes))
        sent = torch.zeros(1, dtype=torch.int32, device=device)
        self.mailbox = DiskMailbox(request[:1], done[:1], wanted[:experts], homes.view(torch.int64), sent)
        pages = StorePages(self.layout.expert_classes, self._classes, self._starts)
        self.readers = DiskReaders(self.buffer.bytes, pages, self.mailbox, SCORE_DECAY)
        resources.enter_context(closing(self.readers))

    def read_pieces(
        self, experts: Iterable[list[StoredPiece]], files: Mapping[Path, StoredFile], remedy: str
    ) -> None:
        """No piece holds what all experts of a class have alike, so that is written into every page now."""
        for number, start in zip(self._classes, self._starts, strict=True):
            for matrix in Expert.at(self.buffer.bytes[start:], self.layout.classes[number])[:2]:
                if matrix.layout.format.quantised:
                    REFERENCES[matrix.layout.format.code].write_shared(matrix)
        self.readers.read_pieces(experts, files, _NATIVE_THREADS, remedy)

    def convert_with(
        self, read: Callable[[int, Tensor], None], threads: int, bytes_read: Callable[[], int]
    ) -> None:
        """`read` fills an expert's page, from several threads at once."""
        store, layout, self._converted_bytes = self.buffer.bytes, self.layout, bytes_read

        def fill(expert: int, start: int) -> None:
            read(expert, store[start : start + layout.page_bytes(expert)].zero_())

        self.readers.convert_with(fill, threads)

    @property
    def bytes_read(self) -> int:
        return self.readers.bytes_read + self._converted_bytes()

    def ask(self, experts: np.ndarray, used: bool = False) -> None:
        """Begins to read those of `experts` that are absent. They share a class, and are at most one layer's.

        The device must have done with the request before last, and have none of its own queued.
        """
        experts = np.sort(experts)
        self.homes[experts] = self.readers.ask(experts, used) // PAGE_UNIT

    def wait(self) -> None:
        self.readers.wait()

    def settle(self) -> None:
        """After a stall, once no step is queued: awaits the device's last request, or raises its error."""
        self.readers.set_awake(True)
        deadline = time.monotonic() + disk.PATIENCE_SECONDS
        while True:
            self.wait()
            if int(self.mailbox.done) == int(self.mailbox.request):
                return
            if time.monotonic() > deadline:
                raise EngineError(
                    "the thread that answers the GPU's requests for experts has stopped: restart"
                )
            time.sleep(0.001)
