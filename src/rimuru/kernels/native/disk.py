"""Host threads that keep experts from the disk in a store that is too small for all (csrc/disk.cpp)."""

import ctypes
import errno
import os
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping
from ctypes import POINTER, c_bool, c_double, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rimuru.errors import EngineError, RimuruError
from rimuru.kernels.native import library
from rimuru.kernels.operands import DiskMailbox
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.pieces import Conversion, StoredPiece

PATIENCE_SECONDS = 60.0  # of the host, while no read ends
PREAD: Any = ctypes.CDLL(None).pread  # what native threads read with

# By `Status` in csrc/pieces.h. Any positive one is an errno.
_BUSY, _BAD_REQUEST, _SHORT_READ, _FILE_CHANGED, _NOT_A_NUMBER = -2, -3, -4, -5, -6


class StorePages(NamedTuple):
    expert_classes: np.ndarray  # by expert
    classes: np.ndarray  # by page
    starts: np.ndarray  # by page, in bytes


class StoredFile(NamedTuple):
    """An open file, as it was when it was opened."""

    descriptor: int
    size: int
    modified_ns: int
    is_direct: bool = True


class _StoreShape(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("expert_classes", "page_classes", "page_starts", "scores")),
        *(("decay", c_double), ("experts", c_int32), ("pages", c_int32)),
    )


class _DiskMailbox(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("request", "done", "wanted", "homes")),
        *(("length", c_int32), ("address_unit", c_int32)),
    )


class _StoredExperts(ctypes.Structure):
    _fields_ = tuple(
        (name, c_void_p) for name in ("store", "first_pieces", "pieces", "conversions", "files", "read")
    )


class _PageRead(ctypes.Structure):
    _fields_ = (
        ("start", c_int64),
        *((name, c_int32) for name in ("expert", "piece", "first_row", "end_row")),
    )


# Name: (result, arguments).
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "create": (c_int32, [POINTER(_StoreShape), POINTER(_DiskMailbox), POINTER(c_void_p)]),
    "stop": (None, [c_void_p]),
    "destroy": (None, [c_void_p]),
    "read_from": (c_int32, [c_void_p, POINTER(_StoredExperts), c_int32]),
    "ask": (c_int32, [c_void_p, c_void_p, c_int32, c_bool, c_void_p, c_double]),
    "wait": (c_int32, [c_void_p, c_double]),
    "take": (c_bool, [c_void_p, POINTER(_PageRead)]),
    "finish": (None, [c_void_p, POINTER(_PageRead), c_int32]),
    "failed_piece": (c_int32, [c_void_p]),
    "set_awake": (None, [c_void_p, c_bool]),
    "bytes_read": (c_int64, [c_void_p]),
}


@cache
def _function(name: str) -> Any:
    function = getattr(library.load(), f"rimuru_disk_{name}")
    function.restype, function.argtypes = _FUNCTIONS[name]
    return function


