"""Codes that are small floats, for which a weight is code * scale."""

from rimuru.quant.codecs.planes import Planes
from rimuru.quant.formats import KernelSpeeds


class Fp8(Planes):
    """E4M3 without NaN. Its scales are too small for float16."""

    code, bits, scale_type = "fp8", 8, "float32"
    speeds = KernelSpeeds(0.93, 0.37, 0.93, 0.55, 0.49)


class Fp4(Planes):
    """E2M1, as in MXFP4. A scale is 2 ** (byte - 127)."""

    code, bits, scale_type = "fp4", 4, "uint8"
    speeds = KernelSpeeds(0.66, 0.37, 0.91, 0.62, 0.40)
