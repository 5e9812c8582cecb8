from array import array

import pytest

from rimuru.utils.token_ids import packed_ids

IDS = [0, -3, (1 << 31) - 1, 151_935]


@pytest.mark.parametrize("given", [IDS, tuple(IDS), array("i", IDS), array("q", IDS)])
def test_packed_ids_are_a_copy_that_a_reply_may_extend(given):
    packed = packed_ids(given)
    packed.append(7)
    assert (packed.typecode, packed.tolist(), list(given)) == ("i", [*IDS, 7], IDS)
