"""Random blocks of ggml's types, and matrices of them."""

import numpy as np
import torch

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import dequantised, write_ggml
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.formats import MatrixLayout
from rimuru.quant.ggml import GGML_TYPES

TYPES = {kind.name: kind for kind in GGML_TYPES.values() if kind.name in GGML_FORMATS}

# The bytes of a block at which its float16 factors lie, if not at the first alone.
_HALVES_AT = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


def random_blocks(name, rows, columns, size=1.0, seed=0):
    """uint8 [rows, bytes]. Every bit is random, but that float16 factors are of about `size`."""
    kind, rng = TYPES[name], np.random.default_rng(seed)
    blocks = rng.integers(
        256, size=(rows, -(-columns // kind.block_values), kind.block_bytes), dtype=np.uint8
    )
    shape = (*blocks.shape[:2], 1)
    for at in _HALVES_AT.get(name, (0,)):
        factors = size * rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
        blocks[..., at : at + 2] = factors.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[..., :1] = rng.integers(120, 130, shape)
    return torch.from_numpy(blocks.reshape(rows, -1))


def matrix_of(name, blocks, columns, first_column=0, dtype="float32", **options):
    matrix = Matrix.empty(MatrixLayout(GGML_FORMATS[name].sliced(columns), len(blocks), columns, dtype))
    matrix.bytes.fill_(0xFF)
    write_ggml(matrix, 0, name, blocks, first_column, **options)
    return matrix


def write_random_blocks(matrix, deviation, generator=None):
    """Weights whose standard deviation is about `deviation`."""
    layout, name = matrix.layout, str(matrix.layout.format)
    seed = int(torch.randint(1 << 30, (), generator=generator))
    size = deviation / float(dequantised(matrix_of(name, random_blocks(name, 8, 256), 256)).std())
    blocks = random_blocks(name, layout.rows, layout.columns, size, seed)
    write_ggml(matrix, 0, name, blocks, scale=size if name == "NVFP4" else 1.0)
    if layout.format.ordered:
        matrix.order.copy_(torch.randperm(layout.columns, generator=generator))
    return matrix
