import math

import numpy as np
import pytest

from rimuru import SamplingParams, StructuredOutputsParams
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
    "allowed_token_ids": [[], 3, [-1], ["1"]],
    "thinking_token_budget": [-2, 1.5, True],
    "cache_salt": ["", 3, b"a", "a" * 1025],
    "n": [0, 129, 1.5],
    "min_p": [-0.1, 1.1, math.nan],
    "presence_penalty": [-2.1, 2.1, math.nan],
    "frequency_penalty": [-2.1, 2.1, "1"],
    "repetition_penalty": [0, 1e-40, 101],
    "min_tokens": [-1, 17],
    "prompt_logprobs": [-1, 21, True],
    "logit_bias": [
        [1],
        {"x": 1},
        {"-1": 1},
        {1: 101},
        {1: math.nan},
        {1: 1, "01": 2},
        dict.fromkeys(range(1025), 1),
    ],
    "structured_outputs": [{"regex": "a"}, "a"],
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


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"json_object": False},
        {"json_object": 1},
        {"regex": "a", "choice": ["a"]},
        {"regex": 3},
        {"regex": "\ud800"},
        {"grammar": "a" * (1 << 20)},
        {"choice": []},
        {"choice": "ab"},
        {"choice": ["a", 1]},
        {"choice": ["a"] * 4097},
        {"json": "{"},
        {"json": "[" * 100_000},
        {"json": [1]},
        {"json": {"maximum": math.nan}},
        {"json": {"const": object()}},
        {"json": {"description": "a" * (1 << 20)}},
        {"regex": "a", "after_tokens": [-1]},
        {"regex": "a", "after_tokens": [1] * 33},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_a_bad_structured_output_is_refused_briefly(fields):
    with pytest.raises(RequestError, match=r"^structured_outputs\S* cannot take .*: use ") as caught:
        StructuredOutputsParams(**fields)
    assert len(str(caught.value)) < 200


def test_a_schema_reads_the_same_as_an_object_and_as_saved_text():
    saved = '\ufeff{\r\n  "b": 1,\r\n  "a": 2\r\n}\r\n'
    assert StructuredOutputsParams(json=saved) == StructuredOutputsParams(json={"b": 1, "a": 2})
    assert StructuredOutputsParams(json={}).json == "{}"


def test_each_choice_has_a_seed_of_its_own():
    def seeds(seed):
        return [SamplingParams(n=3, seed=seed).for_choice(index).seed for index in range(3)]

    assert seeds(0)[0] == 0 and seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1), *seeds(2)}) == 9
    assert seeds(None) == [None] * 3
    choices = [SamplingParams(n=2, prompt_logprobs=1).for_choice(index) for index in range(2)]
    assert [(choice.n, choice.prompt_logprobs) for choice in choices] == [(1, 1), (1, None)]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop_token_ids": [3, 10]},
        {"logit_bias": {"10": 1}},
        {"allowed_token_ids": [10]},
        {"structured_outputs": StructuredOutputsParams(regex="a", after_tokens=[10])},
    ],
)
def test_an_id_that_the_model_lacks_is_refused(fields):
    SamplingParams(**fields).check_tokens(11)
    with pytest.raises(RequestError, match="from 0 to 9"):
        SamplingParams(**fields).check_tokens(10)
