"""What can be wrong with a checkpoint's files in any format, and the errors that say so."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from rimuru.errors import StartupError

LFS_POINTER = b"version https://git-lfs"  # how a file begins that Git has not fetched
_NAMES_SHOWN = 5


class _Extent(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


def damaged(path: Path, cause: str) -> StartupError:
    remedy = "replace it with an intact copy"
    if path.is_symlink() and path.exists():
        # The hub's cache would link to the same bytes again if only the link were deleted.
        remedy += f" (in the hub's cache, delete {path.resolve()} and start again)"
    return StartupError(f"{path} {cause}: {remedy}")


def unreadable(path: Path, error: OSError) -> StartupError:
    return StartupError(f"{path} cannot be read ({error.strerror}): check its permissions and its disk")


def check_extents(path: Path, size: int, tensors: Sequence[_Extent]) -> None:
    """`tensors` are in the order in which they lie in the file."""
    for before, after in pairwise(tensors):
        if after.start < before.end:
            raise damaged(path, f"gives the same bytes to {before.name!r} and {after.name!r}")
    if tensors and size < tensors[-1].end:
        raise damaged(path, f"is truncated: it has {size:,} of {tensors[-1].end:,} bytes")


def list_faults(faults: Mapping[str, list[str]]) -> str:
    """A line for each kind of fault, with its first cases."""
    return "\n".join(
        f"  {len(cases)} {fault}: {', '.join(cases[:_NAMES_SHOWN])}"
        + (f" and {len(cases) - _NAMES_SHOWN} more" if len(cases) > _NAMES_SHOWN else "")
        for fault, cases in faults.items()
        if cases
    )
