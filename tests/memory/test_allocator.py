from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.memory.geometry import PAGE_UNIT, Geometry, choose_geometry
from rimuru.utils.units import GIB, KIB, MIB


def in_units(huge, expert, ssm, kv, conv):
    return Geometry(
        huge * PAGE_UNIT, (expert * PAGE_UNIT,), ssm * PAGE_UNIT, kv * PAGE_UNIT, 4, conv * PAGE_UNIT
    )


KINDS = (0, "ssm", "kv", "conv")
PLAIN = in_units(huge=4, expert=4, ssm=0, kv=1, conv=0)
HYBRID = in_units(huge=21, expert=7, ssm=10, kv=2, conv=3)  # every split leaves a tail


def assert_disjoint_and_aligned(allocator):
    sizes = {kind: allocator.page_bytes(kind) // PAGE_UNIT for kind in KINDS}
    extents = sorted((page, page + sizes[kind]) for kind in KINDS for page in allocator.held(kind))
    end = allocator.total_bytes // PAGE_UNIT
    assert all(first[1] <= second[0] for first, second in pairwise([(0, 0), *extents, (end, end)]))
    assert all(page % sizes[0] == 0 for page in allocator.held(0))


def availability(allocator):
    return [allocator.available(kind) for kind in KINDS]


@given(
    geometry=st.sampled_from([HYBRID, in_units(4, 4, 2, 1, 4), in_units(12, 2, 12, 2, 1)]),
    huge_pages=st.integers(1, 8),
    highest_first=st.booleans(),
    random=st.randoms(use_true_random=True),
)
def test_pages_are_conserved_never_overlap_and_merge_back(geometry, huge_pages, highest_first, random):
    allocator = Allocator(geometry, huge_pages, highest_first)
    empty = availability(allocator)
    held = {kind: set() for kind in KINDS}
    for _ in range(80):
        action = random.choice(["allocate", "allocate", "take", "free", "free", "move"])
        if action == "allocate":
            wanted = {
                kind: random.randint(0, 5) for kind in random.sample(REQUEST_KINDS, random.randint(1, 3))
            }
            before = availability(allocator)
            pages = allocator.allocate(**wanted)
            if len(wanted) == 1:
                ((kind, count),) = wanted.items()
                assert (pages is not None) == (count <= before[KINDS.index(kind)])
            if pages is None:
                assert availability(allocator) == before
                continue
            for kind, taken in pages._asdict().items():
                assert len(set(taken) - held[kind]) == wanted.get(kind, 0)
                held[kind].update(taken)
        elif action == "take":
            held[0].update(allocator.take(0, min(random.randint(0, 5), allocator.available(0))))
        elif action == "move":
            for kind, pairs in allocator.move_stragglers(random.randint(1, 3), random.randint(1, 4)).items():
                moves = dict(pairs)
                assert len({*moves, *moves.values()}) == 2 * len(pairs)
                held[kind] = {moves.get(page, page) for page in held[kind]}
        else:
            kind = random.choice(KINDS)
            chosen = [page for page in held[kind] if random.random() < 0.5]
            allocator.free(kind, chosen)
            held[kind] -= set(chosen)
        allocator.check()
        assert all(allocator.held(kind) == held[kind] for kind in KINDS)
        assert_disjoint_and_aligned(allocator)
    for kind in KINDS:
        allocator.free(kind, held[kind])
    assert availability(allocator) == empty


def test_kinds_that_fit_one_by_one_are_refused_together():
    allocator = Allocator(HYBRID, 3)
    assert availability(allocator) == [9, 6, 30, 21]
    assert allocator.allocate(kv=1, ssm=5) is None
    assert allocator.allocate(ssm=1, kv=11, conv=1) is None
    assert allocator.lacking(kv=11, conv=1, ssm=3) == 2
    assert availability(allocator) == [9, 6, 30, 21]
    assert allocator.allocate(ssm=2, kv=10, conv=7) is not None
    assert availability(allocator) == [0, 0, 0, 0]


def test_free_bytes_are_not_pages_until_stragglers_move():
    allocator = Allocator(HYBRID, 3)
    pages = allocator.allocate(kv=30).kv
    allocator.free("kv", [page for page in pages if page % 21])  # one stays in every huge page
    assert allocator.allocate(ssm=1, kv=1) is None
    assert len(allocator.held("kv")) == 3
    allocator.check()

    assert len(allocator.move_stragglers(3, max_moves=10)["kv"]) == 2
    assert allocator.allocate(ssm=4) is not None
    assert_disjoint_and_aligned(allocator)


def test_the_fullest_page_is_filled_first():
    allocator = Allocator(PLAIN, 4)
    allocator.allocate(kv=12)
    allocator.free("kv", [0, 1, 2, 5, 8, 9])
    assert [page // 4 for page in allocator.allocate(kv=7).kv] == [1, 2, 2, 0, 0, 0, 3]


def test_the_emptiest_pages_are_cleared_within_the_bound():
    allocator = Allocator(PLAIN, 6)
    allocator.allocate(kv=24)
    staying = {0, 1, 4, 8, 9, 12, 13, 16, 17, 20, 21}
    allocator.free("kv", set(range(24)) - staying)
    assert [source for source, _ in allocator.move_stragglers(9, max_moves=2)["kv"]] == [4]
    assert len(allocator.move_stragglers(9, max_moves=1)["kv"]) == 2  # cleared whole, or it never would be
    assert len(allocator.move_stragglers(9, max_moves=9)["kv"]) == 2
    assert allocator.move_stragglers(9, max_moves=9) == {}
    assert allocator.available(0) == 3


def test_misuse_is_refused_and_changes_nothing():
    allocator = Allocator(PLAIN, 2)
    (page,) = allocator.allocate(kv=1).kv
    with pytest.raises(KeyError):
        allocator.available("expert")  # experts go by the number of their class
    with pytest.raises(ValueError, match="No 0 page is held at address 0"):
        allocator.free(0, [page])
    with pytest.raises(ValueError, match="No kv page is held at address 1"):
        allocator.free("kv", [page + 1])
    with pytest.raises(ValueError, match="1 ssm pages"):
        allocator.allocate(kv=1, ssm=1)
    assert availability(allocator) == [1, 0, 7, 0]


def test_the_check_notices_a_leak():
    allocator = Allocator(PLAIN, 2)
    allocator._levels["kv"].take(1)
    with pytest.raises(AssertionError, match="held once or free"):
        allocator.check()


@pytest.mark.parametrize("highest_first", [False, True])
def test_pages_come_from_the_chosen_end_of_a_vast_pool(highest_first):
    allocator = Allocator(choose_geometry([(2 * MIB, 1)], 8 * KIB), 1 << 18, highest_first)
    for _ in range(2):  # fresh pages, then returned ones
        experts, pages = allocator.take(0, 2), allocator.allocate(kv=20)
        for page in experts + pages.kv:
            offset = page * PAGE_UNIT
            assert 0 <= (512 * GIB - 1 - offset if highest_first else offset) < 8 * MIB
        allocator.check()
        allocator.free(0, experts)
        allocator.free("kv", pages.kv)
