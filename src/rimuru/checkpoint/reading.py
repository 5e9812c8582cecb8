"""Reads stored bytes into tensors.

Files are read and never mapped, so their pages stay in the page cache and out of this process.
"""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from rimuru.checkpoint.json_files import damaged, unreadable
from rimuru.errors import StartupError

# As stored and as converted, a piece takes at most 16 MiB. It is no smaller than the widest row allowed.
PIECE_VALUES = 1 << 21


class OpenFiles:
    """Reads share no position, so threads need no lock."""

    def __init__(self, paths: Iterable[Path]) -> None:
        with ExitStack() as stack:
            self._files = {}
            for path in set(paths):
                try:
                    self._files[path] = stack.enter_context(path.open("rb", buffering=0))
                except OSError as error:
                    raise unreadable(path, error) from None
            self.close = stack.pop_all().close

    def fill(self, path: Path, offset: int, out: Tensor, tensor: str) -> None:
        unfilled = out.view(-1).view(torch.uint8).numpy().data
        while unfilled:  # one call may read less than it is asked for, and never more than 2 GiB
            try:
                count = os.preadv(self._files[path].fileno(), [unfilled], offset)
            except OSError as error:
                raise unreadable(path, error) from None
            if count == 0:
                raise damaged(path, f"was truncated while {tensor!r} was being read")
            offset, unfilled = offset + count, unfilled[count:]


def converted(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = values.to(dtype).contiguous()
    if dtype == torch.float16 != values.dtype and any(bound.isinf() for bound in result.aminmax()):
        raise beyond_float16(float(values.abs().max()), name)
    return result


def beyond_float16(magnitude: float, name: str) -> StartupError:
    return StartupError(
        f"{name!r} gives a value of magnitude {magnitude:g}, and float16 ends at "
        f"{torch.finfo(torch.float16).max:g}: use --dtype bfloat16 or float32"
    )
