"""The registry of codecs. Each also has an entry in `kernels.reference.codecs`, `kernels.gpu.codecs` and
csrc/codecs/registry.h.
"""

from collections.abc import Callable

from rimuru.quant.codecs.blocks import BLOCKS
from rimuru.quant.codecs.grids import GRIDS
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.lossless import Bf12
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import Format

# What `--quantization` offers, for matrices with these numbers of columns.
ROUNDINGS: dict[str, Callable[[tuple[int, ...]], Format]] = {
    "int8": lambda columns: Int8(),
    "fp8": lambda columns: Fp8(),
    "int4": Int4.for_rounding,
}

# What `--expert-packing` makes of a matrix.
PACKING = Bf12.for_packing

# What holds each of ggml's quantised types, by its name.
GGML_FORMATS: dict[str, Format] = {str(format): format for format in (*BLOCKS, *GRIDS)} | {"MXFP4": Fp4(32)}
