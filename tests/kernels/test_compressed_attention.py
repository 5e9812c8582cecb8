"""The kernels of DeepSeek-V4's attention, at its widths on a GPU."""

import pytest
import torch

from rimuru.kernels.compressed_operands import Compression, Entries, Ring
from rimuru.kernels.gpu import compressed_attention
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.operands import KVLayer, Norm, SigmoidRule, Window
from rimuru.kernels.reference.attention import from_stored, to_stored
from rimuru.kernels.reference.indexer import keys_by_address, live_sequences
from rimuru.kernels.scratch import Scratch
from rimuru.quant.codecs.minifloat import Fp8
from rimuru.quant.formats import MatrixLayout
from tests.kernels.test_moe import routed
from tests.support import rounds
from tests.support.kernels import (
    DEVICE,
    ON_GPU,
    REFERENCE,
    TRITON,
    assert_near,
    ints,
    nans,
    random,
    randomise,
    type_name,
)
from tests.support.rounds import PAGE_TOKENS, Requests

SCRATCH = Scratch(DEVICE)
DTYPE, HEADS, SIZE, PAIRS = (torch.bfloat16, 64, 512, 32) if ON_GPU else (torch.float32, 3, 20, 4)
FREQUENCIES = 160_000 ** -(torch.arange(PAIRS, device=DEVICE) / PAIRS)


@pytest.fixture(autouse=True)
def short_prompts(monkeypatch):
    """The interpreter takes its time over every token."""
    if not ON_GPU:
        monkeypatch.setattr(rounds, "STEPS", [(1, 2, 15), (3, 8, 1), (1, 9, 2)])


@pytest.mark.parametrize("form", ["queries", "a latent", "a norm", "backwards"])
def test_norms_and_rotations_up_to_a_million_positions(form):
    heads, positions = random(3, 2 * HEADS, SIZE, dtype=DTYPE), ints([0, 77, 1_048_575])
    eps, gain = None if form == "backwards" else 1e-2, random(SIZE) if form.startswith("a ") else None
    results = heads.repeat(2, 1, 1, 1)
    for kernels, own in zip((TRITON, REFERENCE), results, strict=True):
        part = own[:, :HEADS, -2 * PAIRS :] if eps is None else own[:, : HEADS if gain is None else 1]
        frequencies = None if form == "a norm" else FREQUENCIES
        kernels.norm_and_rotate(part, eps, gain, frequencies, positions, part, eps is None)
    assert_near(*results, DTYPE)
    assert not torch.equal(results[0], heads)


