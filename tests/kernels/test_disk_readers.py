"""The native side of the disk tier, on pages whose every byte is their expert's number."""

import errno
import os
import random
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from rimuru.errors import EngineError
from rimuru.kernels.native.disk import DiskReaders, StoredFile, StorePages
from rimuru.kernels.operands import DiskMailbox
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.pieces import Change, Conversion, PageRows, StoredPiece
from tests.support.lanes import needs_native

pytestmark = needs_native

PER_LAYER, LAYERS, PAGE = 4, 6, 4096
CLASSES = np.arange(LAYERS).repeat(PER_LAYER) % 2
PAGES = StorePages(CLASSES, np.repeat([0, 1], [9, 8]), PAGE * np.arange(17))


class Tier:
    def __init__(self, path, decay):
        self.store = torch.full((17 * PAGE,), 255, dtype=torch.uint8)
        sizes = 1, 1, PER_LAYER
        flags = (torch.zeros(size, dtype=torch.int32) for size in sizes)
        self.mailbox = DiskMailbox(*flags, torch.zeros(PER_LAYER, dtype=torch.int64), None)
        self.readers, self.path = DiskReaders(self.store, PAGES, self.mailbox, decay), path
        path.write_bytes(np.arange(len(CLASSES), dtype=np.uint8).repeat(PAGE).tobytes())

    def read_from(self, descriptor, offsets=None):
        offsets = PAGE * np.arange(len(CLASSES) + 1) if offsets is None else offsets
        whole, status = Conversion(Change.READY, PageRows(0, PAGE), 1, PAGE, PAGE), self.path.stat()
        files = {self.path: StoredFile(descriptor, status.st_size, status.st_mtime_ns)}
        self.readers.read_pieces(
            ([StoredPiece(self.path, at, whole)] for at in offsets[:-1]), files, 3, "restart"
        )

    def fetch(self, experts, used=True):
        starts = self.readers.ask(np.array(experts), used)
        self.readers.wait()
        return dict(zip(experts, starts.tolist(), strict=True))

    def reads(self, experts, used=True):
        before = self.readers.bytes_read
        self.fetch(experts, used)
        return (self.readers.bytes_read - before) // PAGE

    def fetch_by_mail(self, experts):
        self.mailbox.wanted.copy_(torch.tensor(experts + [-1] * (PER_LAYER - len(experts))))
        self.mailbox.request.add_(1)
        deadline = time.monotonic() + 30
        while self.mailbox.done != self.mailbox.request:
            assert time.monotonic() < deadline
            time.sleep(0)
        return dict(zip(experts, (PAGE_UNIT * self.mailbox.homes).tolist(), strict=False))


@pytest.fixture
def tier(tmp_path, request):
    tier = Tier(tmp_path / "pages", getattr(request, "param", 0.5))
    with tier.path.open("rb") as file, closing(tier.readers):
        tier.descriptor = file.fileno()
        yield tier


@pytest.mark.parametrize("tier", [0.9, 1e-30], indirect=True)  # at the second, scores are often scaled back
def test_the_pages_of_the_last_two_requests_hold_their_experts(tier):
    tier.read_from(tier.descriptor)
    tier.readers.set_awake(True)
    draw, earlier = random.Random(0), {}
    for number in range(400):
        first = PER_LAYER * draw.randrange(LAYERS)
        experts = sorted(draw.sample(range(first, first + PER_LAYER), draw.randint(0, PER_LAYER)))
        starts = tier.fetch_by_mail(experts) if number % 40 == 0 else tier.fetch(experts, draw.random() < 0.7)
        for expert, start in (*earlier.items(), *starts.items()):
            assert PAGES.classes[start // PAGE] == CLASSES[expert]
            assert (tier.store[start : start + PAGE] == expert).all()
        earlier = starts
    assert np.isfinite(tier.readers.scores).all()


def test_the_expert_that_scores_least_leaves_and_a_read_in_passing_scores_nothing(tier):
    tier.read_from(tier.descriptor)
    # Three steps, in which expert 0 is used early, 1 late, and 8 once in between.
    assert [tier.reads(experts) for experts in ([0, 2, 3], [2, 3], [8], [1, 2, 3])] == [3, 0, 1, 1]
    assert tier.readers.scores[[0, 8, 1]].tolist() == [1, 2, 4]
    assert [tier.reads(experts, used=False) for experts in ([9, 10, 11], [16, 17], [], [18, 19])] == [
        3,
        2,
        0,
        2,
    ]
    assert [tier.reads(experts) for experts in ([8], [1, 2, 3], [0])] == [0, 0, 1]


@pytest.mark.parametrize("experts", [[1, 0], [3, 4], [24], [-1], [0, 1, 2, 3, 8, 9, 10, 11, 16, 17]])
def test_a_request_that_breaks_the_rules_is_refused(tier, experts):
    tier.read_from(tier.descriptor)
    with pytest.raises(ValueError, match="must rise"):
        tier.fetch(experts)


def test_a_short_read_is_final(tier):
    offsets = PAGE * np.arange(len(CLASSES) + 1)
    offsets[:2] += offsets[-1] - PAGE // 2
    tier.read_from(tier.descriptor, offsets)
    for experts in [0], [2]:
        with pytest.raises(EngineError, match="pages ended before an expert did"):
            tier.fetch(experts)


def test_an_error_of_the_system_is_named_and_the_mailbox_gets_no_answer(tier):
    with tier.path.open("ab") as unreadable:
        tier.read_from(unreadable.fileno())
        tier.readers.set_awake(True)
        tier.mailbox.wanted.copy_(torch.arange(PER_LAYER))
        tier.mailbox.request.add_(1)
        with pytest.raises(EngineError, match=os.strerror(errno.EBADF)):
            for _ in range(3000):
                time.sleep(0.01)
                tier.readers.wait()
        tier.readers.close()
    assert not tier.mailbox.done
