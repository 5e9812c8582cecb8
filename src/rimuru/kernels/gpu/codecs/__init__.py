"""The registry of the codecs' GPU reads."""

from rimuru.kernels.gpu.codecs import integer, minifloat
from rimuru.kernels.gpu.codecs.read import GpuRead

READS: dict[str, GpuRead] = {
    "int4": integer.READ,
    "int8": integer.READ,
    "fp8": minifloat.FP8_READ,
    "fp4": minifloat.FP4_READ,
}
