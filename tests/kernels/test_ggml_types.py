"""The references of ggml's types, against the `gguf` package."""

import pytest
import torch

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import REFERENCES, dequantised, write_ggml
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.formats import MatrixLayout
from tests.support.ggml_blocks import TYPES, matrix_of, random_blocks

each_type = pytest.mark.parametrize("name", GGML_FORMATS)


def ggml_values(name, blocks):
    gguf = pytest.importorskip("gguf")
    return torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]))


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


@each_type
@pytest.mark.parametrize("size", [1e-6, 0.01])  # the first is subnormal in float16
def test_weights_have_ggmls_bits(name, size):
    blocks = random_blocks(name, 131, 768, size)
    matrix = Matrix.empty(MatrixLayout(GGML_FORMATS[name], 131, 768, "float32"))
    write_ggml(matrix, 100, name, blocks[100:])
    write_ggml(matrix, 0, name, blocks[:100])
    assert_same_bits(dequantised(matrix), ggml_values(name, blocks))


@each_type
@pytest.mark.parametrize("ranks", [2, 4, 8, 24])
def test_slices_hold_the_same_weights(name, ranks):
    blocks, columns = random_blocks(name, 3, 768), 768 // ranks
    assert GGML_FORMATS[name].cut_obstacle(768, ranks) is None
    slices = [dequantised(matrix_of(name, blocks, columns, rank * columns)) for rank in range(ranks)]
    assert_same_bits(torch.cat(slices, dim=1), ggml_values(name, blocks))


@each_type
def test_a_cut_within_32_columns_is_refused(name):
    assert "no multiple of 32" in GGML_FORMATS[name].cut_obstacle(768, 16)


@each_type
@pytest.mark.parametrize(("rows", "columns"), [(2048, 512), (2048, 768), (1536, 2048)])
def test_a_matrix_is_within_a_twentieth_of_its_size_in_the_file(name, rows, columns):
    layout = MatrixLayout(GGML_FORMATS[name], rows, columns, "bfloat16")
    assert layout.nbytes <= 1.05 * TYPES[name].nbytes(rows * columns)


@each_type
def test_blocks_of_zero_bytes_are_zeros(name):
    assert not dequantised(matrix_of(name, torch.zeros_like(random_blocks(name, 2, 256)), 256)).any()


def test_nvfp4_alone_takes_a_scale():
    blocks = random_blocks("NVFP4", 4, 128)
    scaled = dequantised(matrix_of("NVFP4", blocks, 128, scale=0.003))
    assert_same_bits(scaled, ggml_values("NVFP4", blocks) * 0.003)
    with pytest.raises(ValueError, match="Q8_0 has no scale"):
        matrix_of("Q8_0", random_blocks("Q8_0", 4, 128), 128, scale=0.003)


@each_type
def test_random_bits_become_weights_of_the_size_asked_for(name):
    matrix = Matrix.empty(MatrixLayout(GGML_FORMATS[name], 16, 512, "float32"))
    matrix.bytes.random_(256, generator=torch.Generator().manual_seed(0))
    REFERENCES[matrix.layout.format.code].scale_random(matrix, -6)
    weights = dequantised(matrix) * 2**6
    assert 0.7 < weights.std() < 1.6
    assert abs(weights.mean()) < 0.3
