"""The registry of codecs. Each also has an entry in `kernels.reference.codecs`, `kernels.gpu.codecs` and
csrc/codecs/registry.h.
"""

from collections.abc import Callable

from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp8
from rimuru.quant.formats import Format

# What `--quantization` offers, for matrices with these numbers of columns.
ROUNDINGS: dict[str, Callable[[tuple[int, ...]], Format]] = {
    "int8": lambda columns: Int8(),
    "fp8": lambda columns: Fp8(),
    "int4": Int4.for_rounding,
}
