import pytest
import torch

from rimuru.kernels.operands import Counters
from rimuru.memory.geometry import PAGE_UNIT
from tests.support.kernels import DEVICE, FAR, ON_GPU, REFERENCE, TRITON, far_pool, ints

UNITS = 131  # more than one chunk, and not a whole number of them
PAGE = UNITS * PAGE_UNIT


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_pages_come_from_the_host_and_move_on(kernels):
    store = torch.randint(255, (3, PAGE), dtype=torch.uint8, pin_memory=ON_GPU)
    pool, counters = far_pool(5 * PAGE), torch.zeros(Counters.SIZE, dtype=torch.int64, device=DEVICE)
    beyond_the_count = [UNITS, FAR + 4 * UNITS]
    fetches = ints([2, 2 * UNITS, FAR, 0, FAR + 3 * UNITS, *beyond_the_count]).long()
    kernels.fetch_pages(store.flatten(), pool, fetches, PAGE, counters)
    kernels.copy_pages(pool, pool, ints([1, FAR + 3 * UNITS, FAR + UNITS]), PAGE)

    untouched = torch.full((PAGE,), 0xFF, dtype=torch.uint8)
    expected = torch.cat((store[2], store[0], untouched, store[0], untouched))
    assert torch.equal(pool[FAR * PAGE_UNIT :].cpu(), expected)
    assert counters[Counters.COPIES_PENDING] == -2
    assert counters[Counters.COPIES_DONE] == 2
