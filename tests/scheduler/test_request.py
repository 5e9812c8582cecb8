from array import array

import pytest

from rimuru.errors import RequestError
from rimuru.records import Limits
from rimuru.scheduler.request import check_prompt


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(vocab_size=10, max_model_len=8, pool_tokens=100), "maximum context length is 8 tokens"),
        (Limits(vocab_size=10, max_model_len=100, pool_tokens=8), "memory pool holds at most 8 tokens"),
    ],
)
def test_a_prompt_must_leave_room_for_one_token(limits, message):
    check_prompt([0, 9, 1, 1, 1, 1, 1], limits)
    with pytest.raises(RequestError, match=message) as refusal:
        check_prompt([1] * 8, limits)
    assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([1, 10, 2], "id 10.*0 to 9"), ([1, -1, 2], "id -1.*0 to 9")]
)
def test_a_prompt_needs_tokens_that_the_model_knows(prompt, message):
    with pytest.raises(RequestError, match=message) as refusal:
        check_prompt(prompt, Limits(vocab_size=10, max_model_len=8, pool_tokens=8))
    assert (refusal.value.param, refusal.value.code) == ("prompt", None)


@pytest.mark.parametrize("token", [1 << 31, (1 << 32) + 1, 1 << 70, -(1 << 32), -(1 << 70)])
def test_an_id_beyond_32_bits_is_refused_as_it_was_given(token):
    with pytest.raises(RequestError, match=f"id {token}: "):
        check_prompt([1, token, 2], Limits(vocab_size=10, max_model_len=8, pool_tokens=8))


@pytest.mark.parametrize("token", [-1, 10])
def test_a_packed_prompt_is_checked_too(token):
    with pytest.raises(RequestError, match=f"id {token}: "):
        check_prompt(array("i", [1, token, 2]), Limits(vocab_size=10, max_model_len=8, pool_tokens=8))
