from collections import namedtuple
from itertools import product
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support import sampling
from tests.support.sampling import sample

MATRIX = [set(enumerate(values)) for values in product("abcde", "xy", range(3))]


def test_a_sample_keeps_every_value_of_every_parameter():
    kept = sample(MATRIX)
    assert len(kept) == 5
    assert set().union(*(MATRIX[index] for index in kept)) == set().union(*MATRIX)


def test_a_sample_of_a_given_size_has_distinct_cases():
    assert [len(set(sample(MATRIX, count))) for count in (2, 12, 99)] == [2, 12, 30]


def test_a_case_that_needs_a_gpu_takes_no_place_in_the_sample(monkeypatch):
    def case(size, *marks):
        found = {name: getattr(pytest.mark, name).mark for name in ("sampled", *marks)}
        callspec = SimpleNamespace(params={"size": size})
        item = Mock(originalname="test", callspec=callspec, get_closest_marker=found.get)
        item.parent = None  # Mock's constructor has a `parent` of its own
        return item

    monkeypatch.setattr(sampling, "WHOLE", False)
    on_gpu, twins = [case(size, "gpu") for size in range(4)], [case(size) for size in [*range(4)] * 2]
    items = on_gpu + twins
    sampling.pytest_collection_modifyitems(Mock(), items)
    assert items[:4] == on_gpu
    assert sorted(item.callspec.params["size"] for item in items[4:]) == [0, 1, 2, 3]


def test_each_field_of_a_named_tuple_is_a_parameter():
    pairs = [namedtuple("Pair", "letter number")(*values) for values in product("abc", range(3))]
    items = [SimpleNamespace(callspec=SimpleNamespace(params={"pair": pair})) for pair in pairs]
    kept = [pairs[index] for index in sample(sampling._values(items))]
    assert [sorted(values) for values in zip(*kept, strict=True)] == [list("abc"), [0, 1, 2]]
