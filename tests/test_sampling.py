import math

import numpy as np
import pytest

from rimuru import SamplingParams
from rimuru.errors import RequestError

BAD = {
    "temperature": [-0.1, 101, math.nan, math.inf, "1", True, None, 10**400],
    "top_p": [0, 1.01, math.nan],
    "top_k": [-2, 1.5, 1 << 31],
    "seed": [1 << 64, -(1 << 63) - 1, 0.5, 10**5000],
    "max_tokens": [0, -1, 1 << 63, "4"],
    "logprobs": [-1, 21, True],
    "ignore_eos": [1, "yes"],
    "stop": ["", [""], [3], 3, {"a": 1}, ["a"] * 33, "a" * 1025],
    "stop_token_ids": [3, [-1], [1.5], [1] * 257, "12"],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_briefly_and_by_name(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=f"^{name} cannot take .*: use ") as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name
        assert len(str(caught.value)) < 200


def test_the_ends_of_each_range_are_accepted():
    params = SamplingParams(temperature=0, top_p=1e-9, top_k=-1, seed=0, max_tokens=None, logprobs=0)
    assert (params.temperature, params.top_p, params.top_k, params.seed) == (0.0, 1e-9, 0, 0)
    assert (params.max_tokens, params.logprobs) == (None, 0)


def test_numpy_numbers_become_plain_ones():
    params = SamplingParams(temperature=np.float32(0.5), seed=np.int64(3), stop_token_ids=(np.int32(7),))
    assert [type(each) for each in (params.temperature, params.seed, *params.stop_token_ids)] == [
        float,
        int,
        int,
    ]


@pytest.mark.parametrize(
    ("stop", "strings"), [(None, []), ("ab", ["ab"]), (("a", "b"), ["a", "b"]), ([], [])]
)
def test_stop_is_one_string_or_several(stop, strings):
    assert SamplingParams(stop=stop).stop_strings == strings
