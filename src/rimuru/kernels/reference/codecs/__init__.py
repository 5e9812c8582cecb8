"""The registry of the codecs' references, which say what their bytes mean."""

import numpy as np
import torch
from torch import Tensor

from rimuru.kernels.matrices import CodecReference, Matrix
from rimuru.kernels.reference.codecs.blocks import BlocksReference, Unpacked, in_planes, write_rows
from rimuru.kernels.reference.codecs.ggml import TAKE_APART
from rimuru.kernels.reference.codecs.grids import GridReference, Spans
from rimuru.kernels.reference.codecs.integer import IntegerReference
from rimuru.kernels.reference.codecs.lossless import Bf12Reference
from rimuru.kernels.reference.codecs.minifloat import Fp4Reference, Fp8Reference
from rimuru.quant.codecs.blocks import BLOCKS, SPAN
from rimuru.quant.codecs.grids import GRIDS
from rimuru.quant.ggml import GGML_TYPES

_BLOCK_BYTES = {kind.name: kind.block_bytes for kind in GGML_TYPES.values()}

REFERENCES: dict[str, CodecReference] = {
    "bf12": Bf12Reference(),
    "int4": IntegerReference(4),
    "int8": IntegerReference(8),
    "fp8": Fp8Reference(8),
    "fp4": Fp4Reference(4),
    **{format.code: BlocksReference(format) for format in BLOCKS},
    **{format.code: GridReference(format) for format in GRIDS},
}


def dequantised(matrix: Matrix) -> Tensor:
    """[rows, columns] in the layout's dtype."""
    layout = matrix.layout
    if not layout.format.quantised:
        return matrix.values
    values = REFERENCES[layout.format.code].decode(matrix).to(getattr(torch, layout.dtype))
    return values[:, matrix.order.argsort()] if layout.format.ordered else values


def write_ggml(
    matrix: Matrix, first_row: int, type_name: str, blocks: Tensor, first_column: int = 0, scale: float = 1.0
) -> None:
    """Fills some rows of a matrix whose format is the type's in `GGML_FORMATS`, or a slice of that.

    `blocks` is uint8 [rows, bytes of whole blocks] on the host. The matrix takes their columns from
    `first_column` on, a multiple of `SPAN`. `scale` multiplies the weights of NVFP4, and of no other type.
    """
    if scale != 1 and type_name != "NVFP4":
        raise ValueError(f"{type_name} has no scale of its own")
    layout, count, codec = matrix.layout, len(blocks), REFERENCES[matrix.layout.format.code]
    fields = TAKE_APART[type_name](blocks.numpy().reshape(-1, _BLOCK_BYTES[type_name]))
    by_row = {name: each.reshape(count, -1) for name, each in fields._asdict().items() if each is not None}
    rows = fields._replace(**by_row)
    if isinstance(codec, GridReference) and isinstance(rows, Spans):
        codec.write(matrix, first_row, rows, first_column)
        return
    assert isinstance(rows, Unpacked)
    if isinstance(codec, BlocksReference):
        if type_name == "NVFP4":
            rows = rows._replace(supers=np.full((count, 1), scale, np.float32))
        codec.write(matrix, first_row, rows.cut(layout, first_column))
    else:
        stop = first_column + layout.columns
        words = in_planes(rows.codes[:, first_column:stop], 0, 4)
        write_rows(matrix, first_row, words=words, scales=rows.scales[:, first_column // SPAN : stop // SPAN])
