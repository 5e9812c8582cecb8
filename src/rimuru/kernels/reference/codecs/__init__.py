"""The registry of the codecs' references, which say what their bytes mean."""

import torch
from torch import Tensor

from rimuru.kernels.matrices import CodecReference, Matrix
from rimuru.kernels.reference.codecs.integer import IntegerReference
from rimuru.kernels.reference.codecs.minifloat import Fp4Reference, Fp8Reference

REFERENCES: dict[str, CodecReference] = {
    "int4": IntegerReference(4),
    "int8": IntegerReference(8),
    "fp8": Fp8Reference(8),
    "fp4": Fp4Reference(4),
}


def dequantised(matrix: Matrix) -> Tensor:
    """[rows, columns] in the layout's dtype."""
    layout = matrix.layout
    if not layout.format.quantised:
        return matrix.values
    values = REFERENCES[layout.format.code].decode(matrix).to(getattr(torch, layout.dtype))
    return values[:, matrix.order.argsort()] if layout.format.ordered else values