@pytest.mark.parametrize(("length", "series", "stored"), [(4, 2, DTYPE), (8, 1, torch.uint8)])
def test_entries_are_compressed_across_steps(length, series, stored):
    width, results = 2 * series * SIZE, []
    rule = Compression(random(length, series * SIZE), Norm(random(SIZE), 1e-2), FREQUENCIES)
    rows = random(128, width + 16, dtype=DTYPE, scale=2)[:, :width]
    for kernels in (TRITON, REFERENCE):
        requests = Requests()
        ring = Ring(requests.state.pool.view(DTYPE), 0, series * length + 6, width)
        cache = KVLayer(requests.state.pool.view(stored), PAGE_TOKENS // length, 1, SIZE)
        for step, (tokens, sequences, own_rounds, _) in enumerate(requests.steps()):
            for round_ in own_rounds:
                kernels.compress(rows[step:], tokens, round_, ring, rule, cache)
                kernels.remember(rows[step:], round_, ring)
            whole = [
                keys_by_address(cache)[pages[:11]].flatten(0, 1)[: tokens // length]
                for _, tokens, pages in live_sequences(sequences)
            ]
        results.append(from_stored(torch.cat(whole), DTYPE))
    assert_near(*results, DTYPE if stored == DTYPE else torch.bfloat16, slack=2)


@pytest.mark.parametrize("seen", ["no entries", "all entries", "selected entries"])
def test_a_row_reads_its_window_and_only_its_own_entries(monkeypatch, seen):
    """All others are NaN."""
    if not ON_GPU:
        monkeypatch.setattr(compressed_attention, "_MAX_SPLITS", 2)
    window, length, most = Window(40 if ON_GPU else 5, SIZE**-0.5, random(HEADS) + 1), 2, 35 if ON_GPU else 3
    requests = Requests()
    ring = Ring(requests.state.pool.view(DTYPE), 1, window.tokens + 6, SIZE)
    stored = torch.uint8 if seen == "all entries" else DTYPE
    cache = KVLayer(requests.state.pool.view(stored), PAGE_TOKENS // length, 1, SIZE)
    for tokens, sequences, own_rounds, live in requests.steps():
        count = len(tokens.ids)
        selection = SelectedTokens(ints([[-1] * (most + 1)] * count), ints([0] * count), length)
        for rows, _, pages in live_sequences(sequences):
            for row in rows:
                whole = (int(tokens.positions[row]) + 1) // length
                chosen = torch.randperm(whole)[: whole if seen == "all entries" else most].to(DEVICE)
                selection.entries[row, : min(whole, most)] = chosen[:most]
                selection.lengths[row] = min(whole, most) * length + 1
                values = to_stored(random(len(chosen), SIZE), stored)
                keys_by_address(cache)[pages[chosen // cache.page_tokens], chosen % cache.page_tokens] = (
                    values
                )
        entries = Entries(cache, length, selection if seen == "selected entries" else None)
        entries = None if seen == "no entries" else entries
        latents = random(count, SIZE + 16, dtype=DTYPE)[:, 16:]
        for round_ in own_rounds:
            queries = random(round_.tokens, HEADS, SIZE, dtype=DTYPE).repeat(2, 1, 1, 1)
            for kernels, query in zip((TRITON, REFERENCE), queries, strict=True):
                kernels.attend_compressed(
                    query, latents, tokens, sequences, round_, window, ring, entries, SCRATCH
                )
            REFERENCE.remember(latents, round_, ring)
            assert_near(*queries[:, :live], DTYPE)


@pytest.mark.parametrize("tokens", [3] + [16, 300] * ON_GPU)
def test_each_group_is_multiplied_with_its_own_rows(tokens):
    groups, rows, columns = (8, 1024, 4096) if ON_GPU else (3, 40, 96)
    matrix = randomise(
        Matrix.empty(MatrixLayout(Fp8(32 + 96 * ON_GPU), groups * rows, columns, type_name(DTYPE)))
    )
    matrix = matrix._replace(bytes=matrix.bytes.to(DEVICE))
    x, outs = random(tokens, groups, columns, dtype=DTYPE), nans(2, tokens, groups, rows, dtype=DTYPE)
    for kernels, out in zip((TRITON, REFERENCE), outs, strict=True):
        kernels.grouped_linear(x, matrix, out, SCRATCH)
    assert_near(*outs, DTYPE)


@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "none"])
def test_routing_by_softplus_and_by_a_table_that_lists_an_expert_twice(scoring):
    logits, table, results = random(3, 20, scale=6), ints([[1, 7, 19], [4, 0, 4]]).float(), []
    rule = SigmoidRule(None if scoring == "none" else random(20), 1, 1, True, 1.5, scoring)
    for kernels in (TRITON, REFERENCE):
        own = logits.clone()
        if scoring == "none":
            kernels.score_listed(own, ints([0, 1, -2]), ints([0, 1]).long(), table)
        routing, _ = routed(kernels, own, 3, rule=rule)
        results.append(torch.zeros_like(own).scatter(1, routing.ids.long(), routing.weights))
    assert_near(*results, torch.float32, slack=3)
    assert scoring != "none" or results[0].nonzero()[:, 1].tolist() == [1, 7, 19, 0, 4, 0, 4]
