"""The C++ repacking of ggml's blocks against its reference, byte for byte."""

import pytest
import torch

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.native import library, repacking
from rimuru.kernels.reference import codecs as reference
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.formats import MatrixLayout
from tests.support.ggml_blocks import random_blocks
from tests.support.lanes import needs_native

pytestmark = needs_native

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
ROWS = 37


def written(write, name, columns, first_column=0, device="cpu"):
    """With bytes beyond the matrix, which must stay as they are."""
    layout = MatrixLayout(GGML_FORMATS[name].sliced(columns), ROWS, columns, "float32")
    page = torch.full((layout.nbytes + 512,), 0xAB, dtype=torch.uint8, device=device)
    blocks, scale = random_blocks(name, ROWS, 768), 0.003 if name == "NVFP4" else 1.0
    for top, rows in (30, blocks[30:]), (0, blocks[:30]):
        write(Matrix(layout, page), top, name, rows, first_column, scale)
    return page.cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GGML_FORMATS)
def test_it_writes_the_references_bytes(name, device):
    for columns in 768, 384, 256, 192, 96, 32:
        for first in {0, columns % 768, 768 - columns}:
            expected = written(reference.write_ggml, name, columns, first)
            assert torch.equal(written(repacking.write_ggml, name, columns, first, device), expected), columns


def test_the_reference_stands_in_for_a_missing_library(monkeypatch, tmp_path):
    expected = written(repacking.write_ggml, "IQ3_S", 256)
    monkeypatch.setattr(library, "PATH", tmp_path / "absent.so")
    assert torch.equal(written(repacking.write_ggml, "IQ3_S", 256), expected)


@pytest.mark.parametrize(
    ("name", "first_row", "first_column"), [("Q5_K", 0, 0), ("Q4_K", 1, 0), ("Q4_K", 0, 16), ("Q4_K", 0, 512)]
)
def test_blocks_that_do_not_fit_are_refused(name, first_row, first_column):
    matrix = Matrix.empty(MatrixLayout(GGML_FORMATS["Q4_K"], 4, 256, "float32"))
    with pytest.raises(ValueError, match="do not fit"):
        repacking.write_ggml(matrix, first_row, name, random_blocks(name, 4, 512), first_column)
