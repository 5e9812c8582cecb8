from itertools import product

from tests.support.sampling import sample

MATRIX = [set(enumerate(values)) for values in product("abcde", "xy", range(3))]


def test_a_sample_keeps_every_value_of_every_parameter():
    kept = sample(MATRIX)
    assert len(kept) == 5
    assert set().union(*(MATRIX[index] for index in kept)) == set().union(*MATRIX)


def test_a_sample_of_a_given_size_has_distinct_cases():
    assert [len(set(sample(MATRIX, count))) for count in (2, 12, 99)] == [2, 12, 30]
