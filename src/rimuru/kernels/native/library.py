"""Loads the compiled library and declares its C interface (csrc/api.cpp)."""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_double, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from rimuru.errors import StartupError
from rimuru.kernels.native.page import CProjection, Page
from rimuru.kernels.native.tensors import Rows

PATH = Path(__file__).with_name("libexperts.abi3.so")
INTERFACE_VERSION = 8
NO_RESOURCES = -1

# In the order of the C++ enumeration.
INSTRUCTION_SETS = ("amx", "avx512_bf16", "avx512", "avx2", "portable")
_BEST_ALLOWED = "RIMURU_INSTRUCTION_SET"  # the variable that names one, to time a lesser processor's kernels

_REMEDY = "install a C++17 compiler (g++ or clang++), then reinstall Rimuru"


class CShape(ctypes.Structure):
    _fields_ = (("page", Page), ("num_experts", c_int32), ("top_k", c_int32), ("max_tokens", c_int32))


class CRequest(ctypes.Structure):
    _fields_ = (
        ("base", c_void_p),
        ("base_bytes", c_int64),
        ("addresses", c_void_p),
        ("ids", c_void_p),
        ("x", c_void_p),
        ("y", c_void_p),
        ("tokens", c_int32),
        ("page_class", c_int32),
    )


class CMailbox(ctypes.Structure):
    _fields_ = (("header", c_void_p), ("done", c_void_p), ("payload", CRequest))


class CDenseProduct(ctypes.Structure):
    _fields_ = (
        *(("first", CProjection), ("bytes", c_void_p)),
        *((name, Rows) for name in ("x", "bias", "out")),
        *(("tokens", c_int32), ("groups", c_int32)),
    )


class Team(ctypes.Structure):
    _fields_ = (("parallel", c_void_p), ("threads", c_int32))


# Name: (result, arguments).
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "rimuru_best_instruction_set": (c_int32, []),
    "rimuru_create": (c_int32, [POINTER(CShape), c_int32, c_int32, c_int32, POINTER(c_void_p)]),
    "rimuru_destroy": (None, [c_void_p]),
    "rimuru_multiply": (c_int32, [c_void_p, POINTER(CRequest), POINTER(Team)]),
    "rimuru_multiply_dense": (c_int32, [POINTER(CDenseProduct), c_int32, POINTER(Team)]),
    "rimuru_time_reads": (c_double, [c_void_p, c_void_p, c_int64, POINTER(Team)]),
    "rimuru_serve": (c_int32, [c_void_p, POINTER(CMailbox)]),
    "rimuru_set_awake": (None, [c_void_p, c_bool]),
    "rimuru_busy_seconds": (c_double, [c_void_p]),
}


def load() -> ctypes.CDLL:
    return _open(PATH)


@functools.cache
def _open(path: Path) -> ctypes.CDLL:
    if not path.exists():
        raise StartupError(f"the C++ expert kernel was not built when Rimuru was installed: {_REMEDY}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise StartupError(f"the C++ expert kernel does not load ({error}): {_REMEDY}") from error
    if library.rimuru_interface_version() != INTERFACE_VERSION:
        raise StartupError(f"the C++ expert kernel was built for another version of Rimuru: {_REMEDY}")
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def unavailable_reason() -> str | None:
    """Why the kernel cannot be used and what to do about it, or None if it can."""
    try:
        load()
    except StartupError as error:
        return str(error)
    return None


def instruction_sets() -> list[str]:
    """Those usable on this machine, best first. Empty without the library."""
    if unavailable_reason() is not None:
        return []
    allowed = os.environ.get(_BEST_ALLOWED) or INSTRUCTION_SETS[0]
    if allowed not in INSTRUCTION_SETS:
        raise StartupError(f"{_BEST_ALLOWED} is {allowed!r}: use one of {', '.join(INSTRUCTION_SETS)}")
    best = max(load().rimuru_best_instruction_set(), INSTRUCTION_SETS.index(allowed))
    return list(INSTRUCTION_SETS[best:])


def torch_team() -> Team:
    """The OpenMP threads that torch uses on the calling thread; an empty team if it has none to lend."""
    parallel = _openmp_entry()
    return Team(parallel, torch.get_num_threads() if parallel else 0)


@functools.cache
def _openmp_entry() -> int | None:
    # A lookup through torch's own module finds the runtime that torch is linked to, whatever its file name.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if entry is None else ctypes.cast(entry, c_void_p).value
