"""Threads that fetch rows of a table on disk, as a GPU asks for them (csrc/row_reader.cpp)."""

import ctypes
import os
import time
import weakref
from contextlib import ExitStack, closing
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p
from functools import cache

import torch

from rimuru.errors import EngineError, StartupError
from rimuru.kernels.native import library
from rimuru.kernels.native.page import DTYPES
from rimuru.kernels.ngram_operands import RowMailbox
from rimuru.kernels.pinned import HostBuffer
from rimuru.quant.tables import ROW_TYPES, StoredTable

_THREADS = 16  # which mostly wait for the drive
_HEADER_BYTES = 256  # the request, then the answer's number, on cache lines of their own
_NAP = 2e-4
_PATIENCE = 30.0  # seconds without a row, after which the drive counts as gone
_PLAIN = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_BYTES = torch.arange(256, dtype=torch.uint8)
# Each type's bits a code, float16s a block, and the values of its codes. See `RowCode` in the C++.
_CODED: dict[str, tuple[int, int, list[float]]] = {
    "F8_E4M3": (8, 0, _BYTES.view(torch.float8_e4m3fn).float().tolist()),
    "Q8_0": (8, 1, _BYTES.view(torch.int8).tolist()),
    "Q5_0": (5, 1, [*range(-16, 16)]),
    "Q5_1": (5, 2, [*range(32)]),
    "Q4_0": (4, 1, [*range(-8, 8)]),
    "Q4_1": (4, 2, [*range(16)]),
    "IQ4_NL": (4, 1, [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
}


class _RowRun(ctypes.Structure):
    _fields_ = (("start", c_int64), ("file", c_int32))


class _Code(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("plain", "bits", "halves")),
        *(("scale", c_float), ("levels", c_float * 256)),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("runs", POINTER(_RowRun)),
        *((name, c_int64) for name in ("run_count", "run_rows", "row_bytes", "columns")),
        ("code", _Code),
        *((name, c_void_p) for name in ("request", "done", "ids", "rows")),
        *(("max_rows", c_int64), ("dtype", c_int32)),
    )


@cache
def _library() -> ctypes.CDLL:
    loaded = library.load()
    loaded.rimuru_rows_destroy.restype, loaded.rimuru_rows_progress.restype = None, c_int64
    return loaded


def _code(table: StoredTable) -> _Code:
    assert table.columns % ROW_TYPES[table.type].block_values == 0
    if table.type in _PLAIN:
        return _Code(DTYPES.index(_PLAIN[table.type]), 0, 0, table.scale)
    bits, halves, levels = _CODED[table.type]
    return _Code(0, bits, halves, table.scale, (c_float * 256)(*levels))


class RowReader:
    """Serves `mailbox` until it is closed. A request is for `heads` rows of each of up to `max_tokens`."""

    def __init__(
        self, table: StoredTable, heads: int, max_tokens: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._table, self._handle, rows = table, c_void_p(), max_tokens * heads
        sizes = (_HEADER_BYTES, rows * torch.int64.itemsize, rows * table.columns * dtype.itemsize)
        with ExitStack() as resources:
            buffer = resources.enter_context(closing(HostBuffer(sum(sizes))))
            if device.type == "cuda":
                buffer.pin()
            header, ids, values = buffer.bytes.split(sizes)
            request, done = header.view(torch.int32).chunk(2)
            self.mailbox = RowMailbox(
                request[:2],
                done[:1],
                ids.view(torch.int64).view(max_tokens, heads),
                values.view(dtype).view(max_tokens, -1),
                torch.zeros(1, dtype=torch.int32, device=device),
            )
            try:
                files = {path: resources.enter_context(path.open("rb")) for path in dict(table.runs)}
            except OSError as error:
                raise StartupError(f"cannot open {error.filename} ({error.strerror})") from None
            runs = [_RowRun(start, files[path].fileno()) for path, start in table.runs]
            job = _Job(
                (_RowRun * len(runs))(*runs), len(runs), table.run_rows, table.row_bytes, table.columns,
                _code(table), *(part.data_ptr() for part in self.mailbox[:4]), rows,
                DTYPES.index(str(dtype).removeprefix("torch.")),
            )  # fmt: skip
            if _library().rimuru_rows_create(ctypes.byref(job), _THREADS, ctypes.byref(self._handle)):
                raise StartupError(
                    f"cannot start {_THREADS} threads to read the n-gram table: raise the limit on processes "
                    "(`ulimit -u`, or a container's --pids-limit)"
                )
            resources.callback(_library().rimuru_rows_destroy, self._handle)
            self.close = weakref.finalize(self, resources.pop_all().close)

    def read_ahead(self, ids: torch.Tensor) -> None:
        """Has these rows brought into the page cache once the next request is answered.

        The request after it drops those that are left. No request may be on its way.
        """
        ids = ids.to(torch.int64).contiguous()
        _library().rimuru_rows_read_ahead(self._handle, c_void_p(ids.data_ptr()), c_int64(ids.numel()))

    def wait(self) -> None:
        """Until the last request is answered, for as long as rows keep coming."""
        seen, naps = -1, 0  # naps are counted, since the clock also runs while the process is paused
        while int(self.mailbox.done) != int(self.mailbox.request[0]):
            progress = _library().rimuru_rows_progress(self._handle)
            seen, naps = progress, naps + 1 if progress == seen else 0
            if naps * _NAP > _PATIENCE:
                raise self._failure(f"no row came for {_PATIENCE:g} s")
            time.sleep(_NAP)

    def check(self) -> None:
        """Raises `EngineError` if any read has failed. Its request was answered all the same."""
        if error := _library().rimuru_rows_error(self._handle):
            raise self._failure(os.strerror(error) if error > 0 else "a file has been truncated")

    def _failure(self, cause: str) -> EngineError:
        return EngineError(
            f"The n-gram table in {self._table.runs[0][0].parent} cannot be read ({cause}). It is read at "
            "every step: leave the model's files in place on a local SSD, and start again"
        )
