"""Takes ggml's blocks apart, into what the references write.

Each function takes uint8 [blocks, bytes], and gives arrays whose bytes are in the order of the columns. The
work is in a few long NumPy loops, which let other threads run.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from rimuru.kernels.reference.codecs.blocks import Unpacked, bit_field
from rimuru.kernels.reference.codecs.grids import Spans


def _fields(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Copies. As items of their own size, NumPy moves them without a loop for each block."""
    records = blocks.view([(str(i), f"V{size}") for i, size in enumerate(sizes)])
    return [records[str(i)].copy().view(np.uint8) for i in range(len(sizes))]


def _side_by_side(size: int, *arrays: np.ndarray) -> np.ndarray:
    """Takes `size` bytes of each array in turn."""
    kind = f"u{size}" if size <= 8 else f"V{size}"
    return np.stack([array.reshape(-1).view(kind) for array in arrays], axis=1).view(np.uint8).reshape(-1)


def _spread(octets: np.ndarray, run: int, bits: int, to: int = 0) -> np.ndarray:
    """Each `run` bytes hold as many consecutive codes in their lowest bits, and the next above those."""
    return _side_by_side(run, *(bit_field(octets, at, bits, to) for at in range(0, 8, bits)))


def _small(blocks: np.ndarray, scale_bytes: int, fifth_bit: bool = False) -> Unpacked:
    if not fifth_bit:
        scales, low = _fields(blocks, scale_bytes, 16)
        return Unpacked(_spread(low, 16, 4), scales)
    scales, high, low = _fields(blocks, scale_bytes, 4, 16)
    return Unpacked(_spread(low, 16, 4) | bit_field(np.unpackbits(high, bitorder="little"), 0, 1, 4), scales)


def _q8_0(blocks: np.ndarray) -> Unpacked:
    scales, signed = _fields(blocks, 2, 32)
    return Unpacked(signed ^ 0x80, scales)


def _q2_k(blocks: np.ndarray) -> Unpacked:
    scales, low, supers = _fields(blocks, 16, 64, 4)
    return Unpacked(_spread(low, 32, 2), scales, supers)


def _q3_k(blocks: np.ndarray) -> Unpacked:
    high, low, scales_low, scales_high, supers = _fields(blocks, 32, 64, 8, 4, 2)
    tops = _side_by_side(4, *(scales_high >> at & 3 for at in range(0, 8, 2)))
    scales = (_spread(scales_low, 8, 4) | tops << 4) - 32
    return Unpacked(_spread(low, 32, 2) | _spread(high, 32, 1, 2), scales, supers)


def _six_bit_pairs(scales: np.ndarray, minimums: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """The first four groups have six bits of a byte each. The others have its top two, and four of `rest`."""
    scales = _side_by_side(4, scales & 63, rest & 15 | scales >> 2 & 48)
    minimums = _side_by_side(4, minimums & 63, rest >> 4 | minimums >> 2 & 48)
    return (minimums.astype(np.uint16) << 8 | scales).view(np.uint8)


def _q4_k(blocks: np.ndarray) -> Unpacked:
    supers, *scales, low = _fields(blocks, 4, 4, 4, 4, 128)
    return Unpacked(_spread(low, 32, 4), _six_bit_pairs(*scales), supers)


def _q5_k(blocks: np.ndarray) -> Unpacked:
    supers, *scales, high, low = _fields(blocks, 4, 4, 4, 4, 32, 128)
    return Unpacked(_spread(low, 32, 4) | _spread(high, 32, 1, 4), _six_bit_pairs(*scales), supers)


def _q6_k(blocks: np.ndarray) -> Unpacked:
    low, high, scales, supers = _fields(blocks, 128, 64, 16, 2)
    return Unpacked(_spread(low, 64, 4) | _spread(high, 32, 2, 4), scales, supers)


def _iq4_xs(blocks: np.ndarray) -> Unpacked:
    supers, high, low, codes = _fields(blocks, 2, 2, 4, 128)
    tops = _side_by_side(1, *(high >> at & 3 for at in range(0, 8, 2)))
    return Unpacked(_spread(codes, 16, 4), (_side_by_side(1, low & 15, low >> 4) | tops << 4) - 32, supers)


def _mxfp4(blocks: np.ndarray) -> Unpacked:
    codes, scales, _ = _small(blocks, 1)
    return Unpacked(codes * (codes != 8), scales)  # ggml has no minus zero


def _nvfp4(blocks: np.ndarray) -> Unpacked:
    scales, codes = _fields(blocks, 4, 32)
    return Unpacked(_spread(codes, 8, 4), scales * (scales != 0x7F) & 0x7F)  # ggml reads NaN as zero


def _iq2_xxs(blocks: np.ndarray) -> Spans:
    supers, spans = _fields(blocks, 2, 64)
    indices, signs = _fields(spans.reshape(-1, 8), 4, 4)
    return Spans(indices, signs, supers)


def _iq2_xs(blocks: np.ndarray) -> Spans:
    supers, entries, scales = _fields(blocks, 2, 64, 8)
    words = entries.view(np.uint16).reshape(-1, 4)  # nine bits of index, then seven signs
    signs = np.zeros(len(words), np.uint32)
    for i in range(4):
        word = words[:, i].astype(np.uint32)
        signs |= word >> 9 << 7 * i | (word >> 8 & 1) << 28 + i
    return Spans(words.astype(np.uint8), signs.view(np.uint8), supers, scales)


def _iq2_s(blocks: np.ndarray) -> Spans:
    supers, indices, signs, high, scales = _fields(blocks, 2, 32, 32, 8, 8)
    return Spans(indices, signs, supers, _side_by_side(1, scales, high))


def _iq3_xxs(blocks: np.ndarray) -> Spans:
    supers, indices, signs = _fields(blocks, 2, 64, 32)
    return Spans(indices, signs, supers)


def _iq3_s(blocks: np.ndarray) -> Spans:
    supers, indices, high, signs, scales = _fields(blocks, 2, 64, 8, 32, 4)
    return Spans(indices, signs, supers, _side_by_side(1, _side_by_side(1, scales & 15, scales >> 4), high))


TAKE_APART: dict[str, Callable[[np.ndarray], Unpacked | Spans]] = {
    "Q4_0": partial(_small, scale_bytes=2),
    "Q4_1": partial(_small, scale_bytes=4),
    "Q5_0": partial(_small, scale_bytes=2, fifth_bit=True),
    "Q5_1": partial(_small, scale_bytes=4, fifth_bit=True),
    "Q8_0": _q8_0,
    "IQ4_NL": partial(_small, scale_bytes=2),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
