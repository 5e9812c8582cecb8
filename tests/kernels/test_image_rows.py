"""What RoPE, the indexer and sliding attention do for the rows of images."""

from array import array

import pytest
import torch

from rimuru.engine.runner.recurrent_metadata import prompt_rounds
from rimuru.kernels.operands import KVLayer, Mrope, Norm, Rotary, Tokens, Window
from rimuru.kernels.recurrent_operands import StateLayer
from rimuru.kernels.reference.indexer import keys_by_address, live_sequences
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT, StateSize
from rimuru.scheduler.plan import Span
from tests.support.kernels import DEVICE, FAR, REFERENCE, TRITON, assert_near, far_pool, ints, nans, random
from tests.support.rounds import PAGE_TOKENS, Requests


def shifted(tokens):
    """Some offsets reach below position 0, as stale ones might."""
    offsets = -torch.randint(9, (len(tokens.positions), 2, 3), generator=torch.Generator().manual_seed(0))
    return tokens._replace(mrope=Mrope(ints(offsets), 3, 1))


@pytest.mark.parametrize("table", [(30, 20), (10,)], ids=["angles", "frequencies"])
def test_each_pair_turns_by_the_position_on_its_axis(table):
    qkv, rotary = random(7, 4, 24), Rotary(random(*table), None, None)
    tokens = Tokens(None, ints(range(4, 25, 3)), ints([0] * 7), None)
    results = [qkv.clone() for _ in range(3)]
    TRITON.rope(results[0], shifted(tokens), rotary, 1)
    REFERENCE.rope(results[1], shifted(tokens), rotary, 1)
    REFERENCE.rope(results[2], tokens, rotary, 1)
    assert_near(results[0], results[1], torch.float32)
    assert not torch.allclose(results[1], results[2])


def test_an_index_entry_turns_as_its_first_token():
    keys, rotary, results = random(128, 20), Rotary(random(100, 16), None, Norm(random(20), 1e-2)), []
    for kernels in (TRITON, REFERENCE):
        torch.manual_seed(0)
        requests = Requests()
        index = KVLayer(requests.state.pool.view(torch.float32), PAGE_TOKENS // 4, 1, 20)
        tokens, sequences, rounds, _ = next(iter(requests.steps()))
        for round_ in rounds:
            kernels.pool_keys(keys, shifted(tokens), round_, rotary, 4, requests.state, index)
        whole = [
            keys_by_address(index)[pages[:11]].flatten(0, 1)[: length // 4]
            for _, length, pages in live_sequences(sequences)
        ]
        results.append(torch.cat(whole))
    assert len(results[0]) > 3
    assert_near(*results, torch.float32)


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_an_image_is_seen_whole_though_a_snapshot_cuts_it(kernels):
    count, image, slots = 100, range(20, 90), 32
    size, state = StateSize(2, 16), StateLayer(far_pool(16 * PAGE_UNIT), 0, 1, 0, 0)
    pages = array("i", range(FAR, FAR + 16, 4))
    span = Span("", 0, [0] * count, 0, None, None, 0, pages, ((48, pages),))
    place = torch.arange(count, device=DEVICE)
    last = torch.where((place >= image.start) & (place < image.stop), image.stop - 1, place)
    qkv, out = random(count, 4, 16), nans(count, 2, 16, dtype=torch.float32)
    window = Window(slots, 0.25, None, 16, ahead=ints(last - place))
    for round_ in (rounds := prompt_rounds([span], 0, DEVICE, size)):
        kernels.attend_in_window(qkv, round_, window, state, out, Scratch(DEVICE))
    scores = qkv[:, :2].transpose(0, 1) @ qkv[:, 2].T * 0.25
    visible = (place <= last[:, None]) & (place[:, None] - place < slots)
    assert len(rounds) == 2
    assert_near(
        out, (scores.where(visible, -torch.inf).softmax(-1) @ qkv[:, 3]).transpose(0, 1), torch.float32
    )
