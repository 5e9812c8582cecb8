"""Tile sizes. They are chosen by shape alone, never tuned at run time, and the same on every card.

Each must fit the 99 KiB of shared memory that consumer cards give a block.
"""

import math
from functools import cache
from typing import NamedTuple

import torch

from rimuru.kernels.gpu.codecs import READS
from rimuru.kernels.gpu.common import block_size
from rimuru.quant.formats import MatrixLayout

# Left to itself, the assembler keeps a short kernel within 32, and so makes its loads one after the other.
SHORT_KERNEL_REGISTERS = 128


class Tile(NamedTuple):
    m: int
    n: int
    k: int  # attention has none: it takes a whole head at once
    warps: int
    stages: int
    splits: int = 1  # warps that share out the columns of a quantised matrix: one, or all

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def prefill_tile(head_size: int, dtype: torch.dtype) -> Tile:
    if head_size > 256:
        return Tile(16, 16, 0, 8, 1) if dtype == torch.float32 else Tile(32, 32, 0, 4, 2)
    if dtype == torch.float32:
        return Tile(32, 16, 0, 4, 2)
    return Tile(64, 64, 0, 4, 3) if head_size <= 128 else Tile(64, 32, 0, 4, 2)


def window_prefill_tile(head_size: int, dtype: torch.dtype) -> Tile:
    """A key may lie in a page or in the batch, and the pointers to both take registers."""
    tile = prefill_tile(head_size, dtype)
    return tile if head_size <= 128 else tile._replace(warps=8)


def decode_tile(group: int, head_size: int, dtype: torch.dtype) -> Tile:
    if head_size > 256:
        return Tile(max(block_size(group), 16), 16, 0, 4, 1 if dtype == torch.float32 else 3)
    keys = 64 if head_size <= 128 else 32
    return Tile(max(block_size(group), 16), 16 if dtype == torch.float32 else keys, 0, 4, 3)


def paged_decode_tile(group: int, head_size: int, dtype: torch.dtype) -> Tile:
    """Finding a block's pages takes stages of its own, so it takes five to load one block ahead."""
    tile = decode_tile(group, head_size, dtype)
    return (
        tile
        if dtype == torch.float32 or head_size > 128
        else tile._replace(n=32 if head_size > 64 else 64, stages=5)
    )


def expert_tile(tokens_per_expert: float, dtype: torch.dtype) -> Tile:
    """In gate/up, `n` counts the rows of both."""
    if dtype == torch.float32:
        return Tile(16, 64, 32, 4, 3)
    for most_tokens, tile in (
        (2, Tile(16, 32, 128, 2, 5)),
        (16, Tile(32, 64, 128, 4, 4)),
        (64, Tile(64, 128, 64, 4, 3)),
        (128, Tile(128, 128, 64, 8, 3)),
    ):
        if tokens_per_expert <= most_tokens:
            return tile
    return Tile(128, 256, 64, 8, 3)


@cache
def fitted(tile: Tile, layout: MatrixLayout) -> Tile:
    """Splits must divide a row's steps. The warps that this leaves over take further rows."""
    walk = READS[layout.format.code].walk(layout, tile.k)
    splits = math.gcd(tile.splits, walk.padded_columns // (walk.run * walk.runs))
    if splits == tile.splits:
        return tile
    if splits == 1:
        return tile._replace(n=64, warps=4, splits=1)
    return tile._replace(warps=splits, splits=splits)


def quantised_expert_tile(tokens_per_expert: float, dtype: torch.dtype, layout: MatrixLayout) -> Tile:
    """`k` is an upper bound: the codec and the row's length may call for less."""
    if own := READS[layout.format.code].tiles:
        return Tile(*next(tile for most_tokens, tile in own if tokens_per_expert <= most_tokens))
    if dtype == torch.float32:
        return Tile(16, 32, 64, 4, 2)
    for most_tokens, tile in (
        (2, Tile(READS[layout.format.code].fewest_tokens(layout.format), 64, 256, 4, 3)),
        (16, Tile(32, 128, 128, 4, 3)),
        (64, Tile(64, 128, 128, 4, 3)),
    ):
        if tokens_per_expert <= most_tokens:
            return tile
    return Tile(128, 128, 64, 8, 3)


def linear_tile(tokens: int, dtype: torch.dtype, layout: MatrixLayout) -> Tile | None:
    """None where it is faster to write the weights out.

    One matrix must keep the whole card busy, so with few rows the warps share out the columns. Each then
    loads its own part of every token, which pays only for a few.
    """
    few_rows, many_rows = layout.rows < 4096, layout.rows > 8192
    if tokens > (256 if many_rows else 64):
        return None
    if dtype == torch.float32 or tokens > 64 or (many_rows and tokens <= 8):
        return quantised_expert_tile(tokens / 4, dtype, layout)
    if tokens <= 8:
        return fitted(Tile(8, 16, 256, 4, 3, 4) if few_rows else Tile(8, 16, 256, 2, 3, 2), layout)
    if tokens <= 16:
        return fitted(Tile(16, 16, 256, 2, 3, 2), layout) if few_rows else Tile(16, 64, 256, 4, 4)
    return Tile(32, 64, 256, 4, 3)


def dense_tile(tokens: int, layout: MatrixLayout) -> Tile | None:
    """For a plain matrix and at most 32 tokens, or None to leave it to cuBLAS."""
    if layout.dtype == "float32" or layout.columns % 64 or layout.rows > 32768:
        return None
    most_columns, stages = (64, 4) if tokens <= 8 else (128, 3)
    k = math.gcd(layout.columns, most_columns)
    splits = math.gcd(4, layout.columns // k)
    return Tile(max(block_size(tokens), 8), 16, k, splits, stages, splits)
