"""The device's side of the disk tier. The test answers before a launch, so no kernel waits for a thread."""

import pytest
import torch

from rimuru.kernels.operands import CacheTables, Counters, DiskMailbox
from tests.support.kernels import DEVICE, ON_GPU, REFERENCE, TRITON, ints

# The interpreter cannot run the flags' assembly.
pytestmark = [
    pytest.mark.parametrize(
        "kernels",
        [pytest.param(TRITON, id="triton", marks=pytest.mark.gpu), pytest.param(REFERENCE, id="plain")],
    ),
    pytest.mark.parametrize("experts", [6, 500]),
]


class Exchange:
    """About the second of two layers, whose odd experts are resident."""

    def __init__(self, kernels, experts):
        def shared(length, dtype=torch.int32):
            return torch.zeros(length, dtype=dtype, pin_memory=ON_GPU)

        self._kernels, self._experts = kernels, experts
        self.mailbox = DiskMailbox(
            shared(1), shared(1), shared(experts), shared(experts, torch.int64), ints([0])
        )
        self.mailbox.homes.copy_(torch.arange(experts) + (1 << 33))
        self._homes = torch.zeros(2 * experts, dtype=torch.int64, device=DEVICE)
        self._cache = CacheTables(ints([-1, 0] * experts), None, self._homes, *[None] * 8)
        self._counters = torch.zeros(Counters.SIZE, dtype=torch.int64, device=DEVICE)

    def ask(self, *used):
        """The homes that are set, by expert; the last request's number; and whether the step has stalled."""
        counts = ints([2 * (expert in used) for expert in range(self._experts)])
        self._kernels.ask_for_homes(counts, 1, self._cache, self.mailbox, 0.05, self._counters)
        homes = {expert: home for expert, home in enumerate(self._homes.tolist()) if home}
        return homes, int(self.mailbox.request), bool(self._counters[Counters.CPU_STALLED])


def test_only_the_missing_experts_are_asked_for_and_given_homes(kernels, experts):
    exchange, last = Exchange(kernels, experts), experts - 2
    assert exchange.ask(1, 3) == ({}, 0, False)
    exchange.mailbox.done[0] = 1
    homes = {experts + own: (1 << 33) + own for own in (0, last)}
    assert exchange.ask(0, 1, last) == (homes, 1, False)
    assert exchange.mailbox.wanted.tolist() == [
        experts + own if own in (0, last) else -1 for own in range(experts)
    ]
    exchange.mailbox.done[0] = 2
    assert exchange.ask(2) == (homes | {experts + 2: (1 << 33) + 2}, 2, False)


def test_a_wait_runs_out_and_nothing_is_asked_after_it(kernels, experts):
    exchange = Exchange(kernels, experts)
    assert exchange.ask(0) == ({}, 1, True)
    exchange.mailbox.done[0] = 2
    assert exchange.ask(2) == ({}, 1, True)
