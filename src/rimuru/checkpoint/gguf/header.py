"""The start of a GGUF file: its metadata, and where each tensor lies. No count in it is trusted."""

import math
import reprlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rimuru.checkpoint.faults import LFS_POINTER, check_extents, damaged
from rimuru.errors import StartupError
from rimuru.quant.ggml import GGML_TYPES, GgmlType
from rimuru.utils.units import MIB, format_size

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * MIB
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_ITEMS = 1 << 22  # in all arrays together

_MAX_DIMENSIONS = 4
_FIRST_READ = MIB // 4
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class GgufFile(NamedTuple):
    """It need not be on disk yet."""

    path: Path
    size: int
    read: Callable[[int, int], bytes]  # given an offset and a length


class GgufTensor(NamedTuple):
    name: str
    path: Path
    type: GgmlType
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    start: int  # bytes from the start of the file

    @property
    def end(self) -> int:
        return self.start + self.type.nbytes(math.prod(self.shape))


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(file: GgufFile) -> Header:
    parser = _HeaderParser(file)
    parser.check_opening()
    tensor_count, key_count = parser.count("tensors", MAX_ENTRIES), parser.count("keys", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := parser.string()) in metadata:
            raise damaged(file.path, f"has the key {reprlib.repr(key)} twice")
        metadata[key] = parser.value(key)
    tensors = sorted((parser.tensor() for _ in range(tensor_count)), key=lambda tensor: tensor.start)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(file.path, f"gives general.alignment as {reprlib.repr(alignment)}, no power of two")
    data_start = parser.position + -parser.position % alignment
    tensors = [tensor._replace(start=data_start + tensor.start) for tensor in tensors]
    check_extents(file.path, file.size, tensors)
    by_name: dict[str, GgufTensor] = {}
    for tensor in tensors:
        if by_name.setdefault(tensor.name, tensor) is not tensor:
            raise damaged(file.path, f"has the tensor {tensor.name!r} twice")
    return Header(metadata, by_name)


class _HeaderParser:
    """The header's length is not stored, so each read doubles what is at hand."""

    def __init__(self, file: GgufFile) -> None:
        self.position = 0
        self._file, self._path = file, file.path
        self._bytes = bytearray(file.read(0, min(file.size, _FIRST_READ)))
        self._items_left = MAX_ITEMS

    def check_opening(self) -> None:
        if self._bytes.startswith(LFS_POINTER):
            raise StartupError(f"{self._path} is a Git LFS pointer, not the model: run `git lfs pull` there")
        if not MAGIC.startswith(self._bytes[: len(MAGIC)]):
            raise damaged(self._path, "is not a GGUF file")
        if (version := self._numbers("I", 2)[1]) not in (2, 3):
            kind = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
            raise StartupError(f"{self._path} {kind}: use a little-endian GGUF file of version 2 or 3")

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self._numbers(code)[0]) > most:
            raise damaged(self._path, f"claims {count:,} {what}, over the limit of {most:,}")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, key: str) -> Any:
        (kind,) = self._numbers("I")
        if kind != _ARRAY:
            (value,) = self._values(key, kind, 1)
            # The shortest decimal that rounds to it, which is what its author wrote.
            return float(str(np.float32(value))) if kind == _FLOAT32 else value
        (kind,) = self._numbers("I")
        count = self.count(f"items in {reprlib.repr(key)}", self._items_left)
        self._items_left -= count
        return self._values(key, kind, count)

    def tensor(self) -> GgufTensor:
        """Its start counts from that of the data."""
        name = self.string()[:200]
        shape = self._numbers("Q", self.count(f"dimensions for {name!r}", _MAX_DIMENSIONS, "I"))[::-1] or (1,)
        (number,), (start,) = self._numbers("I"), self._numbers("Q")
        if (kind := GGML_TYPES.get(number)) is None:
            raise StartupError(
                f"{self._path} stores {name!r} in type number {number}, which is unknown here and may be "
                "that of a fork of llama.cpp: use another quantisation of the model, such as Q4_K_M"
            )
        if shape[-1] % kind.block_values:
            raise damaged(self._path, f"gives {name!r} rows of {shape[-1]}, which {kind.name} cannot have")
        return GgufTensor(name, self._path, kind, shape, start)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise damaged(self._path, f"gives {reprlib.repr(key)} a value of the unknown type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start, self.position = self.position, self.position + count * struct.calcsize(f"<{code}")
        self._require(self.position)
        return struct.unpack_from(f"<{count}{code}", self._bytes, start)

    def _strings(self, count: int) -> list[str]:
        strings, data, end = [], self._bytes, self.position
        for _ in range(count):
            if (start := end + _LENGTH.size) > len(data):
                self._require(start)
            if (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                self._require(end)
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def _require(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise damaged(self._path, f"claims a header over the limit of {format_size(MAX_HEADER_BYTES)}")
        if (have := len(self._bytes)) < end <= self._file.size:
            self._bytes += self._file.read(have, min(max(end, 2 * have), self._file.size) - have)
        if len(self._bytes) < end:
            raise damaged(self._path, f"is truncated: its {self._file.size:,} bytes end inside the header")
