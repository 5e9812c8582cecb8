import pytest
import torch

from rimuru.experts.cache import ExpertCache
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.store import HostStore
from rimuru.kernels.backend import load_kernels
from rimuru.kernels.device_memory import DeviceMemory
from rimuru.memory.allocator import Slot
from rimuru.memory.geometry import PAGE_UNIT, choose_geometry
from rimuru.pool.storage import Pool
from rimuru.quant.formats import PageLayout

LAYOUT = ExpertLayout(pages=(PageLayout(16, 16, "float32"),) * 2, per_layer=4, top_k=2)
(SIZE,) = LAYOUT.class_bytes
GEOMETRY = choose_geometry([(SIZE, 8)], 256)
PAGES = [Slot(0, page * SIZE // PAGE_UNIT) for page in range(8)]


def make_cache(offloadable=8):
    store = HostStore(LAYOUT, offloadable)
    for expert in store.experts:
        store.page(expert).fill_(expert)
    return ExpertCache(
        LAYOUT, store, Pool(GEOMETRY, 8, DeviceMemory(torch.device("cpu"))), load_kernels("reference")
    )


def residents(cache):
    """Also checks that each one's page holds its bytes, and names it as its occupant."""
    placed = {expert: page for expert, page in enumerate(cache.table[:8].tolist()) if page >= 0}
    for expert, page in placed.items():
        assert (cache.page(expert, page) == expert).all()
        assert cache.classes[0].tables.occupants[PAGES.index((0, page))] == expert
    return set(placed)


def test_empty_slots_are_filled_round_robin_over_layers():
    cache = make_cache()
    cache.grant(PAGES[:5])
    assert residents(cache) == set()
    cache.fill_empty(3 * SIZE)
    assert residents(cache) == {0, 4, 1}
    cache.fill_empty(3 * SIZE)
    assert residents(cache) == {0, 4, 1, 5, 2}
    assert not cache.complete
    cache.grant(PAGES[5:])
    cache.fill_empty(3 * SIZE)
    assert cache.complete
    assert residents(cache) == set(range(8))


@pytest.mark.parametrize("revoked", [PAGES[:3], PAGES[5:], PAGES[1:6:2]])
def test_the_hottest_experts_stay_whichever_pages_are_revoked(revoked):
    cache = make_cache()
    cache.grant(PAGES)
    cache.fill_empty()
    cache.scores[:8] = torch.tensor([5.0, 0, 7, 1, 6, 3, 2, 4])
    cache.revoke(revoked)
    for page in revoked:
        cache.page(0, page.address).fill_(0xFF)
    assert residents(cache) == {0, 2, 4, 5, 7}
    assert not cache.complete


def test_only_experts_that_may_leave_have_a_host_copy_or_are_ever_filled_in():
    cache = make_cache(offloadable=2)
    assert len(cache.store.buffer.bytes) == 2 * SIZE
    cache.grant(PAGES[:2])
    cache.fill_empty()
    assert residents(cache) == {3, 7}
