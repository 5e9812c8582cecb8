"""What a codec gives the kernels of `quantised`, which own the loop, the activations and the product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rimuru.quant.formats import Format, MatrixLayout


@dataclass(frozen=True)  # Triton would take a nested tuple apart
class Walk:
    """How a kernel goes through a matrix's rows. A codec adds what else its read must know when compiled."""

    columns: int
    padded_columns: int
    run: int  # columns that are read at once
    runs: int  # in a step of the loop
    # A part to prefetch, as it is too narrow for the loop to load ahead: its offset and row, in bytes.
    narrow_at: int
    narrow_bytes: int


class GpuRead(NamedTuple):
    walk: Callable[[MatrixLayout, int], Walk]  # given the most columns that a step of the loop may take
    # A Triton function of (the matrix, rows, a run's number, WALK, DTYPE), which gives [rows, WALK.run].
    weights: Any
    fewest_tokens: Callable[[Format], int]  # that a tile should have
