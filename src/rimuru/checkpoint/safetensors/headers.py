"""Where each tensor lies in a safetensors file.

The safetensors library gives no offsets, and without them a tensor cannot be read into the caller's memory.
"""

import io
import math
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rimuru.checkpoint.faults import LFS_POINTER, check_extents, damaged, unreadable
from rimuru.checkpoint.json_files import MAX_JSON_BYTES, parse_object
from rimuru.errors import StartupError

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Every type that is read, and torch's name for it. All 8-bit types are read as bytes.
READ_TYPES = FLOAT_TYPES | {
    "I64": "int64",
    "I32": "int32",
    "U8": "uint8",
    "I8": "uint8",
    "F8_E4M3": "uint8",
    "F8_E8M0": "uint8",
}

_TYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int64": 8, "int32": 4, "uint8": 1}
_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 16
# What activation checkpointing, FSDP and torch.compile leave in the names of a model that they wrapped.
_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")


class StoredTensor(NamedTuple):
    name: str
    path: Path
    dtype: str  # as the header spells it
    shape: tuple[int, ...]
    start: int  # bytes from the start of the file
    end: int


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def take_opening(chunks: Iterator[bytes]) -> bytes:
    """Enough of a file's first chunks to hold its header, or to show that it has none."""
    opening = bytearray()
    for chunk in chunks:
        opening += chunk
        length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
        if len(opening) >= len(LFS_POINTER) and not len(opening) - _LENGTH_BYTES < length <= MAX_JSON_BYTES:
            break
    return bytes(opening)


def read_headers(
    paths: Iterable[Path], remote: Mapping[Path, tuple[bytes, int]] | None = None
) -> dict[str, StoredTensor]:
    """`remote` has the opening and the size of each file that is not downloaded yet."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for tensor in _read_header(path, (remote or {}).get(path)):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise StartupError(
                    f"the tensor {tensor.name!r} is in both {first.path} and {path}: "
                    "these files belong to different copies of the model, so download it again"
                )
    return tensors


def _read_header(path: Path, remote: tuple[bytes, int] | None) -> list[StoredTensor]:
    try:
        with io.BytesIO(remote[0]) if remote else path.open("rb") as file:
            size = remote[1] if remote else os.fstat(file.fileno()).st_size
            opening = file.read(len(LFS_POINTER))
            if opening == LFS_POINTER:
                raise StartupError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull` there")
            length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
            if length > MAX_JSON_BYTES:
                raise damaged(path, "is not a safetensors file")
            data_start = _LENGTH_BYTES + length
            if size < data_start:
                raise damaged(path, f"is truncated: its {size:,} bytes end inside the header")
            file.seek(_LENGTH_BYTES)
            header = parse_object(file.read(length), path)
    except OSError as error:
        raise unreadable(path, error) from None
    header.pop("__metadata__", None)
    tensors = [_entry(name, entry, path, data_start) for name, entry in header.items()]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.end))
    check_extents(path, size, tensors)
    return tensors


def _entry(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= _MAX_DIMENSIONS
            and all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end))
            and start <= end
            # Tensors of other types are never read, so their sizes do not matter.
            and (dtype not in READ_TYPES or end - start == math.prod(shape) * _TYPE_BYTES[READ_TYPES[dtype]])
        ):
            return StoredTensor(
                unwrapped(name), path, dtype, tuple(shape), data_start + start, data_start + end
            )
    raise damaged(path, f"describes the tensor {name!r} wrongly, as {reprlib.repr(entry)}")
