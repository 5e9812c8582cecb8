"""An expert as runs of rows in files, each with the way in which it becomes part of the expert's page.

With these, native threads convert an expert as it comes from the disk (kernels/native/csrc/pieces.h).
"""

from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from rimuru.config import DTYPE_BYTES
from rimuru.quant.formats import PLAIN, MatrixLayout, PageLayout


class Change(IntEnum):
    READY = 0  # whole blocks of the file, which are read straight into the page
    COPY = auto()
    WIDEN = auto()  # from bfloat16 to float32
    INVERT = auto()  # the reciprocal of one float32
    NIBBLE_PLANES = auto()  # codes that follow each other, into the words of `codecs.planes`
    BYTE_PLANES = auto()
    GGML = auto()  # blocks, into up to three parts


class PageRows(NamedTuple):
    """Rows in a page. Zeros fill each one up."""

    start: int = 0
    row_bytes: int = 0


class Conversion(NamedTuple):
    """Sizes are in bytes. Experts of one layer mostly share these."""

    change: Change
    target: PageRows
    rows: int  # of the target
    stride: int  # between stored rows
    width: int  # that is used of each
    repeat: int = 1  # rows of the target that one stored row serves
    phase: int = 0  # of these, how many lie before the target
    muted: int = 0  # at the start of each stored row, which are read as zero
    mask: int = 0  # no stored value may be above `most` under this mask, which has the values' size
    most: int = 0
    twin: int = 0  # unless 0, the rows half a stride on go so much further into the page
    # For `GGML`, as `write_ggml` takes them.
    second: PageRows = PageRows()
    third: PageRows = PageRows()
    type: int = 0
    first_column: int = 0
    columns: int = 0
    superblock: int = 0


class StoredPiece(NamedTuple):
    path: Path
    offset: int
    conversion: Conversion


class Destination(NamedTuple):
    """Where the next stored rows go: a matrix or a bias, and its first row that is still to be filled."""

    layout: MatrixLayout
    start: int
    top: int = 0

    def target(self, part: str) -> PageRows:
        row_bytes = self.layout.parts[part].row_bytes
        return PageRows(self.start + self.layout.offsets[part] + self.top * row_bytes, row_bytes)


def destinations(page: PageLayout) -> list[Destination]:
    """In the order of `Expert`. A bias is a plain matrix of one column."""
    own = [Destination(page.gate_up, 0), Destination(page.down, page.down_at)]
    start = page.biases_at
    for rows in (page.gate_up.rows, page.hidden) * page.biased:
        own.append(Destination(MatrixLayout(PLAIN, rows, 1, page.dtype), start))
        start += rows * DTYPE_BYTES[page.dtype]
    return own


def copying(stored: str, wanted: str) -> Change | None:
    """Between two of torch's types."""
    if stored == wanted:
        return Change.COPY
    return Change.WIDEN if (stored, wanted) == ("bfloat16", "float32") else None
