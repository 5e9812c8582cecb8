"""The device's side of the CPU lane. The test answers between launches, so no kernel waits for a thread."""

import pytest
import torch

from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import Counters, CpuWork, Lane
from tests.support.kernels import DEVICE, ON_GPU, REFERENCE, TRITON, ints, random

# The interpreter cannot run the flags' assembly.
pytestmark = pytest.mark.parametrize(
    "kernels", [pytest.param(TRITON, id="triton", marks=pytest.mark.gpu), pytest.param(REFERENCE, id="plain")]
)

SHAPE = {"hidden": 60, "num_experts": 6, "top_k": 3, "max_tokens": 37, "dtype": torch.bfloat16}
HOMES = [10, 11, 12, 13, 14, 1 << 33]
LANES = [Lane.RESIDENT, Lane.CPU, Lane.FETCH, Lane.RESIDENT, Lane.RESIDENT, Lane.CPU]


class Exchange:
    def __init__(self, kernels):
        self._kernels = kernels
        buffer = torch.zeros(Mailbox.nbytes(**SHAPE), dtype=torch.uint8)
        self.mailbox = Mailbox(buffer.pin_memory() if ON_GPU else buffer, **SHAPE)
        self._counters = torch.zeros(Counters.SIZE, dtype=torch.int64, device=DEVICE)

    def post(self, tokens, lanes=LANES):
        x = random(tokens, SHAPE["hidden"], dtype=SHAPE["dtype"])
        ids = ints(torch.randint(len(HOMES), (tokens, SHAPE["top_k"])))
        lanes = ints([lane.value for lane in lanes])
        self._kernels.post_to_cpu(
            CpuWork(x, ids, 3), lanes, torch.tensor(HOMES, device=DEVICE), self.mailbox, self._counters
        )
        return x.cpu(), ids.cpu()  # which waits for the kernel

    def wait(self):
        """The posts sent and settled, and whether the lane has stalled."""
        self._kernels.await_cpu(self.mailbox, 0.05, self._counters)
        counters = self._counters.tolist()
        return [
            counters[counter] for counter in (Counters.CPU_SENT, Counters.CPU_ANSWERED, Counters.CPU_STALLED)
        ]


def test_work_is_posted_whole_and_an_answer_ends_the_wait(kernels):
    exchange = Exchange(kernels)
    mailbox = exchange.mailbox
    for number, tokens in enumerate([1, 5, SHAPE["max_tokens"]], start=1):
        x, ids = exchange.post(tokens)
        assert mailbox.request.tolist() == [number, tokens, 3]
        assert mailbox.addresses.tolist() == [-1, 11, -1, -1, -1, 1 << 33]
        assert torch.equal(mailbox.x[:tokens], x) and torch.equal(mailbox.ids[:tokens], ids)
        assert not mailbox.x[tokens:].any() and not mailbox.y.any()
        mailbox.done[0] = number
        assert exchange.wait() == [number, number, 0]


def test_nothing_is_posted_without_work_or_after_a_wait_has_run_out(kernels):
    exchange = Exchange(kernels)
    exchange.post(2, [Lane.FETCH] * len(HOMES))
    assert exchange.wait() == [0, 0, 0]
    exchange.post(2)
    assert exchange.wait() == [1, 1, 1]
    exchange.post(3)
    assert exchange.mailbox.request.tolist() == [1, 2, 3]
