"""What a codec gives the kernels of `quantised`, which own the loop, the activations and the product."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

from rimuru.quant.formats import Format, MatrixLayout


@dataclass(frozen=True)  # Triton would take a nested tuple apart
class Walk:
    """How a kernel goes through a matrix's rows. A codec adds what else its read must know when compiled."""

    # If so, the read is the whole product, with the arguments and the result of `quantised_product`.
    multiplies: ClassVar[bool] = False

    columns: int
    padded_columns: int
    run: int  # columns that are read at once
    runs: int  # in a step of the loop
    # A part to prefetch, as it is too narrow for the loop to load ahead: its offset and row, in bytes.
    narrow_at: int
    narrow_bytes: int
    _: KW_ONLY
    gain: float = 1.0  # the read gives weights that are so many times too small: a power of two
    piece: int = 0  # so many neighbouring columns take less work if one thread decodes them all
    neighbours: int = (
        4  # columns that Triton gives a thread at a time: 64 over the bits of the narrowest load
    )
    # The kernel's own choices.
    splits: int = 1  # warps that each take a step of the same rows at once
    stretches: int = 1  # of a run, each of which goes to threads of its own


class GpuRead(NamedTuple):
    walk: Callable[[MatrixLayout, int], Walk]  # given the most columns that a step of the loop may take
    # A Triton function of (the matrix, rows, each row's run, WALK, DTYPE), which gives [rows, WALK.run].
    weights: Any
    fewest_tokens: Callable[[Format], int]  # that a tile should have
    # Its own, if it multiplies: the most tokens for an expert, and the fields of a `Tile`.
    tiles: tuple[tuple[float, tuple[int, int, int, int, int]], ...] = ()
    held: Any = None  # and its product with one token, which stands in for `held_product`
    decodes_cheaply: bool = True  # enough for one token to do without tensor cores
