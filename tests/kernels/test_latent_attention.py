import pytest
import torch

from rimuru.kernels.gpu import latent_attention
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.latent_operands import Absorbed, Expanded, Tails
from rimuru.kernels.operands import KVLayer, Norm
from rimuru.kernels.reference.indexer import keys_by_address, live_sequences
from rimuru.kernels.scratch import Scratch
from rimuru.models.rotary import rotary_table
from tests.support.kernels import DEVICE, DTYPES, ON_GPU, REFERENCE, TRITON, assert_near, ints, nans, random
from tests.support.rounds import PAGE_TOKENS, Requests

SCRATCH = Scratch(DEVICE)
HEADS, QUERY, RANK, KEY, TAIL, VALUE = (20, 768, 512, 192, 64, 256) if ON_GPU else (3, 12, 40, 24, 6, 20)


def tails_of(size=TAIL, interleaved=True):
    return Tails(rotary_table(512, size, 100.0).to(DEVICE), interleaved)


def stored_steps(kernels, dtype, stored, tails, first=0):
    """Yields each step from `first` on, once `kernels` have stored its latents, and its queries."""
    torch.manual_seed(0)
    requests, norms = Requests(), (Norm(random(QUERY), 1e-2), Norm(random(RANK), 1e-1))
    kv = KVLayer(requests.state.pool.view(stored), PAGE_TOKENS, 1, RANK + tails.size)
    for step, (tokens, sequences, _, live) in enumerate(requests.steps()):
        projected = random(len(tokens.ids), QUERY + kv.head_size, dtype=dtype)
        query = nans(len(projected), QUERY, dtype=dtype)
        (kernels if step >= first else REFERENCE).store_latents(projected, tokens, *norms, tails, kv, query)
        if step >= first:
            yield tokens, sequences, kv, query[:live]


@pytest.mark.parametrize(
    ("tail", "interleaved", "fp8"), [(TAIL, True, False), (TAIL, False, True), (0, False, False)]
)
def test_latents_are_stored_and_gathered(tail, interleaved, fp8):
    dtype, results = torch.bfloat16 if ON_GPU else torch.float16, []
    for kernels in (TRITON, REFERENCE):
        tails = tails_of(tail, interleaved)
        ((_, sequences, kv, query),) = stored_steps(kernels, dtype, torch.uint8 if fp8 else dtype, tails, 3)
        kernels.gather_latents(sequences, 2, 67, kv, entries := nans(13, kv.head_size, dtype=dtype))
        assert entries[:11].any(1).all() and not entries[11:].any()  # the sequence has 78 tokens
        results.append((query, entries[:11]))
    for pair in zip(*results, strict=True):
        assert_near(*pair, dtype, slack=1 + 2 * fp8)


def assert_attends_alike(rows, tokens, sequences, selection, tails, kv, dtype, heads=HEADS):
    latents, whole = (random(len(rows), heads, size, dtype=dtype) for size in (RANK, KEY + tails.size))
    query, outs = Absorbed(rows.start, latents, whole[..., KEY:]), nans(2, *latents.shape, dtype=dtype)
    for kernels, out in zip((TRITON, REFERENCE), outs, strict=True):
        kernels.attend_latents(query, tokens, sequences, selection, tails, kv, 2 * RANK**-0.5, out, SCRATCH)
    assert_near(*outs[:, tokens.kv_pages[rows.start : rows.stop] >= 0], dtype)


@pytest.mark.parametrize(("programs", "fp8"), [(1, False), (256 if ON_GPU else 15, False), (10, True)])
@pytest.mark.parametrize("dtype", DTYPES[not ON_GPU :])
def test_rows_attend_to_the_latents_up_to_their_own(monkeypatch, dtype, programs, fp8):
    monkeypatch.setattr(latent_attention, "_PROGRAMS", programs)
    tails = tails_of()
    for tokens, sequences, kv, _ in stored_steps(REFERENCE, dtype, torch.uint8 if fp8 else dtype, tails, 2):
        rows = range(len(tokens.ids))
        rows = rows if ON_GPU or len(rows) < 8 else rows[66:70]  # across the border of two prompts
        assert_attends_alike(rows, tokens, sequences, None, tails, kv, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_the_selected_latents_are_read(monkeypatch, dtype):
    """All others are NaN. There are more heads than one program takes, and no tails."""
    monkeypatch.setattr(latent_attention, "_PROGRAMS", 256 if ON_GPU else 20)
    requests, most, size = Requests(), 9, 4
    kv = KVLayer(requests.state.pool.view(dtype), PAGE_TOKENS, 1, RANK)
    *_, (tokens, sequences, _, _) = requests.steps()
    selection = SelectedTokens(ints([[-1] * (most + 1)] * len(tokens.ids)), 0 * tokens.ids, size)
    for (row,), length, pages in live_sequences(sequences):
        chosen = [*sorted(torch.randperm(length // size)[:most].tolist()), length // size]
        at = ints([size * entry + member for entry in chosen for member in range(size)])
        at = at[at < length]
        selection.entries[row, : len(chosen)], selection.lengths[row] = ints(chosen), len(at)
        keys_by_address(kv)[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = random(len(at), RANK, dtype=dtype)
    rows, heads = range(1, len(tokens.ids)), 64 if ON_GPU else 33
    assert_attends_alike(rows, tokens, sequences, selection, tails_of(0), kv, dtype, heads)


@pytest.mark.parametrize("rows", [1, 16, 17])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_each_head_has_its_own_matrix_which_may_be_transposed(dtype, rows):
    matrices = random(HEADS, KEY, RANK, dtype=dtype)
    for own in (matrices, matrices.mT):
        x = random(rows, HEADS, own.shape[1] + TAIL, dtype=dtype)[..., :-TAIL]
        outs = nans(2, rows + 1, HEADS, own.shape[2] + 8, dtype=dtype)
        for kernels, out in zip((TRITON, REFERENCE), outs, strict=True):
            kernels.multiply_heads(x, own, out[:-1, :, :-8])
        assert_near(*outs[:, :-1, :, :-8], dtype)
        assert outs[0, -1].isnan().all() and outs[0, ..., -8:].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_expanded_runs_add_up_to_one_softmax(dtype):
    """The runs end before the first row, among the rows, and at the last."""
    heads, earlier, length = (HEADS, 150, 431) if ON_GPU else (2, 50, 125)
    query, tails = random(length - earlier, heads, KEY + TAIL, dtype=dtype), tails_of()
    parts = (random(length, *shape, dtype=dtype) for shape in ((heads, KEY), (RANK + TAIL,), (heads, VALUE)))
    keys, entries, values = parts
    outs, log_totals = (
        nans(2, len(query), heads, VALUE, dtype=dtype),
        nans(len(query), heads, dtype=torch.float32),
    )
    for kernels, out, ends in zip(
        (TRITON, REFERENCE), outs, ((37, length - 7, length), (length,)), strict=True
    ):
        for first, end in zip((0, *ends), ends, strict=False):
            run = Expanded(first, keys[first:end], entries[first:end, RANK:], values[first:end])
            kernels.attend_expanded(query, earlier, run, tails, KEY**-0.5, out, log_totals)
    assert_near(*outs, dtype)
