"""Contents for a quantised matrix."""

import torch

from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.kernels.reference.codecs.planes import pack
from rimuru.quant.formats import ExpertFormats, PageLayout


def page_layout(hidden, width, dtype, format=ExpertFormats(), **others):  # noqa: B008
    """`format` is that of both matrices, or one for each."""
    formats = format if isinstance(format, ExpertFormats) else ExpertFormats(format, format)
    return PageLayout(hidden, width, str(dtype).removeprefix("torch."), formats, **others)


def write_codes(matrix, codes, scales, zeros):
    """`codes` is uint8 [rows, columns]. `zeros` are written if the format has any."""
    format, own = matrix.layout.format, {"zeros": zeros} if "zeros" in matrix.layout.parts else {}
    REFERENCES[format.code].write(matrix, 0, pack(codes, format.bits), scales=scales, **own)


def write_random_codes(matrix, draw_scales, generator=None):
    """Any code but NaN may occur. `draw_scales` gives [rows, groups], which fp4 rounds to powers of two."""
    layout, code = matrix.layout, matrix.layout.format.code

    def integers(*size):
        return torch.randint(1 << layout.format.bits, size, generator=generator, dtype=torch.uint8)

    codes, scales = integers(layout.rows, layout.columns), draw_scales()
    if code == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
    if code == "fp4":
        scales = (scales.log2().round() + 127).byte()
    write_codes(matrix, codes, scales, integers(*scales.shape) if "zeros" in layout.parts else None)
    if layout.format.ordered:
        matrix.order.copy_(torch.randperm(layout.columns, generator=generator))
