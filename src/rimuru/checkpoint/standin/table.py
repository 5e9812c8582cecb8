"""A stand-in's n-gram table: a real file in the user's cache, so that its rows cost what a model's do."""

import fcntl
import logging
import os
from pathlib import Path

from torch import Tensor, uint8

from rimuru.blocks.ngrams import NgramBlock
from rimuru.checkpoint.cached_folders import cache_folder
from rimuru.errors import StartupError
from rimuru.quant.tables import StoredTable
from rimuru.utils.direct_io import drop_from_cache
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)

_VERSION = 1  # part of the file's name: raise it when the values change


def cold_table(block: NgramBlock, values: Tensor) -> StoredTable:
    """The file repeats the bfloat16 `values`. It is written once, and every start reads it cold."""
    path = cache_folder() / f"standin-table-v{_VERSION}-{block.table_rows}x{block.row_values}"
    table = StoredTable(((path, 0),), block.table_rows, block.row_values, "BF16")
    size = block.table_rows * table.row_bytes
    try:
        _complete(path, size, values.view(uint8).numpy().data)
    except OSError as error:
        raise StartupError(
            f"Cannot write the stand-in's n-gram table of {format_size(size)} to {path} ({error.strerror}): "
            "delete that file, and set XDG_CACHE_HOME to a folder on an SSD with room for it"
        ) from None
    return table


def _complete(path: Path, size: int, pattern: memoryview) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # other ranks wait
        if (written := file.seek(0, os.SEEK_END)) < size:
            logger.info("Writing the stand-in's n-gram table of %s to %s, once", format_size(size), path)
        while written < size:
            written += file.write(pattern[written % len(pattern) :][: size - written])
        file.flush()
        os.fsync(file.fileno())  # dirty pages cannot be dropped
        drop_from_cache(file.fileno())
