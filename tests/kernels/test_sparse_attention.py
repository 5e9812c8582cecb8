from itertools import islice

import pytest
import torch

from rimuru.kernels.gpu import attention, indexer, top_entries
from rimuru.kernels.index_operands import KeyGates, SelectedTokens
from rimuru.kernels.operands import KVLayer, Norm, Rotary, Tokens
from rimuru.kernels.reference.attention import pages_by_address
from rimuru.kernels.reference.indexer import keys_by_address, live_sequences
from rimuru.kernels.scratch import Scratch
from tests.support.kernels import DEVICE, DTYPES, ON_GPU, REFERENCE, TRITON, assert_near, ints, nans, random
from tests.support.rounds import PAGE_TOKENS, Requests

SCRATCH = Scratch(DEVICE)
ENTRY_TOKENS, MOST = 4, 3
SIZE, ROTATED = (128, 64) if ON_GPU else (20, 8)


def empty_selection(rows, most=MOST):
    return SelectedTokens(ints([[-1] * (most + 1)] * rows), ints([-1] * rows), ENTRY_TOKENS)


def listed(selection):
    """The positions that each row attends to."""
    return [
        [entries[slot // ENTRY_TOKENS] * ENTRY_TOKENS + slot % ENTRY_TOKENS for slot in range(length)]
        for entries, length in zip(selection.entries.tolist(), selection.lengths.tolist(), strict=True)
    ]


def indexed_steps(kernels, dtype, stored, in_graphs=False):
    """Yields each step once its keys are pooled."""
    torch.manual_seed(0)
    requests, keys = Requests(), random(128, 2, SIZE, dtype=dtype)[:, 1]
    index = KVLayer(requests.state.pool.view(stored), PAGE_TOKENS // ENTRY_TOKENS, 1, SIZE)
    rotary = Rotary(random(100, ROTATED), None, Norm(random(SIZE), 1e-2))
    for step, (tokens, sequences, rounds, live) in enumerate(requests.steps(in_graphs)):
        for round_ in rounds:
            kernels.pool_keys(keys[step:], tokens, round_, rotary, ENTRY_TOKENS, requests.state, index)
        yield tokens, sequences, index, live


@pytest.mark.parametrize("dtype", DTYPES)
def test_entries_are_pooled_across_steps(dtype):
    results, in_graphs = [], dtype == torch.float32
    for kernels in (TRITON, REFERENCE):
        *_, (_, sequences, index, _) = indexed_steps(kernels, dtype, dtype, in_graphs)
        whole = [
            keys_by_address(index)[pages[:11]].flatten(0, 1)[: length // ENTRY_TOKENS]
            for _, length, pages in live_sequences(sequences)
        ]
        results.append(torch.cat(whole))
    assert_near(*results, dtype)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.float16, torch.uint8)] + [(each, each) for each in (torch.float32, torch.bfloat16)] * ON_GPU,
)
def test_the_same_entries_are_selected(monkeypatch, dtype, stored):
    monkeypatch.setattr(indexer, "_MOST_SCORES", 32 * 50)  # so a prompt takes two slices
    for tokens, sequences, index, live in islice(
        indexed_steps(REFERENCE, dtype, stored), 0 if ON_GPU else 2, None
    ):
        query = random(len(tokens.ids), 4, SIZE, dtype=dtype)[:, :3]
        weights = random(len(query), 5, dtype=dtype)[:, 2:] if live > 12 else None
        selections = [empty_selection(len(query)) for _ in range(2)]
        for kernels, out in zip((TRITON, REFERENCE), selections, strict=True):
            kernels.select_entries(query, tokens, sequences, index, 25, out, SCRATCH, weights)
        assert listed(selections[0]) == listed(selections[1])


@pytest.mark.parametrize("members", [ENTRY_TOKENS, 2])
@pytest.mark.parametrize("dtype", DTYPES[not ON_GPU :])
def test_entries_are_pooled_under_gates_across_steps(dtype, members):
    gates = KeyGates(Norm(random(SIZE), 1e-2), random(SIZE), random(members, SIZE))
    projected, results = random(128, 2 * SIZE + 16, dtype=dtype, scale=2)[:, :-16] + 1, []
    for kernels in (TRITON, REFERENCE):
        requests = Requests()
        index = KVLayer(requests.state.pool.view(dtype), PAGE_TOKENS // members, 1, SIZE)
        for step, (tokens, sequences, rounds, _) in enumerate(requests.steps()):  # noqa: B007
            for round_ in rounds:
                kernels.pool_gated_keys(projected[step:], tokens, round_, gates, requests.state, index)
        stored = (
            (keys_by_address(index)[pages[:11]], length) for _, length, pages in live_sequences(sequences)
        )
        results.append(torch.cat([keys.flatten(0, 1)[: length // members] for keys, length in stored]))
    assert_near(*results, dtype)


def test_the_best_scores_are_chosen_and_of_equal_ones_the_earliest(monkeypatch):
    whole, most = (65_000, 512) if ON_GPU else (88, 9)
    if not ON_GPU:
        monkeypatch.setattr(top_entries, "_BLOCK", 16)
    normal = random(whole + 8)
    scores = torch.stack((normal, -normal.abs(), normal.round() + 0.0, 0 * normal.abs(), 1 + normal * 1e-7))
    scores[0, :: top_entries._BLOCK] += 9  # so one lane sees more of the best than it keeps
    scores[:, whole:] = torch.nan
    tokens = Tokens(None, ints([ENTRY_TOKENS * whole] * len(scores)), ints([0] * len(scores)), None)
    top_entries.choose_entries(scores, tokens, range(len(scores)), out := empty_selection(len(scores), most))
    best = scores[:, :whole].argsort(dim=1, descending=True, stable=True)[:, :most]
    assert out.entries.tolist() == [[*sorted(row), whole] for row in best.tolist()]


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_the_selected_tokens_are_read(monkeypatch, dtype):
    """All others are NaN."""
    kv_heads, group, size, most = (2, 12, 256, 17) if ON_GPU else (2, 3, 20, 9)
    if not ON_GPU:
        monkeypatch.setattr(attention, "_DECODE_PROGRAMS", 20)
    requests = Requests()
    kv = KVLayer(requests.state.pool.view(dtype), PAGE_TOKENS, kv_heads, size)
    for tokens, sequences, _, live in [*requests.steps()][-1:] if not ON_GPU else requests.steps():
        selection, query = (
            empty_selection(len(tokens.ids), most),
            random(len(tokens.ids), kv_heads * group, size),
        )
        selection.lengths.zero_()
        for rows, _, pages in live_sequences(sequences):
            for row in rows:
                whole, rest = divmod(int(tokens.positions[row]) + 1, ENTRY_TOKENS)
                chosen = sorted(torch.randperm(whole)[:most].tolist())
                selection.entries[row, : len(chosen) + 1] = ints([*chosen, whole])
                selection.lengths[row] = len(chosen) * ENTRY_TOKENS + rest
            at = ints(
                sorted({position for own in listed(selection)[rows.start : rows.stop] for position in own})
            )
            entries = random(len(at), 2, kv_heads, size, dtype=dtype)
            pages_by_address(kv)[pages[at // PAGE_TOKENS], :, :, at % PAGE_TOKENS] = entries
        outs = nans(2, *query.shape, dtype=dtype)
        for kernels, out in zip((TRITON, REFERENCE), outs, strict=True):
            kernels.attend_selected(query.to(dtype), sequences, selection, kv, size**-0.5, out, SCRATCH)
        assert_near(*outs[:, :live], dtype)