class DiskReaders:
    """Serves requests for experts, from `ask` and from the mailbox. One request is read at a time.

    An expert's page stays as it is until the second request after the last that named it. Then it may go to
    another of its class, lowest score first. After any failure, nothing more is served.
    """

    def __init__(self, store: Tensor, pages: StorePages, mailbox: DiskMailbox, decay: float) -> None:
        """`read_pieces` or `convert_with` must follow. `decay` is that of the scores, each step."""
        self.scores = np.zeros(len(pages.expert_classes))  # the first use adds 1, and later ones more
        classes = [each.astype(np.int32) for each in (pages.expert_classes, pages.classes)]
        arrays: list[np.ndarray] = [*classes, pages.starts.astype(np.int64), self.scores]
        shape = _StoreShape(*(each.ctypes.data for each in arrays), decay, *map(len, classes))
        fields = (mailbox.request, mailbox.done, mailbox.wanted, mailbox.homes)
        shared = _DiskMailbox(*(each.data_ptr() for each in fields), len(mailbox.wanted), PAGE_UNIT)
        self._store, self._pointer = store, c_void_p()
        self._threads: list[threading.Thread] = []
        self._failures: list[Exception] = []
        self._kept: list[object] = [store, mailbox, arrays]
        self._check(_function("create")(shape, shared, self._pointer))
        self.close = weakref.finalize(self, _destroy, self._pointer, self._threads, self._kept)

    def read_pieces(
        self,
        experts: Iterable[list[StoredPiece]],
        files: Mapping[Path, StoredFile],
        threads: int,
        remedy: str,
    ) -> None:
        """Native threads read and convert the pieces, which are given for every expert in order."""
        self._paths, self._remedy = list(files), remedy
        numbers, firsts, pieces = {path: number for number, path in enumerate(files)}, [0], array("q")
        conversions: dict[Conversion, int] = {}
        for own in experts:
            for path, offset, conversion in own:
                pieces.extend((numbers[path], offset, conversions.setdefault(conversion, len(conversions))))
            firsts.append(firsts[-1] + len(own))
        tables = firsts, pieces, [np.hstack(each) for each in conversions], list(files.values())
        arrays = [np.array(table, np.int64) for table in tables]
        self._piece_files = arrays[1][:: len(StoredPiece._fields)]
        self._kept += [arrays, PREAD]
        addresses = self._store.data_ptr(), *(each.ctypes.data for each in arrays)
        stored = _StoredExperts(*addresses, ctypes.cast(PREAD, c_void_p))
        self._check(_function("read_from")(self._handle(), stored, threads))

    def convert_with(self, fill: Callable[[int, int], None], threads: int) -> None:
        """Python's threads call `fill` with an expert, and the byte of the store at which it is to start."""
        torch_threads, started = torch.get_num_threads(), threading.Barrier(threads + 1)
        for _ in range(threads):
            arguments = self._handle(), fill, started, self._failures
            self._threads.append(threading.Thread(target=_convert, args=arguments, name="disk", daemon=True))
            self._threads[-1].start()
        started.wait()
        torch.set_num_threads(torch_threads)

    def ask(self, experts: np.ndarray, used: bool) -> np.ndarray:
        """Where each will start in the store, once `wait` has returned. They rise, and share a class.

        Unless they are `used`, their scores stay as they are.
        """
        numbers, starts = experts.astype(np.int32), np.empty(len(experts), dtype=np.int64)
        arguments = numbers.ctypes.data, len(numbers), used, starts.ctypes.data, PATIENCE_SECONDS
        self._check(_function("ask")(self._handle(), *arguments))
        return starts

    def wait(self) -> None:
        self._check(_function("wait")(self._handle(), PATIENCE_SECONDS))

    def set_awake(self, awake: bool) -> None:
        """While awake, a thread polls the mailbox, which keeps a core busy. It starts out asleep."""
        _function("set_awake")(self._handle(), awake)

    @property
    def bytes_read(self) -> int:
        """By `read_pieces`."""
        return _function("bytes_read")(self._handle())

    def _handle(self) -> c_void_p:
        if not self._kept:
            raise ValueError("the disk's readers are closed")
        return self._pointer

    def _check(self, status: int) -> None:
        if status == 0:
            return
        if status == _BAD_REQUEST:
            raise ValueError("experts must rise, share a page class, and fit beside the last request's")
        if status == library.NO_RESOURCES:
            raise EngineError("the system has no memory or threads left to read experts: stop other programs")
        if status == _BUSY:
            raise EngineError(
                f"the disk has given no expert in {PATIENCE_SECONDS:g} s: check it, and restart"
            )
        if self._failures:
            if not isinstance(failure := self._failures[0], RimuruError):
                raise failure
            raise EngineError(f"an expert could not be read from the disk: {failure}")
        causes = {
            _SHORT_READ: "ended before an expert did",
            _FILE_CHANGED: "was changed while serving",
            _NOT_A_NUMBER: "holds a weight or a scale that is not a number",
        }
        path = self._paths[self._piece_files[_function("failed_piece")(self._handle())]]
        cause = causes.get(status) or f"cannot be read ({os.strerror(status)})"
        raise EngineError(f"{path} {cause}: {self._remedy}")


def _convert(
    pointer: c_void_p, fill: Callable[[int, int], None], started: threading.Barrier, failures: list[Exception]
) -> None:
    torch.get_num_threads()  # or torch would apply the process's count here, when first used
    torch.set_num_threads(1)
    started.wait()
    while _function("take")(pointer, read := _PageRead()):
        status = 0
        try:
            fill(read.expert, read.start)
        except Exception as error:
            failures.append(error)
            status = errno.EIO
        _function("finish")(pointer, read, status)


def _destroy(pointer: c_void_p, threads: list[threading.Thread], kept: list[object]) -> None:
    """`kept` holds the memory that the threads use until they have ended."""
    _function("stop")(pointer)
    for thread in threads:
        thread.join()
    _function("destroy")(pointer)
    kept.clear()
