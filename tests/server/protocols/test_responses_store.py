import tracemalloc

import pytest

from rimuru.server.errors import NotStored
from rimuru.server.protocols.responses_store import ResponseStore


def test_room_comes_from_the_least_recently_used_of_the_owner_who_holds_most():
    store = ResponseStore(capacity=50_000)
    store.put("quiet", "old", bytes(10_000))
    for index in range(10):
        store.put("busy", str(index), bytes(10_000))
        store.item("busy", "0", "input")
    assert all(store.item(*name, "input") for name in [("quiet", "old"), ("busy", "0"), ("busy", "9")])
    with pytest.raises(NotStored, match="made way"):
        store.item("busy", "7", "input")


@pytest.mark.parametrize("items", [0, 50])
def test_its_ram_stays_within_its_capacity_however_small_the_entries(items):
    store = ResponseStore(capacity=1 << 20)
    tracemalloc.start()
    try:
        for index in range(10_000 // (items + 1)):
            store.put("", f"resp_{index:032}", b"%d" % index, tuple(b"%d" % each for each in range(items)))
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
