"""The registry of the codecs' GPU reads."""

from rimuru.kernels.gpu.codecs import blocks, grids, integer, lossless, minifloat
from rimuru.kernels.gpu.codecs.read import GpuRead
from rimuru.quant.codecs.blocks import BLOCKS
from rimuru.quant.codecs.grids import GRIDS

READS: dict[str, GpuRead] = {
    "bf12": lossless.READ,
    "int4": integer.READ,
    "int8": integer.READ,
    "fp8": minifloat.FP8_READ,
    "fp4": minifloat.FP4_READ,
    **{format.code: blocks.READ for format in BLOCKS},
    **{format.code: grids.READ for format in GRIDS},
}
