"""Random contents for a quantised matrix."""

import torch

from rimuru.quant.formats import CODE_BITS


def write_random_codes(matrix, draw_scales, generator=None):
    """Any code but NaN may occur. `draw_scales` gives [rows, groups], which fp4 rounds to powers of two."""
    layout, code = matrix.layout, matrix.layout.format.code

    def integers(*size):
        return torch.randint(1 << CODE_BITS[code], size, generator=generator, dtype=torch.uint8)

    codes, scales = integers(layout.rows, layout.columns), draw_scales()
    if code == "fp8":
        codes[codes & 0x7F == 0x7F] = 0
    if code == "fp4":
        scales = (scales.log2().round() + 127).byte()
    matrix.write(0, codes, scales, integers(*scales.shape) if layout.format.zeros else None)
    if layout.format.ordered:
        matrix.order.copy_(torch.randperm(layout.columns, generator=generator))
