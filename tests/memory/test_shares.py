from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rimuru.memory.geometry import PAGE_UNIT, Geometry
from rimuru.memory.shares import ExpertCounts, SlotShares

SIZES, HUGE = (2, 3, 7), 14


def shares_of(layer_classes, per_layer, limit=None):
    experts = ExpertCounts.of(layer_classes, per_layer, limit)
    sizes = tuple(size * PAGE_UNIT for size in SIZES[: len(experts.classes)])
    return experts, SlotShares(Geometry(HUGE * PAGE_UNIT, sizes, 0, PAGE_UNIT, 1, 0), experts)


@given(
    layer_classes=st.lists(st.integers(0, 2), max_size=6).flatmap(
        lambda more: st.permutations([0, 1, 2, *more])
    ),
    per_layer=st.integers(1, 9),
    limit=st.integers(0, 90),
)
def test_a_count_of_slots_says_what_they_take_and_gives_every_class_its_floor(
    layer_classes, per_layer, limit
):
    experts, shares = shares_of(layer_classes, per_layer, limit)
    layers = len(layer_classes)
    permanent = Counter(layer_classes[index % layers] for index in range(experts.permanent))
    assert [own.permanent for own in experts.classes] == [permanent[number] for number in range(3)]
    assert Counter(shares.classes[: experts.floor]) == +Counter(
        dict(enumerate(c.floor for c in experts.classes))
    )
    for slots, taken in enumerate(shares.huge_pages):
        pages = permanent + Counter(shares.classes[:slots])
        assert taken == sum(-(-count // (HUGE // SIZES[number])) for number, count in pages.items())
        assert shares.fitting(taken - 1) < slots <= shares.fitting(taken)


def test_classes_keep_the_same_fraction_and_policies_count_only_the_slots_that_can_go():
    _, shares = shares_of([0, 1] * 8 + [0] * 8 + [2], 16)
    assert Counter(shares.classes[: 128 + 64 + 16]) == {0: 128, 1: 64, 2: 16}
    assert shares.slot_bytes == (15 * 2 + 7 * 3) * PAGE_UNIT // 22
    assert shares.total_bytes == 16 * (16 * 2 + 8 * 3 + 7) * PAGE_UNIT
