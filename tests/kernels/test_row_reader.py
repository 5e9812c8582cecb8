"""The threads that read a table on disk, as the device asks. On a GPU it asks through the Triton kernels."""

import mmap
import os
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from benchmarks.disk_tier import cached_bytes, evict
from rimuru.errors import EngineError
from rimuru.kernels.native import row_reader
from rimuru.kernels.native.row_reader import RowReader
from rimuru.kernels.operands import Counters
from rimuru.quant.tables import ROW_TYPES, StoredTable
from tests.support.kernels import DEVICE, ON_GPU, REFERENCE, TRITON, ints, nans
from tests.support.lanes import needs_native

pytestmark = needs_native

KERNELS = TRITON if ON_GPU else REFERENCE  # the interpreter runs no PTX
ROWS, COLUMNS, HEADS, TOKENS = 50, 96, 5, 400
TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}


def save_table(folder, kind="BF16"):
    """In runs of 20 rows, out of order and unaligned in two files. Also gives the values."""
    if kind in TYPES:
        values = torch.randn(ROWS, COLUMNS).to(TYPES[kind])
        stored = values.view(torch.uint8).numpy()
    else:
        gguf = pytest.importorskip("gguf")
        blocks = np.random.default_rng(0).integers(
            256, size=(ROWS, 3, ROW_TYPES[kind].block_bytes), dtype=np.uint8
        )
        blocks[..., 1:4:2] &= 0xBF  # finite, where they are halves
        stored = blocks.reshape(ROWS, -1)
        values = torch.from_numpy(gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[kind]))
    (first := folder / "a").write_bytes(b"abc" + stored[40:].tobytes() + stored[:20].tobytes())
    (second := folder / "b").write_bytes(stored[20:40].tobytes())
    runs = (first, 3 + stored[40:].nbytes), (second, 0), (first, 3)
    return StoredTable(runs, 20, COLUMNS, kind, 0.5), values.float() * 0.5


def fetch(reader, ids, timeout=5.0):
    """Returns whether that stalled."""
    counters = torch.zeros(Counters.SIZE, dtype=torch.int64, device=DEVICE)
    reader.mailbox.ids[: len(ids)] = ids
    KERNELS.request_rows(ints([0] * len(ids) + [-1] * 2), reader.mailbox)
    KERNELS.await_rows(reader.mailbox, timeout, counters)
    return bool(counters[Counters.CPU_STALLED])


@pytest.mark.parametrize("kind", ROW_TYPES)
def test_rows_of_every_type_arrive_in_the_models(tmp_path, kind):
    table, values = save_table(tmp_path, kind)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        with closing(RowReader(table, HEADS, TOKENS, dtype, DEVICE)) as reader:
            for tokens in (1, 0, 13, TOKENS):
                ids = torch.randint(ROWS, (tokens, HEADS))
                assert not fetch(reader, ids)
                torch.testing.assert_close(reader.mailbox.rows[:tokens], values[ids].flatten(1).to(dtype))
            for kernels in (TRITON, REFERENCE):
                kernels.take_rows(reader.mailbox, out := nans(2, HEADS * COLUMNS, dtype=dtype))
                torch.testing.assert_close(out.cpu(), reader.mailbox.rows[:2], rtol=0, atol=0)
            reader.check()


def test_a_request_that_was_given_up_does_not_spoil_the_next(tmp_path):
    table, values = save_table(tmp_path)
    with closing(RowReader(table, HEADS, TOKENS, torch.float32, DEVICE)) as reader:
        stalls = 0
        for _ in range(10):
            stalls += fetch(reader, torch.randint(ROWS, (TOKENS, HEADS)), timeout=0.0)
            ids = torch.randint(ROWS, (3, HEADS))
            assert not fetch(reader, ids)
            assert torch.equal(reader.mailbox.rows[:3], values[ids].flatten(1))
        assert stalls > 0


@pytest.mark.parametrize("row", [39, 60, -1])
def test_a_row_that_is_not_there_is_answered_and_reported(tmp_path, row):
    table, _ = save_table(tmp_path)
    with closing(RowReader(table, HEADS, TOKENS, torch.float32, DEVICE)) as reader:
        os.truncate(tmp_path / "b", 20 * table.row_bytes - 1)
        assert not fetch(reader, torch.full((1, HEADS), row))
        with pytest.raises(EngineError, match=rf"{tmp_path} cannot be read \(a file has been truncated"):
            reader.check()


def test_the_host_does_not_wait_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(row_reader, "_PATIENCE", 0.01)
    with closing(RowReader(save_table(tmp_path)[0], HEADS, TOKENS, torch.float32, DEVICE)) as reader:
        reader.mailbox.done.fill_(7)  # to the threads, the last request is still open
        with pytest.raises(EngineError, match="no row came"):
            reader.wait()


def cold_pages(folder, count):
    """A table whose rows are pages, none of which the page cache holds."""
    (path := folder / "table").write_bytes(os.urandom(count * mmap.PAGESIZE))
    evict([path])
    if cached_bytes(path):
        pytest.skip("this file system keeps its files in RAM")
    return StoredTable(((path, 0),), count, mmap.PAGESIZE // 4, "F32"), path


def await_cached(path, pages):
    deadline = time.monotonic() + 30
    while cached_bytes(path) < pages * mmap.PAGESIZE:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_rows_are_read_ahead_only_between_the_next_two_requests(tmp_path):
    table, path = cold_pages(tmp_path, 2000)
    first = torch.zeros(1, 1, dtype=torch.int64)
    with closing(RowReader(table, 1, 1, torch.float32, DEVICE)) as reader:
        reader.read_ahead(torch.arange(1, 301))
        time.sleep(0.05)
        assert cached_bytes(path) == 0
        assert not fetch(reader, first)
        await_cached(path, 301)
        reader.read_ahead(torch.arange(1000, 2000))
        reader.mailbox.sent.add_(1)  # so that the request which they follow is over at once
        assert not fetch(reader, first)
        time.sleep(0.05)
        assert cached_bytes(path) == 301 * mmap.PAGESIZE


def test_a_row_that_cannot_be_read_ahead_fails_only_the_request_for_it(tmp_path):
    table, path = cold_pages(tmp_path, 1000)
    with closing(RowReader(table, 1, 1, torch.float32, DEVICE)) as reader:
        os.truncate(path, 999 * mmap.PAGESIZE)
        reader.read_ahead(torch.tensor([-1, 1000, 999, 5]).repeat_interleave(256))
        assert not fetch(reader, torch.zeros(1, 1, dtype=torch.int64))
        await_cached(path, 2)
        reader.check()
        assert not fetch(reader, torch.full((1, 1), 999))
        with pytest.raises(EngineError, match="a file has been truncated"):
            reader.check()
